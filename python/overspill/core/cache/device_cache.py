"""Stands in for the engine where operators cannot run on its frames: on a GPU, or on several ranks.

The device cache has the engine's methods, for tensors of its own. It brings each operand whole into
a buffer, ahead of use where it can, and carries back what was written. The native `Residency`
decides what stays, what is evicted and what is fetched ahead.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch

from overspill import _native
from overspill.base.signals import UninterruptedLock, uninterrupted
from overspill.core.cache import file_runs
from overspill.core.cache.budget import Budget
from overspill.core.cache.buffers import Buffer, aligned, tensor_over
from overspill.core.cache.cached_tensor import Entry, Role, Values
from overspill.core.cache.copies import Copier
from overspill.core.cache.file_runs import FileRun
from overspill.core.cache.memory import Memory
from overspill.core.cache.stash import Stashes
from overspill.core.cache.tier import Family
from overspill.core.device import Device, Event

Mode = _native.AccessMode
_MOST_GUESSES_AT_ONCE = 4  # queuing them delays the operator's own launch

TORCH_TYPES = {
    _native.DType.BYTE: torch.uint8,
    _native.DType.BFLOAT16: torch.bfloat16,
    _native.DType.FLOAT16: torch.float16,
    _native.DType.FLOAT32: torch.float32,
    _native.DType.FLOAT64: torch.float64,
}


class CachedTensor(Entry):
    """A tensor is *local* or *sharded*. This rank stores all of a local tensor, and may change it
    at any time. Each rank stores one shard of a sharded tensor, which changes only while all ranks
    are at a barrier. A write makes a sharded tensor local again."""

    shard_id: int | None = None  # the same on all ranks; None while the tensor is local
    family: Family | None = None  # of a weight, and of its gradients
    is_head = True  # of its family
    writes = 0  # of a gradient
    _runs: Sequence[FileRun] = ()

    def __init__(
        self,
        cache: DeviceCache,
        role: _native.Role,
        key: int,
        type: _native.DType,
        count: int,
        format: _native.Format | None = None,
    ) -> None:
        """A key of 0 is for a tensor that stands for a shard, and so needs no padding. With a
        `format`, the type is BYTE, and the count is of the values."""
        self.cache, self.role, self.key, self.type, self.count = cache, role, key, type, count
        self.dtype, self.format = TORCH_TYPES[type], format
        self.size_bytes = self.bytes_for(count)
        # Collectives need equal shards, so a buffer has room past the tensor's end.
        self.shard_bytes = self.bytes_for(cache.shard_length(count))
        self.padded_bytes = self.shard_bytes * cache.ranks.size if key else self.size_bytes
        self.stored: _native.Tensor | None = None  # the whole tensor, or this rank's shard
        self.sum_of_squares = 0.0  # of a sharded gradient
        residency = cache.memory.residency
        super().__init__(_native.Slot(residency, aligned(self.padded_bytes), role, key))

    def bytes_for(self, count: int) -> int:
        return count * self.dtype.itemsize if self.format is None else self.format.size_bytes(count)

    @property
    def runs(self) -> Sequence[FileRun]:
        """The weight's bytes in the model's files, until it is first changed."""
        return self._runs if self.generation == 1 else ()

    def take_from(self, runs: Sequence[FileRun]) -> None:
        self._runs = runs
        self.changed_in_store()

    def shard_range(self, rank: int) -> tuple[int, int]:
        """Where that rank's shard begins and ends, in bytes."""
        begin, end = _native.shard_of(self.count, rank, self.cache.ranks.size)
        return self.bytes_for(begin), self.bytes_for(end)

    def become_sharded(self, shard_id: int, shard: _native.Tensor) -> None:
        self.become_local()
        self.shard_id, self.stored = shard_id, shard
        self.cache.note_change(self)

    def become_local(self) -> None:
        """Gives up the shard. The buffer must have all values that are still needed."""
        if self.shard_id is not None:
            self.cache.ranks.drop_shard(self.shard_id)
            self.shard_id = self.stored = None

    def write_back(self) -> None:
        self.cache._download(self, 0, self.size_bytes)
        self.written_back()

    def __del__(self) -> None:
        # This may run on any thread, and in the middle of anything.
        if self.buffer is not None:
            self.cache.memory.orphans.append(self.buffer)
        if self.shard_id is not None:
            self.cache.ranks.drop_shard(self.shard_id)
        if self.family is not None and self.is_head:
            self.cache.memory.tier.gone.append(self.family)


Access = tuple[CachedTensor, _native.AccessMode, Sequence[tuple[int, int]]]


def whole(tensor: CachedTensor, mode: _native.AccessMode = Mode.READ) -> Access:
    return tensor, mode, [(0, tensor.size_bytes)]


class OtherRanks:
    """What a device cache asks of the ranks that hold the other shards. This class is the answer
    for a group of one, in which no tensor is ever sharded. `Exchange` is the one for several."""

    rank, size = 0, 1

    def __init__(self) -> None:
        # The cache's lock. It defers Ctrl-C, because a copy that was queued but not recorded would
        # race with its buffer's next use.
        self.lock: AbstractContextManager[Any] = UninterruptedLock()

    def before_use(self, accesses: Sequence[Access]) -> None: ...
    def check_readable(self, tensor: CachedTensor) -> None: ...
    def after_write(self, tensor: CachedTensor) -> None: ...
    def drop_shard(self, shard_id: int) -> None: ...

    def bring(
        self,
        cache: DeviceCache,
        needed: list[CachedTensor],
        guesses: list[CachedTensor],
        *,
        may_start: bool,
    ) -> None:
        """Fills the buffers of all needed sharded tensors, and perhaps those of the guesses."""

    def end_a_reduction(self) -> bool:
        """Frees the buffers of the oldest reduction under way, and says whether there was one."""
        return False


class CacheLease:
    """Holds a buffer for as long as the lease, or any tensor over `memory`, lives."""

    def __init__(
        self, tensor: CachedTensor, mode: _native.AccessMode, ranges: Sequence[tuple[int, int]]
    ) -> None:
        self.tensor, self.mode = tensor, mode
        self.begin = min(ranges, default=(0, 0))[0]
        self.end = max((end for _, end in ranges), default=0)
        self.buffer = tensor.cache.memory.lend(tensor)
        self.memory = self.buffer.memory
        self._hold = tensor_over(self.memory)

    @property
    def bytes(self) -> torch.Tensor:
        """The tensor with its padding, valid only while the lease lives."""
        return self.buffer.bytes(0, self.tensor.padded_bytes)

    def commit(self) -> None:
        """Call it once a write has been queued. Without it the write may be lost."""
        if self.mode is not Mode.READ:
            self.tensor.cache._commit(self)


class DeviceCache:
    def __init__(
        self, engine: _native.Engine, device: Device, ranks: OtherRanks, device_bytes: int | None
    ) -> None:
        self.engine, self.device, self.ranks, self.lock = engine, device, ranks, ranks.lock
        self.budget = Budget(engine, device, device_bytes)
        self.copier = Copier(engine, device)
        self.memory = Memory(device, ranks.end_a_reduction)
        self.stashes = Stashes(engine, device, self.copier, self.lock)
        self._residency = self.memory.residency
        self.expected_keys: list[int] = []  # of the next uses, in order
        # On several ranks a written tensor stays in its buffer, since it is likely to be sharded or
        # averaged before its room is needed. One rank writes it to the engine at once.
        self._writes_through = ranks.size == 1
        self._keys = itertools.count(1)
        self._by_key: weakref.WeakValueDictionary[int, CachedTensor] = weakref.WeakValueDictionary()
        self._uncommitted: weakref.WeakSet[CachedTensor] = weakref.WeakSet()
        self._unwritten: weakref.WeakSet[CachedTensor] = weakref.WeakSet()  # until the hold ends
        self._largest_bytes = self._operand_bytes = 0
        self._hits = self._misses = 0
        self._has_more_guesses = self._is_holding = False

    def shard_length(self, count: int) -> int:
        return count if self.ranks.size == 1 else _native.shard_length(count, self.ranks.size)

    def create_weight(
        self, type: _native.DType, count: int, runs: Sequence[FileRun] = ()
    ) -> CachedTensor:
        weight = self._create(Role.WEIGHT, next(self._keys), type, count, runs=runs)
        if not self.device.is_host:
            weight.kind, weight.family = _native.Kind.FROZEN, Family()
            with self.lock:
                self.memory.tier.set_need(weight.family, weight.kind, weight.slot.room_bytes)
                self.copier.pins.expect(self.memory.tier.weight_bytes // self.ranks.size)
        return weight

    def create_state(self, type: _native.DType, count: int) -> CachedTensor:
        return self._create(Role.STATE, next(self._keys), type, count)

    def create_coded(self, format: _native.Format, count: int) -> CachedTensor:
        return self._create(Role.STATE, next(self._keys), _native.DType.BYTE, count, format)

    def create_gradient(
        self, weight: CachedTensor, type: _native.DType, count: int
    ) -> CachedTensor:
        return self._create(Role.GRADIENT, weight.key | _native.GRADIENT_KEY_BIT, type, count)

    def acquire(self, accesses: Sequence[Access], *, quietly: bool = False) -> list[CacheLease]:
        """`quietly` is for uses that are no part of the model's order."""
        self.device.check_usable()
        with self.lock:
            self._catch_up()
            if self.budget.count_use():
                self.make_room()
            writes = any(mode is not Mode.READ for _, mode, _ in accesses)
            if not quietly:
                self.ranks.before_use(accesses)
            self.provide_for(operand_bytes=sum(each[0].slot.room_bytes for each in accesses))
            # Operands that have a buffer are pinned first, or another operand might evict them.
            ordered = sorted(accesses, key=lambda each: (not each[0].buffer, -each[0].size_bytes))
            by_tensor = {access[0]: CacheLease(*access) for access in ordered}
            leases = [by_tensor[tensor] for tensor, _, _ in accesses]
            needed = [lease.tensor for lease in leases if not self._fill(lease, quietly)]
            guesses = [] if quietly else self._fetch_ahead()
            # In a write, a round could take away the very gradient that is being added to.
            self.ranks.bring(self, needed, guesses, may_start=not (writes or quietly))
            for lease in leases:
                buffer, reads = lease.buffer, lease.mode is Mode.READ
                if not (reads and buffer.is_ready and self.device.is_steady()):
                    self.copier.stalls.follow(buffer.writes if reads else buffer.accesses)
                buffer.is_ready = reads  # a write may fail half way
                if not quietly:
                    self._residency.hold(lease.tensor.slot)
                if not reads:
                    self._uncommitted.add(lease.tensor)
            return leases

    def defer_update(
        self,
        rule: _native.UpdateRule,
        weight: CachedTensor,
        remainder: CachedTensor | None,
        gradient: CachedTensor,
        moments: Sequence[CachedTensor],
    ) -> None:
        """If the weight is sharded, all operands must be. If it is local, they are made local."""
        outputs = [weight, *filter(None, [remainder]), *moments]
        with self.lock:
            self._catch_up()
            for tensor in (*outputs, gradient) if weight.shard_id is None else ():
                if tensor.shard_id is not None:
                    self.acquire([whole(tensor, Mode.MODIFY)], quietly=True)[0].commit()
            operands = (
                self.stored(weight),
                self.stored(remainder) if remainder else None,
                self.stored(gradient),
                [self.stored(moment) for moment in moments],
            )
            for tensor in outputs:  # first, since a Ctrl-C may follow the update at once
                self.note_change(tensor)
            uninterrupted.wait_for(self.engine.defer_update, rule, *operands)
            gradient.consume()
            self.memory.discard(gradient)

    def sum_of_squares(self, tensor: CachedTensor) -> float:
        if tensor.shard_id is not None:
            self.ranks.check_readable(tensor)
            return tensor.sum_of_squares
        if tensor.values is Values.ZERO:
            return 0.0
        return self.engine.sum_of_squares(self.stored(tensor))

    def begin_hold(self) -> None:
        with self.lock:
            self.end_hold()
            self._residency.begin_hold()
            self._is_holding = True

    def end_hold(self) -> None:
        with self.lock:
            self._catch_up()
            self._residency.end_hold()
            self._is_holding = False
            for tensor in sorted(self._unwritten, key=attrgetter("key"), reverse=True):
                if tensor.is_dirty:
                    tensor.write_back()
                self._unwritten.discard(tensor)

    def end_step(self) -> None:
        with self.lock:
            self._catch_up()
            self._residency.record_step()
            self.copier.stalls.seconds()
            if self.budget.follows_activations:
                self.budget.end_step()
        self.engine.end_step()

    def make_room(self, coming_bytes: int = 0) -> None:
        """Gives back the memory that the default budget would keep from the GPU's other tensors."""
        if self.budget.follows_activations:
            with self.lock:
                self.memory.sweep()
                self.budget.look(self.memory.used_bytes, coming_bytes)
                if self.budget.resident_bytes != self.memory.tier.room_bytes:
                    self.memory.set_resident_room(self.budget.resident_bytes)

    def end_a_copy(self) -> bool:
        """For an engine that lacks room: waits for the oldest copy, and so ends its lease."""
        return self.copier.end_oldest()

    def stored(self, tensor: CachedTensor) -> _native.Tensor:
        """The engine's tensor, up to date and with no copy under way."""
        with self.lock:
            self._catch_up()
            if tensor.is_dirty:
                tensor.write_back()
            stored = self._home(tensor)
            self.copier.finish(stored)
            return stored

    def read_shard(self, tensor: CachedTensor, target: torch.Tensor, after: list[Event]) -> Event:
        """Copies this rank's shard, which is not empty, to the device."""
        return self.copier.upload(target, self._home(tensor), 0, after)

    def write_shard(self, tensor: CachedTensor, source: torch.Tensor) -> Event:
        """Replaces this rank's shard by what the compute queue has made."""
        return self.copier.download(self._home(tensor), 0, source, [self.device.mark()])

    def end_shard_writes(self, tensor: CachedTensor) -> None:
        """After this, another rank may ask for the shard."""
        self.stored(tensor)

    def shard_sum_of_squares(self, tensor: CachedTensor) -> float:
        return self.engine.sum_of_squares(self.stored(tensor))

    def newer_shard(self, shard_id: int) -> torch.Tensor | None:
        """A shard's bytes on the host, if the engine's are out of date. For any thread, and it
        takes no lock, since the training thread may be waiting for the rank that asks."""
        return None

    def forget_shard(self, shard_id: int) -> None:
        """No rank will ask for its present values again. For any thread."""

    def note_change(self, tensor: CachedTensor) -> None:
        """The engine's tensor has new values."""
        with self.lock:
            tensor.changed_in_store()
            if not tensor.slot.is_resident:
                self.memory.discard(tensor)

    def create_stored(self, tensor: CachedTensor, count: int, first: int = 0) -> _native.Tensor:
        """A place in the engine for the tensor, or for its shard from that element on."""
        weight = self._by_key.get(tensor.key & ~_native.GRADIENT_KEY_BIT)
        if tensor.role is Role.GRADIENT and weight is not None and weight.stored is not None:
            return self.engine.create_gradient(weight.stored, tensor.type, count)
        if tensor.format is not None:
            return self.engine.create_coded(tensor.format, count)
        if tensor.role is Role.WEIGHT:
            span = tensor.bytes_for(first), tensor.bytes_for(first + count)
            return self.engine.create_weight(
                tensor.type, count, file_runs.part_of(tensor.runs, *span)
            )
        return self.engine.create_state(tensor.type, count)

    def provide_for(self, largest_bytes: int = 0, operand_bytes: int = 0) -> None:
        if largest_bytes <= self._largest_bytes and operand_bytes <= self.memory.window.size_bytes:
            return
        with self.lock:
            demand = (
                max(largest_bytes, self._largest_bytes),
                max(operand_bytes, self._operand_bytes),
            )
            self.memory.resize(*self.budget.divide(*demand))
            self._largest_bytes, self._operand_bytes = demand
            self.stashes.fit_to(self.memory.window.size_bytes)

    def stats(self) -> dict[str, Any]:
        with self.lock:
            waits = {
                f"gpu_wait_for_{x}_seconds": y for x, y in self.copier.stalls.seconds().items()
            }
        return {
            **waits,
            "uploaded_bytes": self.copier.uploaded_bytes,
            "downloaded_bytes": self.copier.downloaded_bytes,
            "unpinned_bytes": self.copier.pins.unpinned_bytes,
            "stage_hits": self._hits,
            "stage_misses": self._misses,
            "stage_peak_bytes": self.memory.peak_bytes,
            "stage_resident_bytes": self._residency.resident_bytes,
            "device_memory_budget_bytes": 0 if self.device.is_host else self.budget.device_bytes,
        }

    def _catch_up(self) -> None:
        """Notes the operators, copies and failed writes that have ended. The lock is held."""
        self.memory.sweep()
        self.copier.reap()
        self.stashes.sweep()
        for tensor in list(self._uncommitted) if self._uncommitted else ():
            if tensor.buffer is None or not tensor.buffer.is_held:
                self._uncommitted.discard(tensor)
                tensor.write_failed()

    def _create(
        self,
        role: _native.Role,
        key: int,
        type: _native.DType,
        count: int,
        format: _native.Format | None = None,
        runs: Sequence[FileRun] = (),
    ) -> CachedTensor:
        tensor = CachedTensor(self, role, key, type, count, format)
        if runs:
            tensor.take_from(runs)
        if role is not Role.STATE:
            self.provide_for(largest_bytes=tensor.size_bytes)
        self._by_key[key] = tensor
        if self._needs_home_at_once(tensor):
            self._home(tensor)
        return tensor

    def _needs_home_at_once(self, tensor: CachedTensor) -> bool:
        return self._writes_through  # otherwise the tensor may be sharded before it needs a place

    def _home(self, tensor: CachedTensor) -> _native.Tensor:
        if tensor.stored is None:
            tensor.stored = self.create_stored(tensor, tensor.count)
        return tensor.stored

    def _is_foreseeable(self, tensor: CachedTensor) -> bool:
        """The ranks average a gradient, so its next use does not read what the last one wrote."""
        return tensor.role is Role.WEIGHT or (tensor.role is Role.GRADIENT and self._writes_through)

    def _fill(self, lease: CacheLease, quietly: bool) -> bool:
        """Queues the upload that the lease needs. Returns False if it needs the other ranks."""
        tensor, size_bytes = lease.tensor, lease.end - lease.begin
        overwrites = lease.mode is Mode.OVERWRITE
        if tensor.size_bytes == 0 or (overwrites and size_bytes == tensor.size_bytes):
            if tensor.role is Role.GRADIENT and not quietly:  # guesses must leave room for it
                self._residency.record(tensor.slot)
            return True
        takes_whole = tensor.shard_id is not None or 2 * size_bytes > tensor.size_bytes
        is_current = tensor.is_current
        if takes_whole and not quietly and self._is_foreseeable(tensor):
            self._residency.tick()
            if self._residency.record(tensor.slot, end_chunk=1):
                self._hits += is_current
                self._misses += not is_current
        if is_current:
            return True
        if tensor.shard_id is not None:
            return False
        if takes_whole or tensor.stored is None:
            self._upload_whole(tensor, lease.buffer)
        elif not overwrites:
            self._upload(tensor, lease.buffer, lease.begin, lease.end)
        return True

    def _fetch_ahead(self) -> list[CachedTensor]:
        """Uploads the tensors that are expected next. Returns those that the ranks must gather."""
        self._residency.look_ahead()
        if self.ranks.size > 1:
            self.expected_keys = self._residency.expected_keys()
        guesses, uploads, self._has_more_guesses = [], 0, False
        for tensor in filter(None, map(self._by_key.get, self._residency.lacking_keys())):
            is_lacking = not tensor.is_current and tensor.values is Values.WRITTEN
            if not (is_lacking and self._is_foreseeable(tensor)):
                continue
            if tensor.shard_id is None and (
                uploads == _MOST_GUESSES_AT_ONCE or not self.copier.can_upload(self._home(tensor))
            ):
                self._has_more_guesses = True
                break
            if (buffer := tensor.buffer or self.memory.place_guess(tensor)) is None:
                break
            if tensor.shard_id is not None:
                guesses.append(tensor)
            elif not buffer.is_held:
                self._upload_whole(tensor, buffer)
                uploads += 1
        return guesses

    def _upload_whole(self, tensor: CachedTensor, buffer: Buffer) -> None:
        if tensor.values is Values.ZERO:
            for event in buffer.accesses:
                self.device.wait(event)
            buffer.bytes(0, tensor.size_bytes).zero_()
            buffer.written_by(self.device.mark())
        else:
            self._upload(tensor, buffer, 0, tensor.size_bytes)
        tensor.filled()

    def _upload(self, tensor: CachedTensor, buffer: Buffer, begin: int, end: int) -> None:
        if begin < end:
            target = buffer.bytes(begin, end)
            buffer.written_by(
                self.copier.upload(target, self._home(tensor), begin, buffer.accesses)
            )

    def _commit(self, lease: CacheLease) -> None:
        tensor = lease.tensor
        with self.lock:
            lease.buffer.written_by(self.device.mark(), in_compute=True)
            self._uncommitted.discard(tensor)
            was_dirty = tensor.is_dirty
            tensor.written(whole=lease.end - lease.begin == tensor.size_bytes)
            if tensor.is_dirty and not self._writes_through:
                tensor.become_local()
                self.ranks.after_write(tensor)
                return
            if tensor.is_dirty and self._puts_off_write_back(tensor):
                return
            # If Ctrl-C ends the wait for a frame, the tensor stays dirty and is written back later.
            self._download(tensor, lease.begin, lease.end)
            if tensor.is_dirty and not was_dirty:
                tensor.written_back()

    def _puts_off_write_back(self, tensor: CachedTensor) -> bool:
        """After each write to a tensor that is local, and dirty."""
        if tensor.slot.is_held:
            self._unwritten.add(tensor)
        return tensor.slot.is_held

    def _download(self, tensor: CachedTensor, begin: int, end: int) -> None:
        buffer = tensor.buffer
        if buffer is not None and begin < end:
            buffer.reads["download"] = self.copier.download(
                self._home(tensor), begin, buffer.bytes(begin, end), buffer.writes
            )
