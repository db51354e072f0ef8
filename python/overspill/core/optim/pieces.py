"""This rank's part of a weight, its gradient and its state, read and written a piece at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from overspill.core.cache import halves
from overspill.core.optim.masters import REMAINDER_DTYPES
from overspill.core.paging import PagedTensor, Storage, View, storage_of
from overspill.core.paging.storage import Mode, memory_of, moment_dtype, takes_leases

# These fix the order of the sums, so the budget changes no bit.
_HOST_ELEMENTS, _GPU_ELEMENTS = 1 << 19, 1 << 24


class _Array:
    """The elements of a storage from `first` on, which `store` has as `stored`."""

    def __init__(self, storage: Storage, dtype: torch.dtype, first: int) -> None:
        self.storage, self._dtype, self._first = storage, dtype, first

    @takes_leases
    def read(self, part: slice) -> torch.Tensor:
        view = self._view(part)
        values = view.packed().allocate(self.storage.device)
        for index, tile, own in self.storage.split(view):
            values[index] = own.over(memory_of(self._lease(tile, Mode.READ, own)))
        return values

    @takes_leases
    def write(self, part: slice, values: torch.Tensor) -> None:
        for index, tile, own in self.storage.split(self._view(part)):
            lease = self._lease(tile, Mode.OVERWRITE, own)
            own.over(memory_of(lease)).copy_(values[index])
            lease.commit()
            del lease

    def _lease(self, tile: Storage, mode: Mode, view: View) -> Any:
        return tile.store.acquire([(tile.stored, mode, [view.byte_range])])[0]

    def begin_writes(self) -> None: ...
    def finish(self) -> None: ...

    def _view(self, part: slice) -> View:
        return View.flat(self._dtype, part.stop - part.start, part.start - self._first)


class _Shard(_Array):
    """Goes past the device cache, which would gather the whole tensor."""

    def __init__(self, storage: Storage, dtype: torch.dtype, first: int) -> None:
        super().__init__(storage, dtype, first)
        self._shard = storage.in_engine()

    def _lease(self, tile: Storage, mode: Mode, view: View) -> Any:
        return tile.runtime.engine.acquire([(self._shard, mode, [view.byte_range])])[0]

    def begin_writes(self) -> None:
        """A rank whose shard is empty writes nothing, but its copy of the whole is stale too."""
        tensor = self.storage.stored
        tensor.cache.forget_shard(tensor.shard_id)
        tensor.cache.note_change(tensor)


class _Copy(_Array):
    """For a weight that is not stored row by row, or not alone, or on ranks has tiles. Each rank
    updates all of it."""

    def __init__(self, storage: Storage, dtype: torch.dtype, layout: View) -> None:
        super().__init__(storage, dtype, 0)
        self._layout, self._is_written = layout.packed(dtype), False
        stored = super().read(slice(0, layout.numel))
        self._values = self._layout.over(stored.untyped_storage()).reshape(-1)

    def read(self, part: slice) -> torch.Tensor:
        return self._values[part].clone()

    def write(self, part: slice, values: torch.Tensor) -> None:
        self._values[part], self._is_written = values, True

    def finish(self) -> None:
        if self._is_written:
            self.storage.fill(self._layout, self._values.view(self._layout.shape))


@takes_leases
def _place_together(storages: list[Storage]) -> None:
    """One by one, they could take each other's room in a window that just fits them."""
    storages[0].store.acquire([(x.stored, Mode.READ, [x.whole.byte_range]) for x in storages])


class Pieces:
    """A piece is a slice of the elements in row-major order. Its values are in fp32 or wider."""

    def __init__(
        self, weight: PagedTensor, gradient: Storage, moments: dict[str, PagedTensor]
    ) -> None:
        storage = storage_of(weight)
        self.shape, self.count, self.device = weight.shape, weight.numel(), storage.device
        self.dtype, self._weight_dtype = moment_dtype(weight.dtype), weight.dtype
        self._runtime, self._factor = storage.runtime, gradient.factor
        self.is_sharded = bool(storage.shard_id) and weight.is_contiguous() and not storage.is_tiled
        self._may_hold = self._runtime.cache is None and not storage.is_tiled
        self._begin, self._end = 0, self.count
        array: Any = functools.partial(_Array, first=0)
        if self.is_sharded:
            own = storage.stored.shard_range(self._runtime.group.rank)
            self._begin, self._end = (each // weight.itemsize for each in own)
            array = functools.partial(_Shard, first=self._begin)
        elif not weight.is_contiguous() or self._runtime.group.size > 1:
            array = functools.partial(_Copy, layout=View.of(weight))
        self._gradient, self._weight = array(gradient, gradient.dtype), array(storage, weight.dtype)
        self._state = {name: array(storage_of(x), x.dtype) for name, x in moments.items()}
        low = storage.remainder
        self._remainder = array(low, REMAINDER_DTYPES[weight.dtype]) if low else None
        self._outputs = list(filter(None, [self._weight, self._remainder, *self._state.values()]))
        for each in self._outputs:
            each.begin_writes()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For several passes: read-ahead then sees one use of each array, and evicts none."""
        storages = [each.storage for each in (self._gradient, *self._outputs)]
        if not self._may_hold or sum(x.size_bytes for x in storages) > self._runtime.window_bytes():
            yield
            return
        self._runtime.engine.begin_hold()
        try:
            _place_together(storages)
            yield
        finally:
            self._runtime.engine.end_hold()

    def parts(self, row: int = 1) -> Iterator[slice]:
        """Each is whole rows of that length, except where the shard begins or ends in a row."""
        most = _HOST_ELEMENTS if self.device.type == "cpu" else _GPU_ELEMENTS
        size = max(1, most // row) * row
        for begin in range(self._begin // size * size, self._end, size):
            if (
                part := slice(max(begin, self._begin), min(begin + size, self._end))
            ).stop > part.start:
                yield part

    def gradient(self, part: slice) -> torch.Tensor:
        values = self._gradient.read(part).to(self.dtype)
        return values if self._factor == 1 else values.mul_(self._factor)

    def master(self, part: slice) -> torch.Tensor:
        high = self._weight.read(part)
        return halves.joined(high, self._remainder.read(part)) if self._remainder else high

    def set_master(self, part: slice, values: torch.Tensor) -> None:
        if self._remainder:
            kinds = (self._weight_dtype, REMAINDER_DTYPES[self._weight_dtype])
            high, low = (torch.empty_like(values, dtype=each) for each in kinds)
            halves.split_into(values, high, low)
            self._remainder.write(part, low)
            values = high
        self._weight.write(part, values)

    def moment(self, name: str, part: slice) -> torch.Tensor:
        return self._state[name].read(part)

    def set_moment(self, name: str, part: slice, values: torch.Tensor) -> None:
        self._state[name].write(part, values)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks that share the weight, all of which must call this."""
        if not self.is_sharded:
            return values
        ranks = self._runtime.job.exchange
        ranks.add_up(sums := values.to(ranks.device.torch_device))
        return sums.to(self.device)

    def finish(self) -> None:
        for array in self._outputs:
            array.finish()
