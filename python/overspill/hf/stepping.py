"""What an Accelerate loop holds in place of accelerate's GradScaler and optimizer wrapper."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from overspill import _native
from overspill.core.optim.loss_scale import ScaleRule
from overspill.core.optim.stepping import TorchStep, gradients_of
from overspill.core.paging import PagedTensor, storage_of
from overspill.core.paging.rank_optimizers import parameters_of
from overspill.core.torch_internals import version_of

_serials = itertools.count()


class LossScale:
    """Replaces the GradScaler in `accelerator.scaler`.

    Scaling a paged gradient only changes its factor, in full precision and with no I/O. So the
    gradients carry the scale only during a backward pass.
    """

    def __init__(self, rule: ScaleRule, owners: Callable[[], list[Any]]) -> None:
        """`owners` is a method that gives the models and optimizers."""
        self.rule = rule
        self._owners = weakref.WeakMethod(owners)
        self._carried = 1.0

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self.carry(self.rule.scale)
        return loss.float() * self.rule.scale

    def unscale_(self, optimizer: Any = None) -> None:
        self.carry(1)

    def carry(self, scale: float) -> None:
        """Rescales the gradients to `scale` times their true values."""
        factor, self._carried = scale / self._carried, scale
        if factor != 1 and (owners := self._owners()) is not None:
            parameters = {id(p): p for owner in owners() for p in owner.parameters()}
            with torch.no_grad():
                for gradient in gradients_of(parameters.values()):
                    gradient.data.mul_(factor)  # keeps the version: the true values are equal

    @contextlib.contextmanager
    def carried(self) -> Iterator[None]:
        """Scales the gradients while they are saved. Small ones would underflow in plain fp16."""
        before = self._carried
        self.carry(self.rule.scale)
        try:
            yield
        finally:
            self.carry(before)

    def get_scale(self) -> float:
        return self.rule.scale

    def state_dict(self) -> dict[str, Any]:
        return self.rule.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rule.load_state_dict(state)


class PreparedOptimizer(AcceleratedOptimizer):
    """What `prepare` returns. Unlike its base, it moves no state and uses no GradScaler."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.loss_scale: LossScale | None = None
        self.clipping = 0.0  # the norm limit if the loop does not clip; 0 is off
        self.is_clipped = self.was_stepped = False
        self.schedule: Any = None  # from the config, and so stepped here and not by the loop
        self.after_step: Callable[[PreparedOptimizer], None] | None = None
        self._consumed: dict[int, Any] = {}  # by parameter id: its last stepped gradient's stamp

    def parameters(self) -> list[torch.Tensor]:
        return list(parameters_of(self))

    def has_unconsumed_gradients(self) -> bool:
        """Whether a gradient has changed since the last step. Counting calls of `backward` would
        not do: a loop may call loss.backward() itself, or reach only another optimizer."""
        return any(self._consumed.get(key) != stamp for key, stamp in self._stamps().items())

    @contextlib.contextmanager
    def rescaling(self) -> Iterator[None]:
        """Gradients that a step has consumed still count as consumed after the block edits them."""
        is_consumed = not self.has_unconsumed_gradients()
        yield
        if is_consumed:
            self._consumed = self._stamps()

    def _stamps(self) -> dict[int, Any]:
        return {id(p): _stamp(p.grad) for p in self.parameters() if p.grad is not None}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if self.gradient_state.sync_gradients:
            self._consumed = self._stamps()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.was_stepped = True
        if not self.gradient_state.sync_gradients:
            return None
        loss = self._step(closure)
        self._consumed = self._stamps()
        if self.after_step is not None:
            self.after_step(self)
        return loss

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        if closure is not None:
            if self.loss_scale is not None or (self.clipping and not self.is_clipped):
                raise _native.Error(
                    "The gradients of a closure cannot be unscaled or clipped. Call "
                    "accelerator.backward(loss) before step(), or use neither fp16 nor "
                    "`gradient_clipping`."
                )
            return self._update(closure)
        if self.loss_scale is not None:
            self.loss_scale.unscale_()
        step = TorchStep(self.parameters(), self.loss_scale.rule if self.loss_scale else None)
        self._is_overflow = step.overflow
        step.take(0 if self.is_clipped else self.clipping, self._update)
        self.is_clipped = False
        step.end()
        return None

    def _update(self, *closure: Callable[[], Any]) -> Any:
        loss = self.optimizer.step(*closure)
        if self.schedule is not None:
            self.schedule.step()
        return loss


def _stamp(gradient: torch.Tensor) -> tuple[int, ...]:
    """A value that changes whenever a backward pass adds to the gradient. On several ranks the
    version stays the same, and only the count of summed `parts` grows."""
    serial = vars(gradient).setdefault("_serial", next(_serials))  # an id may be used again
    parts = storage_of(gradient).parts if isinstance(gradient, PagedTensor) else 0
    return serial, version_of(gradient), parts
