"""`engine.accumulate`: the DeepSpeed engine's loop over micro-batches, a step at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from overspill import _native
from overspill.core.interleaving import step as steps
from overspill.core.interleaving.sequence import Task


def accumulate(
    engine: Any, loss_of: Callable[[Any], torch.Tensor], batches: Iterable[Any]
) -> list[torch.Tensor]:
    steps.check_arguments(loss_of, batches)
    losses, source = [], iter(batches)
    for first in source:
        until_update = _micro_batches_until_update(engine)
        group: Iterable[Any] = itertools.chain([first], itertools.islice(source, until_update))
        if until_update == 0 or not steps.is_lazy(batches):
            group = list(group)
        losses += _run_until_update(engine, loss_of, group)
    return losses


def _micro_batches_until_update(engine: Any) -> int | None:
    """Besides the next one. None if the script has put the update off."""
    if engine.is_gradient_accumulation_boundary():
        return 0
    count = engine.gradient_accumulation_steps()
    return count - 1 - engine.micro_steps % count if engine._boundary is None else None


def _run_until_update(
    engine: Any, loss_of: Callable[[Any], torch.Tensor], batches: Iterable[Any]
) -> list[torch.Tensor]:
    start, boundary = engine.micro_steps, engine._boundary

    def run(batch: Any) -> torch.Tensor:
        loss = steps.checked_loss(loss_of(batch))
        if engine._boundary != boundary:
            raise _native.Error(
                "loss_of has called set_gradient_accumulation_boundary. Call that before "
                "accumulate, and pass the batches that it holds for."
            )
        steps.end_forward(loss)
        engine.backward(loss)
        engine._in_backward, engine._awaits_step = True, False
        if not steps.are_passes_joined():
            engine._hold_batch()
        return loss.detach()

    def resume(index: int) -> None:
        engine.micro_steps = start + index

    engine._check_alive()
    engine._in_backward = True  # a save gives the batch up, until its gradients are whole
    try:
        task = Task(run, {"loss_of": loss_of, "model": engine.module}, resume)
        losses = steps.run_step(task, batches)
    finally:
        resume(0)
    resume(len(losses) - 1)
    engine._in_backward, engine._awaits_step = False, True
    engine.step()
    return losses
