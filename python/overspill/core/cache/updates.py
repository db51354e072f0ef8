"""Updates weights on the GPU, many in one call, with temporaries of bounded size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from overspill import _native
from overspill.core.cache import codes, halves
from overspill.core.cache.device_cache import CachedTensor, DeviceCache
from overspill.core.cache.rules import RULES
from overspill.core.torch_internals import list_product

_MOST_ELEMENTS = 1 << 26
_LEAST_ELEMENTS = 1 << 16
_LOW_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.float32}  # of remainders, by their size
BYTES_FOR_AN_ELEMENT = 48  # of temporaries, at most
Residents = dict[CachedTensor, torch.Tensor | None]  # None for a tensor that cannot stay


class Update(NamedTuple):
    weight: CachedTensor
    remainder: CachedTensor | None
    gradient: CachedTensor
    moments: Sequence[CachedTensor]

    @property
    def operands(self) -> list[CachedTensor]:
        return [self.gradient, self.weight, *filter(None, [self.remainder]), *self.moments]


class Terms(NamedTuple):
    """Updates with equal terms can share a call."""

    rule: _native.UpdateRule  # for the hyperparameters, since its other fields change
    step: int
    gradient_scale: float
    weight_type: torch.dtype
    formats: tuple[_native.Format | None, ...]  # of the remainder, if any, and of the moments


def batch_elements(window_bytes: int) -> int:
    elements = min(window_bytes // BYTES_FOR_AN_ELEMENT, _MOST_ELEMENTS)
    return max(1, elements // _LEAST_ELEMENTS) * _LEAST_ELEMENTS


def hold_room(cache: DeviceCache, count: int, coming_bytes: int = 0) -> tuple[int, object]:
    """The elements of the largest batch whose temporaries fit now, and if room is short, an
    allocation that holds theirs against `coming_bytes`. `count` is of all the weights to update."""
    elements = batch_elements(cache.memory.window.size_bytes)
    # Twice their size allows for the allocator's gaps.
    wanted_bytes = 2 * min(elements, count) * BYTES_FOR_AN_ELEMENT
    if wanted_bytes + coming_bytes <= cache.device.available_bytes():
        return elements, None
    while True:
        size_bytes = min(elements, count) * BYTES_FOR_AN_ELEMENT
        try:
            return elements, torch.empty(
                size_bytes, dtype=torch.uint8, device=cache.device.torch_device
            )
        except torch.OutOfMemoryError:
            if min(elements, count) <= _LEAST_ELEMENTS:
                raise
            elements = batch_elements(size_bytes // 2)


class Batch:
    """An operand that has no room to stay passes through in pieces. That is slow, but gives the
    same bits, so the GPU's free memory changes no result."""

    def __init__(self, cache: DeviceCache, terms: Terms, residents: Residents, limit: int) -> None:
        """`limit` is the most elements in one call."""
        self._cache, self._terms, self._residents, self._limit = cache, terms, residents, limit
        self._settings: dict[str, Any] = terms.rule.settings
        self._pieces: list[list[torch.Tensor]] = []  # the gradient, the weight, and the others
        self._downloads: list[tuple[CachedTensor, int, torch.Tensor]] = []
        self._count = 0

    def add(self, update: Update) -> None:
        weight, gradient, operands = update.weight, update.gradient, update.operands
        for begin in range(0, weight.count, self._limit):
            end = min(begin + self._limit, weight.count)
            if self._count + end - begin > self._limit:
                self.run()
            self._pieces.append([self._piece(x, begin, end, x is not gradient) for x in operands])
            self._count += end - begin

    def run(self) -> None:
        if not self._pieces:
            return
        gradients, weights, *moments = map(list, zip(*self._pieces, strict=True))
        self._pieces, self._count = [], 0
        terms, formats = self._terms, list(self._terms.formats)
        masters, lows, is_short = weights, [], False
        if weights[0].itemsize == 2:
            is_short, lows = formats.pop(0) is not None, moments.pop(0)
            lows = [each.view(_LOW_TYPES[each.itemsize]) for each in lows]
            masters = list(
                map(halves.joined, weights, map(codes.widened, lows) if is_short else lows)
            )
            gradients = [each.float() for each in gradients]
        if terms.gradient_scale != 1:
            gradients = list(list_product(gradients, terms.gradient_scale))
        plain = [
            [codes.decoded(x, format, len(y)) for x, y in zip(each, weights, strict=True)]
            if format
            else each
            for each, format in zip(moments, formats, strict=True)
        ]
        RULES[terms.rule.algorithm](self._settings, terms.step, masters, gradients, plain)
        for values, blocks, format in zip(plain, moments, formats, strict=True):
            if format is not None:
                for pair in zip(values, blocks, strict=True):
                    codes.encode_into(*pair, format, terms.step)
        for three in zip(masters, weights, lows, strict=False):
            if is_short:
                codes.split_short_into(*three, terms.step)
            else:
                halves.split_into(*three)
        self._write_back()

    def _piece(self, tensor: CachedTensor, begin: int, end: int, writes: bool) -> torch.Tensor:
        cache, offset, is_whole = self._cache, tensor.bytes_for(begin), end - begin == tensor.count
        begin, end = (each // tensor.dtype.itemsize for each in (offset, tensor.bytes_for(end)))
        if (values := self._residents[tensor]) is not None:
            return values if is_whole else values[begin:end]
        piece = torch.empty(end - begin, dtype=tensor.dtype, device=cache.device.torch_device)
        after = [cache.device.mark()]
        event = cache.copier.upload(piece.view(torch.uint8), cache.stored(tensor), offset, after)
        cache.copier.stalls.follow([event])
        if writes:
            self._downloads.append((tensor, offset, piece.view(torch.uint8)))
        return piece

    def _write_back(self) -> None:
        cache, downloads, self._downloads = self._cache, self._downloads, []
        after = [cache.device.mark()] if downloads else []
        for tensor, offset, piece in downloads:
            assert tensor.stored is not None
            cache.note_change(tensor)
            cache.copier.stalls.follow([cache.copier.download(tensor.stored, offset, piece, after)])
        for tensor, _, _ in downloads:  # another rank may ask the engine for a shard at any time
            cache.stored(tensor)
