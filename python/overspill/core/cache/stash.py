"""Spills a GPU's activations to the engine and brings them back, beside the GPU's own work."""

from __future__ import annotations

import bisect
import itertools
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from overspill import _native
from overspill.core.cache.copies import Copier
from overspill.core.device import Device, Event

_MOST_PIECE_BYTES = 64 << 20
_MOST_KEPT_BYTES, _MOST_KEPT = 512 << 20, 32


class DeviceStash:
    def __init__(self, stashes: Stashes, stash: _native.Stash, place: tuple[int, int]) -> None:
        self.native, self.pieces = stash, stash.pieces
        self.place = place  # the highest is read first
        self.size_bytes = sum(piece.size_bytes for piece in self.pieces)
        self._stashes = stashes

    def fetch(self) -> torch.Tensor:
        """The bytes, in memory of their own."""
        return self._stashes.fetch(self)

    def paired(self, values: torch.Tensor) -> list[tuple[_native.Tensor, torch.Tensor]]:
        parts = values.split([piece.size_bytes for piece in self.pieces])
        return list(zip(self.pieces, parts, strict=True))


class _Kept(NamedTuple):
    """Memory that a copy may still be using."""

    stash: weakref.ref[DeviceStash]
    values: torch.Tensor
    event: Event


class Stashes:
    """A few activations are *kept* on the GPU: the last that were spilled, or the next that will
    be read. The GPU waits for a copy only when it needs the values or their room."""

    def __init__(
        self,
        engine: _native.Engine,
        device: Device,
        copier: Copier,
        lock: AbstractContextManager[Any],
    ) -> None:
        self._engine, self._device, self._copier, self._lock = engine, device, copier, lock
        self._limit_bytes = 0
        self._kept: dict[tuple[int, int], _Kept] = {}  # by place, the oldest first
        self._unread: list[tuple[int, int]] = []  # places, in order
        self._by_place = weakref.WeakValueDictionary[tuple[int, int], DeviceStash]()
        self._numbers = itertools.count()

    @property
    def kept_bytes(self) -> int:
        return sum(each.values.nbytes for each in self._kept.values())

    def fit_to(self, window_bytes: int) -> None:
        self._limit_bytes = min(window_bytes // 8, _MOST_KEPT_BYTES)

    def spill(self, values: torch.Tensor, rank: int = 0) -> DeviceStash:
        """Nothing may write the values from now on. See stash.h for the rank."""
        native = _native.Stash(self._engine, len(values), _MOST_PIECE_BYTES, rank)
        stash = DeviceStash(self, native, (rank, next(self._numbers)))
        with self._lock:
            self._copier.reap()
            self._by_place[stash.place] = stash
            if len(self._unread) > 2 * len(self._by_place):  # graphs that had no backward pass
                self._unread = [each for each in self._unread if each in self._by_place]
            bisect.insort(self._unread, stash.place)
            if is_kept := len(values) <= self._limit_bytes:
                while not self._has_room(len(values)):
                    self._release(next(iter(self._kept)))
            after = [self._device.mark()]
            for piece, part in stash.paired(values):
                event = self._copier.download(piece, 0, part, after)
                self._kept[stash.place] = _Kept(weakref.ref(stash), values, event)
            if not is_kept:
                self._release(stash.place)
        return stash

    def fetch(self, stash: DeviceStash) -> torch.Tensor:
        with self._lock:
            self._copier.reap()
            stash.native.begin_reading()
            if stash.place not in self._kept:
                self._upload(stash)
            values = self._release(stash.place)
            index = bisect.bisect_left(self._unread, stash.place)
            if stash.place in self._unread[index : index + 1]:
                del self._unread[index]
            self.sweep()
            self._fetch_ahead()
            return values

    def sweep(self) -> None:
        """Frees what was kept for stashes that are gone. The lock is held."""
        for place in [place for place, kept in self._kept.items() if kept.stash() is None]:
            self._release(place)

    def _fetch_ahead(self) -> None:
        while self._unread and self._unread[-1] not in self._by_place:
            self._unread.pop()
        for stash in filter(None, map(self._by_place.get, self._unread[: -_MOST_KEPT - 1 : -1])):
            if stash.place not in self._kept:
                is_loaded = all(map(self._copier.can_upload, stash.pieces))
                if not (is_loaded and self._has_room(stash.size_bytes)):
                    return
                self._upload(stash)

    def _has_room(self, size_bytes: int) -> bool:
        return len(self._kept) < _MOST_KEPT and self.kept_bytes + size_bytes <= self._limit_bytes

    def _upload(self, stash: DeviceStash) -> None:
        values = torch.empty(stash.size_bytes, dtype=torch.uint8, device=self._device.torch_device)
        after = [self._device.mark()]
        try:
            for piece, part in reversed(stash.paired(values)):
                event = self._copier.upload(part, piece, 0, after)
                self._kept[stash.place] = _Kept(weakref.ref(stash), values, event)
        except BaseException:
            if stash.place in self._kept:
                self._release(stash.place)
            raise

    def _release(self, place: tuple[int, int]) -> torch.Tensor:
        kept = self._kept.pop(place)
        self._copier.stalls.follow([kept.event])
        return kept.values
