"""The training loop and its progress bar."""

import math
import time
from typing import Any

from tqdm import tqdm

import overspill
from overspill.finetune.dataset import Batch, Dataset
from overspill.finetune.report import Report


class Training:
    def __init__(self, engine: Any, dataset: Dataset, batch_size: int, accumulation: int) -> None:
        self._engine = engine
        self._dataset = dataset
        self._batch_size = batch_size
        self._accumulation = accumulation

    def run(self, steps: int, report: Report) -> None:
        """Keeps `report` up to date. Raises overspill.Error unless the model is worth saving."""
        started = time.monotonic()
        loading_bytes = _traffic_bytes(overspill.stats(self._engine.module))
        tokens = 0
        applied = updated = False
        with tqdm(total=steps, desc="Training", unit="step", dynamic_ncols=True) as bar:
            for step in range(steps):
                indices = range(step * self._accumulation, (step + 1) * self._accumulation)
                batches = [self._dataset.batch(index, self._batch_size) for index in indices]
                rate = max(self._engine.get_lr())
                loss = self._step(batches)
                if not math.isfinite(loss):
                    raise overspill.Error(
                        f"The loss is {loss} at step {step + 1}, so nothing was saved. Lower --lr; "
                        "in float16, try --dtype bfloat16."
                    )
                applied = applied or self._engine.was_step_applied()
                updated = updated or (self._engine.was_step_applied() and rate > 0)
                report.losses.append(loss)
                report.stats = overspill.stats(self._engine.module)

                tokens += sum(batch.tokens for batch in batches)
                seconds = time.monotonic() - started
                disk_rate = (_traffic_bytes(report.stats) - loading_bytes) / seconds
                bar.set_postfix_str(
                    f"loss {loss:.3f}, {tokens / seconds:,.0f} tokens/s, "
                    f"disk {disk_rate / 1e6:,.0f} MB/s",
                    refresh=False,
                )
                bar.update()
        if not applied:
            raise overspill.Error(
                "The gradients overflowed at every step, so the model is unchanged and nothing was "
                "saved. In float16, give it more --steps or use --dtype bfloat16."
            )
        if not updated:
            raise overspill.Error(
                "The config's schedule kept the learning rate at 0, so the model is unchanged and "
                "nothing was saved. Give it more --steps, or a shorter warm-up."
            )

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


def _traffic_bytes(stats: dict[str, Any]) -> int:
    return stats["bytes_read"] + stats["bytes_written"]
