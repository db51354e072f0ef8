"""Takes the norms of gradients on the GPU, and reads them all with one wait."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

from overspill.core.cache.device_cache import CachedTensor
from overspill.core.device import Device
from overspill.core.torch_internals import list_norm


class _Reading:
    """Norms on their way to the host."""

    def __init__(self, device: Device, norms: list[torch.Tensor]) -> None:
        stacked = torch.stack(norms)
        self._host = torch.empty(len(norms), dtype=stacked.dtype, device="cpu", pin_memory=True)
        self._host.copy_(stacked, non_blocking=True)
        self._event = device.mark()

    @functools.cached_property
    def numbers(self) -> list[float]:
        self._event.synchronize()
        return self._host.tolist()


@dataclass
class _Norm:
    generation: int
    value: torch.Tensor
    reading: _Reading | None = None
    index: int = 0  # in the reading


class Norms:
    """The cache's lock guards these. Whoever wants one norm wants all, so all are taken at once."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._norms = weakref.WeakKeyDictionary[CachedTensor, _Norm | None]()

    def expect(self, gradient: CachedTensor) -> None:
        if gradient.dtype.is_floating_point and gradient.count:
            self._norms[gradient] = None

    def take(self, gradients: list[CachedTensor]) -> None:
        """Queues the norms of those whose buffers have the values, ready for the compute queue."""
        by_type = defaultdict[torch.dtype, list[tuple[CachedTensor, torch.Tensor]]](list)
        for each in gradients:
            buffer = each.buffer
            is_there = buffer is not None and each.is_current and buffer.is_ready
            if buffer and is_there and each in self._norms and self._current(each) is None:
                buffer.has_unmarked_read = True
                by_type[each.dtype].append((each, buffer.values(each.dtype, each.count)))
        for dtype, pairs in by_type.items():
            wide = torch.promote_types(dtype, torch.float32)
            norms = list_norm([values for _, values in pairs], 2, dtype=wide)
            for (each, _), norm in zip(pairs, norms, strict=True):
                self._norms[each] = _Norm(each.generation, norm)

    def note(self, gradient: CachedTensor, values: torch.Tensor) -> None:
        """As `take`, from values that are elsewhere on the GPU."""
        (norm,) = list_norm([values], 2, dtype=torch.promote_types(values.dtype, torch.float32))
        self._norms[gradient] = _Norm(gradient.generation, norm)

    def send_all(self) -> None:
        """Starts the norms on their way to the host, with no wait."""
        self._device.mark()  # a stream that has taken over must follow the last
        self.take(gradients := list(self._norms))
        norms = [each for each in map(self._current, gradients) if each and not each.reading]
        reading = _Reading(self._device, [each.value for each in norms]) if norms else None
        for index, norm in enumerate(norms):
            norm.reading, norm.index = reading, index

    def on_gpu(self, gradient: CachedTensor) -> torch.Tensor | None:
        """None if the GPU has not had the present values, or nobody has asked for their norm."""
        return None if (norm := self._current(gradient)) is None else norm.value

    def on_host(self, gradient: CachedTensor) -> float | None:
        """None unless the norm has been sent. The first call for a reading waits for the GPU."""
        norm = self._current(gradient)
        return norm.reading.numbers[norm.index] if norm and norm.reading else None

    def _current(self, gradient: CachedTensor) -> _Norm | None:
        norm = self._norms.get(gradient)
        return norm if norm and norm.generation == gradient.generation else None
