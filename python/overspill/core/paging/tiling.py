"""Where a large tensor is cut into tiles. Only its shape and type decide, and never the budget."""

from __future__ import annotations

import math
from collections.abc import Sequence

LARGE_BYTES = 256 << 20  # a larger tensor has tiles
HOST_TILE_BYTES, GPU_TILE_BYTES = 32 << 20, 128 << 20  # a GPU wants few, large kernels
_BLOCK_ELEMENTS = 256  # of 8-bit state, which no tile may cut
_EXPERTS_IN_TILE = 32  # an expert of this share of a tile, or more, pages by itself


def tile_bytes(on_gpu: bool) -> int:
    return GPU_TILE_BYTES if on_gpu else HOST_TILE_BYTES


def tile_counts(shape: Sequence[int], itemsize: int, on_gpu: bool) -> list[int]:
    """The elements of each tile of a row-major tensor: whole rows, within one matrix of a stack."""
    count, most = math.prod(shape), tile_bytes(on_gpu) // itemsize
    if count * itemsize <= LARGE_BYTES:
        return [count]
    matrix = math.prod(shape[-2:])
    if len(shape) > 2 and matrix * _EXPERTS_IN_TILE >= most:
        return _even_parts(matrix, shape[-1], most) * (count // matrix)
    return _even_parts(count, matrix if len(shape) > 2 else shape[-1], most)


def _even_parts(count: int, row: int, most: int) -> list[int]:
    units = (math.lcm(row, _BLOCK_ELEMENTS), row, _BLOCK_ELEMENTS)
    unit = next(each for each in units if each <= most)
    parts = math.ceil(count / (most // unit * unit))
    size = math.ceil(count / (parts * unit)) * unit
    return [min(size, count - begin) for begin in range(0, count, size)]
