"""Streaming a model rests on transformers' private names. A release that renames or bypasses one
gets an error here, where it would otherwise read the model whole into RAM."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from overspill import _native
from overspill.core.model import in_place

ASYNC_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"


def unsupported(problem: str) -> _native.Error:
    return _native.Error(
        f"Overspill cannot work with transformers {sys.modules['transformers'].__version__}, "
        f"which {problem}. Upgrade Overspill, or install an earlier transformers."
    )


def require(owner: Any, name: str) -> Any:
    """The attribute as the owner stores it, so a class's method comes unbound."""
    if name not in vars(owner):
        raise unsupported(f"has no {owner.__name__}.{name}")
    return vars(owner)[name]


def load_with(quantizer: Any, role: str, kind: type) -> None:
    """Has a quantizer read its files with `kind`, in the place of that class's base."""
    if hasattr(quantizer, "get_load_operations"):
        quantizer.get_load_operations = lambda: {role: kind}
        return

    def replacing(method: Callable[..., Any], *args: Any) -> Any:
        converters = method(*args)
        for operation in (x for each in converters for x in getattr(each, "operations", ())):
            if type(operation) is kind.__base__:
                operation.__class__ = kind
        return converters

    for name in ("get_weight_conversions", "update_weight_conversions"):
        if hasattr(quantizer, name):
            setattr(quantizer, name, functools.partial(replacing, getattr(quantizer, name)))


def is_loaded(parameter: torch.Tensor) -> bool:
    """Whether transformers has read the parameter from a model's files."""
    return getattr(parameter, "_is_hf_initialized", False)


@dataclass
class _Reads:
    files: set[str] = field(default_factory=set)
    tensors: int = 0
    is_threaded: bool = False


class _ThisThread(threading.local):
    reads: _Reads | None = None  # of the load that is under way
    loads = 0


_this_thread = _ThisThread()


def loads_so_far() -> int:
    """How many loads `checking` has seen on this thread."""
    return _this_thread.loads


def watching(safe_open: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `safe_open`, to read with pread, which maps nothing, and to note what a load reads."""

    @functools.wraps(safe_open)
    def open_file(filename: Any, *args: Any, **kwargs: Any) -> Any:
        file = safe_open(filename, *args, **{**kwargs, "backend": "pread"})
        if (reads := _this_thread.reads) is None:
            return file
        reads.files.add(os.fspath(filename))
        return _Watched(file, reads, in_place.TensorFile(filename))

    return open_file


class _Watched:
    """Stands for a safetensors file, or for a slice of one of its tensors."""

    def __init__(
        self, inner: Any, reads: _Reads, file: in_place.TensorFile, name: str = ""
    ) -> None:
        self._inner, self._reads, self._file, self._name = inner, reads, file, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> _Watched:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._inner.__exit__(*exception)

    def get_slice(self, name: str) -> _Watched:
        return _Watched(self._inner.get_slice(name), self._reads, self._file, name)

    def __getitem__(self, index: Any) -> Any:
        if _this_thread.reads is None:
            self._reads.is_threaded = True
            raise unsupported(f"ignores {ASYNC_VARIABLE}")
        self._reads.tensors += 1
        unread = self._file.tensor(self._name) if index is Ellipsis else None
        return self._inner[index] if unread is None else unread


def checking(method: Any) -> Any:
    """Wraps `_load_pretrained_model`, to check that it reads its files as Overspill expects."""
    function = getattr(method, "__func__", method)
    signature = inspect.signature(function)
    if missing := {"model", "state_dict", "checkpoint_files"} - signature.parameters.keys():
        raise unsupported(f"gives {function.__name__} no {min(missing)}")

    @functools.wraps(function)
    def load(*args: Any, **kwargs: Any) -> Any:
        given, reads = signature.bind(*args, **kwargs).arguments, _Reads()
        outer, _this_thread.reads = _this_thread.reads, reads
        _this_thread.loads += 1
        try:
            result = function(*args, **kwargs)
        finally:
            _this_thread.reads = outer
            if reads.is_threaded:  # transformers may have caught the error, or reworded it
                raise unsupported(f"ignores {ASYNC_VARIABLE}")
        files = given["checkpoint_files"] if given["state_dict"] is None else None
        _check_effects(given["model"], [os.fspath(file) for file in files or ()], reads)
        return result

    return load if function is method else type(method)(load)


def _check_effects(model: torch.nn.Module, files: list[str], reads: _Reads) -> None:
    if not files or not files[0].endswith(".safetensors"):
        return
    if not reads.files.issuperset(files):
        raise unsupported("does not read weights through modeling_utils.safe_open")
    with_values = [parameter for parameter in model.parameters() if not parameter.is_meta]
    if reads.tensors and with_values and not any(map(is_loaded, with_values)):
        raise unsupported("does not mark the weights that it loads with _is_hf_initialized")
