"""Runs any operator on paged tensors: pages them in together, calls it, and lets them go."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from overspill import _core
from overspill.paging.storage import Storage, memory_of
from overspill.paging.tensor import PagedTensor
from overspill.paging.view import View

aten = torch.ops.aten
Mode = _core.AccessMode
ByteRanges = list[tuple[int, int]]

# These set every element of their first argument, without reading it.
_OVERWRITING = {
    aten.bernoulli_,
    aten.cauchy_,
    aten.copy_,
    aten.exponential_,
    aten.fill_,
    aten.geometric_,
    aten.log_normal_,
    aten.normal_,
    aten.random_,
    aten.uniform_,
    aten.zero_,
}


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


@dataclass
class _Use:
    """All that one call does with one storage."""

    mode: _core.AccessMode = Mode.READ
    ranges: ByteRanges = field(default_factory=list)
    written: list[View] = field(default_factory=list)


def execute(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], first_ranges: ByteRanges | None = None
) -> Any:
    """`first_ranges` says that the operator reads only those bytes of its first argument."""
    uses: dict[Storage, _Use] = {}
    for tensor in _written_tensors(op, args, kwargs):
        tensor._paged_storage.before_write()
        use = uses.setdefault(tensor._paged_storage, _Use(Mode.MODIFY))
        use.written.append(View.of(tensor))

    def plan(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, PagedTensor):
            return tensor
        storage, view = tensor._paged_storage, View.of(tensor)
        if storage.origin is not None:
            source, source_view, layout = storage.origin
            return view.over(source.read(source_view, layout).untyped_storage())
        if storage.factor != 1:
            return storage.read(view)
        storage.before_read()
        narrowed = first_ranges if args and tensor is args[0] else None
        uses.setdefault(storage, _Use()).ranges += (
            [view.byte_range] if narrowed is None else narrowed
        )
        return tensor

    planned_args = map_tensors(plan, args)
    planned_kwargs = {name: map_tensors(plan, value) for name, value in kwargs.items()}
    overwrites = op.overloadpacket in _OVERWRITING
    for use in uses.values():
        if overwrites and use.written and len(use.ranges) == 1 and use.written[0].dense:
            use.mode = Mode.OVERWRITE

    try:
        result, edits = _call(op, planned_args, planned_kwargs, uses, overwrites)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # their locals would hold the leases
        raise
    for storage, view, changed in edits:
        storage.clear_remainder(view, changed)
    return result


def _call(
    op: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    uses: dict[Storage, _Use],
    overwrites: bool,
) -> tuple[Any, list[tuple[Storage, View, torch.Tensor | None]]]:
    """Gives the result, and the elements of 16-bit weights that were written."""
    leases = _acquire(uses)
    memory = {storage: memory_of(lease) for storage, lease in leases.items()}
    paged_in: list[tuple[torch.Tensor, PagedTensor]] = []

    def page_in(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, PagedTensor):
            return tensor
        paged_in.append((View.of(tensor).over(memory[tensor._paged_storage]), tensor))
        return paged_in[-1][0]

    def page_out(tensor: torch.Tensor) -> torch.Tensor:
        for real, paged in paged_in:
            if tensor is real:
                if real.shape != paged.shape:
                    raise _core.Error(f"{op} cannot resize a paged tensor. Assign to `.data`.")
                return paged
            if torch._C._is_alias_of(tensor, real):  # type: ignore[attr-defined]
                return PagedTensor.over(paged._paged_storage, View.of(tensor))
        return tensor

    edits: list[tuple[Storage, View, torch.Tensor | None]] = []
    watched = []
    for storage, use in uses.items():
        for view in use.written if storage.remainder is not None else ():
            if overwrites and view.dtype.itemsize == storage.dtype.itemsize:
                edits.append((storage, view, None))
            else:
                # Only the values tell which elements a masked or indexed write has reached.
                begin, end = view.byte_range
                bits = View.flat(torch.int16, (end + 1) // 2 - begin // 2, begin // 2)
                watched.append((storage, bits, bits.over(memory[storage]).clone()))

    result = op(
        *map_tensors(page_in, args),
        **{name: map_tensors(page_in, value) for name, value in kwargs.items()},
    )
    for storage, use in uses.items():
        if use.written:
            leases[storage].commit()
    edits += [(storage, bits, bits.over(memory[storage]) != old) for storage, bits, old in watched]
    return map_tensors(page_out, result), edits


def _acquire(uses: dict[Storage, _Use]) -> dict[Storage, _core.Lease]:
    by_engine: dict[_core.Engine, list[Storage]] = {}
    for storage in uses:
        by_engine.setdefault(storage.runtime.engine, []).append(storage)
    leases: dict[Storage, _core.Lease] = {}
    for engine, storages in by_engine.items():
        accesses = [(s.stored, uses[s].mode, uses[s].ranges) for s in storages]
        leases.update(zip(storages, engine.acquire(accesses), strict=True))
    return leases


def _written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[PagedTensor]:
    found: list[torch.Tensor] = []
    for position, name in _written_arguments(op):
        map_tensors(found.append, args[position] if position < len(args) else kwargs.get(name))
    if op is aten.native_batch_norm.default and args[5]:  # its schema hides these writes
        found += args[3:5]
    return [tensor for tensor in found if isinstance(tensor, PagedTensor)]


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = list(enumerate(op._schema.arguments))
    declared = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    if not declared and op.namespace == "c10d":  # collectives do not declare what they write
        return [(i, argument.name) for i, argument in arguments]
    return declared
