"""Muon, from Jordan et al., as torch.optim has it, with AdamW for the other weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from overspill import _native
from overspill.core.model.placement import hidden_matrices
from overspill.core.optim import hyperparameters
from overspill.core.optim.algorithms import AdamW
from overspill.core.optim.base import PagedOptimizer
from overspill.core.optim.eager import EagerUpdate, require_amounts
from overspill.core.optim.hyperparameters import HyperparameterError, ParamGroup
from overspill.core.optim.pieces import Pieces
from overspill.core.optim.schedule import RATE_FACTOR
from overspill.core.optim.update import Update
from overspill.core.paging import PagedTensor
from overspill.core.ranks.job import current_job

_BUFFER = "momentum_buffer"
# DeepSpeed's, for the AdamW beside its Muon.
_ADAM_DEFAULTS = {"betas": (0.9, 0.95), "eps": 1e-10, "amsgrad": False, "maximize": False}
_RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys((None, "original"), lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


class Muon(PagedOptimizer):
    """A group with `use_muon=False` takes AdamW, and vectors are put in such a group."""

    kernel, family, counts_steps = AdamW.kernel, "Muon", True
    state_names = (_BUFFER, *AdamW.state_names)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        defaults |= {"nesterov": nesterov, "ns_steps": ns_steps}
        others = {"ns_coefficients": ns_coefficients, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, {**defaults, **others}, {})

    def add_param_group(self, param_group: ParamGroup) -> None:
        given = param_group["params"]
        if not isinstance(given, set):  # which torch.optim refuses
            given = param_group["params"] = [given] if torch.is_tensor(given) else list(given)
            vectors = [each for each in given if _tensor_of(each).dim() < 2]
            if _uses_muon(param_group) and vectors:
                if matrices := [each for each in given if _tensor_of(each).dim() > 1]:
                    super().add_param_group({**param_group, "params": matrices})
                param_group = {**param_group, "params": vectors, "use_muon": False}
                param_group.pop("eps", None)
        if not _uses_muon(param_group):
            for name, value in {
                **hyperparameters.defaults_of(self.kernel),
                **_ADAM_DEFAULTS,
            }.items():
                if name not in ("lr", "weight_decay"):
                    param_group.setdefault(name, value)
        super().add_param_group(param_group)

    def state_operands(self, group: ParamGroup) -> dict[str, float]:
        return {_BUFFER: 0} if _uses_muon(group) else super().state_operands(group)

    def native_groups(self) -> list[ParamGroup]:
        return [group for group in self.param_groups if not _uses_muon(group)]

    def _check_group(self, group: ParamGroup) -> None:
        if not _uses_muon(group):
            super()._check_group(group)
            return
        require_amounts(group, "lr", "weight_decay", "momentum", "eps", "ns_steps")
        if group["adjust_lr_fn"] not in _RATE_FACTORS:
            raise HyperparameterError(
                f"adjust_lr_fn is {group['adjust_lr_fn']!r}. Give 'original' or 'match_rms_adamw'."
            )
        if len(group["ns_coefficients"]) != 3 or group["ns_steps"] >= 100:
            raise HyperparameterError("Give three ns_coefficients, and fewer than 100 ns_steps.")

    def _update_maker(self, group: ParamGroup) -> Callable[[PagedTensor], Update]:
        if _uses_muon(group):
            return lambda parameter: EagerUpdate(parameter, [_BUFFER], group)
        return super()._update_maker(group)

    def _record(self, updates: list[Update]) -> None:
        """The iteration is most of the work, so the ranks take a matrix each."""
        eager = [each for each in updates if isinstance(each, EagerUpdate)]
        size = current_job().group.size
        for first in range(0, len(eager), size):
            self._step_matrices(eager[first : first + size])
        super()._record([each for each in updates if not isinstance(each, EagerUpdate)])

    def _step_matrices(self, updates: list[EagerUpdate]) -> None:
        rank, opened, own = current_job().group.rank, [each.open() for each in updates], {}
        for owner, (update, pieces) in enumerate(zip(updates, opened, strict=True)):
            direction = pieces.add_up(_with_momentum(pieces, update.settings))
            if owner == rank or not pieces.is_sharded:
                own[owner] = direction
            del direction
        for owner in own:
            own[owner] = _orthogonalised(own[owner], opened[owner].shape, updates[owner].settings)
        for owner, (update, pieces) in enumerate(zip(updates, opened, strict=True)):
            whole = own.pop(owner) if owner in own else _zeros_for(pieces)
            _descend(pieces, pieces.add_up(whole), update.settings)
            update.record(self)


def of_config(
    parameters: Any, models: list[torch.nn.Module], block: _native.OptimizerConfig
) -> Muon:
    """Splits each group as DeepSpeed does."""
    items, rule, halves = list(parameters), block.rule, []
    hidden = {key for model in models for key in hidden_matrices(model)}
    adam = {**rule.settings, "lr": block.options.get("adam_lr", rule.lr), "use_muon": False}
    muon = {"lr": block.options.get("muon_lr", rule.lr), "use_muon": True}

    def takes_muon(weight: torch.Tensor, chosen: Any) -> bool:
        return id(weight) in hidden if chosen is None else bool(chosen) and weight.dim() > 1

    for group in items if items and isinstance(items[0], dict) else [{"params": items}]:
        listed = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
        chosen = group.get("use_muon")
        for half in (muon, adam):
            members = [x for x in listed if takes_muon(_tensor_of(x), chosen) == half["use_muon"]]
            if members:
                own = {**half, **group, "params": members, "use_muon": half["use_muon"]}
                halves.append({**own, RATE_FACTOR: own["lr"] / rule.lr if rule.lr else 1})
    return Muon(halves, rule.lr, rule.weight_decay, block.options["momentum"])


def _uses_muon(group: ParamGroup) -> bool:
    return group.get("use_muon", True)


def _tensor_of(item: Any) -> Any:
    return item[1] if isinstance(item, tuple) else item  # from named_parameters()


def _matrix_shape(shape: torch.Size) -> tuple[int, int]:
    """As in DeepSpeed, a convolution's filters are one matrix, and fused experts are many."""
    return (shape[0], math.prod(shape[1:])) if len(shape) == 4 else (shape[-2], shape[-1])


def _zeros_for(pieces: Pieces) -> torch.Tensor:
    return pieces.zeros(pieces.count, dtype=torch.bfloat16)


def _with_momentum(pieces: Pieces, settings: ParamGroup) -> torch.Tensor:
    direction, momentum = _zeros_for(pieces), settings["momentum"]
    for part in pieces.parts():
        gradient = pieces.gradient(part)
        mean = pieces.moment(_BUFFER, part).lerp_(gradient, 1 - momentum)
        pieces.set_moment(_BUFFER, part, mean)
        direction[part] = gradient.lerp_(mean, momentum) if settings["nesterov"] else mean
    return direction


def _orthogonalised(flat: torch.Tensor, shape: torch.Size, settings: ParamGroup) -> torch.Tensor:
    """In place, by Newton-Schulz. The operators are torch.optim's, since bf16 magnifies any other
    order of rounding."""
    linear, cubic, quintic = settings["ns_coefficients"]
    for matrix in flat.view(-1, *_matrix_shape(shape)) if len(flat) else ():
        wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
        result = wide.div_(wide.norm().clamp(min=settings["eps"]))
        for _ in range(settings["ns_steps"]):
            gram = result @ result.T
            gram = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
            result = torch.addmm(result, gram, result, beta=linear)
        wide.copy_(result)
    return flat


def _descend(pieces: Pieces, direction: torch.Tensor, settings: ParamGroup) -> None:
    for part in pieces.parts():
        size = settings["lr"] * _RATE_FACTORS[settings["adjust_lr_fn"]](
            *_matrix_shape(pieces.shape)
        )
        master = pieces.master(part).mul_(1 - settings["lr"] * settings["weight_decay"])
        pieces.set_master(part, master.add_(direction[part], alpha=-size))
