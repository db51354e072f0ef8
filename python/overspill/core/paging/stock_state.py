"""Puts the state of torch.optim's own optimizers in the store, as they make it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from overspill.core.paging.execute import execute
from overspill.core.paging.operands import map_tensors
from overspill.core.paging.storage import Role
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View

_PACKAGE = "torch.optim."


def is_stock(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith(_PACKAGE)


def made_like(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For `zeros_like` and `full_like`. No hook tells of new state before all of it is in RAM, so
    the caller does: torch.optim makes nothing else with these two."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    like, caller = args[0], frame.f_globals.get("__name__", "") if frame else ""
    is_alike = kwargs.get("dtype") in (None, like.dtype) and kwargs.get("device") is None
    if not (caller.startswith(_PACKAGE) and isinstance(like, PagedTensor) and is_alike):
        return NotImplemented
    state = _zeros_like(like)
    if any(args[1:]):
        execute(torch.ops.aten.fill_.Scalar, (state, args[1]), {})
    return state


def with_paged_momentum(init_group: Callable[..., Any]) -> Callable[..., Any]:
    """SGD's first momentum is a copy of the gradient. With no dampening, zeros give the same."""

    @functools.wraps(init_group)
    def provide_and_init(optimizer: Any, group: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        weights = [each for each in group["params"] if each.grad is not None]
        if group["momentum"] and not group["dampening"]:
            for weight in weights if any(isinstance(x, PagedTensor) for x in weights) else ():
                state = optimizer.state[weight]
                if state.get("momentum_buffer") is None and not weight.grad.is_sparse:
                    make = _zeros_like if isinstance(weight, PagedTensor) else torch.zeros_like
                    state["momentum_buffer"] = make(weight)
        return init_group(optimizer, group, *args, **kwargs)

    return provide_and_init


def paging_loaded_state(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_page(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        load(optimizer, *args, **kwargs)
        for weight, state in optimizer.state.items() if is_stock(type(optimizer).step) else ():
            for name, value in state.items() if isinstance(weight, PagedTensor) else ():
                is_dense = type(value) is torch.Tensor and not value.is_sparse and value.dim() > 0
                if is_dense and (value.shape, value.dtype) == (weight.shape, weight.dtype):
                    state[name] = _zeros_like(weight).copy_(value)

    return load_and_page


def _zeros_like(like: PagedTensor) -> PagedTensor:
    view = View.of(like).packed()
    storage = storage_of(like).new_state(view.dtype, view.numel)
    storage.let_stay_on_gpu()
    return PagedTensor.over(storage, view)


def run_fused(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A fused update has more operands than the least budget holds, so its state is copied."""
    copies = []

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if not (isinstance(tensor, PagedTensor) and storage_of(tensor).role is Role.STATE):
            return tensor
        copies.append((tensor, tensor.to_plain()))
        return copies[-1][1]

    result = execute(op, map_tensors(copy, args), kwargs)
    for pair in copies:
        execute(torch.ops.aten.copy_.default, pair, {})
    return result
