"""Products with a tiled weight, and lookups in one, a tile at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from overspill.core.paging.storage import Block, Mode, Storage, memory_of, takes_leases
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View

Tensor = torch.Tensor
_TILES_AHEAD = 2


def is_tiled(tensor: Any) -> bool:
    return isinstance(tensor, PagedTensor) and storage_of(tensor).is_tiled


def take_turn(storage: Storage) -> None:
    """A micro-batch waits at every tile, used or not, so that none overtakes another."""
    if (step := storage.runtime.job.step) is not None:
        step.before_use([storage])


def product(left: Any, right: Any, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for matrices of which one is tiled."""
    bias = None if bias is None else _plain(bias).expand(len(left), right.shape[1])
    if is_tiled(right):
        return _multiply(_plain(left), storage_of(right), View.of(right), [len(left)], bias)
    view = View.of(left)
    view = view._replace(shape=view.shape[::-1], strides=view.strides[::-1])
    bias = None if bias is None else bias.t()
    result = _multiply(_plain(right).t(), storage_of(left), view, [right.shape[1]], bias)
    return result.t().contiguous()


def grouped_product(inputs: Tensor, weights: PagedTensor, ends: Tensor) -> Tensor:
    """Each matrix of `weights` takes the rows of `inputs` up to its end. One with none is not read,
    which is worth a wait for a GPU."""
    return _multiply(_plain(inputs), storage_of(weights), View.of(weights), ends.tolist(), None)


def _multiply(
    inputs: Tensor, storage: Storage, view: View, ends: list[int], bias: Tensor | None
) -> Tensor:
    if len(view.shape) == 2:
        view = view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    blocks = list(storage.split(view))
    is_sum = any(each.view.shape[1] != view.shape[1] for each in blocks)
    dtype = torch.promote_types(inputs.dtype, torch.float32) if is_sum else inputs.dtype
    result = inputs.new_empty(len(inputs), view.shape[2], dtype=dtype)
    result[0 if is_sum else ends[-1] :].zero_()

    def add(block: Block, values: Tensor) -> None:
        matrices, inner, columns = block.index
        for rows, matrix in zip(groups[matrices], values, strict=True):
            if is_sum:
                result[rows, columns].add_(torch.mm(inputs[rows, inner], matrix))
            elif bias is None:
                result[rows, columns] = torch.mm(inputs[rows], matrix)
            else:
                result[rows, columns] = torch.addmm(bias[rows, columns], inputs[rows], matrix)

    def is_used(block: Block) -> bool:
        return any(rows.start < rows.stop for rows in groups[block.index[0]])

    with _reading_ahead([each for each in blocks if is_used(each)], len(blocks)) as advance:
        for block in blocks:
            take_turn(block.tile)
            if is_used(block):
                advance()
                _use(block, add)
    return (result.add_(bias) if is_sum and bias is not None else result).to(inputs.dtype)


@contextlib.contextmanager
def _reading_ahead(used: list[Block], count: int) -> Iterator[Callable[[], None]]:
    """The last step's experts are no guide to this one's, but here the next are known. Yields what
    to call before each. Micro-batches that take turns need the order of use, for their hold."""
    runtime = used[0].tile.runtime if used else None
    step = runtime and runtime.job.step
    if runtime is None or len(used) == count or runtime.cache or (step and step.joins_passes):
        yield lambda: None
        return
    holders = [each for block in used for each in block.tile.holders() if each.origin is None]
    places = itertools.count()

    def advance() -> None:
        for holder in holders[(at := next(places)) : at + 1 + _TILES_AHEAD]:
            runtime.engine.prefetch(holder.stored)

    try:
        for holder in holders:
            holder.is_unforeseen = True
        yield advance
    finally:
        for holder in holders:
            holder.is_unforeseen = False


@takes_leases
def _use(block: Block, function: Callable[[Block, Tensor], None]) -> None:
    _, tile, view = block
    if tile.origin is not None:
        function(block, tile.origin.evaluate(view))
    elif tile.factor != 1:
        function(block, tile.read(view))
    else:
        function(block, view.over(memory_of(tile.lease(Mode.READ, view))))


def rows_of(table: PagedTensor, rows: Tensor, look_up: Callable[..., Tensor]) -> Tensor:
    """`table[rows]`, for rows within the table. `look_up(part, rows)` does it for a part."""
    flat = rows.reshape(-1).long()
    result = torch.empty(len(flat), *table.shape[1:], dtype=table.dtype, device=table.device)
    for (span, *rest), tile, view in storage_of(table).split(View.of(table)):
        take_turn(tile)
        part, target = PagedTensor.over(tile, view), result[(slice(None), *rest)]
        is_here = (flat >= span.start) & (flat < span.stop)
        if not flat.is_cpu:  # a selection would hold up the host
            found = look_up(part, (flat - span.start).clamp_(0, len(part) - 1))
            target.copy_(found.where(is_here.view(-1, *[1] * len(rest)), target))
        elif is_here.any():
            target[is_here] = look_up(part, flat[is_here] - span.start)
    return result.view(*rows.shape, *table.shape[1:])


def _plain(tensor: Tensor) -> Tensor:
    return tensor.to_plain() if isinstance(tensor, PagedTensor) else tensor
