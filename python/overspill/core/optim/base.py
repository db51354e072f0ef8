"""What all of Overspill's optimizers share: `step()` gives each weight a pending update."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from overspill import _native
from overspill.core.model import placement, sharding
from overspill.core.optim import (
    coded,
    hyperparameters,
    master_holders,
    pace,
    placing,
    reserving,
    state,
    stepping,
)
from overspill.core.optim.hyperparameters import ParamGroup
from overspill.core.optim.update import Update
from overspill.core.paging import PagedTensor, held_gradients, links, storage_of
from overspill.core.paging.rank_optimizers import parameters_of
from overspill.core.paging.tensor import require_pageable
from overspill.core.ranks.job import Job, current_job, world_size
from overspill.core.store import Runtime, default_runtime

# These arguments choose among torch.optim's own kernels, and change nothing here.
_IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


class PagedOptimizer(torch.optim.Optimizer):
    kernel: ClassVar[_native.Kernel]  # for `native_groups`
    family: ClassVar[str]  # optimizers of one family can load each other's state
    state_names: ClassVar[tuple[str, ...]]  # of the tensors that have a weight's shape
    small_state_names: ClassVar[tuple[str, ...]] = ()  # of those that stay in memory
    counts_steps: ClassVar[bool]
    has_8bit_state = False
    steps_taken = 0
    _skipped_in_a_row = 0
    stepping = False  # some weights have taken the step, and some have not

    def __init__(
        self, params: ParamsT, defaults: ParamGroup, implementation: dict[str, Any]
    ) -> None:
        for name in implementation.keys() - _IMPLEMENTATION_OPTIONS:
            raise TypeError(f"{type(self).__name__} got an unexpected argument {name!r}")
        super().__init__(params, defaults)
        current_job().optimizers.add(self)

    # torch.optim wraps these two for its compiler, and importing that costs 75 MB and a second.
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

    def add_param_group(self, param_group: ParamGroup) -> None:
        self._check_group({**self.defaults, **param_group})
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)
        if world_size() > 1:  # one rank pages a parameter only when it has a gradient
            self._shard(self.param_groups[-1]["params"])
        reserving.reserve_for(self)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Skips the step, with a warning, if any gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        job, updates = current_job(), self._updates()
        if job.sharding.gradients is not None:
            raise _native.Error(
                "step() was called during a backward pass, before the ranks have averaged their "
                "gradients. Call it after backward()."
            )
        job.sharding.reshard("step()", (update.gradient_check() for update in updates))
        if stepping.overflows(update.gradient for update in updates):
            self.steps_taken += 1
            self._skipped_in_a_row += 1
            stepping.report_skip(in_a_row=self._skipped_in_a_row)
        else:
            self._skipped_in_a_row = 0
            self._take_step(job, updates)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim, the tensors are the live ones. The masters are included."""
        packed = super().state_dict()
        state.add_masters(self, packed)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch.optim, keeps the moments of 16-bit weights in fp32."""
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=False)
        if any(hyperparameters.are_of_two_rules(*pair) for pair in pairs):
            raise hyperparameters.HyperparameterError(
                f"This state dict is not one of {type(self).__name__}. Load it into the optimizer "
                "that made it."
            )
        with self.register_load_state_dict_pre_hook(
            lambda _, loaded: state.with_casts_prevented(self, loaded)
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, values: dict[str, Any]) -> None:
        state.page_loaded(self, values["state"])
        super().__setstate__(values)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)

    def state_operands(self, group: ParamGroup) -> dict[str, float]:
        """The names of the state of the group's parameters, each with its first value."""
        return dict(hyperparameters.rule_of(self.kernel, group).state)

    def native_groups(self) -> list[ParamGroup]:
        """Those that `kernel` updates."""
        return self.param_groups

    def codes_state_of(self, parameter: torch.Tensor) -> bool:
        """Whether the parameter's state is kept in 8 bits."""
        if self.family != "Adam" or not isinstance(parameter, PagedTensor):
            return False
        is_wanted = self.has_8bit_state or storage_of(parameter).runtime.has_8bit_state
        return is_wanted and coded.suits(parameter)

    def master_holder(self, parameter: torch.Tensor) -> torch.Tensor:
        """The tensor whose remainder makes the parameter's master."""
        return master_holders.holder_of(self, parameter)

    def page_parameters(self, parameters: list[torch.Tensor]) -> None:
        plain = [p for p in parameters if not isinstance(p, PagedTensor)]
        for parameter in plain:
            require_pageable(parameter, "A parameter")
            if not placement.can_page(parameter):
                raise _native.Error(
                    f"A parameter ({type(parameter).__name__}, {parameter.layout}) cannot be "
                    "paged. Train it with an optimizer from torch.optim."
                )
        if plain:
            placement.page(self._runtime(), plain)
            reserving.reserve_for(self)

    def _check_group(self, group: ParamGroup) -> None:
        hyperparameters.check(self.kernel, group)

    def _update_maker(self, group: ParamGroup) -> Callable[[PagedTensor], Update]:
        return functools.partial(Update, rule=hyperparameters.rule_of(self.kernel, group))

    def _record(self, updates: list[Update]) -> None:
        for update in updates:
            update.record(self)

    def _updates(self) -> list[Update]:
        """An update for each parameter that has a gradient. Pages the parameter and gradient."""
        for parameter in parameters_of(self):  # one that accelerate has offloaded gets no gradient
            if parameter.is_meta and parameter.requires_grad:
                require_pageable(parameter, "A parameter")
        self.page_parameters([p for p in parameters_of(self) if p.grad is not None])
        held_gradients.page_dropped()
        updates = []
        for group in self.param_groups:
            make = self._update_maker(group)
            updates += [make(p) for p in group["params"] if p.grad is not None]
        links.require_apart({storage_of(update.parameter) for update in updates})
        return updates

    def _take_step(self, job: Job, updates: list[Update]) -> None:
        # All that can fail for want of room comes first, so that the step is whole or not at all.
        caches = placing.place_updates(self)
        latest: dict[int, Update] = {}
        for update in updates:
            update.prepare(self, latest.get(id(update.parameter)))
            latest[id(update.parameter)] = update
        if caches:
            placing.require_room(update.parameter for update in updates)
        checks = (check for update in updates for check in update.operand_checks())
        job.sharding.reshard("the update in step()", checks)
        with sharding.updating_shards(job.group):
            self.stepping = True
            self._record(updates)
            for cache in caches:
                cache.run_updates()
        self.steps_taken += 1
        self.stepping = False
        # As after any in-place change, a graph that saved the old weights must refuse to run.
        torch.autograd.graph.increment_version(
            tensor for update in updates for tensor in (update.parameter, *update.moments.values())
        )
        for update in {each.gradient.runtime.engine: each for each in updates}.values():
            runtime = update.gradient.runtime
            is_fp32_adam = self.family == "Adam" and not (
                self.has_8bit_state or runtime.has_8bit_state
            )
            pace.end_step(runtime, update.parameter.dtype, could_be_8bit=is_fp32_adam)

    def _runtime(self) -> Runtime:
        return placement.runtime_of(parameters_of(self)) or default_runtime(current_job())

    def _shard(self, parameters: list[Any]) -> None:
        """All ranks must know a parameter before it gets a gradient, even if no model has it."""
        members = current_job().members
        new = [p for p in dict.fromkeys(parameters) if members.paged(p) is None]
        if not new:
            return
        runtime = self._runtime()
        if runtime.group.size == 1:
            raise _native.ConfigError(
                f"The job has {world_size()} ranks, and this model was paged as if for one, so "
                "each rank would train alone. Start torch.distributed before paging the model."
            )
        with sharding.writing_weights(runtime):
            self.page_parameters(new)
        known = members.names()
        names = [known.get(id(p), f"parameter {i}") for i, p in enumerate(new)]
        sharding.shard_parameters(runtime, zip(names, new, strict=True))
