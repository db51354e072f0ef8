"""A model and a config in the terms of the native planner. `plan` and `finetune` share this."""

from dataclasses import dataclass
from typing import Any

import torch

from overspill import _native
from overspill.config import Config
from overspill.core.interleaving.costs import Costs
from overspill.core.interleaving.units import gradient_bytes, wished_window_bytes
from overspill.core.model.placement import DTYPES, state_kinds
from overspill.core.paging import tiling
from overspill.finetune.costs.activations import ActivationEstimator, Activations
from overspill.finetune.costs.anatomy import dissect
from overspill.finetune.model.packing import Packing


@dataclass(frozen=True)
class Batches:
    """The sizes of one rank's batches."""

    tokens: int  # in a micro-batch
    length: int  # of a row
    accumulation: int


class Subject:
    """The model whose costs are estimated: its sizes and anatomy. It may be on the meta device."""

    def __init__(
        self, model: Any, config: Config, dtype: torch.dtype, *, recomputes: bool, on_gpu: bool
    ) -> None:
        self.dtype, self.on_gpu = dtype, on_gpu
        gradient_dtype = DTYPES.get(config.grad_accum_dtype or "")
        kinds = state_kinds(model, config.optimizer, config.has_8bit_state)
        stored = Packing.of(model).stored(model, on_gpu)
        self.anatomy = dissect(model, gradient_dtype, recomputes, kinds, stored)
        self._estimator = ActivationEstimator(model, self.anatomy, dtype, on_gpu=on_gpu)
        parameters = list(model.parameters())
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.weight_bytes = sum(each.size_bytes for each in stored.values())
        self.in_place_bytes = sum(x.size_bytes for x in stored.values() if x.is_in_place)
        self.largest_bytes = max(max(x.counts) * x.dtype.itemsize for x in stored.values())
        self._interleaves = config.interleaves
        self._sizes = self.weight_bytes, sum(map(gradient_bytes, parameters))
        whole = {k: x.size_bytes for k, x in stored.items() if x.size_bytes <= tiling.LARGE_BYTES}
        self._wished_window_bytes = wished_window_bytes([model], lambda x: whole.get(id(x)))
        self.parameters = sum(parameter.numel() for parameter in parameters)
        self.trained_parameters = sum(parameter.numel() for parameter in trained)
        self.trained_bytes = sum(parameter.nbytes for parameter in trained)
        self.is_packed = Packing.of(model).settings is not None
        self.saved_bytes = self.trained_bytes if self.is_packed else self.weight_bytes  # at the end
        self.optimizer_bytes = sum(kinds[id(p)].size_bytes(p.numel(), p.dtype) for p in trained)

    def checkpoint_bytes(self, *, has_adapters: bool) -> int:
        """A checkpoint of adapters leaves the base out."""
        return (self.trained_bytes if has_adapters else self.weight_bytes) + self.optimizer_bytes

    def choose_order(self, job: _native.PlannedJob, batches: Batches) -> None:
        """Sets the job's order of micro-batches, as `accumulate` would choose it."""
        count = min(job.accumulation, _native.MOST_INTERLEAVED)
        if count == 1 or self._interleaves is False:
            return
        plan = _native.plan_store(job, with_traffic=False)
        saved = self.activations(batches)
        saved_bytes = saved.kept_bytes - (0 if job.stashed_bytes else saved.remade_bytes)
        costs = Costs(
            *self._sizes,
            plan.capacity.resident_bytes,
            plan.capacity.spare_bytes,
            job.device_resident_bytes if job.on_gpu else None,
            job.ranks,
            job.stashed_bytes > 0,
            plan.host_update_bytes if job.ranks == 1 else 0,
        )
        if not self._interleaves and costs.objection(saved_bytes, count):
            return
        job.is_interleaved, job.stashed_bytes = True, saved_bytes
        job.wished_window_bytes = 0 if job.on_gpu or job.ranks > 1 else self._wished_window_bytes

    def activations(self, batches: Batches) -> Activations:
        return self._estimator.activations(batches.tokens, batches.length)

    def job(
        self, batches: Batches, ranks: int, local_ranks: int, gpu_budget: int | None, on_disk: bool
    ) -> _native.PlannedJob:
        """`on_disk` says where activations go. The caller sets the job's `memory_bytes`."""
        if batches.tokens * batches.accumulation > 1 << 32:
            raise _native.ConfigError("A rank's step has over 2^32 tokens. Lower the batch sizes.")
        job = _native.PlannedJob()
        job.weights, job.uses = self.anatomy.weights, self.anatomy.uses
        job.tokens, job.accumulation = batches.tokens, batches.accumulation
        job.ranks, job.local_ranks, job.on_gpu = ranks, local_ranks, self.on_gpu
        job.stashed_bytes = self.activations(batches).kept_bytes if on_disk else 0
        if gpu_budget is not None:
            sizes = _native.divide_device_budget(gpu_budget, self.largest_bytes)
            job.device_window_bytes, job.device_resident_bytes = sizes
        return job
