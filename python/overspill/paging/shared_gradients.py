"""Keeps the gradients of weights that are used more than once out of RAM.

Autograd holds a weight's first gradient until the others have come. For a tied embedding that is
the whole backward pass, and after two forward passes it is every weight. So the first one is paged,
and the others are added to it in the store.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from overspill.paging.execute import execute
from overspill.paging.tensor import PagedTensor, page_gradient
from overspill.paging.view import View
from overspill.runtime import any_runtime

_NOT_IN_BACKWARD = -1
Edge = tuple[Any, int]  # a node of the graph, and which of its results


def with_shared_gradients_paged(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as hooks:
            for target, edges in _edges_to_leaves(roots).items() if any_runtime() else ():
                if len(edges) > 1 and isinstance(target.variable, PagedTensor):
                    waiting = [target.variable]
                    for node, position in edges:
                        hook = functools.partial(_page_first, waiting, position)
                        hooks.enter_context(node.register_hook(hook))
            return run_backward(roots, *args, **kwargs)

    return run


def _edges_to_leaves(roots: Sequence[Any]) -> dict[Any, list[Edge]]:
    edges: dict[Any, list[Edge]] = defaultdict(list)
    seen = {root.grad_fn if torch.is_tensor(root) else root.node for root in roots} - {None}
    unvisited: list[Any] = list(seen)
    while unvisited:
        node = unvisited.pop()
        for position, (target, _) in enumerate(node.next_functions):
            if type(target).__name__ == "AccumulateGrad":
                edges[target].append((node, position))
            elif target is not None and target not in seen:
                seen.add(target)
                unvisited.append(target)
    return edges


def _page_first(
    waiting: list[PagedTensor], position: int, gradients: tuple[Any, ...], _: Any
) -> tuple[Any, ...] | None:
    gradient = gradients[position]
    if not (waiting and _is_plain(gradient)):
        return None
    paged = page_gradient(waiting.pop(), gradient, gradient.dtype)
    return (*gradients[:position], paged, *gradients[position + 1 :])


def _is_plain(gradient: Any) -> bool:
    """Not one that is sparse, part of a graph, or batched by vmap."""
    return (
        type(gradient) is torch.Tensor
        and not (gradient.is_sparse or torch.is_grad_enabled())
        and torch._C._has_storage(gradient)
    )


def add_in_store(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd's sum of a paged gradient and a dense one is paged too."""
    total, addend = args[:2]
    if not (
        op is torch.ops.aten.add.Tensor
        and torch._C._current_graph_task_id() != _NOT_IN_BACKWARD
        and isinstance(total, PagedTensor)
        and total._paged_storage.is_gradient
        and _is_plain(addend)
        and (addend.shape, addend.dtype) == (total.shape, total.dtype)
    ):
        return NotImplemented
    view = View.of(total).packed()
    result = PagedTensor.over(total._paged_storage.new_gradient(view.dtype, view.numel), view)
    return execute(torch.ops.aten.add.out, args, {**kwargs, "out": result})
