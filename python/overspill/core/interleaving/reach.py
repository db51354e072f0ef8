"""Finds what a loss function can reach: its models, and the state that its calls have in common.

No code of the objects is run. Objects of libraries that keep no state of a model are not entered.
"""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import os
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from overspill.base import random_state
from overspill.core import torch_internals
from overspill.core.data.holdings import attributes
from overspill.core.paging import PagedTensor

_MOST_OBJECTS = 20_000  # besides modules
_CLOSED = {
    *("accelerate", "datasets", "numpy", "overspill", "pandas", "pyarrow", "tokenizers", "torch"),
    *("_pytest", "matplotlib", "mlflow", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
    *sys.stdlib_module_names,
} - {"__main__"}
_KEEPERS = {"_thread", "argparse", "collections", "queue", "types", "weakref"}  # of users' values
_HUGGING_FACE = ("peft", "transformers", "trl")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
ENVIRONMENT = "os.environ"
SCALARS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device)
_SCALAR_TYPES = {*SCALARS, bool}


class Holder(NamedTuple):
    """A dict, list, set, deque, cell or object with slots, whose contents calls may change."""

    label: str
    container: Any
    names: frozenset[str] | None = None  # of a dict: the only keys that count, if not all
    module: torch.nn.Module | None = None  # if the container is this module's attributes
    kind: type | None = None  # if the container is this class's attributes


class Reach:
    def __init__(
        self, roots: dict[str, Any], harmless: tuple[str, ...], batches: list[Any]
    ) -> None:
        """Leaves out the objects whose labels begin with one of `harmless`."""
        self.harmless, self._roots = harmless, roots
        self.models: list[torch.nn.Module] = []  # the outermost modules
        self.modules: list[tuple[str, torch.nn.Module]] = []
        self.parameters: list[tuple[str, torch.Tensor]] = []  # and any other paged tensor
        self.tensors: list[tuple[str, torch.Tensor]] = []
        shared = random_state.global_generators()
        self.generators: list[tuple[str, Any]] = [
            ("numpy.random", shared[2]),
            ("random", shared[1]),
        ]
        self.arrays: list[tuple[str, Any]] = []
        self.locks: list[tuple[str, Any]] = []
        self.holders = [Holder(ENVIRONMENT, vars(os.environ)["_data"])]
        self.unwatchable: str | None = None  # why some state cannot be compared
        self._seen: dict[int, Any] = {id(each): each for each in shared}
        self._namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._queue = deque(roots.items())
        # A call may take its own batch apart, but must not write to the batch's tensors.
        self._add(("the batch", tensor) for tensor in tensors_in(batches))
        while self._queue:
            label, value = self._queue.popleft()
            if id(value) in self._seen or label.startswith(harmless):
                continue
            has_room = len(self._seen) < _MOST_OBJECTS + 20 * len(self.modules)
            if not has_room:
                self._give_up("too many objects to watch; pass it the batches, and not a data set")
            if has_room or isinstance(value, torch.nn.Module | PagedTensor):
                self._seen[id(value)] = value
                self._enter(label, value)
        for namespace, names in self._namespaces.values():
            self.holders.append(Holder("", namespace, frozenset(names)))
        children = {id(child) for _, module in self.modules for child in module.children()}
        self.models = [module for _, module in self.modules if id(module) not in children]

    def unpaged_tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The plain tensors, and then the parameters that are not paged."""
        unpaged = (pair for pair in self.parameters if not isinstance(pair[1], PagedTensor))
        return [*self.tensors, *unpaged]

    def _give_up(self, what: str) -> None:
        self.unwatchable = self.unwatchable or f"the loss function leads to {what}"

    def _add(self, named: Iterable[tuple[str, Any]]) -> None:
        self._queue.extend(pair for pair in named if type(pair[1]) not in _SCALAR_TYPES)

    def _enter(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            is_parameter = isinstance(value, PagedTensor | torch.nn.Parameter)
            (self.parameters if is_parameter else self.tensors).append((label, value))
            self._enter_attributes(label, vars(value))
        elif issubclass(kind, np.ndarray | bytearray | array.array):
            self.arrays.append((label, value))
        elif issubclass(kind, torch.nn.Module):
            self._enter_module(label, value)
        elif issubclass(kind, dict | list | set | deque | tuple):
            self._enter_container(label, value)
        elif kind is types.FunctionType:
            self._enter_function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            if not isinstance(value.__self__, types.ModuleType):
                self._add([(label, value.__self__), (label, getattr(value, "__func__", None))])
        elif issubclass(kind, functools.partial):
            self._add((label, each) for each in (value.func, *value.args, *value.keywords.values()))
        elif issubclass(kind, type):
            for base in filter(_is_open, value.__mro__):
                self._enter_class(base)
        elif random_state.is_generator(value):
            self.generators.append((label, value))
        elif kind in _LOCKS:
            self.locks.append((label, value))
        elif hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            self._give_up(f"the iterator `{label}`; pass it the items in its batches")
        elif _is_open(kind) or label in self._roots or _package(kind.__module__) in _KEEPERS:
            self._enter_object(label, value)

    def _enter_object(self, label: str, owner: Any) -> None:
        kind = type(owner)
        with contextlib.suppress(AttributeError, TypeError):  # it has no dict
            self._enter_attributes(label, object.__getattribute__(owner, "__dict__"))
        if any(vars(base).get("__slots__") for base in kind.__mro__):
            self.holders.append(Holder(f"{label}.", owner))
            self._add((f"{label}.{name}", value) for name, value in attributes(owner).items())
        if issubclass(kind, threading.local) and vars(owner):
            self._give_up(f"`{label}`, which has values for the calling thread alone")
        self._add([(label, kind)])

    def _enter_attributes(self, label: str, own: dict[str, Any]) -> None:
        self.holders.append(Holder(f"{label}.", own))
        self._add((f"{label}.{name}", value) for name, value in list(own.items()))

    def _enter_class(self, kind: type) -> None:
        (members,) = gc.get_referents(vars(kind))  # the dict behind the read-only view
        if _package(kind.__module__) in _HUGGING_FACE or id(members) in self._seen:
            return
        self._seen[id(members)] = members
        self.holders.append(Holder(f"{kind.__name__}.", members, kind=kind))
        for name, member in list(members.items()):
            if isinstance(member, staticmethod | classmethod | property):
                member = member.fget if isinstance(member, property) else member.__func__
            if callable(member) or not name.startswith("__"):
                self._add([(f"{kind.__name__}.{name}", member)])

    def _enter_module(self, label: str, module: torch.nn.Module) -> None:
        self.modules.append((label, module))
        own_dict = vars(module)
        members = torch_internals.members_of(module)
        for named in members:
            self._seen[id(named)] = named
            self._add((f"{label}.{name}", value) for name, value in named.items())
        if hasattr(type(module), "_keeps_its_own_counters"):
            return
        self.holders.append(Holder(f"{label}.", own_dict, module=module))
        self.holders += [Holder(f"{label}.", named) for named in members]
        for hooks in torch_internals.forward_hooks_of(module):
            self.holders.append(Holder(f"a hook of {label}", hooks, HOOKS))
            self._add((f"a hook of {label}", hook) for hook in hooks.values())
        own = own_dict.keys() - torch_internals.MODULE_ATTRIBUTES
        self._add([(label, type(module)), *((f"{label}.{x}", own_dict[x]) for x in sorted(own))])

    def _enter_container(self, label: str, container: Any) -> None:
        if not isinstance(container, tuple):
            self.holders.append(Holder(label, container))
        values = list(dict.values(container) if isinstance(container, dict) else container)
        if not set(map(type, values)) <= _SCALAR_TYPES:
            self._add(zip(itertools.repeat(f"{label}[...]"), values[: 2 * _MOST_OBJECTS]))

    def _enter_function(self, function: types.FunctionType) -> None:
        """A library's function is entered for what it wraps."""
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self.holders.append(Holder(name, cell))
                with contextlib.suppress(ValueError):  # the cell is empty
                    self._add([(name, cell.cell_contents)])
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._add((f"a default of {function.__name__}", value) for value in defaults)
        if _is_script(namespace):
            self._enter_attributes(function.__name__, vars(function))
            self._enter_namespace(namespace, _names_in(code))

    def _enter_namespace(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        _, known = self._namespaces.setdefault(id(namespace), (namespace, set()))
        new = sorted(names - known)
        known.update(new)
        for name in (name for name in new if name in namespace):
            if not isinstance(value := namespace[name], types.ModuleType):
                self._add([(name, value)])
        for value in (namespace[name] for name in sorted(names) if name in namespace):
            if isinstance(value, types.ModuleType) and _is_script(vars(value)) and new:
                self._enter_namespace(vars(value), names)


HOOKS = frozenset({"hooks, whose keys mean nothing"})


def tensors_in(batch: Any) -> Iterator[Any]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)
    elif _is_open(type(batch)) or dataclasses.is_dataclass(batch):
        own = attributes(batch).values()
        yield from tensors_in([x for x in own if isinstance(x, torch.Tensor | np.ndarray | dict)])


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


def _is_open(kind: type) -> bool:
    return _package(kind.__module__) not in _CLOSED


def _is_script(namespace: dict[str, Any]) -> bool:
    """Hugging Face's models keep nothing in globals, and following those would lead very far."""
    package = _package(namespace.get("__name__"))
    return package not in _CLOSED and package not in _HUGGING_FACE


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)
