"""Measures how long the GPU has had no work, and for what it waited."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

from overspill import _native
from overspill.core.device import Device
from overspill.core.device.interface import Event, TimedEvent

CAUSES = ("copies", "disk", "updates")
_LEAST_SECONDS = 1e-4
_MOST_UNREAD = 256


class Start(NamedTuple):
    event: TimedEvent
    seconds: float  # on the host's clock
    wait_seconds: tuple[float, float]  # the meter's, for the disk and for updates


class Stalls:
    """Two events enclose each wait, with no work between them. The GPU reaches the first when it
    has run out of work, so the time between them is time lost."""

    def __init__(self, meter: _native.Meter, device: Device) -> None:
        self._meter, self._device = meter, device
        self._seconds = dict.fromkeys(CAUSES, 0.0)
        self._unread: deque[tuple[str, Start, TimedEvent]] = deque()

    def follow(self, events: list[Event]) -> None:
        """Has the compute queue wait for the events."""
        if self._device.is_host or all(event.query() for event in events):
            start = None
        else:
            start = self.begin()
        for event in events:
            self._device.wait(event)
        self._end("copies", start)

    def begin(self) -> Start | None:
        """Before the host may wait for the engine."""
        if (event := self._device.timed_mark()) is None:
            return None
        return Start(event, time.perf_counter(), self._meter.wait_seconds)

    def end(self, start: Start | None) -> None:
        if start is not None and time.perf_counter() - start.seconds > _LEAST_SECONDS:
            pairs = zip(self._meter.wait_seconds, start.wait_seconds, strict=True)
            disk, updates = (now - before for now, before in pairs)
            if disk or updates:
                self._end("disk" if disk >= updates else "updates", start)

    def seconds(self) -> dict[str, float]:
        """By cause, as far as the GPU has come."""
        while self._unread and self._unread[0][2].query():
            cause, start, end = self._unread.popleft()
            self._seconds[cause] += (seconds := start.event.elapsed_time(end) / 1e3)
            if seconds > _LEAST_SECONDS:
                self._meter.draw_gpu_wait(cause, time.perf_counter() - start.seconds, seconds)
        return self._seconds

    def _end(self, cause: str, start: Start | None) -> None:
        if start is not None and (end := self._device.timed_mark()) is not None:
            self._unread.append((cause, start, end))
            if len(self._unread) > _MOST_UNREAD:
                self.seconds()
