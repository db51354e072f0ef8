"""Sums the gradients of one call's micro-batches, alike in either order."""

from __future__ import annotations

from typing import Any

import torch

from overspill.core.paging import PagedTensor, storage_of, tiled_gradients
from overspill.core.paging.accumulation import add_part
from overspill.core.paging.direct_gradients import Scratch
from overspill.core.paging.dispatch import whole_gradient
from overspill.core.paging.shared_gradients import is_plain
from overspill.core.paging.tensor import page_gradient


class Sums:
    """A tied weight gets one part of its gradient at each end of a backward pass. Autograd would
    keep each micro-batch's first part until the second has come. Here the first parts go into one
    *early sum*, which joins `.grad` with the last micro-batch."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self._early: dict[int, tuple[PagedTensor, PagedTensor]] = {}  # by the weight's id
        self._is_new: dict[int, tuple[PagedTensor, bool]] = {}

    def expect(self, weight: PagedTensor) -> None:
        """Notes whether the weight's gradient starts from nothing in this call."""
        if id(weight) not in self._is_new:
            storage = whole_gradient(weight.grad)
            is_new = weight.grad is None or (storage is not None and storage.parts == 0)
            self._is_new[id(weight)] = weight, is_new

    def has_early_sum(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._early

    def early_sum(self, weight: PagedTensor) -> PagedTensor:
        """For a tiled weight, whose parts are added as they are made."""
        if id(weight) not in self._early:
            self._early[id(weight)] = weight, tiled_gradients.zeros(weight)
        return self._early[id(weight)][1]

    def divert_first(
        self, waiting: list[PagedTensor], position: int, gradients: tuple[Any, ...], _: Any
    ) -> tuple[Any, ...] | None:
        """The hook after both nodes that make a gradient of the weight in `waiting`."""
        part = gradients[position]
        if not (waiting and (is_plain(part) or whole_gradient(part) is not None)):
            return None
        weight = waiting.pop()
        if id(weight) in self._early:
            add_part(self._early[id(weight)][1], part)
        else:
            total = (
                part if isinstance(part, PagedTensor) else page_gradient(weight, part, part.dtype)
            )
            self._early[id(weight)] = weight, total
        return (*gradients[:position], None, *gradients[position + 1 :])

    def complete(self, weight: PagedTensor) -> None:
        """After the last part. A new gradient drops its carry before that is written, which costs
        one rounding. Any other keeps the carry, or the roundings of many calls would add up."""
        self._join(weight)
        storage = whole_gradient(weight.grad)
        if storage is not None and self._is_new.get(id(weight), (weight, False))[1]:
            storage.carry, storage.parts = None, min(storage.parts, 1)

    def join_all(self) -> None:
        for weight, _ in list(self._early.values()):
            self._join(weight)

    def complete_all(self) -> None:
        for weight, _ in self._is_new.values():
            self.complete(weight)

    @torch.no_grad()
    def _join(self, weight: PagedTensor) -> None:
        if (found := self._early.pop(id(weight), None)) is None:
            return
        total = found[1]
        if weight.grad is None:
            storage_of(total).carry = None
            weight.grad = total
        elif weight.grad.is_sparse:
            weight.grad = total.add_(weight.grad.to_dense())
        else:
            add_part(weight.grad, total)
