"""The training loop and its progress bar."""

import math
import time
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import overspill
from overspill.finetune.checkpoints import Checkpoints, History
from overspill.finetune.dataset import Batch, Dataset
from overspill.finetune.interrupts import Request, Stopped
from overspill.finetune.report import Report

# A narrow terminal cuts the end off, so the figures come first and the bar takes what is left.
_BAR_FORMAT = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}] {bar}"


class Training:
    def __init__(self, engine: Any, dataset: Dataset, batch_size: int, accumulation: int) -> None:
        self._engine = engine
        self._dataset = dataset
        self._batch_size = batch_size
        self._accumulation = accumulation

    def run(
        self, steps: int, history: History, checkpoints: Checkpoints, stop: Request, report: Report
    ) -> None:
        """Goes on from `history`, and keeps it and `report` up to date. Raises Stopped after a
        signal, and overspill.Error unless the model is worth saving."""
        engine = self._engine
        started = time.monotonic()
        at_start = overspill.stats(engine.module)
        tokens = 0
        report.losses, first = history.losses, len(history.losses)
        bar = tqdm(total=steps, initial=first, dynamic_ncols=True, bar_format=_BAR_FORMAT)
        with bar, logging_redirect_tqdm():
            for step in range(first, steps):
                if stop.number is not None:
                    checkpoints.save_now(engine, history)
                    outcome = (
                        f"Step {step} is saved in {checkpoints.folder}: the same command resumes."
                    )
                    raise Stopped(stop.number, outcome)
                if step > first:
                    checkpoints.save_if_due(engine, history)
                tokens += self._train_step(step, history)
                report.stats = overspill.stats(engine.module)
                seconds = time.monotonic() - started
                bar.set_postfix_str(
                    f"loss {history.losses[-1]:.3f}, {tokens / seconds:,.0f} tokens/s, "
                    + _describe_pace(at_start, report.stats, seconds),
                    refresh=False,
                )
                bar.update()
        if not history.applied:
            raise overspill.Error(
                "The gradients overflowed at every step, so the model is unchanged and nothing was "
                "saved. In float16, give it more --steps or use --dtype bfloat16."
            )
        if not history.updated:
            raise overspill.Error(
                "The config's schedule kept the learning rate at 0, so the model is unchanged and "
                "nothing was saved. Give it more --steps, or a shorter warm-up."
            )

    def _train_step(self, step: int, history: History) -> int:
        """Returns the number of tokens."""
        indices = range(step * self._accumulation, (step + 1) * self._accumulation)
        batches = [self._dataset.batch(index, self._batch_size) for index in indices]
        rate = max(self._engine.get_lr())
        loss = self._step(batches)
        if not math.isfinite(loss):
            raise overspill.Error(
                f"The loss is {loss} at step {step + 1}, so no model was saved. Lower --lr; "
                "in float16, try --dtype bfloat16."
            )
        history.applied |= self._engine.was_step_applied()
        history.updated |= self._engine.was_step_applied() and rate > 0
        history.losses.append(loss)
        return sum(batch.tokens for batch in batches)

    def _step(self, batches: list[Batch]) -> float:
        """Returns the mean loss of the step's tokens, however they are split into batches."""
        total = sum(batch.predicted_tokens for batch in batches)
        step_loss = 0.0
        for batch in batches:
            mean = self._engine(**batch.inputs, use_cache=False).loss
            share = mean * (batch.predicted_tokens / total)
            # The engine divides by the number of batches, which the share has allowed for already.
            self._engine.backward(share * len(batches))
            self._engine.step()
            step_loss += share.item()
        return step_loss


def _describe_pace(before: dict[str, Any], after: dict[str, Any], seconds: float) -> str:
    def gain(*names: str) -> float:
        return sum(after[name] - before[name] for name in names)

    uses = gain("prefetch_hits", "prefetch_misses")
    return (
        f"wait {gain('io_wait_seconds') / seconds:.0%}, "
        f"{gain('flops') / seconds / 1e12:.2g} TFLOPS, "
        f"disk {gain('bytes_read', 'bytes_written') / seconds / 1e6:,.0f} MB/s, "
        f"hits {gain('prefetch_hits') / uses if uses else 1:.0%}, "
        f"wasted {gain('wasted_read_bytes') / 1e6:,.0f} MB"
    )
