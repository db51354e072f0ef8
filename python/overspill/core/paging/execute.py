"""Runs any operator on paged tensors: pages them in together, calls it, and lets them go."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from overspill import _native
from overspill.core.cache.gpu_cache import GpuCache
from overspill.core.cache.protocols import Lease
from overspill.core.paging import links, tiled_operators
from overspill.core.paging.addresses import end_old_device_copies
from overspill.core.paging.operands import OVERWRITING, map_tensors, tensors_in, written_tensors
from overspill.core.paging.storage import Storage, memory_of, takes_leases
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.tiled_products import is_tiled
from overspill.core.paging.tiles import TiledStorage
from overspill.core.paging.view import View
from overspill.core.ranks.job import current_job
from overspill.core.ranks.watch import run_to_its_end
from overspill.core.torch_internals import are_aliases, kernel_of, schema_of

aten = torch.ops.aten
Mode = _native.AccessMode
ByteRanges = list[tuple[int, int]]


@dataclass
class _Use:
    """All that one call does with one storage."""

    mode: _native.AccessMode = Mode.READ
    ranges: ByteRanges = field(default_factory=list)
    written: list[View] = field(default_factory=list)


def execute(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], first_ranges: ByteRanges | None = None
) -> Any:
    """`first_ranges` says that the operator reads only those bytes of its first argument."""
    if TiledStorage.is_any_made and any(map(is_tiled, tensors_in(args, kwargs))):
        return tiled_operators.run(execute, op, args, kwargs)
    if (step := current_job().step) is not None:
        operands = tensors_in(args, kwargs)
        step.before_use([storage_of(each) for each in operands if isinstance(each, PagedTensor)])
    end_old_device_copies()
    uses: dict[Storage, _Use] = {}
    for tensor in written_tensors(op, args, kwargs):
        storage = storage_of(tensor)
        storage.for_writing()
        uses.setdefault(storage, _Use(Mode.MODIFY)).written.append(View.of(tensor))

    def plan(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, PagedTensor):
            return tensor
        storage, view = storage_of(tensor), View.of(tensor)
        if storage.origin is not None:
            return storage.origin.evaluate(view)
        storage.for_reading()
        if storage.factor != 1:
            return storage.read(view)
        narrowed = first_ranges if args and tensor is args[0] else None
        uses.setdefault(storage, _Use()).ranges += (
            [view.byte_range] if narrowed is None else narrowed
        )
        return tensor

    planned_args = map_tensors(plan, args)
    planned_kwargs = {name: map_tensors(plan, value) for name, value in kwargs.items()}
    overwrites = op.overloadpacket in OVERWRITING
    for use in uses.values():
        if overwrites and use.written and len(use.ranges) == 1 and use.written[0].dense:
            use.mode = Mode.OVERWRITE

    if any(storage.store is not storage.runtime.store for storage in uses):
        planned_args = _blocking(op, planned_args, planned_kwargs)

    call = _Call(op, uses)
    try:
        result = call.run(planned_args, planned_kwargs)
        for storage, view, changed in call.edits:
            storage.clear_remainder(view, changed)
    except BaseException as error:
        # An overwrite that is refused writes nothing. Otherwise there is no telling what was
        # written, and a new weight with an old remainder would make a wrong master.
        if not (overwrites and isinstance(error, Exception)):
            for storage in call.written:
                storage.remainder = None
        raise
    for storage in call.written:
        links.give_out(storage)
    return result


def _blocking(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Turns `non_blocking` off: a copy between a pinned frame and a GPU must end in the lease."""
    kwargs.pop("non_blocking", None)
    pairs = zip(schema_of(op).arguments, args, strict=False)
    return tuple(False if argument.name == "non_blocking" else arg for argument, arg in pairs)


@takes_leases
def execute_reading(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A shorter way for the commonest operators: those that write nothing, return new tensors, and
    take their tensors as plain positional arguments."""
    paged = [(i, arg, View.of(arg)) for i, arg in enumerate(args) if isinstance(arg, PagedTensor)]
    storages = [storage_of(arg) for _, arg, _ in paged]
    if TiledStorage.is_any_made and any(each.is_tiled for each in storages):
        return execute(op, args, kwargs)
    if (step := storages[0].runtime.job.step) is not None:
        step.before_use(storages)
    end_old_device_copies()
    store = storages[0].store
    if len(set(storages)) < len(storages) or not all(
        storage.is_settled and storage.store is store for storage in storages
    ):
        return execute(op, args, kwargs)
    real_args = list(args)
    if isinstance(store, GpuCache):
        store.poll()
        with store.lock:
            if all(buffers := [store.direct(each.stored) for each in storages]):
                for (position, _, view), buffer in zip(paged, filter(None, buffers), strict=True):
                    real_args[position] = view.over(buffer.memory)
                return kernel_of(op)(*real_args, **kwargs)
    leases = store.acquire(
        [(storage_of(arg).stored, Mode.READ, [view.byte_range]) for _, arg, view in paged]
    )
    for (position, _, view), lease in zip(paged, leases, strict=True):
        real_args[position] = view.over(memory_of(lease))
    return kernel_of(op)(*real_args, **kwargs)


class _Call:
    def __init__(self, op: Any, uses: dict[Storage, _Use]) -> None:
        self.written: list[Storage] = []  # set just before the operator starts
        # The elements of 16-bit weights that the operator wrote: a view, and perhaps a mask.
        self.edits: list[tuple[Storage, View, torch.Tensor | None]] = []
        self._op = op
        self._uses = uses
        self._leases: dict[Storage, Lease] = {}
        self._memory: dict[Storage, torch.UntypedStorage] = {}
        self._paged_in: list[tuple[torch.Tensor, PagedTensor]] = []

    @takes_leases
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self._acquire()
            watched = self._watch_writes()
            result = self._invoke(args, kwargs)
            for storage, bits, old in watched:
                self.edits.append((storage, bits, bits.over(self._memory[storage]) != old))
            return map_tensors(self._page_out, result)
        finally:
            self._leases, self._memory, self._paged_in = {}, {}, []

    def _acquire(self) -> None:
        by_store: dict[Any, list[Storage]] = {}
        for storage in self._uses:
            by_store.setdefault(storage.store, []).append(storage)
        for store, storages in by_store.items():
            accesses = [(s.stored, self._uses[s].mode, self._uses[s].ranges) for s in storages]
            for storage, lease in zip(storages, store.acquire(accesses), strict=True):
                self._leases[storage], self._memory[storage] = lease, memory_of(lease)

    def _watch_writes(self) -> list[tuple[Storage, View, torch.Tensor]]:
        """Only the values tell which elements a masked or indexed write has reached."""
        watched = []
        for storage, use in self._uses.items():
            for view in use.written if storage.remainder is not None else ():
                # A collective may still be running when it returns, so it cannot be watched.
                all_of_it = self._op.overloadpacket in OVERWRITING or self._op.namespace == "c10d"
                if all_of_it and view.dtype.itemsize == storage.dtype.itemsize:
                    self.edits.append((storage, view, None))
                else:
                    begin, end = view.byte_range
                    bits = View.flat(torch.int16, (end + 1) // 2 - begin // 2, begin // 2)
                    watched.append((storage, bits, bits.over(self._memory[storage]).clone()))
        return watched

    def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real_kwargs = {name: map_tensors(self._page_in, value) for name, value in kwargs.items()}
        real_args = map_tensors(self._page_in, args)
        steps = [functools.partial(kernel_of(self._op), *real_args, **real_kwargs)]
        self.written = [storage for storage, use in self._uses.items() if use.written]
        if self._op.namespace == "c10d" and any(each.runtime.cache for each in self.written):
            # The device cache copies at the commit, so the collective must have ended by then.
            steps[0] = functools.partial(run_to_its_end, steps[0])
        steps += [functools.partial(self._leases[storage].commit) for storage in self.written]
        # No Python runs between the steps, so a Ctrl-C cannot part a write from its commit.
        result, *_ = map(functools.partial.__call__, steps)
        return result

    def _page_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, PagedTensor):
            return tensor
        real = View.of(tensor).over(self._memory[storage_of(tensor)])
        self._paged_in.append((real, tensor))
        return real

    def _page_out(self, tensor: torch.Tensor) -> torch.Tensor:
        for real, paged in self._paged_in:
            if tensor is real:
                if real.shape != paged.shape:
                    raise _native.Error(
                        f"{self._op} cannot resize a paged tensor. Set its `.data`."
                    )
                return paged
            if are_aliases(tensor, real):
                return PagedTensor.over(storage_of(paged), View.of(tensor))
        return tensor
