"""Pins the engine's arena on a thread of its own, ahead of the copies that will use it."""

from __future__ import annotations

import logging
import threading
from collections import deque

from overspill import _native
from overspill.core.device import Device

REGION_BYTES = 64 << 20  # no copy may span two regions
_MOST_REGIONS_AHEAD = 8


class Pins:
    """Holds the engine, so that the arena outlives the pins."""

    def __init__(self, engine: _native.Engine, device: Device) -> None:
        self.unpinned_bytes = 0
        self._engine, self._device = engine, device
        self._base, self._arena_bytes = engine.arena
        self._tried: dict[int, threading.Event] = {}  # by the number of each region that is due
        self._used: set[int] = set()
        self._due: deque[int] = deque()
        self._pinned: list[int] = []
        self._has_thread = self._is_closed = False
        self._queue_lock, self._pin_lock = threading.Lock(), threading.RLock()

    def expect(self, end_bytes: int) -> None:
        """The arena is in use up to here. Pins fault pages in, so they stay inside the budget."""
        capacity = self._engine.capacity()
        end_bytes = min(end_bytes, capacity.resident_bytes + capacity.window_bytes)
        for region in range(end_bytes // REGION_BYTES):
            if region not in self._tried:
                self._request(region, is_urgent=False)

    def wait_for(self, region: int) -> None:
        """Before a copy, since none may meet a region half pinned."""
        if region in self._used:
            return
        self._request(region, is_urgent=True)
        if region - 1 in self._used:  # the arena fills from its start, and so does the window
            ahead = range(region + 1, region + 1 + min(len(self._used), _MOST_REGIONS_AHEAD))
            capacity = self._engine.capacity()
            for each in ahead:
                if (each + 1) * REGION_BYTES <= capacity.resident_bytes + capacity.window_bytes:
                    self._request(each, is_urgent=False)
        self._tried[region].wait()
        self._used.add(region)

    def close(self) -> None:
        """The collector may call this on any thread, the pinning one included."""
        self._is_closed = True
        with self._pin_lock:
            while self._pinned:
                self._device.unpin(self._pinned.pop())

    def _request(self, region: int, *, is_urgent: bool) -> None:
        with self._queue_lock:
            if not self._tried.setdefault(region, threading.Event()).is_set():
                (self._due.appendleft if is_urgent else self._due.append)(region)
            if self._due and not self._has_thread:
                threading.Thread(target=self._serve, name="overspill-pin").start()
                self._has_thread = True

    def _serve(self) -> None:
        while True:
            with self._queue_lock:
                self._has_thread = bool(self._due) and not self._is_closed
                if not self._has_thread:
                    break
                region = self._due.popleft()
            if not self._tried[region].is_set():
                self._pin(region)
        if self._is_closed:
            self.close()

    def _pin(self, region: int) -> None:
        start = region * REGION_BYTES
        size_bytes, is_pinned = min(REGION_BYTES, self._arena_bytes - start), False
        with self._pin_lock:
            try:
                is_pinned = self._device.pin(self._base + start, size_bytes)
            except Exception:  # the copy that follows meets the same fault, on the user's thread
                logging.getLogger("overspill").exception("Pinning memory has failed.")
            if is_pinned:
                self._pinned.append(self._base + start)
            else:
                self.unpinned_bytes += size_bytes
        self._tried[region].set()
