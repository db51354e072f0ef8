"""Tells a GPU's cache what an optimizer's updates would take there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from overspill.core.cache.buffers import aligned
from overspill.core.cache.device_cache import CachedTensor
from overspill.core.cache.rules import RULES
from overspill.core.cache.tier import Wish
from overspill.core.cache.updating_cache import UpdatingCache, is_updated_on_gpu
from overspill.core.model import placement
from overspill.core.paging import PagedTensor, Storage, View, storage_of


def place_updates(optimizer: Any) -> list[UpdatingCache]:
    """Before a step. All weights are placed together, whether they have a gradient yet or not.
    Returns the caches that may have updates to run."""
    wishes: dict[UpdatingCache, dict[CachedTensor, Wish]] = {}
    for group in (each for each in optimizer.native_groups() if optimizer.kernel.name in RULES):
        moments = len(optimizer.state_operands(group))
        for weight in (each for each in group["params"] if isinstance(each, PagedTensor)):
            storage = storage_of(weight)
            if not isinstance(cache := storage.runtime.cache, UpdatingCache) or storage.origin:
                continue
            own = wishes.setdefault(cache, {})
            for tile in (each for each in storage.tiles if each.origin is None):
                family = tile.stored.family
                if family is None or family.is_updated_on_gpu is not None:
                    continue
                if (
                    weight.requires_grad
                    and weight.is_cuda
                    and storage.is_filled_by(View.of(weight))
                ):
                    is_coded = optimizer.codes_state_of(weight)
                    own[tile.stored] = _wish_of(weight, tile, moments, is_coded)
    for cache, own in wishes.items():
        if own:
            cache.place_updates(own)
        cache.make_room_for_updates()
    return list(wishes)


def require_room(weights: Iterable[PagedTensor]) -> None:
    """For the temporaries of these weights' updates, as the last thing before a step."""
    counts: Counter[UpdatingCache] = Counter()
    for storage in (tile for weight in weights for tile in storage_of(weight).tiles):
        if isinstance(cache := storage.runtime.cache, UpdatingCache):
            counts[cache] += storage.stored.count * is_updated_on_gpu(storage.stored)
    for cache, count in counts.items():
        cache.require_room_for_updates(count)


def _wish_of(weight: PagedTensor, tile: Storage, moments: int, is_coded: bool) -> Wish:
    count, dtype = tile.runtime.kept_count(tile.count), weight.dtype
    state_bytes = sum(map(aligned, placement.state_sizes(count, dtype, moments, is_coded)))
    gradient_bytes = aligned(count * (weight.grad_dtype or dtype).itemsize)
    update_bytes = 2 * (count * dtype.itemsize + state_bytes) + gradient_bytes
    return Wish(tile.stored.family, gradient_bytes, state_bytes, update_bytes)
