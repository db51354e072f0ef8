"""Gives tensors their buffers, and takes them back, as the native `Residency` decides."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable

import torch

from overspill import _native
from overspill.core.cache.buffers import Buffer, Window, aligned, buffer_over, own_buffer, release
from overspill.core.cache.cached_tensor import Entry
from overspill.core.cache.tier import Tier
from overspill.core.device import Device

Need = _native.Need
# Residents lie in no common range, so their offsets are mere names. The `Tier` limits their bytes.
_WINDOW_OFFSET = 1 << 50


class Memory:
    """A resident has an allocation of its own, and the window is one allocation. An operand for
    which pins leave no room gets an allocation outside the budget, for as long as it is in use."""

    def __init__(self, device: Device, end_work: Callable[[], bool]) -> None:
        """`end_work` ends some queued work that holds buffers, and says whether there was any."""
        self.residency = _native.Residency()
        self.residency.resize((0, _WINDOW_OFFSET))
        self.tier, self.window = Tier(), Window(device, 0)
        self.orphans: deque[Buffer] = deque()  # of tensors that are gone
        self.peak_bytes = 0
        self._device, self._end_work = device, end_work
        self._placed: dict[int, Buffer] = {}  # by the policy's offsets
        self._owners: dict[Buffer, Callable[[], Entry | None]] = {}  # of all buffers not yet freed
        self._computing: set[Buffer] = set()

    @property
    def used_bytes(self) -> int:
        return self.window.size_bytes + self.residency.resident_bytes

    def resize(self, window_bytes: int, resident_bytes: int) -> None:
        self.set_resident_room(resident_bytes)
        if window_bytes == self.window.size_bytes:
            return
        while self._end_work():
            pass
        self.sweep()
        for offset in self.residency.displaced_by((0, _WINDOW_OFFSET)):  # the window is made anew
            if (buffer := self._placed[offset]).slot.pins:  # its tensors keep the memory alive
                self._unplace(buffer)
                buffer.window = None
            else:
                self._evict(buffer)
        self.window.close()
        self.window = Window(self._device, 0)  # so that two windows never exist together
        self.residency.resize((0, _WINDOW_OFFSET))
        self.window = Window(self._device, window_bytes)
        self.residency.resize((window_bytes, _WINDOW_OFFSET))
        self._note_peak()

    def set_resident_room(self, size_bytes: int) -> None:
        self.tier.room_bytes = size_bytes
        for buffer in self.tier.in_the_way(0):
            self._evict(buffer)

    def may_stay(self, tensor: Entry) -> bool:
        return tensor.kind is not None and self.tier.admits(tensor.kind, tensor.slot.room_bytes)

    def make_resident(self, tensor: Entry) -> Buffer | None:
        """The tensor's buffer, if it is resident or can become so. A new one has no values yet."""
        if tensor.slot.is_resident:
            return tensor.buffer
        if tensor.slot.pins or not self.may_stay(tensor):
            return None
        if tensor.buffer is not None:  # or a small tensor would linger in the window
            self._evict(tensor.buffer)
        buffer = self._as_resident(tensor)
        return buffer and self._attach(tensor, buffer)

    def unpin(self, buffer: Buffer) -> None:
        buffer.slot.pins = int(buffer in self._computing)

    def adopt(self, tensor: Entry, memory: torch.UntypedStorage) -> None:
        """Makes the memory the buffer of an absent tensor that may stay."""
        self._admit(tensor)
        self._attach(tensor, self._settle(tensor, buffer_over(self._device, tensor.slot, memory)))

    def lend(self, tensor: Entry) -> Buffer:
        """Pins the tensor's buffer for an operator, until `sweep` finds no tensor over it."""
        buffer = self.make_resident(tensor) or tensor.buffer
        buffer = buffer or self._attach(tensor, self._place(tensor.slot))
        self.residency.touch(tensor.slot)
        tensor.slot.pins = 1
        self._computing.add(buffer)
        return buffer

    def place_guess(self, tensor: Entry) -> Buffer | None:
        buffer = self._as_resident(tensor) or self._in_window(tensor.slot, Need.CHEAP)
        return buffer and self._attach(tensor, buffer)

    def take(self, size_bytes: int) -> Buffer:
        """A buffer of no tensor, pinned until `free`."""
        buffer = self._place(self._pinned_slot(aligned(size_bytes)))
        self._owners[buffer] = _nobody
        return buffer

    def sweep(self) -> None:
        """Notes the end of the operators that have been queued, and frees what has no tensor."""
        if ended := [buffer for buffer in self._computing if not buffer.is_held]:
            event = self._device.mark()
            self._computing.difference_update(ended)
            for buffer in ended:
                buffer.reads["compute"], buffer.slot.pins = event, 0
                if not buffer.slot.is_placed and buffer.slot.contents is not _native.Contents.DIRTY:
                    self._evict(buffer)
        for _ in range(len(self.orphans)):
            self.free(self.orphans.popleft())

    def discard(self, tensor: Entry) -> None:
        if (buffer := tensor.detach()) is None:
            return
        if buffer in self._computing:  # the room stays taken, and the tensor may need other room
            buffer.slot = self._pinned_slot(tensor.slot.room_bytes)
            self.residency.hand_over(tensor.slot, buffer.slot)
            tensor.slot.pins, self._owners[buffer] = 0, _nobody
        self.free(buffer)

    def free(self, buffer: Buffer) -> None:
        if buffer in self._computing:
            self.orphans.append(buffer)
        elif self._owners.pop(buffer, None):  # an orphan may have been evicted since
            self._unplace(buffer)
            release(self._device, buffer)

    def _place(self, slot: _native.Slot) -> Buffer:
        buffer = self._in_window(slot, Need.CHEAP)
        while buffer is None and self._end_work():
            self.sweep()
            buffer = self._in_window(slot, Need.CHEAP)
        if (buffer := buffer or self._in_window(slot, Need.CERTAIN)) is None:
            buffer = own_buffer(self._device, slot)
            self._note_peak(slot.room_bytes)
        return buffer

    def _as_resident(self, tensor: Entry) -> Buffer | None:
        if not self.may_stay(tensor):
            return None
        self._admit(tensor)
        try:
            return self._settle(tensor, own_buffer(self._device, tensor.slot))
        except torch.OutOfMemoryError:  # the window can serve, until the room is measured anew
            self.tier.room_bytes = self.residency.resident_bytes
            return None

    def _admit(self, tensor: Entry) -> None:
        for buffer in self.tier.in_the_way(tensor.slot.room_bytes):
            self._evict(buffer)

    def _settle(self, tensor: Entry, buffer: Buffer) -> Buffer:
        assert tensor.kind is not None
        self.residency.make_resident(tensor.slot)
        self._placed[tensor.slot.offset] = buffer
        self.tier.add(buffer, tensor.kind)
        self._note_peak()
        return buffer

    def _in_window(self, slot: _native.Slot, need: _native.Need) -> Buffer | None:
        if (vacancy := self.residency.find_vacancy(slot.room_bytes, need)) is None:
            return None
        offset, occupants = vacancy
        for occupant in occupants:
            self._evict(self._placed[occupant])
        buffer = self._placed[offset] = self.window.take(offset - _WINDOW_OFFSET, slot)
        self.residency.place(slot, offset)
        return buffer

    def _attach(self, tensor: Entry, buffer: Buffer) -> Buffer:
        self._owners[buffer] = weakref.ref(tensor)
        tensor.attach(buffer)
        return buffer

    def _evict(self, buffer: Buffer) -> None:
        if (tensor := self._owners[buffer]()) is not None:
            if tensor.is_dirty:
                tensor.write_back()
            tensor.detach()
        self.free(buffer)

    def _unplace(self, buffer: Buffer) -> None:
        if buffer.slot.is_placed:
            del self._placed[buffer.slot.offset]
            self.residency.evict(buffer.slot)
            self.tier.remove(buffer)

    def _pinned_slot(self, room_bytes: int) -> _native.Slot:
        slot = _native.Slot(self.residency, room_bytes, _native.Role.STATE)
        slot.pins = 1
        return slot

    def _note_peak(self, extra_bytes: int = 0) -> None:
        self.peak_bytes = max(self.peak_bytes, self.used_bytes + extra_bytes)


def _nobody() -> None:
    return None
