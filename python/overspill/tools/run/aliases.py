"""The package `deepspeed`, whose modules are Overspill's of the same names."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_NAME, _OWN_NAME = "deepspeed", "overspill"
_VERSION_PARTS = {"major": 0, "minor": 20, "patch": 3}  # the release whose API Overspill has
_VERSION = ".".join(map(str, _VERSION_PARTS.values()))
_LACKING = "{} is a part of DeepSpeed that Overspill lacks. Run the program without that feature."


class _Distribution(importlib.metadata.Distribution):
    """transformers and accelerate ask the installed distributions, and not the module."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: {_NAME}\nVersion: {_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Goes first in `sys.meta_path`, to hide a DeepSpeed that is installed."""

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if (getattr(context, "name", None) or _NAME).lower() == _NAME:
            yield _Distribution()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == _NAME else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _OWN_MODULES:
            vars(module).update(_OWN_MODULES[name])
            return
        own_name = _OWN_NAME + name.removeprefix(_NAME)
        if importlib.util.find_spec(own_name) is None:
            raise ModuleNotFoundError(_LACKING.format(name), name=name)
        sys.modules[name] = importlib.import_module(own_name)  # which the import then returns


def _attribute(name: str) -> Any:
    own = importlib.import_module(_OWN_NAME)
    if name.startswith("__") or not hasattr(own, name):
        raise AttributeError(_LACKING.format(f"{_NAME}.{name}"))
    return getattr(own, name)


# The modules that are not Overspill's. `accelerate launch` imports the last.
_OWN_MODULES: dict[str, dict[str, Any]] = {
    _NAME: {
        "__getattr__": _attribute,
        "__version__": _VERSION,
        **{f"__version_{part}__": number for part, number in _VERSION_PARTS.items()},
    },
    f"{_NAME}.launcher": {},
    f"{_NAME}.launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
}
