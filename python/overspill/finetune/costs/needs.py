"""What a job needs of the machine under one choice of flags, and where that falls short."""

import copy
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from overspill import _native
from overspill.base import random_state
from overspill.config import Config
from overspill.core.cache.budget import usual_bytes
from overspill.core.model.placement import DTYPES
from overspill.core.ranks import job as ranks
from overspill.finetune import team
from overspill.finetune.costs.capacity import Capacity
from overspill.finetune.costs.subject import Batches, Subject
from overspill.finetune.model.base_model import adapted
from overspill.finetune.model.packing import Packing
from overspill.finetune.options import Options

RAM, GPU, SCRATCH, OUTPUT = "RAM", "GPU memory", "scratch space", "space for the output"

# Code and buffers that a rank touches only once it trains and saves, outside the budget.
_LATER_BYTES = 64 << 20
_LATER_GPU_HOST_BYTES, _LATER_GPU_BYTES = 1 << 30, 256 << 20  # kernels, and cuBLAS's workspace
_CLOSE = 0.9  # of the free memory


class Work(NamedTuple):
    """What a job has still to do."""

    steps: int
    typical_tokens: int  # of one micro-batch on one rank
    most_tokens: int  # of the largest micro-batch
    eval_tokens: int  # of all evaluations and ranks
    output_bytes: int


@dataclass(frozen=True)
class Choice:
    """The flags that a cure may change."""

    memory_bytes: int
    device_memory_bytes: int | None
    batch_size: int
    accumulation: int
    seq_len: int
    recomputes: bool
    spills_activations: bool
    lora: int | None
    moves_output: bool = False  # to a drive that has room for it


class Need(NamedTuple):
    resource: str
    least_bytes: int  # a lower bound, whatever the data and the model's code do
    expected_bytes: int
    free_bytes: int
    spare_bytes: int = 0  # swap, which serves beyond the free bytes at a cost in speed

    @property
    def is_impossible(self) -> bool:
        return self.least_bytes > self.free_bytes + self.spare_bytes

    @property
    def is_close(self) -> bool:
        share = _CLOSE if self.resource in (RAM, GPU) else 1
        return self.expected_bytes > share * self.free_bytes


@dataclass(frozen=True)
class Plan:
    """A job under one `Choice`. RAM and disk space are those of all ranks on this machine."""

    subject: Subject
    batches: Batches  # the sizes of a typical batch
    job: _native.PlannedJob
    resident_bytes: int
    needs: dict[str, Need]

    @functools.cached_property
    def store(self) -> _native.StorePlan:
        """With the traffic, which takes a second for many tiles, and which no cure needs."""
        return _native.plan_store(self.job)

    def fits(self, *resources: str) -> bool:
        """Whether the job fits in each of `resources`, with a margin."""
        return not any(self.needs[name].is_close for name in resources if name in self.needs)


class Planner:
    """Plans one job, with its own flags or with others."""

    def __init__(
        self, options: Options, config: Config, skeleton: Any, capacity: Capacity, work: Work
    ) -> None:
        self.skeleton, self.capacity = skeleton, capacity
        self._options, self._config, self._work = options, config, work
        self.plan = functools.cache(self._plan)
        self._subject = functools.cache(self._dissect)
        self._models = {options.lora: skeleton}
        sizes = config.batch_sizes(team.size())
        assert sizes.micro is not None
        sides = 2 if skeleton.config.is_encoder_decoder else 1
        self.given = Choice(
            memory_bytes=config.memory_bytes or capacity.ram_bytes // 2,
            device_memory_bytes=config.device_memory_bytes,
            batch_size=sizes.micro,
            accumulation=sizes.accumulation,
            seq_len=math.ceil(work.most_tokens / sizes.micro / sides),
            recomputes=options.gradient_checkpointing,
            spills_activations=bool(config.activations_on_disk),
            lora=options.lora,
        )

    def _plan(self, choice: Choice) -> Plan:
        """Raises ConfigError for a budget that is too small for the model."""
        subject = self._subject(choice.recomputes, choice.lora)
        typical = self._batches(choice, self._work.typical_tokens)
        on_disk, gpu_bytes = choice.spills_activations, self.capacity.gpu_bytes
        gpu_budget = None
        if gpu_bytes is not None:
            usual = usual_bytes(gpu_bytes, subject.activations(typical).in_memory(on_disk=on_disk))
            least_bytes = _native.least_cache_bytes(subject.largest_bytes)
            gpu_budget = choice.device_memory_bytes or max(usual, least_bytes)
        job = subject.job(typical, team.size(), len(ranks.local_ranks()), gpu_budget, on_disk)
        job.memory_bytes = choice.memory_bytes
        subject.choose_order(job, typical)
        store = _native.plan_store(job, with_traffic=False)
        state_on_disk = store.disk_bytes - store.stash_bytes
        off_host_bytes = max(0, store.gpu_bytes - subject.weight_bytes) * (
            not store.host_update_bytes
        )
        resident_bytes = max(0, store.state_bytes - max(state_on_disk, off_host_bytes))
        if subject.in_place_bytes:
            resident_bytes = min(resident_bytes, store.capacity.resident_bytes * job.local_ranks)

        # A job of few steps may never meet its largest batch.
        runs = self._work.steps > 0
        least = runs * (not on_disk) * subject.activations(typical).least_kept_bytes
        at_most = subject.activations(self._batches(choice, self._work.most_tokens))
        expected = runs * at_most.in_memory(on_disk=on_disk)
        stashed_bytes = max(store.stash_bytes, on_disk * at_most.kept_bytes * job.local_ranks)
        on_host = (0, _LATER_GPU_HOST_BYTES) if job.on_gpu else (least, expected)
        needs = [self._ram(subject, job, resident_bytes, *on_host)]
        if job.on_gpu:  # the default budget gives way to the activations
            staying_bytes = store.gpu_bytes if choice.device_memory_bytes else 0
            needs.append(self._gpu(subject, job, staying_bytes, least, expected))
        needs += self._disks(choice, subject, state_on_disk, stashed_bytes)
        by_name = {need.resource: need for need in needs}
        return Plan(subject, typical, job, resident_bytes, by_name)

    def _dissect(self, recomputes: bool, lora: int | None) -> Subject:
        if lora not in self._models:
            options = dataclasses.replace(self._options, lora=lora)
            with torch.device("meta"), random_state.preserved():
                model = adapted(copy.deepcopy(self.skeleton), options)
            self._models[lora] = Packing.of(self.skeleton).mark(model)
        model, on_gpu = self._models[lora], self.capacity.gpu_bytes is not None
        dtype = DTYPES[self._config.precision or "fp32"]
        return Subject(model, self._config, dtype, recomputes=recomputes, on_gpu=on_gpu)

    def _batches(self, choice: Choice, given_tokens: int) -> Batches:
        """Scales a batch of `given_tokens` to `choice`. A lower --seq-len caps the largest."""
        share = choice.batch_size / self.given.batch_size
        most = self._work.most_tokens * share * choice.seq_len / self.given.seq_len
        tokens = max(1, math.ceil(min(given_tokens * share, most)))
        length = min(choice.seq_len, math.ceil(tokens / choice.batch_size))
        return Batches(tokens, length, choice.accumulation)

    def _ram(
        self, subject: Subject, job: _native.PlannedJob, resident_bytes: int, least: int, usual: int
    ) -> Need:
        """`least` and `usual` are the bytes that one rank takes outside the budget."""
        # Gradients need not be there when the activations are, nor moments before a second step.
        early_bytes = subject.weight_bytes + (self._work.steps > 1) * subject.optimizer_bytes
        beside_bytes = min(resident_bytes, early_bytes * job.local_ranks // job.ranks)
        certain = max(
            resident_bytes * (self._work.steps > 0), beside_bytes + least * job.local_ranks
        )
        # Buffers that a job never uses take no RAM.
        buffer_bytes = _native.least_memory_bytes(job)
        is_all_resident = job.memory_bytes >= _native.memory_bytes_to_hold_all(job)
        used_bytes = resident_bytes + buffer_bytes if is_all_resident else job.memory_bytes
        expected = min(used_bytes, job.memory_bytes) + (usual + _LATER_BYTES) * job.local_ranks
        return Need(RAM, certain, expected, self.capacity.ram_bytes, self.capacity.swap_bytes)

    def _gpu(
        self, subject: Subject, job: _native.PlannedJob, staying_bytes: int, least: int, usual: int
    ) -> Need:
        assert self.capacity.gpu_bytes is not None
        # A weight goes to the GPU only when it is used, and an expert may never be.
        products = subject.anatomy.products.items()
        used = sum(n * p.inputs * p.outputs for p, n in products if p.token_share == 1)
        used_bytes = used * subject.dtype.itemsize // job.ranks
        certain = job.device_window_bytes + min(staying_bytes, used_bytes) // 2
        expected = job.device_window_bytes + staying_bytes + subject.largest_bytes
        later_bytes = min(_LATER_GPU_BYTES, subject.weight_bytes)
        return Need(GPU, certain + least, expected + usual + later_bytes, self.capacity.gpu_bytes)

    def _disks(
        self, choice: Choice, subject: Subject, state_bytes: int, stashed_bytes: int
    ) -> list[Need]:
        """The save passes through a copy in the scratch folder, at worst of the whole model."""
        scratch, output = self.capacity.scratch, self.capacity.output
        is_shared = output is not None and output.device in [drive.device for drive in scratch]
        new_adapter_bytes = (choice.lora != self.given.lora) * subject.trained_bytes
        output_bytes = self._work.output_bytes + new_adapter_bytes
        if not subject.is_packed:  # merging writes what was read in place
            spilled_bytes = max(0, subject.weight_bytes - choice.memory_bytes)
            state_bytes += min(subject.in_place_bytes, spilled_bytes)
        saving = (subject.saved_bytes, (is_shared and not choice.moves_output) * output_bytes)
        free_bytes = sum(drive.free_bytes for drive in scratch)
        expected = state_bytes + stashed_bytes + sum(saving)
        needs = [Need(SCRATCH, state_bytes + max(saving), expected, free_bytes)]
        if output is not None:
            needs.append(Need(OUTPUT, output_bytes, output_bytes, output.free_bytes))
        return needs
