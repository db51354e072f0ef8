"""fp32 numbers that are kept as a 16-bit number and a remainder, as optimizer.h defines them.

These forms suit a GPU: they make few passes over memory.
"""

from __future__ import annotations

import math

import torch


def joined(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    """A new tensor. `low` is int16 beside bf16, and fp32 beside fp16."""
    wide = high.float()
    if high.dtype is torch.float16:
        return wide.sub_(0 - low)  # a plain sum would turn -0 into +0
    wide.view(torch.int32).add_(low)
    return wide


def split_into(wide: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> None:
    """The reverse, for flat tensors. It may change `wide`."""
    if high.dtype is torch.float16:
        high.copy_(wide)
        torch.sub(wide, high, out=low).masked_fill_(~high.isfinite(), 0)
        return
    # Rounding would carry the GPU's own NaN, which has all bits set, over into a zero.
    halves = wide.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int16)
    low.copy_(halves[0::2])
    torch.sub(halves[1::2], low >> 15, out=high.view(torch.int16))
