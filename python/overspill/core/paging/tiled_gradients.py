"""Makes the gradient of a tiled weight a tile at a time, so that it is never whole in memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from operator import attrgetter

import torch

from overspill.core.paging import links
from overspill.core.paging.dispatch import dispatch
from overspill.core.paging.leasing import new_gradient
from overspill.core.paging.storage import Storage
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.tiled_products import take_turn
from overspill.core.paging.view import Index, View

Tensor = torch.Tensor
Compute = Callable[[Index], Tensor | None]  # a part of the gradient; None for zeros


def zeros(weight: PagedTensor) -> PagedTensor:
    """A sum to which no part has been added."""
    total = new_gradient(weight, View.of(weight).row_major(weight.grad_dtype))
    storage_of(total).parts = 0
    return total


def make(weight: PagedTensor, dtype: torch.dtype, compute: Compute) -> PagedTensor:
    gradient = new_gradient(weight, View.of(weight).row_major(dtype))
    for tile, values in _tiles(weight, gradient, compute):
        tile.fill(tile.whole, values)
    return gradient


def add(weight: PagedTensor, total: PagedTensor, compute: Compute) -> None:
    """`total` is row-major, and has the weight's tiles."""
    storage_of(total).begin_write()
    for tile, values in _tiles(weight, total, compute):
        operands = (PagedTensor.over(tile, tile.whole), values.to(total.dtype))
        dispatch(torch.ops.aten.add_.Tensor, operands, {})
    links.give_out(storage_of(total))
    torch.autograd.graph.increment_version(total)


def _tiles(
    weight: PagedTensor, gradient: PagedTensor, compute: Compute
) -> Iterator[tuple[Storage, Tensor]]:
    """Each tile of the gradient that is not all zeros, and its values."""
    by_tile = itertools.groupby(storage_of(gradient).split(View.of(gradient)), attrgetter("tile"))
    for weights_tile, (tile, blocks) in zip(storage_of(weight).tiles, by_tile, strict=True):
        take_turn(weights_tile)
        parts = [(view, x) for index, _, view in blocks if (x := compute(index)) is not None]
        if len(parts) == 1 and parts[0][0].numel == tile.count:
            yield tile, parts.pop()[1].reshape(-1)
        elif parts:
            values = parts[0][1].new_zeros(tile.count)
            for view, part in parts:
                view._replace(dtype=part.dtype).over(values.untyped_storage()).copy_(part)
            yield tile, values


def of_product(left: Tensor, right: Tensor) -> Compute:
    return lambda index: torch.mm(left[index[0]], right[:, index[1]])


def of_grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Compute:
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))

    def compute(index: Index) -> Tensor | None:
        own, rows, columns = groups[index[0]], index[1], index[2]
        if own[0].start == own[-1].stop:
            return None
        parts = [torch.mm(left[rows, each], right[each, columns]) for each in own]
        return parts[0][None] if len(parts) == 1 else torch.stack(parts)

    return compute


def of_embedding(upstream: Tensor, rows: Tensor, padding: int, by_frequency: bool) -> Compute:
    """PyTorch's own operator does the sums. Rows of other tiles count as padding."""
    rows, upstream = rows.reshape(-1), upstream.reshape(rows.numel(), upstream.shape[-1])

    def compute(index: Index) -> Tensor | None:
        span, columns = index
        count = span.stop - span.start
        is_here = (rows >= span.start) & (rows < span.stop) & (rows != padding)
        if rows.is_cpu and not is_here.any():
            return None
        places = (rows - span.start).where(is_here, count)
        backward = torch.ops.aten.embedding_dense_backward
        return backward(upstream[:, columns], places, count + 1, count, by_frequency)[:count]

    return compute
