"""From the flags to the figures."""

from typing import Any

import torch

from overspill import _native
from overspill.base import wear
from overspill.config import Config
from overspill.core.cache.budget import usual_bytes
from overspill.core.device import choose_device
from overspill.finetune.costs.capacity import scratch_drives
from overspill.finetune.costs.subject import Batches, Subject
from overspill.finetune.model.base_model import adapted, sequence_length
from overspill.finetune.model.packing import Packing
from overspill.finetune.settings import choose_dtype
from overspill.tools.plan.options import Options
from overspill.tools.plan.skeleton import build_skeleton, read_model_config
from overspill.tools.plan.speeds import find_speeds

_LOGIT_COPIES = 3  # the logits in fp32, their log-softmax, and a gradient
_LARGE_ACTIVATION_BYTES = 16 << 30  # beyond what many GPUs have free


def make_plan(options: Options, config: Config) -> dict[str, Any]:
    """The object that --json prints. Raises ConfigError."""
    notes = list(config.warnings)
    model_config = read_model_config(options.model, notes)
    dtype_name = choose_dtype(config, options, model_config.dtype)
    dtype = getattr(torch, dtype_name)
    packing = Packing.find(model_config, options, dtype)
    model = packing.mark(adapted(build_skeleton(options.model, model_config, dtype), options))
    on_gpu = config.device == "cuda" or not choose_device(config.device).is_host
    recomputes, on_disk = options.gradient_checkpointing, bool(config.activations_on_disk)
    subject = Subject(model, config, dtype, recomputes=recomputes, on_gpu=on_gpu)
    anatomy, length = subject.anatomy, sequence_length(model_config, options.seq_len, notes.append)
    sizes = config.batch_sizes(options.ranks)
    assert sizes.micro is not None
    batches = Batches(sizes.micro * length, length, sizes.accumulation)
    activation_bytes = subject.activations(batches).in_memory(on_disk=on_disk)
    gpu_budget = _device_budget(config, subject, activation_bytes, notes) if on_gpu else None
    job = subject.job(batches, options.ranks, options.local_ranks, gpu_budget, on_disk)
    job.memory_bytes = _budget(job, config, notes)
    subject.choose_order(job, batches)
    store = _native.plan_store(job)
    if job.stashed_bytes:
        notes.append("The size of the activations is an estimate, and so is their traffic.")
    step = store.step
    spills = step.read_bytes + step.written_bytes > 0
    speeds = find_speeds(options, config, job, subject, length, spills, notes)
    time = _native.plan_time(job, store, speeds)
    if store.disk_bytes and not options.disk_speed:
        _check_room(config, store.disk_bytes, notes)

    if activation_bytes > _LARGE_ACTIVATION_BYTES:
        cure = "" if recomputes else "add --gradient-checkpointing, or "
        notes.append(
            f"Each rank needs about {_native.format_size(activation_bytes)} for activations, "
            f"outside the budget. If that does not fit, {cure}lower --batch-size or --seq-len."
        )
    return {
        "model": options.model,
        "parameters": subject.parameters,
        "trained_parameters": subject.trained_parameters,
        "dtype": dtype_name,
        "device": "cuda" if job.on_gpu else "cpu",
        "ranks": job.ranks,
        "ranks_per_host": job.local_ranks,
        "tokens_per_step": job.tokens * job.accumulation * job.ranks,
        "accumulation": "interleaved" if job.is_interleaved else "sequential",
        "state_bytes": store.state_bytes,
        "least_memory_bytes": _native.least_memory_bytes(job),
        "memory_bytes": job.memory_bytes,
        "memory_to_hold_all_bytes": _native.memory_bytes_to_hold_all(job),
        "activation_bytes": activation_bytes,
        "whole_logits_bytes": job.tokens * anatomy.vocabulary * 4 * _LOGIT_COPIES,
        "disk_bytes": store.disk_bytes,
        "checkpoint_bytes": subject.checkpoint_bytes(has_adapters=bool(options.lora)),
        "saved_bytes": subject.saved_bytes,
        "weight_bytes": subject.weight_bytes,
        "in_place_bytes": subject.in_place_bytes,
        "read_bytes_per_step": round(step.read_bytes * job.local_ranks),
        "written_bytes_per_step": round(step.written_bytes * job.local_ranks),
        "sent_bytes_per_step": round(step.sent_bytes),
        "step_seconds": time.step_seconds,
        "disk_seconds": time.disk_seconds,
        "compute_seconds": time.compute_seconds,
        "network_seconds": time.network_seconds,
        "gpu_state_bytes": store.gpu_bytes,
        "link_bytes_per_step": round(step.uploaded_bytes + step.downloaded_bytes) * job.on_gpu,
        "link_seconds": time.link_seconds,
        "host_seconds": time.host_seconds,
        "gpu_seconds": time.gpu_seconds,
        "read_bytes_per_second": speeds.read_bytes_per_second or None,
        "update_bytes_per_second": speeds.update_bytes_per_second or None,
        "tokens_to_hide_disk": time.tokens_to_hide_disk,
        "micro_batches_to_hide_disk": time.micro_batches_to_hide_disk,
        "written_terabytes_per_day": time.written_bytes_per_day / 1e12,
        "steps_in_drive_life": wear.steps_in_life(step.written_bytes * job.local_ranks),
        "notes": notes,
    }


def _device_budget(
    config: Config, subject: Subject, activation_bytes: int, notes: list[str]
) -> int:
    least = _native.least_cache_bytes(subject.largest_bytes)
    budget = config.device_memory_bytes
    if budget is None and torch.cuda.is_available():
        budget = max(least, usual_bytes(choose_device("cuda").free_bytes(), activation_bytes))
    elif budget is None:
        budget = least
        notes.append(
            f"`device_memory` is taken to be the least that works, {_native.format_size(least)}."
        )
    return budget


def _budget(job: _native.PlannedJob, config: Config, notes: list[str]) -> int:
    if config.memory_bytes is not None:
        return config.memory_bytes
    usual, least = _native.default_memory_bytes(), _native.least_memory_bytes(job)
    if usual < least:
        notes.append(
            f"The default `memory` here, {_native.format_size(usual)}, is too small. "
            "This plan has the least that works."
        )
    return max(usual, least)


def _check_room(config: Config, disk_bytes: int, notes: list[str]) -> None:
    free_bytes = sum(drive.free_bytes for drive in scratch_drives(config))
    if free_bytes < disk_bytes:
        notes.append(
            f"Only {_native.format_size(free_bytes)} of disk are free, so this run would be "
            "refused. Free some, add a drive to `paths`, or raise `memory`."
        )
