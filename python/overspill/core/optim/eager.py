"""Updates whose rule needs more than one element at a time, and so run inside `step()`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from overspill import _native
from overspill.core.optim.hyperparameters import HyperparameterError, ParamGroup
from overspill.core.optim.pieces import Pieces
from overspill.core.optim.update import Update
from overspill.core.paging import PagedTensor


class Rule(NamedTuple):
    state: list[tuple[str, float]]  # of the weight's shape, each with its first value
    settings: ParamGroup


class EagerUpdate(Update):
    def __init__(self, parameter: PagedTensor, state: list[str], group: ParamGroup) -> None:
        if parameter.is_complex():
            raise _native.Error("Adafactor and Muon cannot train complex weights. Use AdamW.")
        self.settings: ParamGroup = {
            key: float(value) if torch.is_tensor(value) else value
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        super().__init__(parameter, Rule([(name, 0.0) for name in state], self.settings))

    def open(self) -> Pieces:
        """Call `record` once the pieces have their new values."""
        self._follow_edits()
        self._pieces = Pieces(self.target, self.gradient, self.moments)
        return self._pieces

    def _make_room(self) -> None:
        for storage in filter(None, [self._weight.remainder, *self._state]):
            storage.let_stay_on_gpu()

    def _apply(self) -> None:
        self._pieces.finish()
        del self._pieces


def require_amounts(group: ParamGroup, *names: str) -> None:
    for name in names:
        if not 0 <= float(group[name]) < math.inf:
            raise HyperparameterError(f"{name} is {group[name]}. It must be 0 or more.")


def plain(value: Any, like: torch.Tensor) -> torch.Tensor:
    """Small state as it may have been loaded: paged, or of another type or device."""
    return (value.to_plain() if isinstance(value, PagedTensor) else value).to(like)
