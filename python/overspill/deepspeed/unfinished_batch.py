"""Undoes a `zero_grad` between two micro-batches. At ZeRO stages 2 and 3 such a call is harmless
in DeepSpeed, which keeps the accumulated gradients out of `.grad`."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from overspill.core.paging import PagedTensor, Storage, View, links, storage_of
from overspill.core.paging.dispatch import whole_gradient
from overspill.core.torch_internals import version_of


class UnfinishedBatch:
    def __init__(self, parameters: Iterable[torch.Tensor] = ()) -> None:
        self._kept = [(p, p.grad, _keep(p.grad)) for p in parameters if p.grad is not None]

    def undo_zero_grad(self) -> None:
        for parameter, gradient, values in self._kept:
            if parameter.grad is None:
                parameter.grad = gradient
            values.undo_zeroing()


def _keep(gradient: torch.Tensor) -> _Stored | _Copied:
    storage = whole_gradient(gradient)
    return _Copied(gradient) if storage is None else _Stored(storage)


class _Stored:
    """A paged gradient. Zeroing only gives its storage a new tensor, so the old tensor and its
    carry can come back with no I/O."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._fields = [(x.stored, x.factor, x.carry, x.parts) for x in storage.tiles]

    def undo_zeroing(self) -> None:
        storage = self._storage
        if storage.parts == 0 and storage.tiles[0].stored is not self._fields[0][0]:
            storage.before_change()
            for tile, fields in zip(storage.tiles, self._fields, strict=True):
                tile.stored, tile.factor, tile.carry, tile.parts = fields
            storage.addresses = None
            links.give_out(storage)


class _Copied:
    """A gradient in RAM, or of a type that the engine does not know."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self._gradient, self._version = gradient.detach(), version_of(gradient)
        if isinstance(gradient, PagedTensor):
            view = View.of(gradient)
            copy = storage_of(gradient).lazy_copy(view, view.packed())
            self._values: torch.Tensor = PagedTensor.over(copy, view.packed())
        else:
            self._values = self._gradient.clone()

    def undo_zeroing(self) -> None:
        if version_of(self._gradient) != self._version and not self._gradient.any():
            self._gradient.copy_(self._values)
