"""Runs a Trainer's micro-batches through `accumulate`.

The Trainer fetches a step's batches together, and calls `training_step` for each. The first of
those calls runs them all, and the others hand out the results.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from overspill.base.attributes import replaced, wrapped
from overspill.core.interleaving.sequence import Task
from overspill.core.interleaving.step import run_step
from overspill.core.model.placement import runtime_of
from overspill.hf import agreement, generating

# All that TRL's overrides of `training_step` name, where they only pass the call on.
_PASSING_ON = {"super", "training_step", "maybe_activation_offload_context"}
# No forward pass reads these. TRL counts into the first two, in the micro-batches' order.
_HARMLESS = tuple(
    f"trainer.{name}"
    for name in (
        *("_metrics", "_total_train_tokens", "callback_handler", "data_collator"),
        *("eval_dataset", "processing_class", "state.log_history", "train_dataset"),
    )
)


class Steps:
    """Follows one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._is_replaced = "training_step" in vars(trainer)
        self._generates = any(map(generating.only_counts, type(trainer).__mro__))
        self._batches: list[Any] = []
        self._results: deque[Any] = deque()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with wrapped(self._trainer, get_batch_samples=self._fetch, training_step=self._step):
            yield

    def _fetch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        fetched = fetch(*args, **kwargs)
        self._batches, self._results = list(fetched[0]), deque()
        return fetched

    def _step(
        self, step: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **more: Any
    ) -> Any:
        batches, self._batches = self._batches, []
        if len(batches) > 1 and inputs is batches[0] and self._may_run_together(len(batches)):
            trainer, run = self._trainer, step
            trainer.model.train()  # inside `training_step`, that would look like a side effect
            with contextlib.ExitStack() as stack:
                if self._generates:
                    batches = stack.enter_context(generating.prepared(trainer, batches))
                    run = functools.partial(transformers.Trainer.training_step, trainer)
                results = self._run(lambda batch: run(model, batch, *args, **more), batches)
            self._results = deque(results)
        return self._results.popleft() if self._results else step(model, inputs, *args, **more)

    def _run(self, run: Callable[[Any], Any], batches: list[Any]) -> list[Any]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        set_syncing = accelerator.gradient_state._set_sync_gradients
        roots = {"model": trainer.model, "trainer": trainer}
        task = Task(run, roots, lambda index: set_syncing(index + 1 == len(batches)), _HARMLESS)
        accelerator._in_backward = True
        with replaced(accelerator, _has_more_passes=True):
            results = run_step(task, batches)
        accelerator.end_backward()
        set_syncing(False)
        return results

    def _may_run_together(self, count: int) -> bool:
        reason = self._obstacle(count)
        if agreement.on_any_rank("the start of a step", [reason is not None])[0]:
            if (runtime := runtime_of(self._trainer.model.parameters())) is not None:
                runtime.note_order("sequential", reason or "another rank needs that order", 1)
            return False
        return True

    def _obstacle(self, count: int) -> str | None:
        """Code that runs between two micro-batches must find the second not yet begun."""
        trainer = self._trainer
        if self._is_replaced:
            return "the trainer's training_step has been replaced"
        for kind in type(trainer).__mro__[: type(trainer).__mro__.index(transformers.Trainer)]:
            code = getattr(vars(kind).get("training_step"), "__code__", None)
            passes_on = code is not None and set(code.co_names) <= _PASSING_ON
            if "training_step" in vars(kind) and not (passes_on or generating.only_counts(kind)):
                return f"{kind.__name__} overrides training_step"
        if self._generates and generating.generates_in_mid_step(trainer, count):
            return "the trainer generates between two micro-batches of a step"
        for callback in trainer.callback_handler.callbacks:
            method = getattr(callback.on_substep_end, "__func__", None)
            if method is not transformers.TrainerCallback.on_substep_end:
                return f"{type(callback).__name__} handles on_substep_end"
        if getattr(trainer.args, "activation_offloading", False):
            return "TRL's activation_offloading is on"
        if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
            return "a callback has ended the epoch"
        is_changed = trainer.args.gradient_accumulation_steps != self._accumulation
        if is_changed or trainer.accelerator.sync_gradients:
            self._accumulation = None  # the Trainer's updates no longer follow its fetches
            return "gradient_accumulation_steps has changed during training"
        return None
