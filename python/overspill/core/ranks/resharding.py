"""Turns local tensors into sharded ones, at a barrier of all ranks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from overspill import _native
from overspill.core.cache import file_runs
from overspill.core.cache.buffers import tensor_over
from overspill.core.cache.cached_tensor import Role, Values
from overspill.core.cache.copies import bytes_of
from overspill.core.cache.device_cache import CachedTensor, whole
from overspill.core.ranks.interface import Group
from overspill.core.ranks.shards import Shards

_ZERO, _WRITTEN = "zero", "written"
SAME_CHANGE = (
    "Make the same change on every rank, or call overspill.spill(model) on all of them to take "
    "rank 0's weights."
)


class Check(NamedTuple):
    """A consistency check: all ranks must have this tensor alike."""

    name: str
    tensor: Any  # a CachedTensor, or a list of them for tiles
    terms: Any = None  # must be the same on all ranks, as must the name and the size
    may_differ: bool = False  # each rank's own values are as good as any, for its shard
    before_change: Callable[[], None] | None = None  # runs if the winner's values are to be taken


def reshard(
    shards: Shards,
    barrier: str,
    checks: Sequence[Check],
    *,
    winner: int | None = None,
    cure: str = SAME_CHANGE,
) -> None:
    """Where the ranks' values differ, the winner's are taken, or else all raise RankError."""
    group = shards.group
    checks = [tile for check in checks for tile in _by_tiles(check)]
    labels = [_label(check) for check in checks]
    states = [_state(check.tensor) for check in checks]
    with shards.lock, group.together(), group.alone():
        if not group.barrier(barrier, (labels, states)):
            require_alike(group, barrier, labels)
            for index, _ in dissent_among(group, states):
                states[index] = _WRITTEN
        if not any(isinstance(state, str) for state in states):
            return
        compared = [
            check
            for check, state in zip(checks, states, strict=True)
            if state == _WRITTEN and not check.may_differ
        ]
        sums = [_native.checksum(_on_host(check.tensor)) for check in compared]
        dissent = dissent_among(group, sums)
        if dissent and winner is None:
            refuse_values(group, barrier, compared[dissent[0][0]].name, dissent[0][1], cure)
        disputed = {id(compared[index].tensor) for index, _ in dissent}
        for before_change in filter(None, [compared[index].before_change for index, _ in dissent]):
            before_change()
        todo = {id(c.tensor): (c.tensor, s) for c, s in zip(checks, states, strict=True)}
        for tensor, state in todo.values():
            if state == _WRITTEN:
                keep_shard(shards, tensor, winner if id(tensor) in disputed else None)
            elif isinstance(state, str):
                shards.register(tensor)
        group.all_gather(None)


def require_alike(group: Group, barrier: str, labels: Sequence[str]) -> None:
    """After a barrier: raises RankError, naming the first label that some lack."""

    def conclude(all_labels: list[list[str]]) -> str | None:
        for index, others in _dissent(all_labels):
            mine, theirs = (
                each[index] if index < len(each) else "nothing more"
                for each in (all_labels[0], all_labels[others[0]])
            )
            return (
                f"At {barrier}, rank 0 has {mine}, and {_native.name_ranks(others)} {theirs}. "
                "Every rank must have the same model and optimizer, and treat them alike."
            )
        return None

    if problem := group.decide(list(labels), conclude):
        group.refuse(problem)


def dissent_among(group: Group, values: list[Any]) -> list[tuple[int, list[int]]]:
    """After a barrier: the places where the lists differ, and who differs from rank 0."""
    return group.decide(values, _dissent)


def refuse_values(group: Group, barrier: str, name: str, others: list[int], cure: str) -> NoReturn:
    group.refuse(
        f"At {barrier}, {name} has other values on {_native.name_ranks(others)} than on rank 0: it "
        f"was changed on some ranks only, or in different ways. {cure}"
    )


def _by_tiles(check: Check) -> list[Check]:
    tiles = check.tensor if isinstance(check.tensor, list) else [check.tensor]
    return [check._replace(tensor=each) for each in tiles]


def _label(check: Check) -> str:
    terms = "" if check.terms is None else f", {check.terms}"
    return f"{check.name} ({check.tensor.size_bytes} bytes{terms})"


def _state(tensor: CachedTensor) -> int | str:
    if tensor.shard_id is not None:
        return tensor.shard_id
    if tensor.runs:
        return file_runs.place_of(tensor.runs)
    return _ZERO if tensor.values is Values.ZERO else _WRITTEN


def _dissent(lists: list[list[Any]]) -> list[tuple[int, list[int]]]:
    """For each place where the ranks' lists differ, the ranks that differ from rank 0."""
    found = []
    for index, values in enumerate(itertools.zip_longest(*lists)):
        if others := [rank for rank, value in enumerate(values) if value != values[0]]:
            found.append((index, others))
    return found


def _on_host(tensor: CachedTensor) -> torch.Tensor:
    (lease,) = tensor.cache.acquire([whole(tensor)], quietly=True)
    return tensor_over(lease.memory)[: tensor.size_bytes].cpu()


def keep_shard(shards: Shards, tensor: CachedTensor, source: int | None) -> None:
    """Shards the tensor, with the source rank's values or else with this rank's own."""
    cache, group = tensor.cache, shards.group
    squares = cache.sum_of_squares(tensor) if tensor.role is Role.GRADIENT else 0.0
    values = _on_host(tensor)
    stored = shards.register(tensor)
    tensor.sum_of_squares = squares
    (lease,) = cache.engine.acquire(
        [(stored, _native.AccessMode.OVERWRITE, [(0, stored.size_bytes)])]
    )
    own = bytes_of(lease) if stored.size_bytes else values[:0]
    if source is not None:
        sizes = [end - begin for begin, end in map(tensor.shard_range, range(group.size))]
        nothing = [0] * group.size
        given = (values, sizes) if group.rank == source else (values[:0], nothing)
        taken = [len(own) * (other == source) for other in range(group.size)]
        group.wait_for([group.gloo.alltoall_base(own, given[0], taken, given[1])])
    else:
        own.copy_(values[slice(*tensor.shard_range(group.rank))])
    lease.commit()
