"""The optimizers' arithmetic on a GPU, as src/optim/kernels has it for the host.

Each rule takes lists of flat tensors of one type, and leaves the gradients as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from overspill.core import torch_internals

Tensors = list[torch.Tensor]
Settings = dict[str, Any]
Rule = Callable[[Settings, int, Tensors, Tensors, list[Tensors]], None]
_ENDLESS_STEPS = 1e30  # after which no correction is left


def _adam(
    settings: Settings, step: int, weights: Tensors, gradients: Tensors, moments: list[Tensors]
) -> None:
    count = step if settings["bias_correction"] else _ENDLESS_STEPS
    steps = [torch.full((), count, dtype=torch.float32, device=weights[0].device)] * len(weights)
    is_decoupled = settings.get("decoupled_weight_decay", True)
    (torch_internals.fused_adamw if is_decoupled else torch_internals.fused_adam)(
        weights,
        gradients,
        *moments[:2],
        moments[2] if settings["amsgrad"] else [],
        steps,
        beta1=settings["betas"][0],
        beta2=settings["betas"][1],
        **{name: settings[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
    )


def _sgd(
    settings: Settings, step: int, weights: Tensors, gradients: Tensors, moments: list[Tensors]
) -> None:
    names = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
    torch_internals.fused_sgd(
        weights,
        gradients,
        moments[0] if moments else [],
        is_first_step=step == 1,
        **{name: settings[name] for name in names},
    )


def _adagrad(
    settings: Settings, step: int, weights: Tensors, gradients: Tensors, moments: list[Tensors]
) -> None:
    rate = settings["lr"] / (1 + (step - 1) * settings["lr_decay"])
    for weight, gradient, total in zip(weights, gradients, *moments, strict=True):
        slope = -gradient if settings["maximize"] else gradient
        if settings["weight_decay"]:
            slope = slope.add(weight, alpha=settings["weight_decay"])
        total.addcmul_(slope, slope)
        weight.addcdiv_(slope, total.sqrt().add_(settings["eps"]), value=-rate)


def _lion(
    settings: Settings, step: int, weights: Tensors, gradients: Tensors, moments: list[Tensors]
) -> None:
    (beta1, beta2), rate, sign = settings["betas"], settings["lr"], 1 - 2 * settings["maximize"]
    for weight, gradient, mean in zip(weights, gradients, *moments, strict=True):
        blend = (mean * beta1).add_(gradient, alpha=sign * (1 - beta1))
        weight.mul_(1 - rate * settings["weight_decay"]).add_(blend.sign_(), alpha=-rate)
        mean.mul_(beta2).add_(gradient, alpha=sign * (1 - beta2))


# By the kernel's name. Any other kernel runs on the host.
RULES: dict[str, Rule] = {
    "Adam": _adam,
    "AdamW": _adam,
    "Adagrad": _adagrad,
    "Lion": _lion,
    "SGD": _sgd,
}
