"""`zero.GatheredParameters`. Paged weights are always whole, so only edits need any work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from overspill import _native
from overspill.core.paging import PagedTensor, Storage, View, links, storage_of
from overspill.core.ranks import resharding
from overspill.core.ranks.job import Job, current_job, world_size
from overspill.core.ranks.members import Members

_BARRIER = "the end of GatheredParameters"


class GatheredParameters:
    """With `modifier_rank`, every rank leaves the block with that rank's values of `params`."""

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: torch.nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._source = modifier_rank if enabled else None
        if self._source not in (None, *range(world_size())):
            raise _native.ConfigError(
                f"modifier_rank is {modifier_rank!r}. Give None, or one below {world_size()}."
            )
        listed = [params] if isinstance(params, torch.Tensor) else params
        found = {id(each): each for each in listed or () if isinstance(each, torch.Tensor)}
        self._parameters = list(found.values())
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        job = current_job()
        block: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if job.group.size > 1 and self._source is not None:
            block = _editing(job, self._parameters, self._source)
        block.__enter__()
        self._blocks.append(block)

    def __exit__(self, *failure: Any) -> None:
        self._blocks.pop().__exit__(*failure)


@contextlib.contextmanager
def _editing(job: Job, listed: list[torch.Tensor], source: int) -> Iterator[None]:
    # Scripts list only what DeepSpeed would have to fetch, which here is nothing.
    watched: dict[int, Any] = dict(enumerate(listed)) or {
        member.number: parameter for member, parameter in job.members.all_paged()
    }
    is_building = job.exchange.is_writing_weights  # then a parameter that is not paged soon will be
    if not is_building:
        watched = {key: each for key, each in watched.items() if isinstance(each, PagedTensor)}
        if not watched:
            yield
            return

    with job.exchange.pausing_writes():
        before = {key: _version(each) for key, each in watched.items()}
        yield
        written = [key for key, each in watched.items() if _version(each) != before[key]]
        outcome = job.group.try_barrier(_BARRIER, (source, len(listed)))
        if outcome is not _native.Outcome.MET:
            if written:
                job.group.refuse(
                    f"Rank {job.group.rank} has edited weights inside GatheredParameters, and the "
                    "others cannot be told. Enter the block on every rank, with the same "
                    "parameters and modifier_rank."
                )
            return
        with job.group.together():
            if not listed:
                keys = job.group.decide(written, lambda each: sorted(set().union(*each)))
                watched = {key: watched[key] for key in keys}
            spread(job, list(watched.values()), source)


def _version(parameter: torch.Tensor) -> Any:
    return storage_of(parameter).stamp() if isinstance(parameter, PagedTensor) else None


def spread(job: Job, parameters: Sequence[torch.Tensor], source: int) -> None:
    """After a barrier of several ranks: all take the source's values, masters included."""
    labels = [_describe(job.members, each) for each in parameters]
    with job.group.together(), job.group.alone(), torch.no_grad():
        resharding.require_alike(job.group, _BARRIER, labels)
        _spread_paged(job, [each for each in parameters if isinstance(each, PagedTensor)], source)
        for parameter in parameters:
            if not (isinstance(parameter, PagedTensor) or parameter.is_meta) and parameter.numel():
                values = parameter.to("cpu", memory_format=torch.contiguous_format, copy=True)
                job.group.broadcast_tensor(values, source)
                parameter.copy_(values)
    links.give_out_all()


def _spread_paged(job: Job, paged: list[PagedTensor], source: int) -> None:
    states = [
        (storage_of(each).shard_id, _master_bytes(storage_of(each).remainder)) for each in paged
    ]

    def conclude(all_states: list[list[Any]]) -> list[tuple[bool, int]]:
        return [
            (any(shard is None or shard != each[0][0] for shard, _ in each), each[source][1])
            for each in zip(*all_states, strict=True)
        ]

    checks = []
    decisions = job.group.decide(states, conclude)
    for parameter, (is_changed, has_master) in zip(paged, decisions, strict=True):
        if not is_changed:
            continue
        storage = storage_of(parameter)
        storage.before_change()
        torch.autograd.graph.increment_version(parameter)
        checks.append(resharding.Check(_describe(job.members, parameter), storage.for_reading()))
        if has_master:
            storage.ensure_remainder(is_short=has_master == 1)
            assert storage.remainder is not None
            checks.append(resharding.Check("its master", storage.remainder.for_reading()))
        else:
            storage.remainder = None
    job.sharding.reshard(_BARRIER, checks, winner=source)


def _master_bytes(remainder: Storage | None) -> int:
    return 0 if remainder is None else remainder.dtype.itemsize


def _describe(members: Members, parameter: torch.Tensor) -> str:
    """A label that includes the layout, since the ranks exchange raw bytes."""
    member, view = members.paged(parameter), View.of(parameter)
    name = "a parameter" if member is None else member.name
    return f"{name} ({view.dtype}, shape {tuple(view.shape)}, strides {view.strides})"
