"""Gathers sharded tensors into the device cache, and starts reductions of gradients, in rounds.

A rank that lacks tensors, or has a bucket of gradients, arrives for a round. What every rank wants
is gathered by collectives. A rank fetches the rest on its own, from the others' serving threads.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from overspill import _native
from overspill.core.cache.cached_tensor import Role
from overspill.core.cache.device_cache import Access, CachedTensor, DeviceCache, OtherRanks
from overspill.core.device import Device, Event
from overspill.core.ranks import resharding
from overspill.core.ranks.collectives import BY_BACKEND
from overspill.core.ranks.group import ConnectedGroup, Decision, Outcome, Purpose
from overspill.core.ranks.interface import Sharding
from overspill.core.ranks.ledger import Entries
from overspill.core.ranks.reduction import Reductions, Summand
from overspill.core.ranks.shards import Shards

_BUCKETS_IN_WINDOW = 8
_IMMINENT_USES = 3
_BACKWARD_POSITION = 1 << 60
_LEAST_BUCKET_BYTES = 256 << 10
IN_FLIGHT = (
    "A gradient was used while the ranks are averaging it. Use it in its own parameter's hook, or "
    "after backward(), and give each parameter a `.grad` of its own."
)


class Gradients(Protocol):
    """The backward pass that is under way."""

    fresh_bytes: int  # of the ready gradients that the coordinator has not heard of

    def ready(self) -> list[int]:
        """The weights, by number, whose gradients can be averaged now."""

    def remaining(self) -> list[int]:
        """As `ready`, once the pass has ended."""

    def entries(self) -> Entries:
        """The entries that rank 0's ledger lacks."""

    def guards(self, tensor: CachedTensor) -> bool:
        """Whether the tensor is a sharded gradient whose shards may be changing."""

    def hand_over(self, weight: int, is_disputed: bool) -> list[Summand]:
        """One for each tile."""


class Exchange(Sharding, OtherRanks):
    gradients: Gradients | None

    def __init__(self, group: ConnectedGroup, device: Device, process_group: Any) -> None:
        self.group, self.device = group, device
        self.rank, self.size = group.rank, group.size
        self.shards = Shards(group)
        self.lock = self.shards.lock
        self._collectives = BY_BACKEND[device.backend](group, process_group)
        self._reductions = Reductions(device, self._collectives, self.rank, self.size)
        self._guesses_refused = False
        self._position = 0
        self._gathered_bytes = self._rounds = 0
        # For each open `writing_weights` block, the weights that it has yet to reshard.
        self._written: list[dict[int, CachedTensor]] = []

    def reshard(
        self, barrier: str, checks: Iterable[resharding.Check], *, winner: int | None = None
    ) -> None:
        resharding.reshard(self.shards, barrier, list(checks), winner=winner)

    def shard_to_fill(self, tensor: CachedTensor) -> int:
        self.shards.register(tensor, reuse=True)
        return tensor.shard_range(self.rank)[0]

    def room_for(self, tensor: CachedTensor) -> object:
        return self.shards.create(tensor)

    @contextlib.contextmanager
    def writing_weights(self) -> Iterator[None]:
        self._written.append({})
        try:
            yield
            self._reshard_written()
        finally:
            self._written.pop()

    @property
    def is_writing_weights(self) -> bool:
        return bool(self._written)

    @contextlib.contextmanager
    def pausing_writes(self) -> Iterator[None]:
        """For a block inside `writing_weights` in which the ranks write different weights."""
        if self._written:
            self._reshard_written()
        with self.keeping_local():
            yield

    @contextlib.contextmanager
    def keeping_local(self) -> Iterator[None]:
        """A weight that this block writes stays local, until it is written again."""
        paused, self._written = self._written, []
        try:
            yield
        finally:
            self._written = paused

    def before_use(self, accesses: Sequence[Access]) -> None:
        self.group.check()
        writes = {each[0] for each in accesses if each[1] is not _native.AccessMode.READ}
        if self._written and writes:
            pending = writes.union(self._written[-1].values())
            if len(pending) > 1 and sum(each.size_bytes for each in pending) > self._bucket_bytes():
                self._reshard_written()
        for tensor, _, _ in accesses:
            self.check_readable(tensor)
            # Weights are numbered much as the forward pass uses them.
            if (number := tensor.shard_id) is not None:
                self._position = number if self.gradients is None else _BACKWARD_POSITION - number

    def check_readable(self, tensor: CachedTensor) -> None:
        if self.gradients is not None and self.gradients.guards(tensor):
            raise _native.Error(IN_FLIGHT)

    def after_write(self, tensor: CachedTensor) -> None:
        if self._written and tensor.role is Role.WEIGHT:
            self._written[-1][id(tensor)] = tensor

    def drop_shard(self, shard_id: int) -> None:
        self.shards.drop(shard_id)

    def bring(
        self,
        cache: DeviceCache,
        needed: list[CachedTensor],
        guesses: list[CachedTensor],
        *,
        may_start: bool,
    ) -> None:
        if not (needed or (may_start and self._is_round_due(cache, guesses))):
            return
        while True:
            wanted = {
                tensor.shard_id: tensor
                for tensor in (*needed, *guesses)
                if tensor.shard_id is not None and tensor.buffer and not tensor.is_current
            }
            if not self.group.may_ask():
                self._fetch(list(wanted.values()))
                return
            decision = self._arrive(Purpose.ROUND, wanted=list(wanted), position=self._position)
            self._guesses_refused = bool(wanted) and not decision.gather
            if decision.outcome is Outcome.ROUND:
                self._carry_out([wanted[shard_id] for shard_id in decision.gather], decision)
            elif decision.outcome is Outcome.ALONE:
                self._guesses_refused = False
                self._fetch(list(wanted.values()))
            else:
                self._fetch([tensor for tensor in needed if not tensor.is_current])
            if all(tensor.is_current for tensor in needed):
                return

    def end_backward(self, barrier: str, digest: str) -> bool:
        """Takes part in rounds until all gradients are stored. False if the digests differ."""
        with self.lock:
            details = {"barrier": barrier, "digest": digest, "ends_backward": True}
            while (decision := self._arrive(Purpose.REQUIRED, **details)).outcome is Outcome.ROUND:
                self._carry_out([], decision)
            while self.end_a_reduction():
                pass
            self._guesses_refused = False
            return decision.outcome is Outcome.MET

    def add_up(self, values: torch.Tensor) -> None:
        """After a barrier: sums an ordinary tensor on the device, in place."""
        with self.group.together(), self.group.issuing:
            issue = functools.partial(self._collectives.add_up, values)
            self.device.wait(self.device.exchange(issue, [values], [self.device.mark()]))

    def end_a_reduction(self) -> bool:
        return self._reductions.end_oldest()

    def stats(self) -> dict[str, Any]:
        both_ways = self._gathered_bytes + self._reductions.sent_bytes
        return {
            "bytes_sent": both_ways + self.shards.served_bytes,
            "bytes_received": both_ways + self.shards.fetched_bytes,
            "bytes_fetched": self.shards.fetched_bytes,
            "rank_wait_seconds": self.group.wait_seconds,
            "rounds": self._rounds,
        }

    def _bucket_bytes(self) -> int:
        """A size that is the same on all ranks, and that fits the smallest device cache."""
        return max(self.shards.largest_bytes // 2, _LEAST_BUCKET_BYTES)

    def _reshard_written(self) -> None:
        written, self._written[-1] = self._written[-1], {}
        checks = [resharding.Check("a new weight", tensor) for tensor in written.values()]
        self.reshard("building the model", checks, winner=0)

    def _is_round_due(self, cache: DeviceCache, guesses: list[CachedTensor]) -> bool:
        due_bytes = cache.memory.window.size_bytes // _BUCKETS_IN_WINDOW
        if self.gradients is not None and self.gradients.fresh_bytes >= due_bytes:
            return True
        if not guesses or self._guesses_refused:
            return False
        imminent = guesses[0].key in cache.expected_keys[:_IMMINENT_USES]
        return imminent or sum(tensor.size_bytes for tensor in guesses) >= due_bytes

    def _arrive(self, purpose: _native.Purpose, **details: Any) -> Decision:
        if self.gradients is not None:
            has_ended = details.get("ends_backward")
            details["ready"] = self.gradients.remaining() if has_ended else self.gradients.ready()
            details["entries"] = self.gradients.entries()
            self.gradients.fresh_bytes = 0
        return self.group.arrive(purpose, **details)

    def _carry_out(self, gather: list[CachedTensor], decision: Decision) -> None:
        # Alone, so that no round starts within this round.
        with self.group.together(), self.group.issuing, self.group.alone():
            self._rounds += 1
            if gather:
                self._gather(gather)
            if decision.reduce:
                # Reductions end here, and not as they complete: all ranks must free their buffers
                # at the same points, or they would want different tensors.
                while self.end_a_reduction():
                    pass
                assert self.gradients is not None, (
                    "the coordinator reduces only what all are ready for"
                )
                hand_over, disputed = self.gradients.hand_over, set(decision.disputed)
                summands = (
                    x for each in decision.reduce for x in hand_over(each, each in disputed)
                )
                self._reductions.start(summands, self._bucket_bytes())

    def _gather(self, tensors: list[CachedTensor]) -> None:
        after: list[Event] = []
        rows = []
        for tensor in tensors:
            assert tensor.buffer is not None
            after += self._upload_own_shard(tensor)
            rows.append(tensor.buffer.bytes(0, tensor.padded_bytes).view(self.size, -1))
            self._gathered_bytes += tensor.shard_bytes * (self.size - 1)
        event = self.device.exchange(functools.partial(self._collectives.gather, rows), rows, after)
        for tensor in tensors:
            assert tensor.buffer is not None
            tensor.buffer.written_by(event)
            tensor.filled()

    def _fetch(self, tensors: list[CachedTensor]) -> None:
        if not self.device.is_host:
            for tensor in tensors:
                self._fetch_to_device(tensor)
            return
        targets = []
        for tensor in tensors:
            assert tensor.buffer is not None
            for event in self._upload_own_shard(tensor):
                event.synchronize()
            targets.append((tensor, tensor.buffer.bytes(0, tensor.size_bytes)))
        if targets:
            self.shards.fetch(targets)
        for tensor in tensors:
            tensor.filled()

    def _fetch_to_device(self, tensor: CachedTensor) -> None:
        buffer = tensor.buffer
        assert buffer is not None
        host = torch.empty(tensor.size_bytes, dtype=torch.uint8, device="cpu")
        self.shards.fetch([(tensor, host)])
        buffer.written_by(self.device.upload(buffer.bytes(0, len(host)), host, buffer.accesses))
        buffer.written_by(self._upload_own_shard(tensor)[-1])
        tensor.filled()

    def _upload_own_shard(self, tensor: CachedTensor) -> list[Event]:
        """Returns the events that any other write to the buffer must follow."""
        buffer, (begin, end) = tensor.buffer, tensor.shard_range(self.rank)
        assert buffer is not None and tensor.stored is not None
        if begin == end:
            return buffer.accesses
        return [tensor.cache.read_shard(tensor, buffer.bytes(begin, end), buffer.accesses)]
