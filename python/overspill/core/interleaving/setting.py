"""What a step knows before it runs: its models, their runtimes, and the units of their weights."""

from __future__ import annotations

import torch

from overspill.core import torch_internals
from overspill.core.interleaving import threads, units
from overspill.core.interleaving.costs import FITS, Costs
from overspill.core.interleaving.reach import Reach
from overspill.core.model import activations
from overspill.core.paging import PagedTensor, Role, Storage, storage_of
from overspill.core.paging.backward import has_users_hooks
from overspill.core.store import Runtime


def runtimes_in(reach: Reach) -> list[Runtime]:
    return list(dict.fromkeys(storage_of(weight).runtime for weight in _weights_in(reach)))


class Setting:
    def __init__(self, reach: Reach, runtimes: list[Runtime]) -> None:
        """The first of the runtimes stands for all in the count of bytes."""
        self.reach, self.runtime = reach, runtimes[0]
        self.is_forced = any(runtime.interleaves for runtime in runtimes)
        self.spills_activations = any(map(activations.is_spilled, reach.models))
        self.unit_of: dict[Storage, int] = {}
        self._runtimes = list({runtime.engine: runtime for runtime in runtimes}.values())
        capacity, cache = self.runtime.engine.capacity(), self.runtime.cache
        on_gpu = cache is not None and not self.runtime.device.is_host
        self._costs = Costs(
            *Costs.sizes_of(_weights_in(reach)),
            capacity.resident_bytes,
            capacity.spare_bytes,
            cache.memory.tier.room_bytes if cache and on_gpu else None,
            self.runtime.group.size,
            self.spills_activations,
            cache.memory.tier.host_update_bytes if cache and self.runtime.gpu_cache else 0,
        )
        fits = not (self.is_forced or self._costs.sequential_bytes or self._costs.hidden_bytes)
        # Why the micro-batches must run in sequence, whatever they will do.
        self.obstacle = FITS if fits else _obstacle_in(reach) or threads.obstacle()

    def objection(self, activation_bytes: int, count: int) -> str | None:
        return None if self.is_forced else self._costs.objection(activation_bytes, count)

    def widen_windows(self) -> None:
        for runtime in self._runtimes:
            runtime.widen_window(units.wished_window_bytes(self.reach.models))

    def lend_to_heap(self, size_bytes: int) -> None:
        """In place of spilled activations. Memory that the heap keeps need not be faulted in."""
        for runtime in self._runtimes if self.runtime.device.is_host else ():
            if size_bytes:  # or the loan would come on top of what a lone micro-batch has left
                runtime.engine.trim_heap()
            runtime.engine.set_extra_heap_slack(size_bytes)

    def cut_units(self) -> int:
        """Returns their number."""
        window_bytes = min(runtime.window_bytes() for runtime in self._runtimes)
        found = units.cut(self.reach.models, _weights_in(self.reach), window_bytes)
        self.unit_of = {}
        groups = [group for weights in found for group in units.by_tiles(weights, window_bytes)]
        for number, storages in enumerate(groups):
            self.unit_of.update(dict.fromkeys(storages, number))
        return len(groups)

    def begin_round(self) -> None:
        for runtime in self._runtimes:
            runtime.store.begin_hold()

    def end_rounds(self) -> None:
        self.lend_to_heap(0)
        for runtime in self._runtimes:
            runtime.store.end_hold()


def _weights_in(reach: Reach) -> list[PagedTensor]:
    """One tensor for each weight, and the parameter itself where a view of it was found too."""
    paged = [each for _, each in reach.parameters if isinstance(each, PagedTensor)]
    paged.sort(key=lambda each: not isinstance(each, torch.nn.Parameter))
    by_storage: dict[Storage, PagedTensor] = {}
    for each in paged:
        if storage_of(each).role is Role.WEIGHT and each.is_leaf:
            by_storage.setdefault(storage_of(each), each)
    return list(by_storage.values())


def _obstacle_in(reach: Reach) -> str | None:
    for label, parameter in reach.parameters:
        if has_users_hooks(parameter):
            return f"`{label}` has a gradient hook"
    for label, module in reach.modules:
        if torch_internals.has_backward_hooks(module):
            return f"`{label}` has a backward hook"
    return reach.unwatchable
