"""8-bit optimizer state in PyTorch's operators, for a GPU and for changes of format.

src/optim/formats/eight_bit-inl.h has the host's form, and gives the reasons.
"""

from __future__ import annotations

import math

import torch

from overspill import _native
from overspill.core.cache import halves

FIRST, SECOND = map(_native.find_format, ("first_moment_8bit", "second_moment_8bit"))
SHORT_MASTER = _native.find_format("bf16_short_master")
BLOCK_ELEMENTS, BLOCK_BYTES = FIRST.block_elements, FIRST.block_bytes
MOST_UNCODED_ELEMENTS = 16384  # a smaller tensor would save next to nothing
_SCALE_BYTES = BLOCK_BYTES - BLOCK_ELEMENTS
_HASH_FACTOR, _STEP_FACTOR = 0x9E3779B1 - (1 << 32), 0x6A09E667


def decoded(blocks: torch.Tensor, format: _native.Format, count: int) -> torch.Tensor:
    """The first `count` values of whole blocks, which are flat bytes."""
    rows = blocks.view(-1, BLOCK_BYTES)
    codes = rows[:, _SCALE_BYTES:].view(torch.int8 if format is FIRST else torch.uint8)
    roots = codes * rows.view(torch.float32)[:, :1]
    return roots.abs().mul_(roots).mul_(roots.square_()).view(-1)[:count]


def encode_into(
    values: torch.Tensor, blocks: torch.Tensor, format: _native.Format, step: int
) -> None:
    if lacking := -len(values) % BLOCK_ELEMENTS:
        values = torch.nn.functional.pad(values, (0, lacking))
    values, rows = values.view(-1, BLOCK_ELEMENTS), blocks.view(-1, BLOCK_BYTES)
    roots = values.abs().nan_to_num_(0).clamp_(max=2.0**126).sqrt_().sqrt_()
    most = 127 if format is FIRST else 255
    scales = roots.amax(1, keepdim=True) / most
    rows.view(torch.float32)[:, :1] = scales
    roots.mul_(scales.reciprocal().nan_to_num_(posinf=0)).mul_(256)
    levels = roots.int().add_(_noise_of(values, step)).bitwise_right_shift_(8).clamp_(max=most)
    if format is FIRST:
        rows[:, _SCALE_BYTES:].view(torch.int8).copy_(levels.where(~values.signbit(), -levels))
    else:
        rows[:, _SCALE_BYTES:] = levels.clamp_(min=1).mul_(values > 0)


def widened(short: torch.Tensor) -> torch.Tensor:
    """The usual remainder of a bf16 weight, from a short one."""
    return short.to(torch.int16) << 8


def shortened(remainder: torch.Tensor) -> torch.Tensor:
    """The nearest short remainder beside the same weight."""
    return ((remainder.int() + 0x80) >> 8).clamp_(max=127).to(torch.int8)


def split_short_into(
    master: torch.Tensor, weight: torch.Tensor, short: torch.Tensor, step: int
) -> None:
    """As `halves.split_into`, for a short remainder."""
    noise = _noise_of(master, step)
    master.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32).add_(noise).bitwise_and_(
        -256
    )
    halves.split_into(master, weight, low := torch.empty_like(short, dtype=torch.int16))
    short.copy_(low >> 8)


def _noise_of(values: torch.Tensor, step: int) -> torch.Tensor:
    offset = (step * _STEP_FACTOR + (1 << 31)) % (1 << 32) - (1 << 31)
    mixed = (values.view(torch.int32) * _HASH_FACTOR).add_(offset)
    return mixed.bitwise_right_shift_(24).bitwise_and_(255)
