"""What the engine and the device cache have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from overspill import _native
from overspill.core.cache.device_cache import CacheLease
from overspill.core.cache.file_runs import FileRun
from overspill.core.cache.host_side import HostLease

Lease = _native.Lease | CacheLease | HostLease
Tensor = TypeVar("Tensor")
Operand = TypeVar("Operand", contravariant=True)


class Lender(Protocol[Operand]):
    """Gives operators their operands."""

    def acquire(
        self,
        accesses: Sequence[tuple[Operand, _native.AccessMode, Sequence[tuple[int, int]]]],
        /,
    ) -> Sequence[Lease]:
        """One lease for each (tensor, mode, byte ranges). A tensor may appear only once."""


class Store(Lender[Tensor], Protocol[Tensor]):
    """The engine, or a device cache in front of the engine. engine.h states the contract."""

    def create_weight(
        self, type: _native.DType, count: int, runs: Sequence[FileRun] = ()
    ) -> Tensor: ...
    def create_state(self, type: _native.DType, count: int) -> Tensor: ...
    def create_coded(self, format: _native.Format, count: int) -> Tensor: ...
    def create_gradient(self, weight: Tensor, type: _native.DType, count: int) -> Tensor: ...
    def defer_update(
        self,
        rule: _native.UpdateRule,
        weight: Tensor,
        remainder: Tensor | None,
        gradient: Tensor,
        moments: Sequence[Tensor],
    ) -> None: ...
    def sum_of_squares(self, tensor: Tensor) -> float: ...
    def begin_hold(self) -> None: ...
    def end_hold(self) -> None: ...
    def end_step(self) -> None: ...
