"""Decides which tensors have a buffer on the stage. It moves no data."""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator

from overspill.device import Device
from overspill.stage.room import Buffer, Room, aligned, own_buffer, release
from overspill.stage.staged import Role, Staged

# A gradient that has waited for the other ranks through so many uses is not about to leave.
_STALE_USES = 32


class Cache:
    """Weights stay for as long as there is resident room: first come, first served. All else passes
    through the window, which drops what was used longest ago."""

    def __init__(
        self, device: Device, write_back: Callable[[Staged], None], end_work: Callable[[], bool]
    ) -> None:
        """`end_work` frees the buffers of some work that is under way, if there is any."""
        self.now = 0
        self.wanted: Collection[int] = ()  # the keys of the tensors that are expected next
        self.orphans: deque[Buffer] = deque()  # of tensors that are gone
        self.window = Room(device, 0)
        self.resident_bytes = self.peak_bytes = 0
        self._device = device
        self._write_back, self._end_work = write_back, end_work
        self._resident_limit_bytes = 0
        self._owners: OrderedDict[Buffer, weakref.ref[Staged]] = OrderedDict()  # the oldest first
        self._residents: dict[Buffer, weakref.ref[Staged]] = {}
        self._computing: list[Buffer] = []

    def resize(self, window_bytes: int, resident_bytes: int) -> None:
        while self._end_work():
            pass
        for tensor in self._idle({**self._owners, **self._residents}):
            self.evict(tensor)
        self.sweep()
        self.window.drain()
        self.window = Room(self._device, 0)  # so that the two never exist together
        self.window = Room(self._device, window_bytes)
        self._resident_limit_bytes = resident_bytes
        self._note_peak()

    def is_resident(self, tensor: Staged) -> bool:
        return tensor.buffer in self._residents

    def lend(self, tensor: Staged, buffer: Buffer) -> None:
        """An operator is about to use it."""
        tensor.used_at = self.now
        if buffer in self._owners:
            self._owners.move_to_end(buffer)
        self._computing.append(buffer)

    def sweep(self) -> None:
        """Notes the end of the operators that have been queued, and frees what has no tensor."""
        ended = [buffer for buffer in self._computing if not buffer.is_held]
        if ended:
            event = self._device.mark()
            for buffer in ended:
                buffer.reads["compute"] = event
            self._computing = [buffer for buffer in self._computing if buffer not in ended]
        for _ in range(len(self.orphans)):
            buffer = self.orphans.popleft()
            self.orphans.append(buffer) if buffer in self._computing else self.free(buffer)

    def place(self, tensor: Staged, *, guess: bool = False) -> bool:
        """Gives it a buffer. Only a guess can fail, since it displaces nothing that matters."""
        size_bytes = aligned(tensor.padded_bytes)
        stays = self.resident_bytes + size_bytes <= self._resident_limit_bytes
        if stays and tensor.role is Role.WEIGHT:
            tensor.buffer = own_buffer(self._device, size_bytes)
            self._residents[tensor.buffer] = weakref.ref(tensor)
            self.resident_bytes += size_bytes
            self._note_peak()
            return True
        buffer = self._take_cheaply(size_bytes) if guess else self.take(size_bytes)
        if buffer is not None:
            tensor.buffer, tensor.used_at = buffer, self.now
            self._owners[buffer] = weakref.ref(tensor)
        return buffer is not None

    def take(self, size_bytes: int) -> Buffer:
        buffer = self._take_cheaply(size_bytes)
        while buffer is None and self._end_work():
            self.sweep()
            buffer = self._take_cheaply(size_bytes)
        if buffer is None:
            victims = sorted(self._idle(self._owners), key=lambda tensor: tensor.is_dirty)
            buffer = self._take_in_place_of(iter(victims), size_bytes)
        if buffer is None:  # what is in use has split the window
            buffer = own_buffer(self._device, size_bytes)
            self._note_peak(size_bytes)
        return buffer

    def evict(self, tensor: Staged) -> None:
        if tensor.is_dirty:
            self._write_back(tensor)
        self.discard(tensor)

    def discard(self, tensor: Staged) -> None:
        buffer, tensor.buffer = tensor.buffer, None
        tensor.is_current = tensor.is_dirty = False
        if buffer is not None:
            self._owners.pop(buffer, None)
            self.orphans.append(buffer) if buffer in self._computing else self.free(buffer)

    def free(self, buffer: Buffer) -> None:
        self._owners.pop(buffer, None)
        if self._residents.pop(buffer, None) is not None:
            self.resident_bytes -= buffer.memory.nbytes()
        if buffer.room is not self.window:  # its memory may go back to PyTorch
            buffer.room = None
        release(self._device, buffer)

    def _take_cheaply(self, size_bytes: int) -> Buffer | None:
        victims = (
            tensor
            for tensor in self._idle(self._owners)
            if tensor.key not in self.wanted
            and not (tensor.is_dirty and self.now - tensor.used_at < _STALE_USES)
        )
        return self._take_in_place_of(victims, size_bytes)

    def _take_in_place_of(self, victims: Iterator[Staged], size_bytes: int) -> Buffer | None:
        while (buffer := self.window.take(size_bytes)) is None:
            if (victim := next(victims, None)) is None:
                return None
            self.evict(victim)
        return buffer

    def _idle(self, owners: dict[Buffer, weakref.ref[Staged]]) -> Iterator[Staged]:
        for buffer, owner in list(owners.items()):
            tensor = owner()
            if tensor is not None and tensor.buffer is buffer and buffer not in self._computing:
                yield tensor

    def _note_peak(self, extra_bytes: int = 0) -> None:
        used_bytes = self.window.size_bytes + self.resident_bytes + extra_bytes
        self.peak_bytes = max(self.peak_bytes, used_bytes)
