"""Sets disk space aside for training, before its first step."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer

from overspill import _native
from overspill.core.cache.updating_cache import is_updated_on_gpu
from overspill.core.model import placement
from overspill.core.paging import PagedTensor, Storage, storage_of
from overspill.core.paging.accumulation import CARRIED_DTYPES, PLAIN_PARTS


class _Need(NamedTuple):
    """The bytes that training adds for one weight."""

    weight: PagedTensor
    engine: _native.Engine
    gradient: int
    carry: int
    state: int


_needs: weakref.WeakKeyDictionary[Optimizer, list[_Need]] = weakref.WeakKeyDictionary()
_micro_batches: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


def expect_micro_batches(optimizer: Optimizer, count: int) -> None:
    """Reserves for the carries too, if a step has so many backward passes. For any optimizer."""
    _micro_batches[optimizer] = count
    reserve_for(optimizer)


def reserve_for(optimizer: Optimizer) -> None:
    """Reserves for the gradients and state that all optimizers on this one's engines have yet to
    make. A weight of several optimizers counts once, since one may be replacing another."""
    own = _needs[optimizer] = list(_needs_of(optimizer))
    engines = {need.engine for need in own}
    unmet: dict[int, _Need] = {}
    for each, needs in list(_needs.items()):
        for need in needs:
            if need.engine in engines:
                new = _yet_to_make(need, each)
                old = unmet.get(id(need.weight), new)
                unmet[id(need.weight)] = max(old, new, key=lambda one: one.carry + one.state)

    gradients: Counter[_native.Engine] = Counter()
    others: Counter[_native.Engine] = Counter()  # carries and state, which get memory last
    for need in unmet.values():
        gradients[need.engine] += need.gradient
        others[need.engine] += need.carry + need.state
    for engine in engines:
        engine.expect(0, gradients[engine] + others[engine], others[engine])


def make_room_for_update(weight: Storage, others: list[Storage]) -> None:
    """Does the writes that a full drive could refuse now, so that none fails halfway in a step."""
    runtime, stored = weight.runtime, weight.stored
    if is_updated_on_gpu(stored):
        return
    if runtime.cache is not None:
        if runtime.group.size == 1:  # on several ranks, a tensor may yet have to be sharded
            for each in (weight, weight.remainder, *others):
                if each is not None and (each.stored.is_dirty or each.stored.stored is None):
                    each.in_engine()
        stored = stored.stored
    if stored is not None:
        runtime.engine.finish_update(stored)


def _needs_of(optimizer: Any) -> Iterator[_Need]:
    has_carries = _micro_batches.get(optimizer, 1) > PLAIN_PARTS
    is_ours = hasattr(optimizer, "state_operands")  # only those keep their state in the store
    for group in optimizer.param_groups:
        moments = len(optimizer.state_operands(group)) if is_ours else None
        for weight in group["params"]:
            if not (isinstance(weight, PagedTensor) and weight.requires_grad):
                continue
            storage_of(weight).expect_writes()
            runtime, dtype = storage_of(weight).runtime, weight.grad_dtype or weight.dtype
            gradient = placement.kept_bytes(runtime, weight, dtype)
            carry = gradient if has_carries and dtype in CARRIED_DTYPES else 0
            count = runtime.kept_count(weight.numel())
            state = 0
            if moments is not None:
                is_coded = optimizer.codes_state_of(weight)
                state = placement.state_bytes(count, weight.dtype, moments, is_coded)
            yield _Need(weight, runtime.engine, gradient, carry, state)


def _yet_to_make(need: _Need, optimizer: Optimizer) -> _Need:
    if isinstance(gradient := need.weight.grad, PagedTensor):
        need = need._replace(gradient=0, carry=0 if storage_of(gradient).carry else need.carry)
    return need._replace(state=0) if optimizer.state.get(need.weight) else need
