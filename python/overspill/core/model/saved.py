"""A tensor that autograd has saved, and the places where its values can wait."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from overspill import _native
from overspill.core.cache.stash import DeviceStash
from overspill.core.paging import View
from overspill.core.store import Runtime
from overspill.core.torch_internals import version_of


class Stored:
    """A run of bytes in the store, which several saved tensors may view."""

    def __init__(
        self, runtime: Runtime, memory: torch.UntypedStorage, begin: int, end: int, rank: int
    ) -> None:
        self.begin, self.end = begin, end
        self._device = memory.device
        values, cache = _bytes(memory, begin, end), runtime.cache
        self._spilled: _native.Stash | DeviceStash = (
            DeviceStash(cache, values, rank)
            if cache and values.is_cuda
            else _native.Stash(runtime.engine, values, rank)
        )
        self._copy: weakref.ref[torch.UntypedStorage] | None = None

    def covers(self, memory: torch.UntypedStorage, begin: int, end: int) -> bool:
        """Compares bytes, not versions: an LSTM's gates share a storage but not a version."""
        within = self.begin <= begin and end <= self.end <= memory.nbytes()
        return within and self._spilled.holds(_bytes(memory, self.begin, self.end))

    def read(self) -> torch.UntypedStorage:
        memory = self._copy() if self._copy else None
        if memory is None:
            memory = torch.UntypedStorage(self.end - self.begin, device=self._device)
            self._spilled.read(_bytes(memory, 0, memory.nbytes()))
            self._copy = weakref.ref(memory)
        return memory


def _bytes(memory: torch.UntypedStorage, begin: int, end: int) -> torch.Tensor:
    return View.flat(torch.uint8, end - begin, begin).over(memory)


class Place(NamedTuple):
    stored: Stored | Remade
    view: View


class Saved:
    """A saved tensor: first in RAM, and then perhaps in the store."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # An output that held its own node would never be freed. Both share one version counter.
        self.value: torch.Tensor | Place = tensor if tensor.is_leaf else tensor.detach()
        self.version = version_of(tensor)
        self.recipe: Recipe | None = None  # that may make the tensor from others

    def unpack(self) -> torch.Tensor:
        value = self.value
        if isinstance(value, Place):
            return value.view.over(value.stored.read())
        if version_of(value) != self.version:  # PyTorch leaves this check to the hooks
            raise RuntimeError(
                "A tensor needed for gradient computation has been modified by an inplace "
                f"operation: one of shape {tuple(value.shape)} is at version "
                f"{version_of(value)}, and was saved at version {self.version}."
            )
        return value

    def bring_back(self) -> torch.Tensor:
        """Unpacks the tensor and keeps it, since its own node is about to need it too."""
        self.value = value = self.unpack()
        self.version = version_of(value)
        return value


class Recipe(NamedTuple):
    """A cheap operator, and the operands that its node has saved."""

    operator: Callable[..., torch.Tensor]
    operands: list[weakref.ref[Saved]]
    shape: torch.Size  # of the result, of which the saved tensor may be a view


class Remade:
    """A saved tensor that is not stored, but computed again from its operands."""

    begin = 0

    def __init__(self, operator: Callable[..., torch.Tensor], operands: list[Saved]) -> None:
        self._operator, self._operands = operator, operands
        self._copy: weakref.ref[torch.UntypedStorage] | None = None

    def read(self) -> torch.UntypedStorage:
        memory = self._copy() if self._copy else None
        if memory is None:
            operands = [each.bring_back() for each in self._operands]
            with torch.no_grad():
                memory = self._operator(*operands).untyped_storage()
            self._copy = weakref.ref(memory)
        return memory
