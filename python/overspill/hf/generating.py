"""TRL's trainers that generate their own batches: GRPO, RLOO and distillation.

Their `training_step` only counts and times the calls. The count tells `_prepare_inputs` when to
generate and which part to hand out, so a step's inputs can all be prepared before its first loss.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from overspill.base.attributes import replaced

_COUNTING = {
    *("super", "training_step", "time", "perf_counter", "append", "_metrics", "_step"),
    *("_current_train_step_time", "current_gradient_accumulation_steps"),
}


def only_counts(kind: type) -> bool:
    """Whether this class's own `training_step` is one of those."""
    code = getattr(vars(kind).get("training_step"), "__code__", None)
    is_trls = kind.__module__.startswith("trl.trainer.")
    return is_trls and code is not None and set(code.co_names) == _COUNTING


def generates_in_mid_step(trainer: Any, count: int) -> bool:
    """Sampling would then take other random numbers than it does between two losses."""
    accumulation = trainer.args.gradient_accumulation_steps
    period = getattr(trainer.args, "steps_per_generation", accumulation)
    period *= getattr(trainer, "num_iterations", 1)
    first = trainer._step or trainer.state.global_step * accumulation  # as after a resume
    return any((first + index) % period == 0 for index in range(1, count))


@contextlib.contextmanager
def prepared(trainer: Any, batches: list[Any]) -> Iterator[list[Any]]:
    """Gives the inputs for the stock Trainer's `training_step`, and does what TRL's adds to it."""
    began, inputs = time.perf_counter(), []
    for batch in batches:
        inputs.append(trainer._prepare_inputs(batch))
        trainer._step += 1
    with replaced(trainer, _prepare_inputs=lambda each: each):
        yield inputs
    trainer._metrics["train"]["step_time"].append(time.perf_counter() - began)
