"""The update in an Accelerate loop: loss scale, clipping, and skipping what is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from overspill import _core
from overspill.paged_optimizer import warn_of_skipped_step

_SCALER_STATE = {"scale": float, "hysteresis_left": int, "clean_updates": int}


class LossScale:
    """DeepSpeed's rule, where accelerate keeps a GradScaler."""

    def __init__(self, config: _core.LossScaleConfig) -> None:
        self._scaler = _core.LossScaler(config)
        self._is_dynamic = config.dynamic

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self._scaler.scale

    def get_scale(self) -> float:
        return self._scaler.scale

    def update(self, overflow: bool) -> None:
        self._scaler.update(overflow)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._scaler, name) for name in _SCALER_STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A GradScaler's state gives the scale alone."""
        for name in state.keys() & _SCALER_STATE.keys() if self._is_dynamic else ():
            setattr(self._scaler, name, _SCALER_STATE[name](state[name]))


class PreparedOptimizer(AcceleratedOptimizer):
    """What `prepare` returns. It neither moves the state nor steps through a GradScaler."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, loss_scale: LossScale | None, clipping: float = 0
    ) -> None:
        super().__init__(optimizer, device_placement=False)
        self.loss_scale = loss_scale
        self.clipping = clipping  # for a step whose loop has not clipped; 0 is off
        self.is_clipped = False
        self.schedule: Any = None  # a config's, which no loop steps
        self._carried_scale = 1.0  # what the gradients are multiplied by at present

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def carry_scale(self, scale: float) -> None:
        """Each of these is a factor on a paged gradient, and reads nothing."""
        factor, self._carried_scale = scale / self._carried_scale, scale
        with torch.no_grad():
            for gradient in self._gradients() if factor != 1 else ():
                gradient.mul_(factor)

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
        self.carry_scale(1)
        norm = torch.nn.utils.get_total_norm([_dense(each) for each in self._gradients()])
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

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self.parameters() if parameter.grad is not None]


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
