"""The device cache of a lone rank on a GPU, where gradients and optimizer state may stay too.

A tensor that stays has its only current values on the GPU, until it is evicted or saved. Operators
use it with no lease, and a weight whose state stays is updated there.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from overspill import _native
from overspill._native import Kind
from overspill.core.cache import updates
from overspill.core.cache.cached_tensor import Role
from overspill.core.cache.device_cache import CachedTensor, OtherRanks
from overspill.core.cache.tier import Family
from overspill.core.cache.updating_cache import UpdatingCache, is_updated_on_gpu
from overspill.core.device import Device

_USES_BETWEEN_POLLS = 8
_MOST_SMALL_BYTES = 4 << 20


class GpuCache(UpdatingCache):
    def __init__(self, engine: _native.Engine, device: Device, device_bytes: int | None) -> None:
        super().__init__(engine, device, OtherRanks(), device_bytes)
        self._direct_uses = 0

    def create_gradient(
        self, weight: CachedTensor, type: _native.DType, count: int
    ) -> CachedTensor:
        """`weight` may be an earlier gradient. Carries are the gradients of an empty tensor."""
        gradient = super().create_gradient(weight, type, count)
        gradient.kind = Kind.CARRY if weight.role is Role.STATE else Kind.GRADIENT
        gradient.is_head = False
        gradient.family = weight.family = weight.family or Family()
        with self.lock:
            self._mark_trained(weight)
            # Micro-batches that take turns are done with a carry when its unit is.
            is_brief = gradient.kind is Kind.CARRY and self._is_holding
            need_bytes = 0 if is_brief else gradient.slot.room_bytes
            self.memory.tier.set_need(weight.family, gradient.kind, need_bytes)
            self._norms.expect(gradient)
        return gradient

    def adopt(self, gradient: CachedTensor, memory: torch.UntypedStorage) -> bool:
        """Takes the memory for a new gradient's values, with no copy, if the gradient may stay."""
        with self.lock:
            self._catch_up()
            if not (self.memory.may_stay(gradient) and self.device.is_steady()):
                return False
            self.memory.adopt(gradient, memory)
            gradient.written(whole=True)
            self._after_direct_write(gradient)
            return True

    def may_lend(self, weight: CachedTensor) -> bool:
        """Whether a graph may hold the weight's buffer, which then cannot be given back."""
        if not (weight.slot.is_resident or self.memory.may_stay(weight)):
            return False
        budget = self.budget
        is_spare = 2 * self.memory.tier.weight_bytes <= budget.capacity_bytes
        is_adapter = weight.size_bytes <= _MOST_SMALL_BYTES
        return is_spare or is_adapter or not budget.follows_activations

    def end_direct_write(self, tensor: CachedTensor) -> None:
        if tensor.buffer is not None:
            tensor.buffer.has_unmarked_write = True
        self._after_direct_write(tensor)

    def poll(self) -> None:
        """Before each direct use: now and then, does what a lease would have done."""
        self._direct_uses += 1
        if self._direct_uses % _USES_BETWEEN_POLLS == 0:
            with self.lock:
                self._catch_up()
                if self._has_more_guesses:
                    self._fetch_ahead()
        if self.budget.count_use():
            self.make_room()

    def norms_on_gpu(self, gradients: list[CachedTensor]) -> torch.Tensor | None:
        """With no wait. None unless the GPU has had the present values of all."""
        with self.lock:
            self._catch_up()
            self._norms.send_all()
            norms = [each for each in map(self._norms.on_gpu, gradients) if each is not None]
            return torch.stack(norms) if len(norms) == len(gradients) else None

    def defer_update(
        self,
        rule: _native.UpdateRule,
        weight: CachedTensor,
        remainder: CachedTensor | None,
        gradient: CachedTensor,
        moments: Sequence[CachedTensor],
    ) -> None:
        if weight.family is not None:
            weight.family.usual_writes = gradient.writes
        if is_updated_on_gpu(weight):
            self._defer_on_gpu(rule, updates.Update(weight, remainder, gradient, moments))
        else:
            super().defer_update(rule, weight, remainder, gradient, moments)

    def _mark_trained(self, weight: CachedTensor) -> None:
        if weight.kind is Kind.FROZEN and weight.family is not None:
            weight.kind = Kind.TRAINED
            self.memory.tier.mark_trained(weight.family, weight.buffer)

    def _needs_home_at_once(self, tensor: CachedTensor) -> bool:
        """What never leaves the GPU should take no room in the host's memory."""
        return tensor.role is Role.WEIGHT or tensor.size_bytes == 0

    def _after_direct_write(self, tensor: CachedTensor) -> None:
        if not self._puts_off_write_back(tensor):
            tensor.write_back()

    def _puts_off_write_back(self, tensor: CachedTensor) -> bool:
        """A gradient that the host will need leaves after as many writes as the last one had."""
        tensor.writes += 1
        if tensor.slot.is_resident:
            family = tensor.family if tensor.kind is Kind.GRADIENT else None
            if not (family and family.is_updated_on_gpu is False):
                return True
            if tensor.writes != family.usual_writes:
                return True
        return super()._puts_off_write_back(tensor)

    def _download(self, tensor: CachedTensor, begin: int, end: int) -> None:
        if tensor.role is Role.GRADIENT:
            self._norms.take([tensor])
        super()._download(tensor, begin, end)
