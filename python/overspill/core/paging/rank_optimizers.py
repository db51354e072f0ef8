"""Enrols the parameters that a script's own optimizers train beside a paged model.

Adapters and a loss's temperature are such parameters. An optimizer that has nothing to do with a
paged model is left to its rank.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from overspill import _native
from overspill.core.paging import links
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.ranks import resharding, whole
from overspill.core.ranks.group import digest
from overspill.core.ranks.interface import Group
from overspill.core.ranks.job import Job, current_job, world_size
from overspill.core.ranks.members import Member, Members

_BARRIER = "the making of an optimizer"


def enrolling_new_parameters(add_param_group: Callable[..., None]) -> Callable[..., None]:
    """Wraps torch.optim's method, which its constructor calls too. Overspill's own optimizers
    bypass the wrapper."""

    @functools.wraps(add_param_group)
    def add_and_enrol(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        add_param_group(optimizer, *args, **kwargs)
        _refuse_sharded(optimizer)
        job = current_job()
        if optimizer not in job.torch_optimizers:
            job.torch_optimizers.add(optimizer)
        if job.sharding.gradients is not None or not job.group.may_ask():
            return
        is_due = _is_due(job.members, optimizer)
        if is_due and job.group.try_barrier(_BARRIER, None) is _native.Outcome.MET:
            enrol(job, [optimizer], has_run=False)

    return add_and_enrol


def note_older(optimizers: Iterable[Optimizer]) -> None:
    """Notes optimizers made before torch.optim was patched. Their order differs between ranks."""
    job = current_job()
    for optimizer in optimizers:
        if optimizer not in job.torch_optimizers and not _is_overspills(optimizer):
            job.unordered_optimizers.add(optimizer)
            job.torch_optimizers.add(optimizer)


def enrol_related(job: Job) -> None:
    """Enrols the strangers of optimizers that were made before their model was paged."""
    for optimizer in job.torch_optimizers:
        _refuse_sharded(optimizer)
    enrol(job, [each for each in job.torch_optimizers if _is_due(job.members, each)], has_run=False)


def holders(job: Job, leaves: Iterable[torch.Tensor]) -> list[Optimizer]:
    """The optimizers in which any of these leaves is a stranger."""
    wanted = set(map(id, leaves))
    return [
        optimizer
        for optimizer in (job.torch_optimizers if wanted else ())
        if not wanted.isdisjoint(map(id, _strangers(job.members, optimizer)))
    ]


def enrol(job: Job, wanted: list[Optimizer], *, has_run: bool) -> list[Member]:
    """After a barrier: enrols the strangers of each optimizer that any rank wants and all have.
    If a forward pass `has_run`, their values must be equal already."""
    own = _by_signature(job, wanted)
    asked = [key for key, each in own.items() if each in wanted]

    def conclude(answers: list[list[list[str]]]) -> list[str]:
        on_all = set.intersection(*(set(keys) for keys, _ in answers))
        return sorted(on_all.intersection(key for _, keys in answers for key in keys))

    enrolled = []
    with job.group.together():
        for key in job.group.decide([list(own), asked], conclude):
            named = _named(job.members, own[key])
            if has_run:
                _require_equal_start(job.group, named)
            enrolled += admit(job, _BARRIER, named)
    for optimizer in wanted if has_run else ():  # or every pass would ask again
        for parameter in _strangers(job.members, optimizer):
            job.members.ignore(parameter)
    return enrolled


def admit(job: Job, barrier: str, named: Sequence[tuple[str, torch.Tensor]]) -> list[Member]:
    """All ranks enrol these parameters, and get rank 0's values. Ordinary ones become replicas."""
    ranks = job.exchange
    labels = [f"{name} ({whole.describe(parameter)})" for name, parameter in named]
    admitted, checks, replicas = [], [], []
    with ranks.lock, job.group.together(), job.group.alone():
        if not job.group.barrier(barrier, labels):
            resharding.require_alike(job.group, barrier, labels)
        for name, parameter in named:
            admitted.append(job.members.enrol(parameter, name))
            if isinstance(parameter, PagedTensor):
                storage_of(parameter).before_change()
                checks.append(resharding.Check(name, storage_of(parameter).for_reading()))
            else:
                replicas.append(parameter)
        job.sharding.reshard(barrier, checks, winner=0)
        whole.take_rank_0s(ranks, replicas)
    links.give_out_all()
    return admitted


def reshard_updated_weights(job: Job, optimizer: Optimizer) -> None:
    """An optimizer that is not Overspill's has left a whole copy of each weight on every rank."""
    checks = [
        resharding.Check(member.name, storage_of(parameter).for_reading())
        for parameter in (() if _is_overspills(optimizer) else parameters_of(optimizer))
        if parameter.grad is not None and (member := job.members.paged(parameter))
    ]
    if checks:
        job.sharding.reshard(f"{type(optimizer).__name__}.step()", checks)


def check_replicas(job: Job, optimizer: Optimizer) -> None:
    """Requires equal replicas after a step, which each rank has taken on copies of its own."""
    found = [
        (member, parameter)
        for parameter in parameters_of(optimizer)
        if not isinstance(parameter, PagedTensor)
        and parameter.grad is not None
        and (member := job.members.averaged(parameter))
    ]
    if found:
        require_equal(job.group, f"{type(optimizer).__name__}.step()", found)


def require_equal(
    group: Group,
    barrier: str,
    replicas: list[tuple[Member, torch.Tensor]],
    cure: str = resharding.SAME_CHANGE,
) -> None:
    names = [member.name for member, _ in replicas]
    sums = whole.checksums([parameter for _, parameter in replicas])
    if not group.barrier(barrier, (names, sums)):
        resharding.require_alike(group, barrier, names)
        for index, others in resharding.dissent_among(group, sums):
            resharding.refuse_values(group, barrier, names[index], others, cure)


def parameters_of(optimizer: Optimizer) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _is_overspills(optimizer: Optimizer) -> bool:
    """Overspill's optimizers enrol and reshard their own parameters."""
    return hasattr(optimizer, "master_holder")


def _refuse_sharded(optimizer: Optimizer) -> None:
    """Tests the class by name, since importing it is slow."""
    if (
        any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
        and world_size() > 1
        and any(isinstance(each, PagedTensor) for each in parameters_of(optimizer))
    ):
        raise _native.ConfigError(
            "ZeroRedundancyOptimizer steps other weights on each rank, which a paged model cannot. "
            "Use overspill.AdamW or another of Overspill's optimizers: each rank then keeps 1/N of "
            "the state too."
        )


def _strangers(members: Members, optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters that could be members, and are not."""
    found = {
        id(parameter): parameter
        for parameter in parameters_of(optimizer)
        if members.averaged(parameter) is None
        and (isinstance(parameter, PagedTensor) or whole.is_ordinary(parameter))
        and not members.is_ignored(parameter)
    }
    return list(found.values())


def _is_due(members: Members, optimizer: Optimizer) -> bool:
    """Whether the optimizer has strangers, and trains a part of a paged model, or else a head on
    paged models that are all frozen."""
    if not _strangers(members, optimizer):
        return False
    names, parameters = members.names(), list(parameters_of(optimizer))
    if any(id(each) in names or members.averaged(each) for each in parameters):
        return True
    in_models = (each for model in members.models for each in model.parameters())
    return (
        bool(names)
        and not any(each.requires_grad for each in in_models)
        and all(isinstance(each, torch.nn.Parameter) for each in parameters)
    )


def _by_signature(job: Job, wanted: list[Optimizer]) -> dict[str, Optimizer]:
    """Keys that name the same optimizers on all ranks. Twins, of one class and the same shapes,
    are counted from the newest, since the ranks collect dead twins at different times. Twins of
    unknown age come last, in the order of their parameters' names and their settings."""
    names = functools.cache(job.members.names)
    twins: dict[str, list[tuple[str, Optimizer]]] = {}
    for optimizer in job.torch_optimizers:
        if strangers := _strangers(job.members, optimizer):
            signature = digest([type(optimizer).__name__, *map(whole.describe, strangers)])
            marks = ""
            if optimizer in job.unordered_optimizers:
                marks = repr(([names().get(id(each)) for each in strangers], _settings(optimizer)))
            twins.setdefault(signature, []).append((marks, optimizer))
    found = {}
    for signature, listed in twins.items():
        counts = Counter(marks for marks, _ in listed)
        for place, (marks, optimizer) in enumerate(sorted(listed, key=lambda each: each[0])):
            if marks and counts[marks] > 1 and optimizer in wanted:
                job.group.refuse(
                    f"Two {type(optimizer).__name__} optimizers have the same shapes and settings, "
                    "and were made before the first model was paged, so the ranks cannot tell "
                    "which is which. Make them after overspill.spill."
                )
            found[f"{signature}/{place}"] = optimizer
    return found


def _settings(optimizer: Optimizer) -> list[tuple[str, Any]]:
    items = (item for group in optimizer.param_groups for item in group.items())
    return [(key, value) for key, value in items if isinstance(value, int | float | tuple)]


def _named(members: Members, optimizer: Optimizer) -> list[tuple[str, torch.Tensor]]:
    names, kind = members.names(), type(optimizer).__name__
    places = {id(each): place for place, each in enumerate(parameters_of(optimizer))}
    return [
        (names.get(id(each), f"parameter {places[id(each)]} of {kind}"), each)
        for each in _strangers(members, optimizer)
    ]


def _require_equal_start(group: Group, named: list[tuple[str, torch.Tensor]]) -> None:
    with group.alone():
        sums = [whole.checksums([parameter.detach().clone()])[0] for _, parameter in named]
    for index, others in resharding.dissent_among(group, sums):
        name, parameter = named[index]
        group.refuse(
            f"Outside the paged model, {name} ({whole.describe(parameter)}) began with other "
            f"values on {_native.name_ranks(others)} than on rank 0. Seed the ranks alike, put it "
            "in the model's optimizer, or pass its module to overspill.spill. If each rank is to "
            "train its own, set its attribute `_ddp_ignored` to True."
        )
