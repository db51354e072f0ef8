"""Adafactor, from Shazeer and Stern, as torch.optim has it and as transformers has it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from overspill import _native
from overspill.core.optim.base import PagedOptimizer
from overspill.core.optim.eager import EagerUpdate, plain, require_amounts
from overspill.core.optim.hyperparameters import HyperparameterError, ParamGroup
from overspill.core.optim.pieces import Pieces
from overspill.core.optim.update import Update
from overspill.core.paging import PagedTensor

Tensor = torch.Tensor


class _Rows:
    """Sees a weight as matrices over its last two dimensions, and each piece as whole rows."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self.height, self.width = pieces.shape[-2:]
        self.count = pieces.count // self.width

    def gradients(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each part, its rows, and their gradient, with zeros for what other ranks have."""
        for part in self._pieces.parts(self.width):
            values, padding = self._pieces.gradient(part), self._padding(part)
            if any(padding):
                values = torch.nn.functional.pad(values, padding)
            first, values = part.start // self.width, values.view(-1, self.width)
            yield part, slice(first, first + len(values)), values

    def matrices(self, rows: slice) -> Iterator[tuple[int, slice]]:
        """The matrices that those rows are of, each with its share of them."""
        for matrix in range(rows.start // self.height, -(-rows.stop // self.height)):
            first = matrix * self.height - rows.start
            yield matrix, slice(max(first, 0), first + self.height)

    def own(self, part: slice, values: Tensor) -> Tensor:
        before = self._padding(part)[0]
        return values.view(-1)[before : before + part.stop - part.start]

    def mean_squares(self) -> tuple[Tensor, Tensor]:
        """Of the gradient's rows and columns, each with a row for each matrix."""
        matrices = self.count // self.height
        sums = self._pieces.zeros(self.count + matrices * self.width)
        columns = sums[self.count :].view(matrices, -1)
        for _, rows, values in self.gradients():
            sums[rows] += values.square_().sum(1)
            for matrix, share in self.matrices(rows):
                columns[matrix] += values[share].sum(0)
        sums = self._pieces.add_up(sums)
        return (
            sums[: self.count].view(matrices, -1) / self.width,
            sums[self.count :].view(matrices, -1) / self.height,
        )

    def _padding(self, part: slice) -> tuple[int, int]:
        return part.start % self.width, -part.stop % self.width


def _rms(pieces: Pieces, parts: Iterator[Tensor]) -> Tensor:
    total = pieces.zeros(1, dtype=torch.float64)
    for values in parts:
        total += values.square_().sum()
    return (pieces.add_up(total)[0] / pieces.count).sqrt()


class _Adafactor(PagedOptimizer):
    """Passes over the gradient three times: for the variances, for the size of the update, and to
    apply it. The variances of rows and columns are small, so each rank keeps them whole."""

    family, counts_steps = "Adafactor", True
    _VARIANCE: ClassVar[str]  # the names in the state
    _FACTORS: ClassVar[tuple[str, str]]
    _FACTORS_KEEP_DIMENSIONS: ClassVar[bool]

    def state_operands(self, group: ParamGroup) -> dict[str, float]:
        return {"exp_avg": 0} if group.get("beta1") is not None else {}

    def native_groups(self) -> list[ParamGroup]:
        return []

    def _update_maker(self, group: ParamGroup) -> Callable[[PagedTensor], Update]:
        names = list(self.state_operands(group))
        return lambda p: EagerUpdate(p, names if p.dim() > 1 else [self._VARIANCE, *names], group)

    def _record(self, updates: list[Any]) -> None:
        for update in updates:
            pieces = update.open()
            if pieces.count:
                with pieces.held():
                    self._step_weight(update, pieces)
            update.record(self)

    def _step_weight(self, update: EagerUpdate, pieces: Pieces) -> None:
        settings = update.settings
        share, offset, limit = self._averaging(settings, update.step)
        average = self._average_factors if len(pieces.shape) > 1 else self._average_whole
        directions = average(update, pieces, share, offset)
        excess = (_rms(pieces, (each for _, each in directions())) / limit).clamp(min=1)
        size, shrink = self._step_size(
            update, lambda: _rms(pieces, map(pieces.master, pieces.parts()))
        )
        size = (size / excess).to(pieces.dtype) * (-1 if settings.get("maximize") else 1)
        for part, direction in directions():
            direction.mul_(size)
            if (beta := settings.get("beta1")) is not None:
                direction = pieces.moment("exp_avg", part).lerp_(direction, 1 - beta)
                pieces.set_moment("exp_avg", part, direction)
            pieces.set_master(part, pieces.master(part).mul_(shrink).sub_(direction))

    def _average_whole(
        self, update: EagerUpdate, pieces: Pieces, share: float, offset: float
    ) -> Callable[[], Iterator[tuple[slice, Tensor]]]:
        for part in pieces.parts():
            squares = pieces.gradient(part).square_().add_(offset)
            variance = pieces.moment(self._VARIANCE, part).lerp_(squares, share)
            pieces.set_moment(self._VARIANCE, part, variance)
        least = self._least_root(update.settings, pieces.dtype) ** 2

        def directions() -> Iterator[tuple[slice, Tensor]]:
            for part in pieces.parts():
                variance = pieces.moment(self._VARIANCE, part).clamp_(min=least)
                yield part, variance.rsqrt_().mul_(pieces.gradient(part))

        return directions

    def _average_factors(
        self, update: EagerUpdate, pieces: Pieces, share: float, offset: float
    ) -> Callable[[], Iterator[tuple[slice, Tensor]]]:
        rows, state, factors = _Rows(pieces), self.state[update.parameter], []
        for name, squares, dim in zip(self._FACTORS, rows.mean_squares(), (-1, -2), strict=True):
            old = plain(state[name], squares) if name in state else torch.zeros_like(squares)
            if old.numel() != squares.numel():
                raise _native.Error(
                    f"A parameter has shape {tuple(pieces.shape)}, but its optimizer state is of "
                    "another. After resizing a parameter, make a new optimizer."
                )
            factors.append(old.reshape(squares.shape).lerp(squares.add_(offset), share))
            shape = list(pieces.shape)
            shape[dim] = 1
            state[name] = factors[-1].view(shape)
            if not self._FACTORS_KEEP_DIMENSIONS:
                state[name] = state[name].squeeze(dim)
        # Roots come first, since the product of two small variances would underflow.
        least = self._least_root(update.settings, pieces.dtype)
        by_row = (factors[0] / factors[0].mean(1, keepdim=True).clamp(min=least)).sqrt().view(-1, 1)
        by_column = factors[1].sqrt()

        def directions() -> Iterator[tuple[slice, Tensor]]:
            for part, span, values in rows.gradients():
                for matrix, own in rows.matrices(span):
                    values[own] /= (by_row[span][own] * by_column[matrix]).clamp_(min=least)
                yield part, rows.own(part, values)

        return directions

    def _averaging(self, settings: ParamGroup, step: int) -> tuple[float, float, float]:
        """This step's share in the variances, what is added to each square, and the most RMS."""
        raise NotImplementedError

    def _least_root(self, settings: ParamGroup, dtype: torch.dtype) -> float:
        raise NotImplementedError

    def _step_size(self, update: EagerUpdate, rms: Callable[[], Tensor]) -> tuple[Any, Any]:
        """And the factor of the weight decay. `rms` takes a pass over the master."""
        raise NotImplementedError


class Adafactor(_Adafactor):
    """torch.optim's Adafactor. A 16-bit weight counts as its fp32 master, for `eps` too."""

    _VARIANCE, _FACTORS, _FACTORS_KEEP_DIMENSIONS = "variance", ("row_var", "col_var"), True
    state_names, small_state_names = (_VARIANCE,), _FACTORS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **implementation: Any,
    ) -> None:
        defaults = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d}
        defaults |= {"weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, implementation)

    def _check_group(self, group: ParamGroup) -> None:
        require_amounts(group, "lr", "weight_decay")
        _require_rates(group, "beta2_decay")
        if not group["d"] >= 1:
            raise HyperparameterError(f"d is {group['d']}. It must be 1 or more.")

    def _averaging(self, settings: ParamGroup, step: int) -> tuple[float, float, float]:
        return step ** settings["beta2_decay"], 0, settings["d"]

    def _least_root(self, settings: ParamGroup, dtype: torch.dtype) -> float:
        return torch.finfo(dtype).eps if settings["eps"][0] is None else settings["eps"][0]

    def _step_size(self, update: EagerUpdate, rms: Callable[[], Tensor]) -> tuple[Any, Any]:
        settings = update.settings
        size = rms().clamp(min=settings["eps"][1]) * min(settings["lr"], update.step**-0.5)
        return size, 1 - settings["lr"] * settings["weight_decay"]


class TransformersAdafactor(_Adafactor):
    """Stands in for `transformers.Adafactor`, whose objects are taken over."""

    _VARIANCE, _FACTORS = "exp_avg_sq", ("exp_avg_sq_row", "exp_avg_sq_col")
    _FACTORS_KEEP_DIMENSIONS = False
    state_names, small_state_names = (_VARIANCE, "exp_avg"), (*_FACTORS, "RMS")

    def __init__(self, groups: list[ParamGroup]) -> None:
        super().__init__(groups, {}, {})

    @staticmethod
    def _get_lr(group: ParamGroup, state: dict[str, Any]) -> Any:
        """transformers' `AdafactorSchedule` calls this too."""
        step, size = int(state["step"]), group["lr"]
        if group["relative_step"]:
            size = min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(step))
        return size * state["RMS"].clamp(min=group["eps"][1]) if group["scale_parameter"] else size

    def _check_group(self, group: ParamGroup) -> None:
        _require_rates(group, "decay_rate")

    def _averaging(self, settings: ParamGroup, step: int) -> tuple[float, float, float]:
        return step ** settings["decay_rate"], settings["eps"][0], settings["clip_threshold"]

    def _least_root(self, settings: ParamGroup, dtype: torch.dtype) -> float:
        return 0

    def _step_size(self, update: EagerUpdate, rms: Callable[[], Tensor]) -> tuple[Any, Any]:
        settings, state = update.settings, self.state[update.parameter]
        if settings["scale_parameter"]:
            state["RMS"] = rms().float()
        size = self._get_lr(settings, {**state, "step": update.step})
        return size, 1 - size * settings["weight_decay"]


def _require_rates(group: ParamGroup, decay: str) -> None:
    if not group[decay] <= 0:
        raise HyperparameterError(f"{decay} is {group[decay]}. It must be 0 or less.")
    eps = group["eps"]
    if not (isinstance(eps, list | tuple) and [(x or 0) >= 0 for x in eps] == [True, True]):
        raise HyperparameterError(f"eps is {eps}. Give two numbers of 0 or more.")
