"""Decodes a quantized tile, whose bytes are its scales and then its codes, on its own device."""

from __future__ import annotations

import functools
import math

import torch

from overspill import _native
from overspill.core.paging.storage import native_type
from overspill.core.paging.view import View
from overspill.core.torch_internals import tensor_count

Tensor = torch.Tensor
Shape = tuple[int, int]
MXFP4_BLOCK = 32
_E2M1 = [sign * each for sign in (1, -1) for each in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_COLUMNS_UNIT = 16  # kDecodedColumnsUnit in decode.h
_EXPONENT_BIAS = 127
_LEAST_REUSED_BYTES = 2 << 20
_spare: dict[torch.device, torch.UntypedStorage] = {}


def fp8(
    shape: Shape, block: Shape, scale_dtype: torch.dtype, dtype: torch.dtype, packed: Tensor
) -> Tensor:
    scales, codes = packed.split([len(packed) - math.prod(shape), math.prod(shape)])
    scales = _wide(scales.view(scale_dtype)).view(math.ceil(shape[0] / block[0]), -1)
    return decode(codes, _table("e4m3", packed.device), scales, shape, block, dtype)


def mxfp4_transposed(shape: Shape, dtype: torch.dtype, packed: Tensor) -> Tensor:
    """gpt-oss stores its experts' rows as its model's columns."""
    scales, codes = packed.split([math.prod(shape) // MXFP4_BLOCK, math.prod(shape) // 2])
    table, scales = _table("e2m1", packed.device), _wide(scales).view(shape[0], -1)
    return decode(codes, table, scales, shape, (1, MXFP4_BLOCK), dtype).t().contiguous()


def decode(
    codes: Tensor,
    table: Tensor,
    scales: Tensor,
    shape: Shape,
    block: Shape,
    dtype: torch.dtype,
    *,
    high_first: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`table[code] * scale` in fp32, rounded to `dtype`. A table of 16 means two codes a byte.
    `scales` has a row for each row of blocks."""
    out = new_values(shape, dtype, codes.device) if out is None else out
    is_regular = block[1] % _COLUMNS_UNIT == 0 or block[1] >= shape[1]
    if codes.is_cpu and dtype.itemsize <= 4 and is_regular:
        arrays = (codes, table, scales, out)
        codes, table, scales, memory = (x.contiguous().view(-1).view(torch.uint8) for x in arrays)
        kind = native_type(dtype)
        _native.decode_blocks(codes, table, scales, memory, kind, shape, block, high_first)
        return out
    if len(table) == 16:
        low, high = table.repeat(16), table.repeat_interleave(16)
        table = torch.stack((high, low) if high_first else (low, high), 1)
    values = table.index_select(0, codes.view(-1).int()).view(shape)
    if shape[0] % block[0] == 0 and shape[1] % block[1] == 0:
        values.view(len(scales), block[0], -1, block[1]).mul_(scales[:, None, :, None])
    else:
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        values.mul_(scales[: shape[0], : shape[1]])
    return out.copy_(values)


def new_values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, the last tile's memory if that is free. Faulting new memory in would cost more
    than the decoding."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size_bytes < _LEAST_REUSED_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _spare.pop(device, None)
    if memory is None or memory.nbytes() < size_bytes or tensor_count(memory):
        memory = torch.UntypedStorage(size_bytes, device=device)
    values, _spare[device] = View(dtype, shape, ()).row_major().over(memory), memory
    return values


def _wide(scales: Tensor) -> Tensor:
    """A byte is a power of two."""
    if scales.itemsize > 1:
        return scales.float()
    return (scales.view(torch.uint8).float() - _EXPONENT_BIAS).exp2()


@functools.cache
def _table(name: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        if name == "e2m1":
            return torch.tensor(_E2M1, dtype=torch.float32, device=device)
        codes = torch.arange(256, dtype=torch.uint8, device="cpu")
        return codes.view(torch.float8_e4m3fn).float().to(device)
