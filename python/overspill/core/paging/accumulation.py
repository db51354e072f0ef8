"""Sums the 16-bit gradients of a step's micro-batches with the precision of fp32.

`.grad` stays 16-bit, and is the rounded sum. What the rounding drops is kept in the gradient's
*carry*, as `AccumulationArrays` in optimizer.h defines it.
"""

from __future__ import annotations

from typing import Any

import torch

from overspill import _native
from overspill.core.cache import halves
from overspill.core.paging import links
from overspill.core.paging.addresses import end_old_device_copies
from overspill.core.paging.shared_gradients import is_plain
from overspill.core.paging.storage import Role, Storage, memory_of, native_type, takes_leases
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View
from overspill.core.torch_internals import is_in_backward

CARRIED_DTYPES = (torch.bfloat16, torch.float16)
# Up to this many parts are summed as in PyTorch, with no carry and no extra I/O, at the cost of one
# rounding, of at most 0.4%.
PLAIN_PARTS = 2
_PIECE_ELEMENTS = 1 << 24  # bounds a GPU's fp32 temporaries


def accumulate_in_store(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handles autograd's `gradient += part` with a carry."""
    is_autograds = op is torch.ops.aten.add_.Tensor and not kwargs and is_in_backward()
    if not is_autograds:
        return NotImplemented
    result = _add_with_a_carry(*args[:2])
    return _add_directly(*args[:2]) if result is NotImplemented else result


def _add_directly(gradient: Any, part: Any) -> Any:
    """For a gradient that is on the GPU already."""
    if not (isinstance(gradient, PagedTensor) and type(part) is torch.Tensor):
        return NotImplemented
    storage = storage_of(gradient)
    cache = storage.runtime.gpu_cache
    is_plain_sum = storage.role is Role.GRADIENT and storage.is_settled and storage.carry is None
    if cache is None or storage.store is not cache or not is_plain_sum:
        return NotImplemented
    if (step := storage.runtime.job.step) is not None:
        step.before_use([storage])
    storage.before_change()
    with cache.lock:
        if (buffer := cache.direct(storage.stored, writes=True)) is None:
            return NotImplemented
        View.of(gradient).over(buffer.memory).add_(part)
        cache.end_direct_write(storage.stored)
    return gradient


@torch.no_grad()
def add_part(gradient: torch.Tensor, part: torch.Tensor) -> None:
    """`gradient += part`, as a backward pass does it."""
    if is_in_backward() or _add_with_a_carry(gradient, part) is NotImplemented:
        gradient.add_(part)


def _add_with_a_carry(gradient: Any, part: Any) -> Any:
    if not (
        isinstance(gradient, PagedTensor)
        and gradient.dtype in CARRIED_DTYPES
        and (is_plain(part) or isinstance(part, PagedTensor))
        and (part.shape, part.dtype, part.device)
        == (gradient.shape, gradient.dtype, gradient.device)
    ):
        return NotImplemented
    storage, view = storage_of(gradient), View.of(gradient)
    if storage.role is not Role.GRADIENT and storage.is_filled_by(view) and storage.count:
        return NotImplemented
    if storage.is_tiled:
        return _add_by_tiles(gradient, part) if storage.is_filled_by(view) else NotImplemented
    storage.parts += 1
    if storage.parts <= PLAIN_PARTS:
        return NotImplemented
    end_old_device_copies()
    storage.before_change()
    # A paged part is read out, since the least window holds only two tensors.
    if isinstance(part, PagedTensor) or not view.same_order(View.of(part)):
        part = view.allocate(gradient.device).copy_(part)
    _add_to_storage(storage, part.detach().resolve_neg().as_strided((storage.count,), (1,)))
    return gradient


def _add_by_tiles(gradient: PagedTensor, part: torch.Tensor) -> PagedTensor:
    storage, view = storage_of(gradient), View.of(gradient)
    if not view.same_order(View.of(part)):
        part = view.allocate(gradient.device).copy_(part)
    flat, begin = part.detach().as_strided((storage.count,), (1,)), 0
    storage.before_change()
    for tile in storage.tiles:
        add_part(PagedTensor.over(tile, tile.whole), flat[begin : (begin := begin + tile.count)])
    links.give_out(storage)
    return gradient


def add_with_carry(
    total: torch.Tensor, carry: torch.Tensor, part: torch.Tensor, factor: float = 1.0
) -> None:
    """In place: sum = sum * factor + part. The tensors are flat, and the carry is int16."""
    if total.is_cpu:
        high, low, addend = (each.view(torch.uint8) for each in (total, carry, part))
        _native.accumulate_gradient(native_type(total.dtype), high, low, addend, factor)
        return
    pieces = (each.split(_PIECE_ELEMENTS) for each in (total, carry, part))
    for high, low, addend in zip(*pieces, strict=True):
        is_bf16 = high.dtype is torch.bfloat16  # whose carry has the form of a remainder
        exact = halves.joined(high, low) if is_bf16 else with_carry(high, low)
        (exact if factor == 1 else exact.mul_(factor)).add_(addend)
        high.copy_(exact)
        rest = exact.view(torch.int32).sub_(high.float().view(torch.int32))
        low.copy_(rest.clamp_(-(1 << 15), (1 << 15) - 1))


def with_carry(total: torch.Tensor, carry: torch.Tensor) -> torch.Tensor:
    """The fp32 sum that a total and its carry stand for, as a new tensor."""
    wide = total.float()
    joined = (wide.view(torch.int32) + carry).view(torch.float32)
    return joined.where(wide.isfinite() & (wide != 0), wide)


def carry_of(gradient: torch.Tensor, *, create: bool = False) -> PagedTensor | None:
    """The carry, in the gradient's shape. None stands for zeros."""
    if not isinstance(gradient, PagedTensor):
        return None
    storage = storage_of(gradient)
    carry = storage.ensure_carry() if create else storage.carry
    if carry is None:
        return None
    return PagedTensor.over(carry, View.of(gradient)._replace(dtype=carry.dtype))


@takes_leases
def _add_to_storage(gradient: Storage, part: torch.Tensor) -> None:
    storages = (gradient, gradient.ensure_carry())
    leases = gradient.store.acquire(
        [(each.stored, _native.AccessMode.MODIFY, [each.whole.byte_range]) for each in storages]
    )
    total, carry = (
        each.whole.over(memory_of(lease)) for each, lease in zip(storages, leases, strict=True)
    )
    factor, gradient.factor = gradient.factor, 1.0
    add_with_carry(total, carry, part, factor)
    for lease in leases:
        lease.commit()
