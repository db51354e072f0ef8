"""Notices when a forward pass changes state that another micro-batch could see, and undoes it."""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections import deque
from collections.abc import Iterator
from enum import Enum
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from overspill.base import random_state
from overspill.core.data.holdings import attributes
from overspill.core.interleaving.reach import ENVIRONMENT, HOOKS, SCALARS, Holder, Reach
from overspill.core.torch_internals import forward_ad_level, version_of

_ABSENT = object()
_LONGEST_QUICK = 2048  # a longer container is compared once a step, and not after every turn
_COLLECTIONS = (dict, list, set, deque)
_NOTES = ("__", "_dynamo", "_paged")
_REQUIRES_GRAD = "requires_grad"
# Context managers such as `sdpa_kernel` set these for the whole process.
_SWITCHES = {
    "the default dtype": torch.get_default_dtype,
    "the use of deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "the level of forward-mode differentiation": forward_ad_level,
    "the use of oneDNN": lambda: torch.backends.mkldnn.enabled,
    "the use of cuDNN": lambda: torch.backends.cudnn.enabled,
    "the precision of matrix products": lambda: torch.backends.cuda.matmul.fp32_precision,
    "the choice of flash attention": torch.backends.cuda.flash_sdp_enabled,
    "the choice of efficient attention": torch.backends.cuda.mem_efficient_sdp_enabled,
    "the choice of plain attention": torch.backends.cuda.math_sdp_enabled,
}


class Flag(NamedTuple):
    """A module's attribute or a parameter's `requires_grad`, which a forward pass sets for a while
    and puts back, as PEFT does to switch adapters off. Each micro-batch can have its own value."""

    owner: weakref.ref[Any]
    name: str

    def get(self) -> Any:
        if isinstance(owner := self.owner(), torch.Tensor):
            return owner.requires_grad
        return _ABSENT if owner is None else vars(owner).get(self.name, _ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(owner := self.owner(), torch.Tensor):
            owner.requires_grad = value
        elif owner is not None and value is _ABSENT:
            vars(owner).pop(self.name, None)
        elif owner is not None:
            vars(owner)[self.name] = value


class Change(NamedTuple):
    label: str
    flag: Flag | None = None
    is_switch: bool = False  # a bool, an enum or a hook, as `train()` or a set-up changes


class SharedState:
    """Compares what a `Reach` has found with a baseline."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._holders = [each for each in reach.holders if not _is_long(each)]
        self._containers = [holder.container for holder in self._holders]
        self._long = [(x, _copy_of(x.container)) for x in reach.holders if _is_long(x)]
        self._tensors = [pair for pair in reach.unpaged_tensors() if not pair[1].is_inference()]
        self._referents: list[Any] = []
        self._copies: list[Any] = [None] * len(self._holders)
        self.accept()

    def accept(self) -> None:
        """Makes the present state the baseline, but for the values of tensors."""
        if not self._has_same_referents():
            self._referents = gc.get_referents(*self._containers)
            self._copies = [_copy_of(container) for container in self._containers]
        self._generators = [random_state.state_of(each) for _, each in self._reach.generators]
        self._marks = self._present_marks()

    def changes(self) -> list[Change]:
        """A value that was replaced by an equivalent one is no change."""
        found: list[Change] = []
        if is_replaced := not self._has_same_referents():
            for holder, old in zip(self._holders, self._copies, strict=True):
                found += _changes_in(holder, old)
        if (marks := self._present_marks()) != self._marks:
            pairs = zip(self._mark_names(), self._marks, marks, strict=True)
            found += [change for change, old, new in pairs if old != new]
        found = [change for change in found if not self._is_harmless(change)]
        if is_replaced and not found:
            self.accept()
        return found

    def change_in_long_containers(self) -> str | None:
        """Since the step began."""
        changes = (change for pair in self._long for change in _changes_in(*pair))
        return next((each.label for each in changes if not self._is_harmless(each)), None)

    def roll_back(self) -> None:
        for holder, old in (*zip(self._holders, self._copies, strict=True), *self._long):
            if any(_changes_in(holder, old)):
                _restore(holder, old)
        for (_, generator), state in zip(self._reach.generators, self._generators, strict=True):
            random_state.set_state(generator, state)

    def _is_harmless(self, change: Change) -> bool:
        """Python, the compiler and Overspill keep notes on classes and tensors."""
        name = change.label.rpartition(".")[2]
        return change.label.startswith(self._reach.harmless) or name.startswith(_NOTES)

    def _has_same_referents(self) -> bool:
        """One call looks into all containers, which keeps the usual check below a millisecond."""
        referents = gc.get_referents(*self._containers)
        return len(referents) == len(self._referents) and all(map(is_, referents, self._referents))

    def _present_marks(self) -> list[Any]:
        reach = self._reach
        return [
            *[each.requires_grad for _, each in reach.parameters],
            *[version_of(each) for _, each in self._tensors],
            *[_comparable(random_state.state_of(each)) for _, each in reach.generators],
            *[repr(each).startswith("<locked") for _, each in reach.locks],
            *[get() for get in _SWITCHES.values()],
        ]

    def _mark_names(self) -> Iterator[Change]:
        reach = self._reach
        for label, parameter in reach.parameters:
            yield Change(f"{label}.requires_grad", Flag(weakref.ref(parameter), _REQUIRES_GRAD))
        yield from (Change(label) for label, _ in (*self._tensors, *reach.generators, *reach.locks))
        yield from map(Change, _SWITCHES)


def _copy_of(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(dict.items(container))
    if isinstance(container, types.CellType):
        return gc.get_referents(container)
    return list(container) if isinstance(container, _COLLECTIONS) else attributes(container)


def _is_long(holder: Holder) -> bool:
    return isinstance(holder.container, _COLLECTIONS) and len(holder.container) > _LONGEST_QUICK


def _changes_in(holder: Holder, old: Any) -> Iterator[Change]:
    new = _copy_of(holder.container)
    if holder.names is HOOKS:
        if not (
            all(any(_equivalent(a, b) for a in old.values()) for b in new.values())
            and all(any(_equivalent(a, b) for b in new.values()) for a in old.values())
        ):
            yield Change(holder.label, is_switch=True)
    elif holder.label is ENVIRONMENT:  # libraries set variables when they are first used
        yield from [Change(holder.label, is_switch=True)] if new != old else []
    elif isinstance(new, dict):
        is_named = holder.label.endswith(".") or holder.names is not None
        for key in [*old, *(key for key in new if key not in old)]:
            before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
            if before is after or (holder.names is not None and key not in holder.names):
                continue
            if not _equivalent(before, after):
                flag = Flag(weakref.ref(holder.module), key) if holder.module is not None else None
                label = f"{holder.label}{key}" if is_named else holder.label
                yield Change(
                    label, flag, is_switch=flag is not None and isinstance(after, bool | Enum)
                )
    elif len(old) != len(new) or not all(map(_equivalent, old, new)):
        yield Change(holder.label)


def _equivalent(old: Any, new: Any, depth: int = 3) -> bool:
    """Libraries put a setting back by making its function or its hook anew."""
    if old is new:
        return True
    if type(old) is not type(new) or depth == 0:
        return False
    if isinstance(old, SCALARS):
        return bool(old == new)
    if isinstance(old, RemovableHandle):
        return True
    parts = _parts(old), _parts(new)
    if parts[0] is None or parts[1] is None or len(parts[0]) != len(parts[1]):
        return False
    return all(_equivalent(a, b, depth - 1) for a, b in zip(parts[0], parts[1], strict=True))


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        return [value.__code__, *gc.get_referents(*(value.__closure__ or ()))]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    # An empty list that replaces another is about to collect something.
    return list(value) if type(value) is tuple or (type(value) is list and value) else None


def _restore(holder: Holder, old: Any) -> None:
    container = holder.container
    if isinstance(container, types.CellType):
        if old:
            container.cell_contents = old[0]
    elif holder.kind is not None or not isinstance(container, _COLLECTIONS):
        owner, new = holder.kind or container, _copy_of(container)
        for key in (
            key for key in {*old, *new} if old.get(key, _ABSENT) is not new.get(key, _ABSENT)
        ):
            setattr(owner, key, old[key]) if key in old else delattr(owner, key)
    elif isinstance(container, dict):
        for key in [*old, *container]:
            if holder.names in (None, HOOKS) or key in (holder.names or ()):
                container.pop(key, None) if key not in old else container.update({key: old[key]})
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(old)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    if isinstance(state, tuple) and len(state) == 2:
        return _comparable(state[1])
    return state.tobytes() if hasattr(state, "tobytes") else state
