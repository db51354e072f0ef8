"""The training loop and its progress bar."""

import math
import signal
import time
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import overspill
from overspill.finetune import team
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
        quiet = not team.is_first()
        bar = tqdm(
            total=steps, initial=first, dynamic_ncols=True, bar_format=_BAR_FORMAT, disable=quiet
        )
        with bar, logging_redirect_tqdm():
            for step in range(first, steps):
                batches = self._batches(step)
                # Signals and clocks differ between ranks, so all act on what any of them sees.
                own = [
                    stop.number,
                    step > first and checkpoints.is_due(engine),
                    sum(batch.tokens for batch in batches),
                    sum(batch.predicted_tokens for batch in batches),
                ]
                signals, due, counts, predicted = zip(*team.exchange(own), strict=True)
                if number := next(filter(None, signals), None):
                    checkpoints.save_now(engine, history)
                    outcome = (
                        f"Step {step} is saved in {checkpoints.folder}: the same command resumes."
                    )
                    raise Stopped(signal.Signals(number), outcome)
                if any(due):
                    checkpoints.save_in_background(engine, history)
                self._train_step(batches, sum(predicted), history)
                tokens += sum(counts)
                report.stats = overspill.stats(engine.module)
                seconds = time.monotonic() - started
                bar.set_postfix_str(
                    f"loss {history.losses[-1]:.3f}, {tokens / seconds:,.0f} tokens/s, "
                    + _describe_pace(at_start, report.stats, seconds),
                    refresh=False,
                )
                bar.update()
        with team.agreed():
            _require_change(history)

    def _batches(self, step: int) -> list[Batch]:
        """This rank's. Together the ranks take the rows that one rank would."""
        ranks = self._engine.world_size
        count = self._accumulation * ranks
        indices = range(step * count + self._engine.global_rank, (step + 1) * count, ranks)
        return [self._dataset.batch(index, self._batch_size) for index in indices]

    def _train_step(self, batches: list[Batch], predicted_tokens: int, history: History) -> None:
        rate = max(self._engine.get_lr())
        loss = sum(team.exchange(self._step(batches, predicted_tokens)))
        if not math.isfinite(loss):
            with team.agreed():
                raise overspill.Error(
                    f"The loss is {loss} at step {len(history.losses) + 1}, so no model was saved. "
                    "Lower --lr; in float16, try --dtype bfloat16."
                )
        history.applied |= self._engine.was_step_applied()
        history.updated |= self._engine.was_step_applied() and rate > 0
        history.losses.append(loss)

    def _step(self, batches: list[Batch], predicted_tokens: int) -> float:
        """Returns this rank's part of the mean loss of the step's tokens, however they are split
        into batches and ranks."""
        engine, shares = self._engine, []
        for batch in batches:
            inputs = {
                name: value.to(engine.device, non_blocking=True)
                for name, value in batch.inputs.items()
            }
            mean = engine(**inputs, use_cache=False).loss
            share = mean * (batch.predicted_tokens / predicted_tokens)
            # The engine averages over batches and ranks, which the share has allowed for already.
            engine.backward(share * (len(batches) * engine.world_size))
            engine.step()
            shares.append(share.detach())
        return sum(torch.stack(shares).tolist())  # reading a value waits for the GPU


def _require_change(history: History) -> None:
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
