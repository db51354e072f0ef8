"""The device cache of one of several ranks on GPUs, where shards may stay too.

A shard that stays is a *twin*: a tensor of its own in the cache, whose place in the engine is the
shard's. A weight whose state stays is updated there, through the twins.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from overspill import _native
from overspill._native import Kind
from overspill.core.cache import updates
from overspill.core.cache.buffers import aligned
from overspill.core.cache.cached_tensor import Role
from overspill.core.cache.device_cache import CachedTensor, OtherRanks
from overspill.core.cache.updating_cache import UpdatingCache, is_updated_on_gpu
from overspill.core.device import Device, Event


class ShardCache(UpdatingCache):
    def __init__(
        self, engine: _native.Engine, device: Device, ranks: OtherRanks, device_bytes: int | None
    ) -> None:
        super().__init__(engine, device, ranks, device_bytes)
        self._twins: dict[int, CachedTensor] = {}  # by the shards' ids

    def create_gradient(
        self, weight: CachedTensor, type: _native.DType, count: int
    ) -> CachedTensor:
        gradient = super().create_gradient(weight, type, count)
        gradient.is_head, gradient.family = False, weight.family
        return gradient

    def defer_update(
        self,
        rule: _native.UpdateRule,
        weight: CachedTensor,
        remainder: CachedTensor | None,
        gradient: CachedTensor,
        moments: Sequence[CachedTensor],
    ) -> None:
        outputs = [weight, *filter(None, [remainder]), *moments]
        with self.lock:
            if weight.shard_id is None or not is_updated_on_gpu(weight):
                for tensor in outputs:
                    self._end_twin(tensor)
                super().defer_update(rule, weight, remainder, gradient, moments)
                return
            update = updates.Update(
                self._twin(weight, Kind.TRAINED),
                remainder and self._twin(remainder),
                self._twin(gradient, Kind.GRADIENT),
                [self._twin(each) for each in moments],
            )
            for tensor in outputs:
                self.note_change(tensor)
            self._defer_on_gpu(rule, update)
            gradient.consume()
            self.memory.discard(gradient)

    def stored(self, tensor: CachedTensor) -> _native.Tensor:
        with self.lock:
            return super().stored(self._twins.get(tensor.shard_id or 0, tensor))

    def read_shard(self, tensor: CachedTensor, target: torch.Tensor, after: list[Event]) -> Event:
        twin = self._twins.get(tensor.shard_id or 0)
        if twin is None or (buffer := self._ready_resident(twin, writes=False)) is None:
            return super().read_shard(tensor, target, after)
        for event in after:
            self.device.wait(event)
        target.copy_(buffer.bytes(0, twin.size_bytes))
        return self.device.mark()

    def write_shard(self, tensor: CachedTensor, source: torch.Tensor) -> Event:
        """A gradient's norm is taken on the GPU wherever it goes, so that all steps round alike."""
        is_gradient = tensor.role is Role.GRADIENT
        kind = Kind.GRADIENT if is_updated_on_gpu(tensor) else None
        twin = self._twin(tensor, kind if is_gradient else Kind.CARRY)
        if (buffer := self.memory.make_resident(twin)) is None:
            event = super().write_shard(tensor, source)
            twin.changed_in_store()
        else:
            self.copier.stalls.follow(buffer.accesses)
            buffer.bytes(0, twin.size_bytes).copy_(source)
            buffer.written_by(event := self.device.mark(), in_compute=True)
            twin.written(whole=True)
        if is_gradient:
            self._norms.note(twin, source.view(twin.dtype))
        return event

    def end_shard_writes(self, tensor: CachedTensor) -> None:
        self.copier.finish(self._home(tensor))

    def shard_sum_of_squares(self, tensor: CachedTensor) -> float:
        twin = self._twins.get(tensor.shard_id or 0)
        return super().shard_sum_of_squares(tensor) if twin is None else self.sum_of_squares(twin)

    def newer_shard(self, shard_id: int) -> torch.Tensor | None:
        twin = self._twins.get(shard_id)
        if twin is None or (buffer := twin.buffer) is None or not twin.is_dirty:
            return None
        host = torch.empty(twin.size_bytes, dtype=torch.uint8, device="cpu")
        self.device.download(host, buffer.bytes(0, len(host)), buffer.writes).synchronize()
        return host

    def forget_shard(self, shard_id: int) -> None:
        self._twins.pop(shard_id, None)

    def _twin(self, tensor: CachedTensor, kind: Kind | None = None) -> CachedTensor:
        assert tensor.shard_id is not None and tensor.stored is not None
        if (twin := self._twins.get(tensor.shard_id)) is None:
            begin, end = _native.shard_of(tensor.count, self.ranks.rank, self.ranks.size)
            twin = CachedTensor(self, tensor.role, 0, tensor.type, end - begin, tensor.format)
            twin.stored, self._twins[tensor.shard_id] = tensor.stored, twin
            twin.changed_in_store()
        twin.kind = twin.kind if kind is None else kind
        return twin

    def _end_twin(self, tensor: CachedTensor) -> None:
        if tensor.shard_id in self._twins:
            self.stored(tensor)
            self.forget_shard(tensor.shard_id)

    def _mark_trained(self, weight: CachedTensor) -> None:
        """The whole weight counts as frozen, since no update writes that."""
        if weight.family is not None:
            self.memory.tier.set_need(weight.family, Kind.TRAINED, aligned(weight.shard_bytes))

    def _download(self, tensor: CachedTensor, begin: int, end: int) -> None:
        """A twin stays dirty until the engine has its values, for `newer_shard`."""
        super()._download(tensor, begin, end)
        if tensor.key == 0:
            self.copier.finish(self._home(tensor))
