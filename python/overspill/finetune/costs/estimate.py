"""What a job will cost, worked out before its weights are fetched, and whether it can fit."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from overspill import _native
from overspill._native import ConfigError, format_size
from overspill.base import wear
from overspill.config import Config
from overspill.finetune import team
from overspill.finetune.console import counted, warn
from overspill.finetune.costs import cures
from overspill.finetune.costs.capacity import Capacity, drive_of, find_capacity, kernel_figure
from overspill.finetune.costs.needs import GPU, OUTPUT, RAM, SCRATCH, Need, Plan, Planner, Work
from overspill.finetune.costs.speeds import quick_speeds
from overspill.finetune.options import Options


@dataclass(frozen=True)
class Estimate:
    """The fields are the keys under --json. Sizes are for the ranks of this machine together."""

    seconds: float | None  # of the steps and evaluations; only the first rank times the machine
    step_seconds: float | None
    peak_memory_bytes: int  # resident, of the whole processes
    peak_gpu_bytes: int | None  # on each GPU
    scratch_bytes: int
    checkpoint_bytes: int  # of all checkpoints that exist at once
    output_bytes: int
    written_bytes: int

    def describe(self) -> str:
        time = "unknown"
        if self.seconds is not None and self.step_seconds is not None:
            time = f"{_duration(self.seconds)}, at {_duration(self.step_seconds)} a step"
        memory = f"{format_size(self.peak_memory_bytes)} of RAM in all"
        if self.peak_gpu_bytes is not None:
            memory += f", and {format_size(self.peak_gpu_bytes)} on each GPU"
        parts = {
            "scratch": self.scratch_bytes,
            "checkpoints": self.checkpoint_bytes,
            "output": self.output_bytes,
        }
        shares = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
        written = format_size(self.written_bytes)
        share = 100 * self.written_bytes / wear.RATED_BYTES
        life = "under 0.1%" if share < 0.1 else f"{share:,.1f}%"
        rows = {
            "time": time,
            "peak memory": memory,
            "disk space": f"{format_size(sum(parts.values()))} ({shares})",
            "written to the SSD": f"{written}, {life} of the life of {wear.DRIVE}",
        }
        return "\n".join(["Expected:", *(f"  {name:<20}{text}" for name, text in rows.items())])


def check(options: Options, config: Config, skeleton: Any, work: Work) -> Estimate:
    """Raises ConfigError for a job that cannot fit, and warns of one that may not.

    Each rank judges its own machine and GPU, and waits for no other.
    """
    capacity = find_capacity(config, options.output if team.is_first() else None)
    planner = Planner(options, config, skeleton, capacity, work)
    steps, output_bytes = work.steps, work.output_bytes
    plan = planner.plan(planner.given)
    _judge(planner, plan)

    held_bytes = kernel_figure("/proc/self/status", "VmRSS") * plan.job.local_ranks
    peak_bytes = held_bytes + plan.needs[RAM].expected_bytes
    times = _time(plan, config, steps, work.eval_tokens) if team.is_first() else None
    seconds, step_seconds = times or (None, None)
    saves = _count_saves(options, steps, seconds or 0)
    subject, job = plan.subject, plan.job
    checkpoint_bytes = subject.checkpoint_bytes(has_adapters=bool(options.lora))
    estimate = Estimate(
        seconds=seconds,
        step_seconds=step_seconds,
        peak_memory_bytes=max(peak_bytes, kernel_figure("/proc/self/status", "VmHWM")),
        peak_gpu_bytes=plan.needs[GPU].expected_bytes if job.on_gpu else None,
        scratch_bytes=plan.store.disk_bytes + subject.saved_bytes,
        checkpoint_bytes=min(saves, options.keep_last + 1) * checkpoint_bytes,
        output_bytes=output_bytes,
        written_bytes=_scratch_writes(plan, steps) + saves * checkpoint_bytes + output_bytes,
    )
    _check_checkpoints(options, estimate, capacity, checkpoint_bytes)
    return estimate


def _check_checkpoints(
    options: Options, estimate: Estimate, capacity: Capacity, one_bytes: int
) -> None:
    """Warns if one checkpoint fits and the later ones may not. `Checkpoints` warns if none fits."""
    drive = drive_of(options.checkpoint_folder)
    others = [
        (capacity.scratch[0], estimate.scratch_bytes),
        (capacity.output, estimate.output_bytes),
    ]
    taken_bytes = sum(size for other, size in others if other and other.device == drive.device)
    left_bytes = drive.free_bytes - taken_bytes
    if one_bytes <= left_bytes < estimate.checkpoint_bytes:
        warn(
            f"The checkpoints will take {format_size(estimate.checkpoint_bytes)} in "
            f"{drive.folder}, and {format_size(left_bytes)} are left for them, so later saves may "
            "be skipped. Lower --keep-last, or give --checkpoints a folder on another drive."
        )


def _judge(planner: Planner, plan: Plan) -> None:
    needs, capacity = plan.needs.values(), planner.capacity
    if impossible := [need for need in needs if need.is_impossible]:
        lacks = " ".join(_describe_lack(need, capacity) for need in impossible)
        raise ConfigError(f"This job cannot fit. {lacks} {cures.advice(planner)}")
    if close := [need for need in needs if need.is_close]:
        lacks = " ".join(_describe_lack(need, capacity) for need in close)
        warn(f"This job may not fit. {lacks} {cures.advice(planner)}")


def _describe_lack(need: Need, capacity: Capacity) -> str:
    drives = {SCRATCH: capacity.scratch, OUTPUT: [capacity.output]}.get(need.resource, ())
    where = " and ".join(str(drive.folder) for drive in drives if drive)
    size = f"about {format_size(need.expected_bytes)}"
    if need.is_impossible and need.least_bytes < need.expected_bytes:
        size += f" (at least {format_size(need.least_bytes)})"
    what = "more RAM than it holds now" if need.resource == RAM else f"of {need.resource}"
    free = format_size(need.free_bytes)
    return f"It needs {size} {what}, and {free} are free{where and f' in {where}'}."


def _time(plan: Plan, config: Config, steps: int, eval_tokens: int) -> tuple[float, float] | None:
    """The seconds of the job, and of a step."""
    job = plan.job
    try:
        speeds = quick_speeds(plan, config, steps)
    except _native.StorageError as error:
        warn(f"The job's time is unknown, because its drives could not be timed. {error}")
        return None
    if job.on_gpu:
        torch.cuda.empty_cache()  # the default budget is a share of what is free
    step_seconds = _native.plan_time(job, plan.store, speeds).step_seconds
    spilled_bytes = _spilled_weight_bytes(plan) if speeds.read_bytes_per_second else 0
    reading = spilled_bytes and spilled_bytes / speeds.read_bytes_per_second
    batches = math.ceil(eval_tokens / job.tokens / job.ranks)
    return steps * step_seconds + batches * max(speeds.forward_seconds, reading), step_seconds


def _spilled_weight_bytes(plan: Plan) -> int:
    own_bytes = plan.subject.weight_bytes * plan.job.local_ranks // plan.job.ranks
    spills = plan.store.disk_bytes or plan.store.step.read_bytes
    return max(0, own_bytes - plan.resident_bytes) if spills else 0


def _scratch_writes(plan: Plan, steps: int) -> int:
    """The bytes written to scratch files: by the load, the steps and the final save's copy."""
    step_bytes = round(plan.store.step.written_bytes * plan.job.local_ranks)
    subject = plan.subject
    # Merging writes the weights that loading has not.
    copied_bytes = _spilled_weight_bytes(plan) - subject.is_packed * subject.in_place_bytes
    return max(0, copied_bytes) + steps * step_bytes + subject.saved_bytes


def _count_saves(options: Options, steps: int, seconds: float) -> int:
    every, minutes = options.save_every, options.minutes_between_saves
    between_steps = max(0, steps - 1)
    by_steps = between_steps // every if every else 0
    by_time = int(min(between_steps, seconds / 60 / minutes)) if minutes else 0
    return max(by_steps, by_time) + options.keep_checkpoints


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            amount = seconds / length
            return f"{amount:.1f} {unit}s" if amount < 10 else counted(round(amount), unit)
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
