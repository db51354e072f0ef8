"""Averages the ranks' gradients into each rank's slice, behind the backward pass."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch

from overspill.device import Device, Event
from overspill.ranks.collectives import Gloo, Nccl
from overspill.stage.room import Buffer
from overspill.stage.stage import StageLease, whole
from overspill.stage.staged import Staged


class Summand(NamedTuple):
    part: Staged  # this rank's own gradient, which is used up
    total: Staged  # shared
    factor: float  # by which the total's old values count; 0 if it has none
    wire_dtype: torch.dtype


class _Flying(NamedTuple):
    total: Staged
    factor: float
    lease: StageLease
    inbox: Buffer | None
    result: torch.Tensor


class Reductions:
    def __init__(self, device: Device, collectives: Gloo | Nccl, rank: int, size: int) -> None:
        self.sent_bytes = 0
        self._device, self._collectives, self._rank, self._size = device, collectives, rank, size
        self._flying: deque[tuple[Event, list[_Flying]]] = deque()

    def start(self, summands: Iterable[Summand], bucket_bytes: int) -> None:
        """All ranks must give the same sizes, so that they make the same buckets."""
        bucket: list[Summand] = []
        for summand in (each for each in summands if each.part.count > 0):
            size_bytes = sum(each.part.size_bytes for each in (*bucket, summand))
            if bucket and (size_bytes > bucket_bytes or summand.wire_dtype != bucket[0].wire_dtype):
                self._start_bucket(bucket)
                bucket = []
            bucket.append(summand)
        if bucket:
            self._start_bucket(bucket)

    def end_oldest(self, *, if_arrived: bool = False) -> bool:
        if not self._flying or (if_arrived and not self._flying[0][0].query()):
            return False
        event, bucket = self._flying.popleft()
        self._device.wait(event)
        while bucket:
            self._store(bucket.pop(0))
        return True

    def _start_bucket(self, bucket: list[Summand]) -> None:
        flying, tensors = [], []
        for part, total, factor, wire_dtype in bucket:
            (lease,) = part.stage.acquire([whole(part)], quietly=True)
            part.is_dirty = part.is_current = False
            rows = lease.bytes.view(part.dtype).view(self._size, -1)
            if self._collectives.needs_inbox:
                inbox = part.stage.cache.take(part.padded_bytes)
                result = inbox.bytes(0, part.padded_bytes).view(part.dtype).view_as(rows)
            else:
                for event in lease.buffer.accesses:
                    self._device.wait(event)
                inbox, result = None, rows.to(wire_dtype)
            tensors.append(rows if inbox else result)
            flying.append(_Flying(total, factor, lease, inbox, result))
            self.sent_bytes += tensors[-1][0].nbytes * (self._size - 1)
        inboxes = [each.result for each in flying]
        earlier = [event for each in flying if each.inbox for event in each.inbox.accesses]
        issue = functools.partial(self._collectives.reduce, tensors, inboxes)
        event = self._device.exchange(issue, [*tensors, *inboxes], [*earlier, self._device.mark()])
        self._flying.append((event, flying))

    def _store(self, flying: _Flying) -> None:
        total, device, buffer = flying.total, self._device, flying.lease.buffer
        stage, stored = total.stage, total.stored
        assert stored is not None
        self._collectives.finish_mean(flying.result)
        # The part's buffer has served, so two of its rows take the new values and the old.
        count = stored.size_bytes // total.dtype.itemsize
        rows = flying.lease.bytes.view(total.dtype).view(self._size, -1)[:, :count]
        mean, old = flying.result[self._rank, :count], rows[self._rank - 1]
        if count > 0:
            if mean.dtype != total.dtype:
                mean = rows[self._rank].copy_(mean)
            if flying.factor != 0:
                device.wait(stage.copier.upload(old.view(torch.uint8), stored, 0, [device.mark()]))
                mean.add_(old, alpha=flying.factor)
            event = stage.copier.download(stored, 0, mean.view(torch.uint8), [device.mark()])
            (flying.inbox or buffer).reads["download"] = event
        stage.note_change(total)
        stage.cache.discard(flying.lease.tensor)
        if flying.inbox is not None:
            flying.inbox.reads["compute"] = device.mark()
            stage.cache.free(flying.inbox)
