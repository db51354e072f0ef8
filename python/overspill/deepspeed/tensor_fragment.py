"""Reads and writes a parameter's fp32 master, gradient and optimizer state.

Getters give ordinary copies, or None for a frozen parameter, and one rank may call them alone. All
ranks must call a setter, and give a `full` one the same value. A `local` tensor is this rank's
shard as DeepSpeed cuts it: flat, of equal length on all ranks, and padded with zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from overspill import _native
from overspill.core.optim import coded, masters
from overspill.core.optim.base import PagedOptimizer
from overspill.core.optim.owners import owner_of
from overspill.core.optim.state import new_moment, plain_moment
from overspill.core.paging import PagedTensor, page_gradient
from overspill.core.ranks import job

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
]

Tensor = torch.Tensor


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    if not param.requires_grad:
        return None
    with job.current_job().group.alone():
        return masters.read(_master_holder(param))


@torch.no_grad()
def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """The weight changes at once, to the value's rounding."""
    value = _fitted(value, param)
    if not param.requires_grad:
        param.copy_(value)
        return
    if isinstance(optimizer := owner_of(param), PagedOptimizer):
        optimizer.page_parameters([param])  # an adapter needs a place for its master
    holder = _master_holder(param)
    masters.write(holder, value)
    if holder is not param:
        param.copy_(holder)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Between `backward` and `step`: the sum so far, times the loss scale, and not clipped."""
    return None if param.grad is None else _wide_copy(param.grad)


@torch.no_grad()
def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """The value must have the loss scale in it."""
    _require_trained(param, "gradient")
    value, dtype = _fitted(value, param), param.grad_dtype or param.dtype
    if isinstance(param, PagedTensor):
        param.grad = page_gradient(param, value, dtype)
    else:
        param.grad = value.to(dtype, copy=True)


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Sets each gradient to `update_func(gradient, parameter)`."""
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Before the first step, gives the values that the step will start from."""
    if not param.requires_grad:
        return None
    state = _state(param, optim_state_key)
    if isinstance(state, Tensor):
        return _wide_copy(state)
    dtype = torch.promote_types(param.dtype, torch.float32)
    return torch.full(param.shape, state, dtype=dtype, device=param.device)


@torch.no_grad()
def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _require_trained(param, "optimizer state")
    old, optimizer = _state(param, optim_state_key), _optimizer_of(param)
    if isinstance(old, Tensor) and old is optimizer.state[param].get(optim_state_key):
        old.copy_(_fitted(value, old))
        return
    assert isinstance(optimizer, PagedOptimizer), "only ours have a value before they have a tensor"
    optimizer.page_parameters([param])
    assert isinstance(param, PagedTensor)
    optimizer.state[param][optim_state_key] = new_moment(param, _fitted(value, param))
    optimizer.state[param].pop(coded.KEYS.get(optim_state_key), None)


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _own_part(safe_get_full_fp32_param(param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _own_part(safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _own_part(safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    safe_set_full_fp32_param(param, _joined(value, param))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    safe_set_full_grad(param, _joined(value, param))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _joined(value, param), optim_state_key)


def _master_holder(param: Tensor) -> Tensor:
    optimizer = owner_of(param)
    return optimizer.master_holder(param) if isinstance(optimizer, PagedOptimizer) else param


def _wide_copy(tensor: Tensor) -> Tensor:
    with job.current_job().group.alone():
        copy = tensor.detach().clone().to_dense()
    return copy.to(torch.promote_types(copy.dtype, torch.float32))


def _fitted(value: Tensor, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.shape not in (like.shape, (like.numel(),)):
        found = tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise _native.Error(f"The value is {found}. Give a tensor of shape {tuple(like.shape)}.")
    return value.detach().reshape(like.shape).to(like.device)


def _require_trained(param: Tensor, what: str) -> None:
    if not param.requires_grad:
        raise _native.Error(f"A frozen parameter has no {what} to set. Leave it out, or thaw it.")


def _optimizer_of(param: Tensor) -> torch.optim.Optimizer:
    optimizer = owner_of(param)
    if optimizer is None:
        raise _native.Error(
            "This parameter is in no optimizer that Overspill knows. Pass the optimizer to "
            "initialize, or read its `state`."
        )
    return optimizer


def _state(param: Tensor, key: str) -> Any:
    """The state's tensor, or before the first step the number that will fill the tensor."""
    optimizer = _optimizer_of(param)
    state = optimizer.state.get(param, {})
    if isinstance(state.get(key), Tensor):
        return state[key]
    if coded.KEYS.get(key) in state and isinstance(param, PagedTensor):
        return plain_moment(param, key, state, 0)  # a copy
    known = [name for name, value in state.items() if isinstance(value, Tensor)]
    if isinstance(optimizer, PagedOptimizer):
        group = next(g for g in optimizer.param_groups if any(p is param for p in g["params"]))
        first_values = optimizer.state_operands(group)
        if key in first_values:
            return first_values[key]
        known = list(first_values)
    cure = f"Give one of {', '.join(known)}." if known else "It has none at this step."
    raise _native.Error(
        f"{type(optimizer).__name__} has no state {key!r} for this parameter. {cure}"
    )


def _part_length(count: int) -> int:
    return -(-count // job.world_size())


def _own_part(whole: Tensor | None) -> Tensor | None:
    if whole is None:
        return None
    length = _part_length(whole.numel())
    values, part = whole.reshape(-1)[job.rank() * length :][:length], whole.new_zeros(length)
    part[: len(values)] = values
    return part


def _joined(part: Tensor, param: Tensor) -> Tensor:
    """The whole tensor, from every rank's shard."""
    length, group = _part_length(param.numel()), job.current_job().group
    if not isinstance(part, Tensor) or part.numel() != length:
        raise _native.Error(f"Give this rank's part as a tensor of {length} elements.")
    dtype = torch.promote_types(param.dtype, torch.float32)
    own = part.detach().clone().reshape(-1).to("cpu", dtype)
    if not group.barrier("safe_set_local_*()", tuple(param.shape)):
        group.refuse("The ranks gave safe_set_local_*() different parameters. Keep to one order.")
    return group.all_gather_tensor(own).reshape(-1)[: param.numel()]
