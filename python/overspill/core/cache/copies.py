"""Copies between the engine's frames and the device. Each holds its lease until its event."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from overspill import _native
from overspill.base.signals import uninterrupted
from overspill.core.cache.pins import REGION_BYTES, Pins
from overspill.core.cache.stalls import Stalls
from overspill.core.device import Device, Event
from overspill.core.torch_internals import tensor_from_capsule

Mode = _native.AccessMode


class _Copy(NamedTuple):
    event: Event
    lease: _native.Lease
    stored: _native.Tensor
    is_download: bool


def bytes_of(holder: _native.Lease | _native.Mirror) -> torch.Tensor:
    """The result keeps the holder alive, however it is aliased."""
    return tensor_from_capsule(holder.bytes())


class Copier:
    """Waits for the disk, but for a copy only if the engine needs that copy's frame."""

    def __init__(self, engine: _native.Engine, device: Device) -> None:
        self.uploaded_bytes = self.downloaded_bytes = 0
        self._engine, self._device = engine, device
        self._in_flight: deque[_Copy] = deque()
        self._lock = threading.RLock()  # any thread that waits in the engine may end a copy
        self.pins, self.stalls = Pins(engine, device), Stalls(engine.meter, device)
        weakref.finalize(self, _close, self._in_flight, self.pins).atexit = False

    def can_upload(self, stored: _native.Tensor) -> bool:
        """Whether an upload would be queued with no wait. The host's own copies always wait."""
        return self._device.is_host or self._engine.is_loaded(stored)

    def upload(
        self, target: torch.Tensor, stored: _native.Tensor, begin: int, after: Sequence[Event]
    ) -> Event:
        """Fills the target, which is not empty, with the stored bytes from `begin` on."""
        self.finish(stored, downloads_only=True)
        lease, pieces = self._lease(stored, Mode.READ, begin, target)
        for host, part in pieces:
            event = self._device.upload(part, host, after)
        self.uploaded_bytes += len(target)
        return self._track(_Copy(event, lease, stored, is_download=False))

    def download(
        self, stored: _native.Tensor, begin: int, source: torch.Tensor, after: Sequence[Event]
    ) -> Event:
        self.finish(stored, downloads_only=True)
        with self._lock:
            after = [*after, *(copy.event for copy in self._in_flight if copy.stored is stored)]
        lease, pieces = self._lease(stored, Mode.OVERWRITE, begin, source)
        for host, part in pieces:
            event = self._device.download(host, part, after)
        self.downloaded_bytes += len(source)
        return self._track(_Copy(event, lease, stored, is_download=True))

    def finish(self, stored: _native.Tensor, *, downloads_only: bool = False) -> None:
        """Ends the tensor's copies. Call it before the engine reads or changes the tensor."""
        with self._lock:
            for copy in [each for each in self._in_flight if each.stored is stored]:
                if copy.is_download or not downloads_only:
                    _finish(copy)
                    self._in_flight.remove(copy)

    def reap(self) -> None:
        """Ends the leases of finished copies, which starts a download's write to the disk."""
        if not self._in_flight:
            return
        with self._lock:
            running: set[bool] = set()  # the directions, each of which is one queue
            for copy in list(self._in_flight):
                if copy.is_download not in running and copy.event.query():
                    _finish(copy)
                    self._in_flight.remove(copy)
                else:
                    running.add(copy.is_download)
                if len(running) == 2:
                    break

    def end_oldest(self) -> bool:
        with self._lock:
            if not self._in_flight:
                return False
            _finish(self._in_flight[0])
            self._in_flight.popleft()
            return True

    def _track(self, copy: _Copy) -> Event:
        with self._lock:
            self._in_flight.append(copy)
        if self._device.is_host:
            self.reap()
        return copy.event

    def _lease(
        self, stored: _native.Tensor, mode: _native.AccessMode, begin: int, other: torch.Tensor
    ) -> tuple[_native.Lease, Iterator[tuple[torch.Tensor, torch.Tensor]]]:
        access = (stored, mode, [(begin, begin + len(other))])
        start = self.stalls.begin()
        (lease,) = uninterrupted.wait_for(self._engine.acquire, [access])
        self.stalls.end(start)
        return lease, self._pinned_pieces(bytes_of(lease)[begin : begin + len(other)], other)

    def _pinned_pieces(
        self, host: torch.Tensor, other: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        offset, done = host.data_ptr() - self._engine.arena[0], 0
        while done < len(host):
            region = (offset + done) // REGION_BYTES
            if not self._device.is_host:
                self.pins.wait_for(region)
            end = (region + 1) * REGION_BYTES - offset
            yield host[done:end], other[done:end]
            done = end


def _finish(copy: _Copy) -> None:
    copy.event.synchronize()
    copy.lease.commit()


def _close(in_flight: deque[_Copy], pins: Pins) -> None:
    for copy in in_flight:
        copy.event.synchronize()
    pins.close()
