"""Optimizers with torch.optim's arguments and numbers, whose state lives in the store."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from overspill import _core
from overspill.paged_optimizer import Group, PagedOptimizer
from overspill.paging import PagedTensor, rank_gradients
from overspill.ranks import job

Rate = float | torch.Tensor

_newest_last: list[weakref.ref[torch.optim.Optimizer]] = []


class _Listed(PagedOptimizer):
    """`owner_of` finds it from any of its parameters."""

    def __init__(self, params: ParamsT, defaults: Group, implementation: dict[str, Any]) -> None:
        super().__init__(params, defaults, implementation)
        _enlist(self)


class MadeEarly(_Listed):
    """Scripts make DeepSpeed's optimizers before `initialize` has read the config."""

    def _share(self, parameters: list[Any]) -> None:
        """Sharing pages them. A model that is not paged yet must wait for its config's folders."""
        in_models = rank_gradients.names_in_models()
        if any(isinstance(p, PagedTensor) or id(p) in in_models for p in self._parameters()):
            super()._share(parameters)

    def follow_paging(self) -> None:
        """Does what had to wait for the model."""
        if job.world_size() > 1:
            super()._share(list(self._parameters()))
        self._reserve()


def _enlist(optimizer: torch.optim.Optimizer) -> None:
    others = [each for each in _newest_last if each() is not None and each() is not optimizer]
    _newest_last[:] = [*others, weakref.ref(optimizer)]


def owner_of(parameter: torch.Tensor) -> torch.optim.Optimizer | None:
    """The newest optimizer that has it, of ours and of those that `take_over` has seen."""
    for optimizer in filter(None, (each() for each in reversed(_newest_last))):
        if parameter in optimizer.state or any(
            each is parameter for group in optimizer.param_groups for each in group["params"]
        ):
            return optimizer
    return None


class Adam(_Listed):
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        bias_correction: bool = True,
        **implementation: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
            "bias_correction": bias_correction,
        }
        super().__init__(params, defaults, implementation)

    moment_names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def algorithm(self, group: dict[str, Any]) -> _core.Algorithm:
        return _core.Algorithm.ADAMW if group["decoupled_weight_decay"] else _core.Algorithm.ADAM


class AdamW(Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def algorithm(self, group: dict[str, Any]) -> _core.Algorithm:
        return _core.Algorithm.ADAMW  # even with groups that were loaded from an Adam


class SGD(_Listed):
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults, implementation)

    moment_names = ("momentum_buffer",)

    def algorithm(self, group: dict[str, Any]) -> _core.Algorithm:
        return _core.Algorithm.SGD

    def next_step(self, state: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        # As in torch.optim there is no counter: all that matters is whether the buffer is new.
        return (1 if state.get("momentum_buffer") is None else 2), {}


class Lion(_Listed):
    """Sign of the interpolated momentum, with decoupled weight decay (Chen et al., 2023)."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, implementation)

    moment_names = ("exp_avg",)

    def algorithm(self, group: dict[str, Any]) -> _core.Algorithm:
        return _core.Algorithm.LION


class Adagrad(_Listed):
    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, defaults, implementation)

    moment_names = ("sum",)

    def algorithm(self, group: dict[str, Any]) -> _core.Algorithm:
        return _core.Algorithm.ADAGRAD


def from_rule(params: ParamsT, rule: _core.UpdateRule) -> PagedOptimizer:
    """The optimizer that a config's `optimizer` block describes."""
    common: dict[str, Any] = {
        "lr": rule.lr,
        "weight_decay": rule.weight_decay,
        "maximize": rule.maximize,
    }
    betas = (rule.beta1, rule.beta2)
    match rule.algorithm:
        case _core.Algorithm.SGD:
            return SGD(
                params,
                momentum=rule.momentum,
                dampening=rule.dampening,
                nesterov=rule.nesterov,
                **common,
            )
        case _core.Algorithm.LION:
            return Lion(params, betas=betas, **common)
        case _core.Algorithm.ADAGRAD:
            return Adagrad(params, lr_decay=rule.lr_decay, eps=rule.eps, **common)
    return (AdamW if rule.algorithm is _core.Algorithm.ADAMW else Adam)(
        params,
        betas=betas,
        eps=rule.eps,
        amsgrad=rule.amsgrad,
        bias_correction=rule.bias_correction,
        **common,
    )


_TWINS: dict[type, type[Adam | SGD | Adagrad]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
}


def take_over(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Turns a torch.optim optimizer into our twin of it, if there is one.

    It stays the same object, so its schedulers, hooks and state stay with it.
    """
    kind = _TWINS.get(type(optimizer))
    if kind is None:
        _enlist(optimizer)
        return optimizer
    twin = kind(optimizer.param_groups)  # checks the groups, and adds our defaults to them
    _enlist(optimizer)
    optimizer.defaults = {**twin.defaults, **optimizer.defaults}
    optimizer.__class__ = kind
    if "step" in vars(optimizer):  # a scheduler's wrapper of the old method, which notes each call
        reference = weakref.ref(optimizer)

        def step(*args: Any, **kwargs: Any) -> Any:
            self: Any = reference()
            self._opt_called = True
            return kind.step(self, *args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(optimizer)["step"] = step
    return optimizer
