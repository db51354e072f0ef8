"""Measures the memory that micro-batches hold while they wait."""

from __future__ import annotations

from overspill.core.interleaving.order import MicroBatch, Phase
from overspill.core.store import Runtime


class Gauge:
    """What is allocated in a turn, and not freed, belongs to the micro-batch that had the turn.

    On a CPU one reading walks malloc's free lists, which takes as long as a short turn. So while
    memory is plentiful, a round is read once, and its micro-batches get equal shares.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.peak_bytes = 0  # of one micro-batch between two units, if it spilled nothing
        self._runtime = runtime
        self._allocated_bytes: int | None = None  # at the last reading, if that still counts
        self._unread: list[MicroBatch] = []

    def begin_turn(self) -> None:
        if self._allocated_bytes is None:
            self._allocated_bytes = self._runtime.allocated_bytes()

    def end_turn(self, own: MicroBatch, *, may_wait: bool) -> None:
        """`may_wait` says that the round goes on, and that memory is plentiful."""
        self._unread.append(own)
        if may_wait and self._runtime.device.is_host:
            return
        before, self._allocated_bytes = self._allocated_bytes, self._runtime.allocated_bytes()
        unread, self._unread = self._unread, []
        for each in unread:
            each.growth_bytes = (self._allocated_bytes - (before or 0)) // len(unread)
            each.held_bytes += each.growth_bytes
            if each.phase is not Phase.BETWEEN:
                unspillable_bytes = each.held_bytes - each.packer.waiting_bytes
                each.most_held_bytes = max(each.most_held_bytes, unspillable_bytes)
                self.peak_bytes = max(self.peak_bytes, unspillable_bytes + each.packer.saved_bytes)

    def skip(self) -> None:
        """A micro-batch has ended, and what it has freed is no other's gain."""
        self._allocated_bytes, self._unread = None, []
