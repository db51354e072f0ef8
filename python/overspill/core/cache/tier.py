"""Says which tensors stay on the GPU, and which weights are updated there."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from overspill import _native
from overspill._native import Kind
from overspill.core.cache.buffers import Buffer

_KINDS = sorted(Kind)


@dataclass(eq=False)
class Family:
    """A weight, and what training adds to it."""

    needs: list[int] = field(default_factory=lambda: [0] * len(_KINDS))  # bytes on the GPU, by kind
    is_updated_on_gpu: bool | None = None  # None until an optimizer's first step
    usual_writes: int = 0  # of its gradient, in the last step


class Wish(NamedTuple):
    """The room that a weight's update on the GPU would take, besides the weight's own."""

    family: Family
    gradient_bytes: int
    state_bytes: int
    update_bytes: int  # that it reads and writes


class Tier:
    """Each kind of tensor has a share of the resident room, and what no kind needs is anyone's."""

    def __init__(self) -> None:
        self.gone: deque[Family] = deque()  # any thread may add one
        self.host_update_bytes = 0  # that a step's updates read and write on the host
        self._room_bytes = 0
        self._needs, self._used = [0] * len(_KINDS), [0] * len(_KINDS)
        self._shares: list[int] | None = None
        self._residents: list[dict[Buffer, None]] = [{} for _ in _KINDS]  # the newest last
        self._wishes: dict[Family, Wish] = {}

    @property
    def room_bytes(self) -> int:
        return self._room_bytes

    @room_bytes.setter
    def room_bytes(self, value: int) -> None:
        self._room_bytes, self._shares = value, None

    @property
    def weight_bytes(self) -> int:
        return self._needs[Kind.FROZEN] + self._needs[Kind.TRAINED]

    def set_need(self, family: Family, kind: Kind, size_bytes: int) -> None:
        if family.needs[kind] != size_bytes:
            self._needs[kind] += size_bytes - family.needs[kind]
            family.needs[kind], self._shares = size_bytes, None

    def mark_trained(self, family: Family, buffer: Buffer | None) -> None:
        """`buffer` is the weight's."""
        if size_bytes := family.needs[Kind.FROZEN]:
            self.set_need(family, Kind.FROZEN, 0)
            self.set_need(family, Kind.TRAINED, size_bytes)
            if buffer is not None and self.remove(buffer):
                self.add(buffer, Kind.TRAINED)

    def grant(self, wishes: Iterable[Wish], room_bytes: int) -> None:
        """Decides for good, and from sizes alone: the GPU rounds an update otherwise than the host,
        and a resumed run must decide alike. The first weights come first, as a forward pass needs
        them first."""
        self._forget_gone()
        new = {wish.family: wish for wish in wishes}
        self._wishes |= new
        granted = [wish for family, wish in self._wishes.items() if family.is_updated_on_gpu]
        trained_bytes = sum(each.needs[Kind.TRAINED] for each in self._wishes)
        needs = [
            self.weight_bytes - trained_bytes,
            trained_bytes,
            sum(wish.gradient_bytes for wish in self._wishes.values()),
            sum(wish.state_bytes for wish in (*granted, *new.values())),
            0,
        ]
        shares = _native.share_device(room_bytes, needs)
        left_bytes = shares[Kind.STATE] - sum(wish.state_bytes for wish in granted)
        has_gradients = shares[Kind.GRADIENT] == needs[Kind.GRADIENT]
        for family, wish in new.items():
            family.is_updated_on_gpu = has_gradients and wish.state_bytes <= left_bytes
            if family.is_updated_on_gpu:
                left_bytes -= wish.state_bytes
                self.set_need(family, Kind.STATE, wish.state_bytes)
                self.set_need(family, Kind.GRADIENT, wish.gradient_bytes)
            else:
                self.host_update_bytes += wish.update_bytes

    def admits(self, kind: Kind, size_bytes: int) -> bool:
        shares = self._current_shares()
        if self._used[kind] + size_bytes <= shares[kind]:
            return True
        taken = [max(pair) for pair in zip(self._used, shares, strict=True)]
        taken[kind] = self._used[kind] + size_bytes
        return sum(taken) <= self._room_bytes

    def in_the_way(self, size_bytes: int) -> list[Buffer]:
        """The residents to evict for so many more bytes: the newest of the kinds that are over
        their shares. The list falls short if operators hold the others."""
        lacking_bytes, found = sum(self._used) + size_bytes - self._room_bytes, []
        for kind in reversed(_KINDS) if lacking_bytes > 0 else ():
            over_bytes = self._used[kind] - self._current_shares()[kind]
            for buffer in reversed(self._residents[kind]):
                if min(over_bytes, lacking_bytes) <= 0:
                    break
                if not buffer.slot.pins:
                    found.append(buffer)
                    over_bytes -= buffer.size_bytes
                    lacking_bytes -= buffer.size_bytes
        return found

    def add(self, buffer: Buffer, kind: Kind) -> None:
        self._residents[kind][buffer] = None
        self._used[kind] += buffer.size_bytes

    def remove(self, buffer: Buffer) -> bool:
        """Returns whether it was a resident."""
        for kind, residents in enumerate(self._residents):
            if buffer in residents:
                del residents[buffer]
                self._used[kind] -= buffer.size_bytes
                return True
        return False

    def _current_shares(self) -> list[int]:
        if self.gone:
            self._forget_gone()
        if self._shares is None:
            self._shares = _native.share_device(self._room_bytes, self._needs)
        return self._shares

    def _forget_gone(self) -> None:
        while self.gone:
            family = self.gone.popleft()
            if (wish := self._wishes.pop(family, None)) and not family.is_updated_on_gpu:
                self.host_update_bytes -= wish.update_bytes
            for kind in _KINDS:
                self.set_need(family, kind, 0)
