"""The stage's memory, and the events that each part of it must wait for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from overspill import _core
from overspill.device import Device, Event

if TYPE_CHECKING:
    from overspill.stage.staged import Staged

_ALIGNMENT = 512  # PyTorch's own on a GPU; a product's rounding can depend on it


def aligned(size_bytes: int) -> int:
    return max(1, -(-size_bytes // _ALIGNMENT)) * _ALIGNMENT


class Buffer:
    def __init__(
        self, memory: torch.UntypedStorage, earlier: list[Event], room: Room | None, offset: int = 0
    ) -> None:
        self.memory, self.size_bytes = memory, memory.nbytes()
        self.room, self.offset = room, offset  # None for one that has memory of its own
        self.owner: Callable[[], Staged | None] = lambda: None
        self.writes = earlier  # what must end before it is read
        self.reads: dict[str, Event] = {}  # the last in each queue

    @property
    def accesses(self) -> list[Event]:
        """What must end before it is written or reused."""
        return [*self.writes, *self.reads.values()]

    def written_by(self, event: Event) -> None:
        """By work that followed all of `accesses`."""
        self.writes, self.reads = [event], {}

    @property
    def is_held(self) -> bool:
        """Whether any tensor views it."""
        return torch._C._storage_Use_Count(self.memory._cdata) > 1

    def bytes(self, begin: int, end: int) -> torch.Tensor:
        tensor = torch.empty(0, dtype=torch.uint8, device=self.memory.device)
        return tensor.set_(self.memory, begin, (end - begin,), (1,))


class Room:
    """One allocation, handed out in parts. A part that is given back can be taken again at once:
    its events pass to whatever takes its place."""

    def __init__(self, device: Device, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.taken: set[Buffer] = set()
        self._device = device
        self._memory = device.allocate(size_bytes)
        self._space = _core.RangeAllocator()
        self._space.resize(size_bytes)
        self._recent: deque[tuple[int, int, list[Event]]] = deque(
            [(0, size_bytes, [device.mark()])]
        )

    def take(self, size_bytes: int) -> Buffer | None:
        size_bytes = aligned(size_bytes)
        begin = self._space.allocate(size_bytes)
        if begin is None:
            return None
        end = begin + size_bytes
        while self._recent and all(event.query() for event in self._recent[0][2]):
            self._recent.popleft()
        earlier = {
            id(event): event
            for first, last, events in self._recent
            if first < end and begin < last
            for event in events
        }
        # Its own events will stand for those of the parts that it covers.
        self._recent = deque(each for each in self._recent if each[0] < begin or end < each[1])
        buffer = Buffer(self._memory[begin:end], list(earlier.values()), self, begin)
        self.taken.add(buffer)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self.taken.remove(buffer)
        self._space.release(buffer.offset, buffer.size_bytes)
        self._recent.append((buffer.offset, buffer.offset + buffer.size_bytes, buffer.accesses))

    def close(self) -> None:
        """Before it goes back to PyTorch, whose allocator knows only of the compute queue."""
        for _, _, events in self._recent:
            for event in events:
                self._device.wait(event)
        while self.taken:  # what is still in use keeps the memory alive
            self.taken.pop().room = None


def own_buffer(device: Device, size_bytes: int) -> Buffer:
    return Buffer(device.allocate(aligned(size_bytes)), [device.mark()], None)


def release(device: Device, buffer: Buffer) -> None:
    if buffer.room is not None:
        buffer.room.give_back(buffer)
        return
    for event in buffer.accesses:
        device.wait(event)
