"""A tensor that autograd has saved, and the places where its values can wait."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from overspill import _native
from overspill.core.cache.stash import DeviceStash
from overspill.core.paging import View
from overspill.core.store import Runtime
from overspill.core.torch_internals import next_node_number, number_of_node, version_of


class Stored:
    """A run of bytes in the store, which several saved tensors may view."""

    def __init__(
        self, runtime: Runtime, memory: torch.UntypedStorage, begin: int, end: int, rank: int
    ) -> None:
        self.begin, self.end = begin, end
        values, cache = _bytes(memory, begin, end), runtime.cache
        self._spilled: _native.Stash | DeviceStash = (
            cache.stashes.spill(values, rank)
            if cache and values.is_cuda
            else _native.Stash(runtime.engine, values, rank)
        )
        self._copy: weakref.ref[torch.UntypedStorage] | None = None

    def read(self) -> torch.UntypedStorage:
        memory = self._copy() if self._copy else None
        if memory is None and isinstance(self._spilled, DeviceStash):
            memory = self._spilled.fetch().untyped_storage()
        elif memory is None and isinstance(self._spilled, _native.Stash):
            memory = torch.UntypedStorage(self.end - self.begin, device="cpu")
            self._spilled.read(_bytes(memory, 0, memory.nbytes()))
        assert memory is not None
        self._copy = weakref.ref(memory)
        return memory


def _bytes(memory: torch.UntypedStorage, begin: int, end: int) -> torch.Tensor:
    return View.flat(torch.uint8, end - begin, begin).over(memory)


class Place(NamedTuple):
    stored: Stored | Remade
    view: View


class Saved:
    """A saved tensor: first in RAM, and then perhaps in the store."""

    def __init__(self, tensor: torch.Tensor, *, may_leave: bool = False) -> None:
        # An output that held its own node would never be freed, and a tensor that may leave must be
        # told from the script's own references. The alias shares the version counter.
        is_itself = tensor.is_leaf and not may_leave
        self.value: torch.Tensor | Place = tensor if is_itself else tensor.detach()
        node = tensor.grad_fn
        if not is_itself and (node is None or number_of_node(node) + 1 != next_node_number()):
            _inputs[self] = weakref.ref(tensor)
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


_inputs = weakref.WeakKeyDictionary[Saved, weakref.ref[torch.Tensor]]()  # and what was saved


def following_data(descriptor: Any) -> property:
    """Wraps the descriptor of `Tensor.data`. PyTorch saves an operator's input itself, so a value
    that is assigned to it later is the one that the backward pass sees."""

    def set_data(tensor: torch.Tensor, value: Any) -> None:
        descriptor.__set__(tensor, value)
        if _inputs and type(tensor) is torch.Tensor:
            for saved in [each for each, original in list(_inputs.items()) if original() is tensor]:
                saved.value, saved.recipe = tensor.detach(), None

    return property(descriptor.__get__, set_data)


class Recipe(NamedTuple):
    """A cheap operator, and the operands that its node has saved."""

    operator: Callable[..., torch.Tensor]
    operands: list[weakref.ref[Saved]]
    shape: torch.Size  # of the result, of which the saved tensor may be a view


class Remade:
    """A saved tensor that is not stored, but computed again from its operands."""

    begin, end = 0, math.inf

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
