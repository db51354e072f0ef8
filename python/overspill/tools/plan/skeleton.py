"""The model to be planned, with shapes and no weights."""

import difflib
import inspect
import itertools
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from overspill import _native
from overspill._native import ConfigError
from overspill.base.messages import first_line
from overspill.base.text import read_text
from overspill.finetune.model import towers

_MOST_LAYERS = 4096
_MOST_TENSORS = 100_000
_MOST_ELEMENTS = 1 << 47


def read_model_config(name: str, notes: list[str]) -> Any:
    file = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    if os.path.isdir(name) and not file.is_file():
        raise ConfigError(f"{name} has no config.json. Give a folder that holds a model.")
    if not file.exists() and (name.startswith(("/", ".")) or name.endswith(".json")):
        raise ConfigError(f"There is no {name}. Give a model's folder, config.json or hub name.")
    try:
        if file.exists():
            values = _read_json(file)
        else:
            values, _ = transformers.PreTrainedConfig.get_config_dict(name)
        _check_values(name, values)
        kind = transformers.CONFIG_MAPPING[values["model_type"]]
        notes.extend(_likely_typos(values, kind))
        return kind.from_dict(values)
    except ConfigError:
        raise
    except Exception as error:  # The hub and the models' configs have no common error type.
        cure = "Check the name and the network; a gated model needs `hf auth login` first."
        cure = "Give a config that save_pretrained wrote." if file.exists() else cure
        raise ConfigError(f"Cannot load the model {name}: {first_line(error)}. {cure}") from error


def build_skeleton(name: str, config: Any, dtype: torch.dtype) -> Any:
    counter = itertools.count()

    def check(module: torch.nn.Module, key: str, parameter: torch.Tensor) -> None:
        if next(counter) > _MOST_TENSORS or parameter.numel() > _MOST_ELEMENTS:
            raise ValueError(f"it has over {_MOST_TENSORS:,} tensors, or one that is too large")

    try:
        with register_module_parameter_registration_hook(check), torch.device("meta"):
            return _builder_for(config)(config, dtype=dtype)
    except Exception as error:
        raise ConfigError(
            f"Cannot build the model {name}: {first_line(error)}. Check its config.json."
        ) from error


def _read_json(file: Path) -> Any:
    if not file.is_file() or file.stat().st_size > 16 << 20:
        raise ValueError(f"it is not a file of up to {_native.format_size(16 << 20)}")
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON at line {error.lineno}: {error.msg}") from error


def _check_values(name: str, values: Any) -> None:
    kind = values.get("model_type") if isinstance(values, dict) else None
    if kind is None:
        raise ConfigError(
            f'{name} has no "model_type". Give the model\'s own config.json; a DeepSpeed config '
            "goes after --config."
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"transformers does not know the model type {kind!r} of {name}. Check its spelling, or "
            "upgrade transformers; a model with code of its own cannot be planned."
        )
    for block in (values, *(each for each in values.values() if isinstance(each, dict))):
        for key, value in block.items():
            counts_layers = key.endswith(("layers", "n_layer")) and isinstance(value, int)
            if counts_layers and value > _MOST_LAYERS:
                raise ConfigError(f"{key} is {value} in {name}. The most is {_MOST_LAYERS}.")


def _likely_typos(values: dict[str, Any], kind: Any) -> list[str]:
    """Notes on keys that look mistyped. transformers would ignore them, and use a default."""
    known = {*inspect.signature(kind.__init__).parameters, *kind.attribute_map}
    missing = known - values.keys()
    return [
        f"The model's config has {key!r}, which is ignored, and lacks {meant!r}. Is it a typo?"
        for key in sorted(values.keys() - known)
        for meant in difflib.get_close_matches(key, missing, n=1, cutoff=0.9)
    ]


def _builder_for(config: Any) -> Any:
    for architecture in config.architectures or []:
        found: Any = getattr(transformers, architecture, None)
        if hasattr(found, "_from_config"):
            return found._from_config
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config
    return (towers.whole_class(config) or transformers.AutoModelForCausalLM).from_config
