"""This rank's shards of the sharded tensors, served to any rank that fetches on its own."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from overspill import _native
from overspill.core.cache.copies import bytes_of
from overspill.core.cache.device_cache import CachedTensor, DeviceCache
from overspill.core.ranks.group import ConnectedGroup
from overspill.core.ranks.link import FOREVER, Message

_MOST_TAGS = 1 << 30


class _Worker:
    """A thread for gloo's waits, which nothing can interrupt."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.submit = self._tasks.put
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        while True:
            self._tasks.get()()


class Shards:
    """A shard is kept until every rank has dropped its tensor, since another may yet ask for it."""

    def __init__(self, group: ConnectedGroup) -> None:
        self.served_bytes = self.fetched_bytes = 0
        self.largest_bytes = 0  # of the sharded tensors, and so the same on all ranks
        self.dropped_here: set[int] = set()
        self.group = group
        # All device caches use this lock. It lets Ctrl-C in, to end any wait for the ranks.
        self.lock = threading.RLock()
        self._kept: dict[int, tuple[DeviceCache, _native.Tensor]] = {}
        self._shard_ids, self._tags = itertools.count(1), itertools.count()
        self._server, self._receiver = _Worker("overspill-serve"), _Worker("overspill-fetch")
        group.on_release = self._release
        group.on_fetch = lambda request: self._server.submit(lambda: self._serve(request))

    def create(self, tensor: CachedTensor) -> _native.Tensor:
        begin, end = _native.shard_of(tensor.count, self.group.rank, self.group.size)
        return tensor.cache.create_stored(tensor, end - begin, begin)

    def register(self, tensor: CachedTensor, *, reuse: bool = False) -> _native.Tensor:
        """Makes the tensor sharded, and returns the shard to fill. A new shard holds zeros,
        or its part of the weight's files.

        All ranks must register the same tensors in one order, and pass a barrier before a read.
        """
        shard = None
        if reuse and tensor.shard_id is not None:
            shard = tensor.stored
            tensor.cache.forget_shard(tensor.shard_id)
        shard = shard or self.create(tensor)
        shard_id = next(self._shard_ids)
        self._kept[shard_id] = (tensor.cache, shard)
        self.largest_bytes = max(self.largest_bytes, tensor.size_bytes)
        tensor.become_sharded(shard_id, shard)
        return shard

    def drop(self, shard_id: int) -> None:
        self.dropped_here.add(shard_id)
        self.group.dropped.append(shard_id)

    def fetch(self, targets: Sequence[tuple[CachedTensor, torch.Tensor]]) -> None:
        """Fills in the other ranks' shards. The tensors are on the host."""
        group, receiving, request = self.group, [], []
        with group.together():
            try:
                for tensor, target in targets:
                    tag, holders = 1 + next(self._tags) % _MOST_TAGS, 0
                    for rank in range(group.size):
                        begin, end = tensor.shard_range(rank)
                        holders += begin < end
                        if rank != group.rank and begin < end:
                            receiving.append(group.gloo.recv([target[begin:end]], rank, tag))
                            self.fetched_bytes += end - begin
                    request.append([tensor.shard_id, tag, holders])
            except RuntimeError as error:
                group.lose_transfer(error)
            group.link.send(0, {"fetch": request, "for": group.rank})
            outcome: list[Exception | None] = []
            self._receiver.submit(lambda: self._receive(receiving, outcome))
            group.wait_until(lambda: outcome)
            if outcome[0] is not None:
                group.lose_transfer(outcome[0])

    def _receive(self, works: list[Any], outcome: list[Exception | None]) -> None:
        failure = None
        try:
            while works:
                works.pop().wait(FOREVER)
        except RuntimeError as error:
            failure = error
        with self.group.announcing():
            outcome.append(failure)

    def _serve(self, request: Message) -> None:
        """Tags need not differ between askers, since gloo matches them for each pair of ranks."""
        group = self.group
        if request["for"] == group.rank:
            return
        try:
            for shard_id, tag, holders in request["fetch"]:
                # The last ranks' shards may be empty. The asker does not wait for those, so by now
                # they may have been released.
                if group.rank < holders:
                    self._send(self._read(shard_id), request["for"], tag)
        except Exception as error:
            group.fail_with(error)

    def _read(self, shard_id: int) -> torch.Tensor:
        cache, stored = self._kept[shard_id]
        if (values := cache.newer_shard(shard_id)) is not None:
            return values
        access = (stored, _native.AccessMode.READ, [(0, stored.size_bytes)])
        return bytes_of(cache.engine.acquire([access], False)[0])

    def _send(self, values: torch.Tensor, rank: int, tag: int) -> None:
        try:
            self.group.gloo.send([values], rank, tag).wait(FOREVER)
        except RuntimeError as error:
            self.group.lose_transfer(error)
        self.served_bytes += len(values)

    def _release(self, shard_ids: list[int]) -> None:
        for shard_id in shard_ids:
            self._kept.pop(shard_id)[0].forget_shard(shard_id)
            self.dropped_here.discard(shard_id)
