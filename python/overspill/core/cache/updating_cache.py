"""What the device caches on a GPU have in common: updates and norms that run there."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import torch

from overspill import _native
from overspill._native import Kind
from overspill.core.cache import updates
from overspill.core.cache.buffers import Buffer
from overspill.core.cache.cached_tensor import Values
from overspill.core.cache.device_cache import CachedTensor, DeviceCache, OtherRanks
from overspill.core.cache.norms import Norms
from overspill.core.cache.tier import Wish
from overspill.core.device import Device


class UpdatingCache(DeviceCache, ABC):
    def __init__(
        self, engine: _native.Engine, device: Device, ranks: OtherRanks, device_bytes: int | None
    ) -> None:
        super().__init__(engine, device, ranks, device_bytes)
        self._norms = Norms(device)
        self._due: dict[CachedTensor, tuple[updates.Terms, updates.Update]] = {}  # by the weight
        self._operands: dict[Buffer, bool] = {}  # of the updates under way, and if they are written

    def place_updates(self, wishes: dict[CachedTensor, Wish]) -> None:
        """Chooses the weights to update on the GPU."""
        with self.lock:
            for weight in wishes:
                self._mark_trained(weight)
            self.memory.tier.grant(wishes.values(), self.budget.update_room_bytes)

    def make_room_for_updates(self) -> None:
        elements = updates.batch_elements(self.memory.window.size_bytes)
        self.make_room(elements * updates.BYTES_FOR_AN_ELEMENT)

    def require_room_for_updates(self, count: int) -> None:
        """Raises OutOfMemoryError while the step can still be taken again."""
        updates.hold_room(self, count)

    def run_updates(self) -> None:
        """Queues the GPU's updates. Any use of a tensor would do that too."""
        with self.lock:
            self._catch_up()

    def direct(self, tensor: CachedTensor, *, writes: bool = False) -> Buffer | None:
        """The buffer of a tensor that operators may use as it is, or else None. One that is not
        resident is good only while the lock is held. Call `end_direct_write` after a write."""
        buffer, slot = tensor.buffer, tensor.slot
        if buffer is None or not (buffer.is_ready and tensor.is_current) or self._due:
            return None
        if not ((slot.is_resident or slot.is_held) and self.device.is_steady()):
            return None
        if writes and "download" in buffer.reads:
            return None
        buffer.has_unmarked_read = True
        if writes:
            tensor.written(whole=True)
            buffer.has_unmarked_write = True
        return buffer

    def sum_of_squares(self, tensor: CachedTensor) -> float:
        if tensor.shard_id is not None or tensor.values is Values.ZERO:
            return super().sum_of_squares(tensor)
        if (norm := self._norms.on_host(tensor)) is None:
            with self.lock:
                self._catch_up()
                if tensor.is_current or self._norms.on_gpu(tensor) is not None:
                    self._norms.send_all()
            norm = self._norms.on_host(tensor)
        # Only fp16's squares are sure to fit fp32, so the engine has the last word on the others.
        if norm is None or (math.isinf(norm) and tensor.dtype is not torch.float16):
            return super().sum_of_squares(tensor)
        return norm * norm

    @abstractmethod
    def _mark_trained(self, weight: CachedTensor) -> None:
        """Tells the tier of the bytes that an update of the weight would write."""

    def _defer_on_gpu(self, rule: _native.UpdateRule, update: updates.Update) -> None:
        weight = update.weight
        if weight in self._due:
            self.run_updates()
        for tensor in filter(None, [update.remainder, *update.moments]):
            tensor.kind = Kind.STATE
        formats = tuple(each.format for each in filter(None, [update.remainder, *update.moments]))
        terms = updates.Terms(rule, rule.step, rule.gradient_scale, weight.dtype, formats)
        self._due[weight] = terms, update

    def _catch_up(self) -> None:
        super()._catch_up()
        if self._due:
            due, self._due = self._due, {}
            self._run_updates(list(due.values()))

    @torch.no_grad()
    def _run_updates(self, due: list[tuple[updates.Terms, updates.Update]]) -> None:
        self.device.check_usable()
        by_terms: dict[updates.Terms, list[updates.Update]] = {}
        for terms, update in due:
            by_terms.setdefault(terms, []).append(update)
        try:
            # New residents must not take the room of the temporaries.
            written = {x: x is not each.gradient for _, each in due for x in each.operands}
            coming_bytes = sum(each.size_bytes for each in written if each.buffer is None)
            count = sum(each.weight.count for _, each in due)
            limit, room = updates.hold_room(self, count, coming_bytes)
            residents = {x: self._resident_values(x, writes) for x, writes in written.items()}
            del room
            for terms, alike in by_terms.items():
                batch = updates.Batch(self, terms, residents, limit)
                for update in alike:
                    batch.add(update)
                    update.gradient.consume()
                batch.run()
        except torch.OutOfMemoryError as error:  # a loop that catches this type would try again
            raise _native.Error(
                "The GPU ran out of memory in the middle of an update, so only some weights have "
                "taken this step. Lower `device_memory`, and go on from a checkpoint."
            ) from error
        finally:
            operands, self._operands, event = self._operands, {}, self.device.mark()
            for buffer, writes in operands.items():
                buffer.has_unmarked_read = True
                if writes:
                    buffer.written_by(event, in_compute=True)
                self.memory.unpin(buffer)

    def _resident_values(self, tensor: CachedTensor, writes: bool) -> torch.Tensor | None:
        """Pins the tensor until all updates are queued."""
        buffer = tensor.buffer
        if buffer is None or buffer not in self._operands:
            if (buffer := self._ready_resident(tensor, writes=writes)) is None:
                return None
            self._operands[buffer], tensor.slot.pins = writes, 1
        return buffer.values(tensor.dtype, tensor.size_bytes // tensor.dtype.itemsize)

    def _ready_resident(self, tensor: CachedTensor, *, writes: bool) -> Buffer | None:
        """The buffer, with the values and for the compute queue to use. None if it cannot stay."""
        if (buffer := self.memory.make_resident(tensor)) is None:
            return None
        if not tensor.is_current:
            self._upload_whole(tensor, buffer)
        if self.direct(tensor, writes=writes) is None:
            self.copier.stalls.follow(buffer.accesses if writes else buffer.writes)
            buffer.is_ready = buffer.has_unmarked_read = True
            if writes:
                tensor.written(whole=True)
        return buffer


def is_updated_on_gpu(weight: object) -> bool:
    family = weight.family if isinstance(weight, CachedTensor) else None
    return family is not None and bool(family.is_updated_on_gpu)
