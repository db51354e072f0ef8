"""The gradients between two micro-batches, which DeepSpeed keeps safe from `zero_grad`."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from overspill.paging import PagedTensor, View
from overspill.paging.dispatch import whole_gradient


class UnfinishedBatch:
    def __init__(self, parameters: Iterable[torch.Tensor] = ()) -> None:
        self._kept = [(p, p.grad, _lazy_copy(p.grad)) for p in parameters if p.grad is not None]

    def undo_zero_grad(self) -> None:
        for parameter, gradient, values in self._kept:
            if parameter.grad is None:
                parameter.grad = gradient
            storage = whole_gradient(gradient)
            if values is not None and storage is not None and storage.parts == 0:
                gradient.detach().copy_(values)
                storage.parts = 1


def _lazy_copy(gradient: torch.Tensor) -> PagedTensor | None:
    """It costs nothing unless the script changes the gradient in place."""
    if (storage := whole_gradient(gradient)) is None:
        return None
    view = View.of(gradient)
    return PagedTensor.over(storage.lazy_copy(view, view), view)
