"""A storage that is a row of smaller ones, its *tiles*, each of which pages by itself."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from overspill import _native
from overspill.core.paging import tiling
from overspill.core.paging.storage import Block, Mode, Storage
from overspill.core.paging.view import Index, View
from overspill.core.store import Runtime


def counts_for(runtime: Runtime, view: View) -> list[int]:
    """The elements of each tile of a weight with this dense layout."""
    order = sorted(range(len(view.shape)), key=lambda dim: -view.strides[dim])
    shape = [view.shape[dim] for dim in order]
    return tiling.tile_counts(shape, view.dtype.itemsize, not runtime.device.is_host)


def new_weight(runtime: Runtime, view: View, device: torch.device | None = None) -> Storage:
    """Zeros for a weight with this dense layout."""
    counts = counts_for(runtime, view)
    return joined([Storage.weight(runtime, view.dtype, count, device) for count in counts])


def joined(tiles: list[Storage]) -> Storage:
    return tiles[0] if len(tiles) == 1 and tiles[0].origin is None else TiledStorage(tiles)


def _of_all_tiles(name: str, combine: Callable[[Iterable[Any]], Any]) -> Any:
    def assign(storage: TiledStorage, value: Any) -> None:
        for tile in storage.tiles:
            setattr(tile, name, value)

    return property(lambda self: combine(getattr(each, name) for each in self.tiles), assign)


class TiledStorage(Storage):
    """Its gradient, master and optimizer state have the same tiles. Each tile keeps its own share
    of those, and all have one factor. Links, addresses and refusals belong to the whole."""

    is_tiled = True
    is_any_made = False  # until then, no operator need look for tiles
    factor = _of_all_tiles("factor", next)  # type: ignore[arg-type]
    parts = _of_all_tiles("parts", max)

    def __init__(self, tiles: list[Storage]) -> None:
        first = tiles[0]
        self._tiles: list[Storage] = []  # so that the base's defaults reach no tile
        super().__init__(first.runtime, first.dtype, sum(x.count for x in tiles), first.device)
        self._tiles, self.role, self.format = tiles, first.role, first.format
        self._starts = list(itertools.accumulate((x.size_bytes for x in tiles), initial=0))
        self.changes = 0  # counts calls of before_change
        TiledStorage.is_any_made = True

    @property
    def tiles(self) -> list[Storage]:
        return self._tiles

    @property
    def remainder(self) -> Storage | None:
        if (found := next(filter(None, (x.remainder for x in self.tiles)), None)) is None:
            return None
        self.ensure_remainder(is_short=found.dtype is torch.int8)
        return TiledStorage([x.remainder for x in self.tiles if x.remainder])

    @remainder.setter
    def remainder(self, nothing: Storage | None) -> None:
        assert nothing is None
        for tile in self.tiles:
            tile.remainder = nothing

    @property
    def carry(self) -> Storage | None:
        return self.ensure_carry() if any(tile.carry for tile in self.tiles) else None

    @carry.setter
    def carry(self, nothing: Storage | None) -> None:
        assert nothing is None
        for tile in self.tiles:
            tile.carry = nothing

    @property
    def shard_id(self) -> Any:
        """Those of all tiles, or None if any tile is local."""
        ids = tuple(each.shard_id for each in self.holders())
        return None if None in ids else ids

    @property
    def is_settled(self) -> bool:
        return False

    def split(self, view: View) -> Iterator[Block]:
        whole = tuple(slice(0, size) for size in view.shape)
        return self._split(view if view.numel else view._replace(offset=0), whole)

    def new_state(self, dtype: torch.dtype, count: int) -> Storage:
        if count != self.count:
            return super().new_state(dtype, count)
        return self._each(lambda tile: tile.new_state(dtype, tile.count))

    def new_gradient(self, dtype: torch.dtype, count: int) -> Storage:
        self.check()
        if count != self.count:
            return self.tiles[0].new_gradient(dtype, count)
        return self._each(lambda tile: tile.new_gradient(dtype, tile.count))

    def new_coded(self, format: _native.Format) -> Storage:
        return self._each(lambda tile: tile.new_coded(format))

    def let_stay_on_gpu(self) -> None:
        for tile in self.tiles:
            tile.let_stay_on_gpu()

    def ensure_remainder(self, is_short: bool | None = None) -> None:
        if is_short is None:
            is_short = any(x.remainder and x.remainder.dtype is torch.int8 for x in self.tiles)
        for tile in self.tiles:
            tile.ensure_remainder(is_short)

    def ensure_carry(self) -> Storage:
        return self._each(Storage.ensure_carry)

    def copy(
        self, runtime: Runtime, dtype: torch.dtype, device: torch.device | None = None
    ) -> Storage:
        self.check()
        return self._each(lambda tile: tile.copy(runtime, dtype, device))

    def lazy_copy(self, view: View, layout: View) -> Storage:
        if not (self.is_filled_by(view) and view.same_order(layout)):
            return super().lazy_copy(view, layout)
        self.check()
        return self._each(lambda x: x.lazy_copy(x.whole, View.flat(layout.dtype, x.count)))

    def moved(self, device: torch.device) -> Storage:
        self.for_reading()
        moved = self._each(lambda tile: tile.moved(device))
        moved.is_table, moved.fingerprint = self.is_table, self.fingerprint
        self.role, self.addresses, self.link = _native.Role.STATE, None, None
        return moved

    def stamp(self) -> tuple[int, int]:
        stored = self.for_reading()
        return stored[0].key, sum(each.generation for each in stored)

    def read(self, view: View) -> torch.Tensor:
        self.check()
        return self.read_into(view.packed().allocate(self.device), view)

    def read_into(self, result: torch.Tensor, view: View) -> torch.Tensor:
        if self.refusal:
            raise _native.CheckpointError(self.refusal)
        for index, tile, part in self.split(view):
            tile.read_into(result[index], part)
        return result

    def lease(self, mode: Mode, view: View | None = None) -> Any:
        raise AssertionError("only a tile can be leased")

    def fill(self, view: View, values: torch.Tensor) -> Storage:
        self.begin_write()
        values = values.detach().expand(view.shape)
        for index, tile, part in self.split(view):
            given = values[index]
            tile.fill(part, given.to_plain() if hasattr(given, "to_plain") else given)
        return self

    def fill_with(self, view: View, compute: Callable[..., Any]) -> Storage:
        compute(out=(values := view.packed().allocate(self.device)))
        return self.fill(view, values)

    def check(self) -> None:
        """Call before the tiles are used one by one."""
        if self.refusal:
            raise _native.CheckpointError(self.refusal)
        self.take_back()

    def begin_write(self) -> None:
        """Call before some of the tiles are written."""
        if self.factor == 1:
            self.before_change()
        else:
            self.for_writing()

    def for_reading(self) -> Any:
        """The store's tensors. A decoded tile stays packed, and gives the tensor of its codes."""
        self.check()
        return [each.for_reading() for each in self.holders()]

    def before_change(self) -> None:
        self.changes += 1
        super().before_change()
        for tile in (each for each in self.tiles if each._copies):
            tile.before_change()

    def for_writing(self) -> Any:
        self.before_change()
        return [tile.for_writing() for tile in self.tiles]

    def scale(self, factor: float) -> None:
        self.before_change()
        self.factor *= factor

    def zero_gradient(self) -> None:
        self.before_change()
        for tile in self.tiles:
            tile.zero_gradient()
        self.addresses = None

    def sum_of_squares(self) -> float:
        self.check()
        return sum(tile.sum_of_squares() for tile in self.tiles)

    def clear_remainder(self, view: View, where: torch.Tensor | None = None) -> None:
        for index, tile, part in self.split(view):
            tile.clear_remainder(part, None if where is None else where[index])

    def _each(self, make: Callable[[Storage], Storage]) -> Storage:
        return TiledStorage(list(map(make, self.tiles)))

    def _split(self, view: View, index: Index) -> Iterator[Block]:
        (begin, end), width = view.byte_range, view.dtype.itemsize
        number = bisect.bisect_right(self._starts, begin) - 1
        if end <= self._starts[number + 1] and self._starts[number] % width == 0:
            offset = view.offset - self._starts[number] // width
            yield Block(index, self.tiles[number], view._replace(offset=offset))
            return
        if view.numel == 1:
            raise _native.Error(f"This tensor cannot be viewed as {view.dtype}. Clone it first.")
        dim = max((i for i, n in enumerate(view.shape) if n > 1), key=view.strides.__getitem__)
        size, step = view.shape[dim], view.strides[dim] * width
        span, done = end - begin - (size - 1) * step, 0  # the span of one row
        while done < size:
            first = begin + done * step
            limit = self._starts[bisect.bisect_right(self._starts, first)]
            count = max(1, min((limit - first - span) // step + 1, size - done))
            rows = slice(index[dim].start + done, index[dim].start + done + count)
            narrowed = (*index[:dim], rows, *index[dim + 1 :])
            yield from self._split(view.narrow(dim, done, count), narrowed)
            done += count
