"""From the flags to the figures."""

import shutil
from typing import Any

import torch

from overspill import _core
from overspill.config import Config
from overspill.device import choose_device
from overspill.finetune.base_model import adapted, longest_sequence
from overspill.finetune.options import DEFAULT_SEQ_LEN
from overspill.finetune.settings import choose_dtype
from overspill.model.placement import DTYPES, state_bytes
from overspill.plan.anatomy import Anatomy, dissect
from overspill.plan.options import Options
from overspill.plan.skeleton import build_skeleton, read_model_config
from overspill.plan.speeds import find_speeds
from overspill.store import Settings

_LOGIT_COPIES = 3  # the logits in fp32, their log-softmax, and a gradient
_LARGE_ACTIVATION_BYTES = 16 << 30  # beyond what many GPUs have free


def make_plan(options: Options, config: Config) -> dict[str, Any]:
    """The object that --json prints. Raises ConfigError."""
    notes = list(config.warnings)
    model_config = read_model_config(options.model, notes)
    dtype_name = choose_dtype(config, options, model_config.dtype)
    dtype = getattr(torch, dtype_name)
    model = adapted(build_skeleton(options.model, model_config, dtype), options)
    anatomy = dissect(
        model, DTYPES.get(config.grad_accum_dtype or ""), options.gradient_checkpointing
    )
    length = _sequence_length(options, model_config, notes)
    job = _job(options, config, anatomy, length)

    kept_bytes = int(job.tokens * anatomy.kept_values_per_token() * dtype.itemsize)
    kept_bytes += anatomy.merged_bytes
    if config.activations_on_disk:
        job.stashed_bytes, kept_bytes = kept_bytes, kept_bytes // anatomy.layers
        notes.append("The size of the activations is an estimate, and so is their traffic.")
    if job.on_gpu:
        _set_device_budget(job, config, model, notes)
    job.memory_bytes = _budget(job, config, notes)
    store = _core.plan_store(job)
    step = store.step
    spills = step.read_bytes + step.written_bytes > 0
    speeds = find_speeds(options, config, job, anatomy, length, dtype, spills, notes)
    time = _core.plan_time(job, store, speeds)
    if not options.disk_speed:
        _check_room(config, store.disk_bytes, notes)

    activation_bytes = kept_bytes + job.tokens * anatomy.vocabulary * 4 * _LOGIT_COPIES
    if activation_bytes > _LARGE_ACTIVATION_BYTES:
        notes.append(_advice_on_activations(activation_bytes, anatomy))
    parameters = list(model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    return {
        "model": options.model,
        "parameters": sum(parameter.numel() for parameter in parameters),
        "trained_parameters": sum(parameter.numel() for parameter in trained),
        "dtype": dtype_name,
        "device": "cuda" if job.on_gpu else "cpu",
        "ranks": job.ranks,
        "ranks_per_host": job.local_ranks,
        "tokens_per_step": job.tokens * job.accumulation * job.ranks,
        "state_bytes": store.state_bytes,
        "least_memory_bytes": _core.least_memory_bytes(job),
        "memory_bytes": job.memory_bytes,
        "memory_to_hold_all_bytes": _core.memory_bytes_to_hold_all(job),
        "activation_bytes": activation_bytes,
        "disk_bytes": store.disk_bytes,
        "checkpoint_bytes": weight_bytes
        + sum(state_bytes(p.numel(), p.dtype, job.moments) for p in trained),
        "weight_bytes": weight_bytes,
        "read_bytes_per_step": round(step.read_bytes * job.local_ranks),
        "written_bytes_per_step": round(step.written_bytes * job.local_ranks),
        "sent_bytes_per_step": round(step.sent_bytes),
        "step_seconds": time.step_seconds,
        "disk_seconds": time.disk_seconds,
        "compute_seconds": time.compute_seconds,
        "network_seconds": time.network_seconds,
        "read_bytes_per_second": speeds.read_bytes_per_second or None,
        "update_bytes_per_second": speeds.update_bytes_per_second or None,
        "tokens_to_hide_disk": time.tokens_to_hide_disk,
        "written_terabytes_per_day": time.written_bytes_per_day / 1e12,
        "notes": notes,
    }


def _advice_on_activations(size_bytes: int, anatomy: Anatomy) -> str:
    cause = " PEFT keeps a copy of each adapted expert among them." if anatomy.merged_bytes else ""
    cure = "" if anatomy.recomputes else "add --gradient-checkpointing, or "
    return (
        f"Each rank needs about {_core.format_size(size_bytes)} for activations, outside the "
        f"budget.{cause} If that does not fit, {cure}lower --batch-size or --seq-len."
    )


def _sequence_length(options: Options, model_config: Any, notes: list[str]) -> int:
    wanted = options.seq_len or DEFAULT_SEQ_LEN
    length = min(wanted, longest_sequence(model_config) or wanted)
    if options.seq_len and length < wanted:
        notes.append(f"The model takes at most {length} tokens, so --seq-len is cut to that.")
    return length


def _job(options: Options, config: Config, anatomy: Anatomy, length: int) -> _core.PlannedJob:
    sizes = config.batch_sizes(options.ranks)
    assert sizes.micro is not None
    job = _core.PlannedJob()
    job.weights, job.uses = anatomy.weights, anatomy.uses
    if config.optimizer is not None:
        job.moments = _core.moment_count(config.optimizer.rule)
    if sizes.micro * length * sizes.accumulation > 1 << 32:
        raise _core.ConfigError("A rank's step has over 2^32 tokens. Lower the batch sizes.")
    job.tokens, job.accumulation = sizes.micro * length, sizes.accumulation
    job.ranks, job.local_ranks = options.ranks, options.local_ranks
    job.on_gpu = config.device == "cuda" or not choose_device(config.device).is_host
    return job


def _set_device_budget(job: _core.PlannedJob, config: Config, model: Any, notes: list[str]) -> None:
    largest = max(parameter.nbytes for parameter in model.parameters())
    least = _core.least_stage_bytes(largest)
    budget = config.device_memory_bytes
    if budget is None and torch.cuda.is_available():
        budget = max(least, choose_device("cuda").free_bytes() // 4)
    elif budget is None:
        budget = least
        notes.append(
            f"`device_memory` is taken to be the least that works, {_core.format_size(least)}."
        )
    job.device_window_bytes, job.device_resident_bytes = _core.divide_device_budget(budget, largest)


def _budget(job: _core.PlannedJob, config: Config, notes: list[str]) -> int:
    if config.memory_bytes is not None:
        return config.memory_bytes
    usual, least = _core.default_memory_bytes(), _core.least_memory_bytes(job)
    if usual < least:
        notes.append(
            f"The default `memory` here, {_core.format_size(usual)}, is too small. "
            "This plan has the least that works."
        )
    return max(usual, least)


def _check_room(config: Config, disk_bytes: int, notes: list[str]) -> None:
    if disk_bytes == 0:
        return
    folders = {each.stat().st_dev: each for each in Settings().overridden_by(config).folders()}
    free_bytes = sum(shutil.disk_usage(folder).free for folder in folders.values())
    if free_bytes < disk_bytes:
        notes.append(
            f"Only {_core.format_size(free_bytes)} of disk are free, so this run would be refused. "
            "Free some, add a drive to `paths`, or raise `memory`."
        )
