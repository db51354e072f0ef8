"""A config's `scheduler` block, with the methods that training scripts call on one."""

from __future__ import annotations

import torch

from overspill import _native

# A group's rate over the config's `lr`, which a schedule keeps. Muon's groups have it.
RATE_FACTOR = "lr_factor"


class ConfigScheduler:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        config: _native.ScheduleConfig,
        total_steps: int | None = None,
    ) -> None:
        self.optimizer = optimizer
        rates = [
            float(optimizer.defaults["lr"] if RATE_FACTOR in group else group["lr"])
            for group in optimizer.param_groups
        ]
        self._schedule = _native.Schedule(config, rates, total_steps)
        self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        """DeepSpeed's counter is -1 before the first update."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        update = last_batch_iteration + 2
        groups = self.optimizer.param_groups
        rates = self._schedule.rates(update)
        is_one_rate = len(set(rates)) == 1  # or the schedule lists a rate for each group
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate * group.get(RATE_FACTOR, 1) if is_one_rate else rate
        for group, betas in zip(groups, self._schedule.betas(update) or (), strict=False):
            if "betas" in group:
                group["betas"] = betas

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def get_mom(self) -> list[tuple[float, float]] | None:
        """The betas, if this schedule sets them."""
        return self._schedule.betas(self.last_batch_iteration + 2)

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])
