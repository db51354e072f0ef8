"""Runs a step's micro-batches, interleaved where that pays and changes no number."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from overspill import _native
from overspill._native import MOST_INTERLEAVED
from overspill.core.interleaving.reach import Reach
from overspill.core.interleaving.sequence import Sequence, Task
from overspill.core.interleaving.setting import Setting, runtimes_in
from overspill.core.interleaving.turns import Habit, Turns
from overspill.core.model import torch_patches
from overspill.core.paging.direct_gradients import Scratch
from overspill.core.ranks.job import current_job
from overspill.core.store import Runtime

_habits = weakref.WeakKeyDictionary[Runtime, dict[Any, Habit]]()  # by the loss function's code


def accumulate(
    loss_of: Callable[[Any], torch.Tensor], batches: Iterable[Any]
) -> list[torch.Tensor]:
    """Does `loss_of(batch).backward()` for each batch, and returns the losses, detached.

    The batches take turns at each part of the model, so that each weight is read once for all of
    them. Where that would change a number or move more bytes, they run in sequence, and `stats`
    says why. After an error, the gradients are incomplete.
    """

    def run(batch: Any) -> torch.Tensor:
        loss = checked_loss(loss_of(batch))
        end_forward(loss)
        loss.backward()
        return loss.detach()

    check_arguments(loss_of, batches)
    return run_step(Task(run, {"loss_of": loss_of}), batches)


def check_arguments(loss_of: Any, batches: Any) -> None:
    if not callable(loss_of) or isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            "accumulate takes a function that gives a batch's loss, and then a list of batches. "
            f"It got {type(loss_of).__name__} and {type(batches).__name__}."
        )


def checked_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            f"loss_of must return the loss as a tensor, but it returned {type(loss).__name__}."
        )
    return loss


def is_lazy(batches: Iterable[Any]) -> bool:
    return not isinstance(batches, list | tuple | range | torch.Tensor)


def are_passes_joined() -> bool:
    """Whether other micro-batches may be in the middle of their backward passes."""
    return (step := current_job().step) is not None and step.joins_passes


def end_forward(loss: torch.Tensor) -> None:
    """A task calls this between its forward pass and its backward pass."""
    if (step := current_job().step) is not None:
        step.end_forward(loss)


def run_step(task: Task, batches: Iterable[Any]) -> list[Any]:
    """The results of `task.run` for each batch."""
    if current_job().step is not None:
        raise _native.Error("accumulate was called inside another call of accumulate.")
    results: list[Any] = []
    source = iter(batches)
    for first in source:
        group: Iterable[Any] = itertools.chain(
            [first], itertools.islice(source, MOST_INTERLEAVED - 1)
        )
        group = group if is_lazy(batches) else list(group)
        results += _run_group(task._replace(first_index=len(results)), group)
    return results


def _run_group(task: Task, batches: Iterable[Any]) -> list[Any]:
    job = current_job()
    if isinstance(batches, list) and len(batches) == 1:
        return _run_plainly(task, batches, job.runtimes, "there is one micro-batch")
    reach = Reach(task.roots, task.harmless, batches if isinstance(batches, list) else [])
    if not (runtimes := runtimes_in(reach)):
        why = "the loss function leads to no paged model; name the model in it"
        return _run_plainly(task, batches, job.runtimes, why)
    if any(runtime.interleaves is False for runtime in runtimes):
        return _run_plainly(task, batches, runtimes, "`accumulation` is `sequential`")

    setting = Setting(reach, runtimes)
    if setting.is_forced:
        batches = list(batches)
    elif not isinstance(batches, list):  # it may reuse a buffer, draw numbers or set a weight
        setting.obstacle = setting.obstacle or "the batches come from an iterator; pass a list"
    step = Sequence(task, batches, setting.obstacle)
    if setting.obstacle is None or job.group.size > 1:  # the ranks decide together
        torch_patches.install_for_interleaving()
        habit = _habits.setdefault(setting.runtime, {}).setdefault(_code_of(task), Habit())
        step = Turns(task, batches, setting, habit)
    try:
        job.step = step
        return step.run()
    finally:
        job.step = None
        step.sums.scratch = Scratch()  # `step` lives on in a cycle, until the collector runs
        _note(task, runtimes, *step.outcome())


def _run_plainly(
    task: Task, batches: Iterable[Any], runtimes: Iterable[Runtime], why: str
) -> list[Any]:
    _note(task, runtimes, "sequential", why, 1)
    results = []
    for index, batch in enumerate(batches, task.first_index):
        task.resume(index)
        results.append(task.run(batch))
    return results


def _note(
    task: Task, runtimes: Iterable[Runtime], order: str, reason: str | None, together: int
) -> None:
    """A step's first group of micro-batches stands for the others."""
    for runtime in runtimes:
        if task.first_index == 0:
            runtime.note_order(order, reason, together)
        elif runtime.micro_batches_together == MOST_INTERLEAVED:
            why = f"at most {MOST_INTERLEAVED} micro-batches share a pass"
            runtime.note_order("interleaved", why, MOST_INTERLEAVED)


def _code_of(task: Task) -> Any:
    function = next(iter(task.roots.values()))
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))
