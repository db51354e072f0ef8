"""The update in an Accelerate loop: loss scale, clipping, and skipping what is not finite."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from overspill import _core
from overspill.hf.scale_rules import ScaleRule
from overspill.optim.base import warn_of_skipped_step


class LossScale:
    """Stands where accelerate keeps a GradScaler.

    Scaling a paged gradient only changes its factor, in full precision and with no I/O. So the
    gradients carry the scale during a backward pass alone.
    """

    def __init__(self, rule: ScaleRule, owners: Callable[[], list[Any]]) -> None:
        """`owners` is a method that gives the models and optimizers."""
        self._rule = rule
        self._owners = weakref.WeakMethod(owners)
        self._carried = 1.0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self.carry(self._rule.scale)
        return loss.float() * self._rule.scale

    def unscale_(self, optimizer: Any = None) -> None:
        self.carry(1)

    def carry(self, scale: float) -> None:
        """Makes the gradients so many times their true values."""
        factor, self._carried = scale / self._carried, scale
        if factor != 1 and (owners := self._owners()) is not None:
            parameters = {id(p): p for owner in owners() for p in owner.parameters()}
            with torch.no_grad():
                for gradient in gradients_of(parameters.values()):
                    gradient.mul_(factor)

    def get_scale(self) -> float:
        return self._rule.scale

    def update(self, overflow: bool) -> None:
        self._rule.update(overflow)

    def state_dict(self) -> dict[str, Any]:
        return self._rule.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rule.load_state_dict(state)


class PreparedOptimizer(AcceleratedOptimizer):
    """What `prepare` returns. It neither moves the state nor steps through a GradScaler."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.loss_scale: LossScale | None = None
        self.clipping = 0.0  # for a step whose loop has not clipped; 0 is off
        self.is_clipped = False
        self.schedule: Any = None  # a config's, which no loop steps

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        if closure is not None:
            if self.loss_scale is not None or (self.clipping and not self.is_clipped):
                raise _core.Error(
                    "The gradients of a closure cannot be unscaled or clipped. Call "
                    "accelerator.backward(loss) before step(), or use neither fp16 nor "
                    "`gradient_clipping`."
                )
            return self._update(closure)
        if self.loss_scale is not None:
            self.loss_scale.unscale_()
        norm = norm_of(self.parameters())
        overflow = self._is_overflow = not math.isfinite(norm)
        if not overflow:
            if self.clipping and not self.is_clipped:
                torch.nn.utils.clip_grads_with_norm_(self.parameters(), self.clipping, norm)
            self._update()
        self.is_clipped = False
        if self.loss_scale is not None:
            self.loss_scale.update(overflow)
        if overflow:
            scale = self.loss_scale and self.loss_scale.get_scale()
            warn_of_skipped_step(f" The loss scale is now {scale:g}." if scale else "")
        return None

    def _update(self, *closure: Callable[[], Any]) -> Any:
        loss = self.optimizer.step(*closure)
        if self.schedule is not None:
            self.schedule.step()
        return loss


def gradients_of(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def norm_of(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients_of(parameters)]
    return torch.nn.utils.get_total_norm(dense)
