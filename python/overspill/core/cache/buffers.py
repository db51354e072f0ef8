"""The device cache's buffers, and the events that a user of each must wait for."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

from overspill import _native
from overspill.core.device import Device, Event
from overspill.core.torch_internals import tensor_count

_ALIGNMENT = 512  # PyTorch's own on a GPU; a product's rounding can depend on it


def aligned(size_bytes: int) -> int:
    return max(1, -(-size_bytes // _ALIGNMENT)) * _ALIGNMENT


def tensor_over(memory: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def _allocate(device: Device, size_bytes: int) -> torch.Tensor:
    with torch.inference_mode(False):  # buffers are written in any mode, and on gloo's threads
        return tensor_over(device.allocate(size_bytes))


class Buffer:
    """An operator that takes no lease sets no event either. Its use is *unmarked*, and gets its
    event when somebody asks what to wait for."""

    def __init__(
        self,
        device: Device,
        block: torch.Tensor,
        offset: int,
        slot: _native.Slot,
        earlier: list[Event],
        window: Window | None = None,
    ) -> None:
        self.offset, self.size_bytes, self.slot = offset, slot.room_bytes, slot
        self.window = window  # None for a buffer with a block of its own
        # Operators get a storage of the buffer's own, so that their tensors can be counted.
        self.memory: torch.UntypedStorage = block.untyped_storage()[
            offset : offset + self.size_bytes
        ]
        self.reads: dict[str, Event] = {}  # the last read's event in each queue
        self.is_ready = False  # the compute queue follows all of `writes`
        self.has_unmarked_read = self.has_unmarked_write = False
        self._values: torch.Tensor | None = None
        self.alias: Any = None  # see paging/residents.py
        self._device, self._block, self._writes = device, block, earlier

    @property
    def writes(self) -> list[Event]:
        """The events that must end before the buffer is read."""
        if self.has_unmarked_write:
            self.written_by(self._device.mark(), in_compute=True)
        return self._writes

    @property
    def accesses(self) -> list[Event]:
        """The events that must end before the buffer is written or reused."""
        writes = self.writes
        if self.has_unmarked_read:
            self.reads["compute"], self.has_unmarked_read = self._device.mark(), False
        return [*writes, *self.reads.values()]

    def written_by(self, event: Event, *, in_compute: bool = False) -> None:
        """The event's work must have followed all of `accesses`."""
        self._writes, self.reads, self.is_ready = [event], {}, in_compute
        self.has_unmarked_read = self.has_unmarked_write = False

    @property
    def is_held(self) -> bool:
        """Whether any tensor views `memory`."""
        return tensor_count(self.memory) > 0

    def values(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        """As `bytes`, for the elements of the buffer's one tensor."""
        if self._values is None:
            with torch.inference_mode(False):
                self._values = self.bytes(0, count * dtype.itemsize).view(dtype)
        return self._values

    def bytes(self, begin: int, end: int) -> torch.Tensor:
        """A view that `is_held` ignores, since gloo's threads drop tensors at no certain time."""
        return self._block[self.offset + begin : self.offset + end]


class Window:
    """One allocation, handed out in parts. A part that is given back can be taken again at once,
    because its events pass to the buffer that takes its place."""

    def __init__(self, device: Device, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._device = device
        self._block = _allocate(device, size_bytes)
        self._recent: deque[tuple[int, int, list[Event]]] = deque(
            [(0, size_bytes, [device.mark()])]
        )

    def take(self, begin: int, slot: _native.Slot) -> Buffer:
        end = begin + slot.room_bytes
        while self._recent and all(event.query() for event in self._recent[0][2]):
            self._recent.popleft()
        earlier = {
            id(event): event
            for first, last, events in self._recent
            if first < end and begin < last
            for event in events
        }
        # The new buffer's events will stand for the parts that it covers whole.
        self._recent = deque(each for each in self._recent if each[0] < begin or end < each[1])
        return Buffer(self._device, self._block, begin, slot, list(earlier.values()), self)

    def give_back(self, buffer: Buffer) -> None:
        self._recent.append((buffer.offset, buffer.offset + buffer.size_bytes, buffer.accesses))

    def close(self) -> None:
        """Call it before the block goes back to PyTorch, which tracks only the compute queue."""
        for _, _, events in self._recent:
            for event in events:
                self._device.wait(event)


def own_buffer(device: Device, slot: _native.Slot) -> Buffer:
    return Buffer(device, _allocate(device, slot.room_bytes), 0, slot, [device.mark()])


def buffer_over(device: Device, slot: _native.Slot, memory: torch.UntypedStorage) -> Buffer:
    """For values that the compute queue has just made."""
    buffer = Buffer(device, tensor_over(memory), 0, slot, [])
    buffer.is_ready = buffer.has_unmarked_write = True
    return buffer


def release(device: Device, buffer: Buffer) -> None:
    if buffer.window is not None:
        buffer.window.give_back(buffer)
        return
    buffer.has_unmarked_read = buffer.has_unmarked_write = False  # PyTorch tracks that queue itself
    for event in buffer.reads.values() if buffer.is_ready else buffer.accesses:
        device.wait(event)
