"""Reads a DeepSpeed config, with its optional ``overspill`` section."""

import enum
import json
import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from overspill import _native
from overspill._native import Config, ConfigError, default_memory_bytes, default_path

__all__ = [
    "Argument",
    "Config",
    "ConfigSource",
    "default_memory_bytes",
    "default_path",
    "load_config",
    "with_arguments",
]

ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None

# `overspill run` gives its flags to the command in this, as keys that replace those of any config.
RUN_CONFIG_VARIABLE = "OVERSPILL_RUN_CONFIG"

# Above the parser's own limit on nesting: this one only stops a dict that contains itself.
_MAX_DEPTH = 64

# The same config is often given twice: once to build the model and once to train it.
_reported: set[str] = set()


@dataclass(frozen=True)
class Argument:
    """A value that the caller has too, such as a trainer's learning rate.

    Attributes:
        key: The config's key, as a path such as ``"optimizer.params.lr"``.
        value: A number, a boolean or a list. None changes nothing.
        name: The caller's name for it, for messages.
        must_match: Whether a different value in the config is an error. If not, that value wins.
        supplies: Whether a key that is absent takes the value too.
    """

    key: str
    value: object
    name: str
    must_match: bool = True
    supplies: bool = False


def load_config(
    source: ConfigSource = None, *, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Returns the checked config, or raises ``ConfigError``.

    Args:
        source: A mapping, the path of a JSON, Hjson or YAML file, JSON text (plain or in base64),
            a ``Config``, or None for the defaults.
        overrides: Nested keys that replace those of ``source``. A None among them changes nothing.
    """
    if isinstance(source, Config):
        config = source
    elif isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        if "\0" in path:
            raise ConfigError("The config's path has a null character. Give the path of a file.")
        config = _native.read_config(path)
    elif source is None or isinstance(source, Mapping):
        config = _native.config_from_json(_to_json(source or {}, "config"))
    else:
        raise ConfigError(
            f"The config is of type {type(source).__name__}. "
            "Give a dict, or the path of a JSON or YAML file."
        )
    if not isinstance(source, Config) and (text := os.environ.get(RUN_CONFIG_VARIABLE)):
        config = _native.with_overrides(config, text)
    if overrides:
        config = _native.with_overrides(config, _to_json(overrides, "overrides"))

    for text in config.warnings:
        if text not in _reported:
            warnings.warn(text, stacklevel=2)
            _reported.add(text)
    is_first_rank = os.environ.get("RANK", "0") == "0"
    for text in (*config.notes, config.needless_note):
        if is_first_rank and text and text not in _reported:
            logging.getLogger("overspill").warning("%s", text)
            _reported.add(text)
    return config


def with_arguments(config: Config, arguments: Iterable[Argument]) -> Config:
    """Returns ``config`` with each ``"auto"`` filled from its argument, anew if it was before.

    Raises:
        ConfigError: With one line for each value in the config that differs from its argument.
    """
    return _native.with_arguments(
        config,
        [
            _native.ConfigArgument(
                each.key, _to_json(each.value, each.name), each.name, each.must_match, each.supplies
            )
            for each in arguments
        ],
    )


def _to_json(root: object, name: str) -> str:
    def plain(value: object, keys: tuple[str, ...]) -> object:
        if len(keys) > _MAX_DEPTH:
            raise ConfigError(f"{name}: {keys[0]} is nested without end. Remove the cycle.")
        if isinstance(value, enum.Enum):
            return plain(value.value, keys)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str | bytes | os.PathLike):
            try:
                os.fsdecode(value).encode()
            except UnicodeEncodeError:
                raise ConfigError(
                    f"{name}: {'.'.join(keys) or 'the value'} is {value!a}, which is not UTF-8. "
                    "If it is a path, rename the folder, or give a symbolic link to it."
                ) from None
            return os.fsdecode(value)
        if isinstance(value, Mapping):
            return {str(key): plain(item, (*keys, str(key))) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [plain(item, (*keys, str(index))) for index, item in enumerate(value)]
        # Known by their shape, so that reading a config imports neither NumPy nor PyTorch.
        if type(value).__name__.lower().endswith("dtype"):
            return str(value)
        if hasattr(value, "tolist") and not isinstance(value, type):
            return plain(value.tolist(), (*keys, "0"))
        raise ConfigError(
            f"{name}: {'.'.join(keys) or 'the value'} is of type {type(value).__name__}. "
            "Give a number, a string, a list or a dict."
        )

    return json.dumps(plain(root, ()))
