"""Averages the ranks' gradients into each rank's shard, behind the backward pass."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from overspill import _native
from overspill.core.cache.buffers import Buffer
from overspill.core.cache.copies import bytes_of
from overspill.core.cache.device_cache import CachedTensor, CacheLease, whole
from overspill.core.device import Device, Event
from overspill.core.ranks.collectives import Gloo, Nccl


class Carry(NamedTuple):
    """What rounding has dropped from a 16-bit total. Each rank has the carry of its shard."""

    tensor: CachedTensor  # sharded
    add: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float], None]  # as `add_with_carry`
    is_zero: bool = False


class Summand(NamedTuple):
    part: CachedTensor  # this rank's own gradient, which the reduction consumes
    total: CachedTensor  # sharded
    factor: float  # by which the total's old values count; 0 if it has none
    wire_dtype: torch.dtype
    carry: Carry | None


class _InFlight(NamedTuple):
    total: CachedTensor
    factor: float
    carry: Carry | None
    lease: CacheLease  # of the part
    rows: torch.Tensor  # the part as it is sent: a row for each rank
    buffer: Buffer | None  # holds the inbox, or on a GPU the carry
    inbox: torch.Tensor  # a row from each of the other ranks, or none


class Reductions:
    def __init__(self, device: Device, collectives: Gloo | Nccl, rank: int, size: int) -> None:
        self.sent_bytes = 0
        self._device, self._collectives, self._rank, self._size = device, collectives, rank, size
        self._in_flight: deque[tuple[Event, list[_InFlight]]] = deque()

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

    def end_oldest(self) -> bool:
        if not self._in_flight:
            return False
        event, bucket = self._in_flight.popleft()
        self._device.wait(event)
        while bucket:
            self._store(bucket.pop(0))
        return True

    def _start_bucket(self, bucket: list[Summand]) -> None:
        started = [self._prepare(summand) for summand in bucket]
        tensors, inboxes = [each.rows for each in started], [each.inbox for each in started]
        earlier = [event for each in started if each.buffer for event in each.buffer.accesses]
        issue = functools.partial(self._collectives.reduce, tensors, inboxes)
        event = self._device.exchange(issue, [*tensors, *inboxes], [*earlier, self._device.mark()])
        self._in_flight.append((event, started))
        self.sent_bytes += sum(rows[1:].nbytes for rows in tensors)

    def _prepare(self, summand: Summand) -> _InFlight:
        part, total, factor, wire_dtype, carry = summand
        (lease,) = part.cache.acquire([whole(part)], quietly=True)
        for event in lease.buffer.accesses:  # the reduction will write the buffer
            self._device.wait(event)
        part.invalidate()
        rows = lease.bytes.view(part.dtype).view(self._size, -1)
        if not self._collectives.needs_inbox:
            room = carry and part.cache.memory.take(part.shard_bytes)
            return _InFlight(total, factor, carry, lease, rows.to(wire_dtype), room, rows[:0])
        buffer = part.cache.memory.take(rows[1:].nbytes)
        inbox = buffer.bytes(0, rows[1:].nbytes).view(part.dtype).view_as(rows[1:])
        return _InFlight(total, factor, carry, lease, rows, buffer, inbox)

    def _store(self, reduction: _InFlight) -> None:
        total, cache = reduction.total, reduction.total.cache
        stored = _shard_of(total)
        if reduction.buffer is not None:
            reduction.buffer.written_by(self._device.mark())
        if stored.size_bytes > 0:
            (self._store_in_frame if self._device.is_host else self._download)(reduction, stored)
        cache.note_change(total)
        if reduction.carry is not None:
            cache.note_change(reduction.carry.tensor)
        cache.memory.discard(reduction.lease.tensor)
        if reduction.buffer is not None:
            cache.memory.free(reduction.buffer)

    def _store_in_frame(self, reduction: _InFlight, stored: _native.Tensor) -> None:
        carry, adds = reduction.carry, bool(reduction.factor or reduction.carry)
        mode = _native.AccessMode.MODIFY if adds else _native.AccessMode.OVERWRITE
        shards = [stored] if carry is None else [stored, _shard_of(carry.tensor)]
        leases = reduction.total.cache.engine.acquire(
            [(each, mode, [(0, stored.size_bytes)]) for each in shards]
        )
        frame = bytes_of(leases[0]).view(reduction.total.dtype)
        mean = reduction.rows[self._rank, : len(frame)] if adds else frame
        self._collectives.finish_mean(reduction.rows, reduction.inbox, mean)
        if carry is not None:
            carry.add(frame, bytes_of(leases[1]).view(torch.int16), mean, reduction.factor)
        elif adds:
            torch.add(mean, frame, alpha=reduction.factor, out=frame)
        for lease in leases:
            lease.commit()

    def _download(self, reduction: _InFlight, stored: _native.Tensor) -> None:
        """The part has been sent, so two rows of its buffer take the new values and the old."""
        device, total, carry = self._device, reduction.total, reduction.carry
        cache, dtype = total.cache, total.dtype
        rows = reduction.lease.bytes.view(self._size, -1)[:, : stored.size_bytes]
        mean, old = rows[self._rank], rows[self._rank - 1]
        self._collectives.finish_mean(reduction.rows, reduction.inbox, mean.view(dtype))
        if reduction.factor or carry:
            device.wait(cache.read_shard(total, old, [device.mark()]))
        result = mean
        if carry is not None and reduction.buffer is not None:
            result, low = old, reduction.buffer.bytes(0, stored.size_bytes)
            if carry.is_zero:
                low.zero_()
            else:
                device.wait(cache.read_shard(carry.tensor, low, [device.mark()]))
            carry.add(old.view(dtype), low.view(torch.int16), mean.view(dtype), reduction.factor)
            reduction.buffer.reads["download"] = cache.write_shard(carry.tensor, low)
        elif reduction.factor:
            mean.view(dtype).add_(old.view(dtype), alpha=reduction.factor)
        reduction.lease.buffer.reads["download"] = cache.write_shard(total, result)


def _shard_of(tensor: CachedTensor) -> _native.Tensor:
    assert tensor.stored is not None, "a sharded tensor has its shard"
    return tensor.stored
