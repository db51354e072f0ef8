"""The fp32 master of a 16-bit weight, which is kept as the weight and a remainder."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from overspill.core.cache import codes
from overspill.core.paging import PagedTensor, View, storage_of

# A bf16 remainder is the low half of the master's bits; an fp16 one is the difference.
REMAINDER_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
PIECE_ELEMENTS = 1 << 18
_QUIET_NAN = 0x7FC00000


def join(weight: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    if weight.dtype is torch.float16:
        return weight.float() - (0 - remainder)  # a plain sum would turn -0 into +0
    remainder = as_type(remainder, torch.int16)
    return ((weight.view(torch.int16).int() << 16) + remainder).view(torch.float32)


def as_type(remainder: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Between the usual remainder of a bf16 weight and the short one of 8-bit state."""
    if remainder.dtype is dtype:
        return remainder
    return codes.shortened(remainder) if dtype is torch.int8 else codes.widened(remainder)


def fits(remainder: torch.dtype, weight: torch.dtype) -> bool:
    is_short = (remainder, weight) == (torch.int8, torch.bfloat16)
    return is_short or remainder is REMAINDER_DTYPES.get(weight)


def split(master: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and the remainder of a master, rounded as the native update rounds."""
    master = master.float()
    if dtype is torch.float16:
        weight = master.half()
        return weight, (master - weight.float()).masked_fill_(~weight.isfinite(), 0)
    bits = master.view(torch.int32).masked_fill(master.isnan(), _QUIET_NAN)
    return ((bits + 0x8000) >> 16).short().view(torch.bfloat16), bits.short()


def remainder_of(
    weight: torch.Tensor, *, create: bool = False, is_short: bool | None = None
) -> PagedTensor | None:
    """The weight's remainder, as a view in the weight's shape. None stands for zeros."""
    if not isinstance(weight, PagedTensor) or weight.dtype not in REMAINDER_DTYPES:
        return None
    storage = storage_of(weight)
    storage.for_reading()
    if weight.dtype is not storage.dtype:
        return None
    if create:
        storage.ensure_remainder(is_short and storage.is_filled_by(View.of(weight)))
    if storage.remainder is None:
        return None
    is_short = storage.remainder.dtype is torch.int8
    view = View.of(weight)._replace(
        dtype=torch.int8 if is_short else REMAINDER_DTYPES[weight.dtype]
    )
    return PagedTensor.over(storage.remainder, view)


def read(weight: torch.Tensor) -> torch.Tensor:
    """An ordinary copy of the master, in fp32 unless the weight is wider."""
    values, remainder = weight.detach().clone(), remainder_of(weight)
    if remainder is None:
        return values.to(torch.promote_types(values.dtype, torch.float32))
    return join(values, remainder.clone())


def write(weight: torch.Tensor, master: torch.Tensor) -> None:
    """Sets the weight to the rounded master, and its remainder too if it can have one."""
    if not isinstance(weight, PagedTensor) or weight.dtype not in REMAINDER_DTYPES:
        weight.detach().copy_(master)
        return
    rounded, rest = split(master.detach().clone(), weight.dtype)
    weight.detach().copy_(rounded)
    if (remainder := remainder_of(weight, create=True)) is not None:
        remainder.copy_(as_type(rest, remainder.dtype))


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Matching views of tensors of one shape, small if the layout allows, and where they begin."""
    if not all(tensor.is_contiguous() for tensor in tensors):
        yield 0, [tensor.detach() for tensor in tensors]
        return
    flat = [tensor.detach().view(-1) for tensor in tensors]
    for begin in range(0, flat[0].numel(), PIECE_ELEMENTS):
        yield begin, [tensor[begin : begin + PIECE_ELEMENTS] for tensor in flat]


def adopt(weight: torch.Tensor, rounded: torch.Tensor, remainder: torch.Tensor) -> None:
    """Takes the remainder for those elements of the weight that still equal `rounded`."""
    own = remainder_of(weight, create=True)
    if own is None or rounded.dtype != weight.dtype or not fits(remainder.dtype, weight.dtype):
        return
    for _, (target, *sources) in pieces(own, weight, rounded, remainder):
        current, high, low = (source.clone().to(own.device) for source in sources)
        # A pair that was not made together can stand for any number, NaN included.
        genuine = split(join(high, low), high.dtype)[0].view(torch.int16) == high.view(torch.int16)
        is_kept = genuine & (current.view(torch.int16) == high.view(torch.int16))
        target.copy_(as_type(low.masked_fill_(~is_kept, 0), own.dtype))
