"""Keeps the gradients of weights that are used more than once out of RAM.

Autograd holds a weight's first gradient until the others have come. For a tied embedding that is
the whole backward pass, and after two forward passes it is every weight. So the first one is paged,
and the others are added to it in the store.
"""

from __future__ import annotations

from typing import Any

import torch

from overspill.core.paging.execute import execute
from overspill.core.paging.leasing import new_gradient
from overspill.core.paging.storage import Role
from overspill.core.paging.tensor import PagedTensor, page_gradient, storage_of
from overspill.core.paging.tiled_products import is_tiled
from overspill.core.paging.view import View
from overspill.core.torch_internals import has_storage, is_in_backward


def page_first(
    waiting: list[PagedTensor], position: int, gradients: tuple[Any, ...], _: Any
) -> tuple[Any, ...] | None:
    """The hook after each node that makes a gradient of the weight in `waiting`."""
    gradient = gradients[position]
    if isinstance(gradient, PagedTensor) and storage_of(gradient).role is Role.GRADIENT:
        waiting.clear()  # its node has made it in the store
    if not (waiting and is_plain(gradient)):
        return None
    paged = page_gradient(waiting.pop(), gradient, gradient.dtype)
    return (*gradients[:position], paged, *gradients[position + 1 :])


def is_plain(gradient: Any) -> bool:
    """Whether the gradient is dense, outside any graph, and not batched by vmap."""
    return (
        type(gradient) is torch.Tensor
        and not (gradient.is_sparse or torch.is_grad_enabled())
        and has_storage(gradient)
    )


def add_in_store(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd's sum of a paged gradient and a dense one is paged too."""
    total, addend = args[1::-1] if is_tiled(args[1]) else args[:2]
    if not (
        op is torch.ops.aten.add.Tensor
        and is_in_backward()
        and isinstance(total, PagedTensor)
        and storage_of(total).role is Role.GRADIENT
        and (is_plain(addend) or (is_tiled(total) and is_tiled(addend)))
        and (addend.shape, addend.dtype) == (total.shape, total.dtype)
    ):
        return NotImplemented
    result = new_gradient(total, View.of(total).packed())
    return execute(torch.ops.aten.add.out, args, {**kwargs, "out": result})
