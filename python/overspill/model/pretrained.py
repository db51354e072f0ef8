"""Loads a Hugging Face model into the store, a tensor at a time."""

from __future__ import annotations

import os
from typing import Any

import safetensors
import transformers

from overspill import _core
from overspill.config import ConfigSource, load_config
from overspill.messages import first_line
from overspill.model.building import building
from overspill.model.placement import DTYPES

_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def from_pretrained(
    name: str | os.PathLike[str],
    config: ConfigSource | transformers.PreTrainedConfig = None,
    *,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """`name` is a hub name or a folder. Other keywords go to transformers.

    The class is the one that the model's own config names, unless `model_class` is given.
    Without `dtype`, weights take the config's precision, or else the one they were saved in.
    """
    if isinstance(config, transformers.PreTrainedConfig):
        raise _core.ConfigError(
            "`config` is Overspill's config, not the model's. Pass the model's settings as "
            "keywords, or call the class's own from_pretrained under overspill.zero.Init."
        )
    parsed = load_config(config)
    if parsed.precision is not None and not kwargs.keys() & {"dtype", "torch_dtype"}:
        kwargs["dtype"] = DTYPES[parsed.precision]

    with building(parsed, dtype=None):
        model_config = _read_model_config(name, kwargs)
        model_class = model_class or _class_for(name, model_config)
        try:
            return model_class.from_pretrained(name, **kwargs)
        except (OSError, safetensors.SafetensorError) as error:
            raise _core.ConfigError(
                f"Cannot read the weights of {os.fspath(name)!r}: {first_line(error)}. "
                "Check that its weight files are all there and whole."
            ) from error


def _read_model_config(name: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    options = {key: kwargs[key] for key in _HUB_KEYWORDS if key in kwargs}
    try:
        return transformers.AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise _core.ConfigError(
            f"Cannot find the model {os.fspath(name)!r}: {first_line(error)}. Give a folder that "
            'holds a config.json, or a hub name such as "openai-community/gpt2".'
        ) from error


def _class_for(name: str | os.PathLike[str], model_config: Any) -> Any:
    architectures = model_config.architectures or []
    # A model with its own code lists its classes by the Auto class that loads each.
    for auto_name, reference in (getattr(model_config, "auto_map", None) or {}).items():
        if str(reference).rpartition(".")[2] in architectures and hasattr(transformers, auto_name):
            return getattr(transformers, auto_name)
    for architecture in architectures:
        found = getattr(transformers, architecture, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise _core.ConfigError(
        f"The config of {os.fspath(name)!r} names no class that transformers has "
        f"(architectures: {architectures}). Pass one, as in "
        "model_class=transformers.AutoModelForCausalLM."
    )
