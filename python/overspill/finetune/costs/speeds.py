"""How long a model's passes take on this machine, from timings of their parts."""

import torch

from overspill import _native
from overspill.config import Config
from overspill.core.device import choose_device
from overspill.core.store import Settings
from overspill.finetune.costs.anatomy import Anatomy
from overspill.finetune.costs.needs import GPU, RAM, Plan
from overspill.finetune.costs.probes import POOL_BYTES, Prober
from overspill.finetune.costs.subject import Subject

ASSUMED_NETWORK_BYTES_PER_SECOND = 12.5e9  # 100 Gb/s
# Passes of norms, activation functions and sums over the values that the products read and write.
_FORWARD_PASSES, _BACKWARD_PASSES = 1.0, 2.0
_RANKS_PYTHON = 2  # times one rank's Python time, for gathering and reducing
_LOGIT_PASSES = 4  # of the loss, in each direction
_ATTENTION_BACKWARD = 2.5  # times its forward pass

# These only decide how long `quick_speeds` takes.
_GUESSED_FLOPS, _GUESSED_DISK_SPEED = 1e11, 1e9
# `quick_speeds` assumes these values. `plan` measures them, which takes seconds.
_USUAL_SECONDS_PER_USE = 1e-3
_USUAL_PACE_SIDE_BY_SIDE = 0.8
_USUAL_TCP_BYTES_PER_SECOND = 1.5e9
_BYTES_FOR_A_TRIAL_THREAD = 8 << 20


def quick_speeds(plan: Plan, config: Config, steps: int) -> _native.PlannedSpeeds:
    """The speeds for a job that is about to run here, timed on this rank's threads.

    The timings take a few hundredths of the job's time, up to some seconds, and stay within memory
    that the job will take anyway. They draw no random numbers and involve no other rank. Raises
    StorageError if the job spills and a drive fails.
    """
    job, store, length, anatomy = plan.job, plan.store, plan.batches.length, plan.subject.anatomy
    spare_bytes = plan.needs[RAM].least_bytes // job.local_ranks
    if job.on_gpu:
        spare_bytes = min(spare_bytes, plan.needs[GPU].least_bytes)
    else:
        spare_bytes = max(spare_bytes, _native.least_memory_bytes(job) // job.ranks)
    moved_bytes = store.step.read_bytes + store.step.written_bytes
    flops = job.tokens * job.accumulation * sum(flops_per_token(anatomy, length))
    guessed_seconds = steps * (flops / _GUESSED_FLOPS + moved_bytes / _GUESSED_DISK_SPEED)
    seconds = min(max(guessed_seconds / 1500, 0.001), 0.06)
    pool_bytes = min(max(spare_bytes // 8, 1 << 20), POOL_BYTES)

    speeds = _native.PlannedSpeeds()
    if moved_bytes > 0:
        _time_drives_briefly(speeds, Settings().overridden_by(config), 5 * seconds, spare_bytes)
    # One thread's CPU time is exact. Several are not cut to one: their number decides the rounding.
    is_lone, device = torch.get_num_threads() == 1, choose_device(config.device)
    prober = Prober(device, cores_are_busy=is_lone, pool_bytes=pool_bytes, probe_seconds=seconds)
    time_passes(speeds, prober, plan.subject, job, length, _USUAL_SECONDS_PER_USE, moved_bytes > 0)
    each_sends = ASSUMED_NETWORK_BYTES_PER_SECOND if job.on_gpu else _USUAL_TCP_BYTES_PER_SECOND
    speeds.network_bytes_per_second = each_sends * job.local_ranks
    speeds.compute_pace_beside_disk = speeds.disk_pace_beside_compute = _USUAL_PACE_SIDE_BY_SIDE
    return speeds


def _time_drives_briefly(
    speeds: _native.PlannedSpeeds, settings: Settings, seconds: float, spare_bytes: int
) -> None:
    tuning = settings.io_tuning()
    tuning.threads = max(1, min(tuning.threads or 16, spare_bytes // _BYTES_FOR_A_TRIAL_THREAD))
    size_bytes = int(seconds * _GUESSED_DISK_SPEED)
    trial = _native.DriveTrial(
        settings.folders(), settings.io or _native.IoBackend.AUTO, tuning, size_bytes
    )
    speeds.update_bytes_per_second = trial.time_updates(seconds)
    speeds.read_bytes_per_second = trial.time_reads(seconds)


def time_passes(
    speeds: _native.PlannedSpeeds,
    prober: Prober,
    subject: Subject,
    job: _native.PlannedJob,
    length: int,
    seconds_per_use: float,
    spills: bool,
) -> None:
    """Sets the seconds of a micro-batch's two passes, and the speed of memory. `seconds_per_use` is
    Python's time for each use of a weight."""
    forward, backward = pass_seconds(prober, subject, job.tokens, length)
    python = len(job.uses) * seconds_per_use * (_RANKS_PYTHON if job.ranks > 1 else 1)
    page_faults = 0.0
    if spills and not job.on_gpu:
        # Such a job trims the heap in every step. So each pass gets fresh pages, for the
        # activations or for their gradients.
        fresh_bytes = job.tokens * subject.anatomy.values_per_token() * subject.dtype.itemsize
        page_faults = fresh_bytes / prober.fresh_bytes_per_second()
    if job.on_gpu:  # where Python only queues the work
        assume_gpu_speeds(speeds, job)
        speeds.host_seconds, python = python, 0
    speeds.forward_seconds = forward + python / 3 + page_faults
    speeds.backward_seconds = backward + 2 * python / 3 + page_faults
    speeds.forward_seconds_per_token = forward / job.tokens
    speeds.backward_seconds_per_token = backward / job.tokens
    speeds.memory_bytes_per_second = prober.memory_bytes_per_second()


def assume_gpu_speeds(speeds: _native.PlannedSpeeds, job: _native.PlannedJob) -> None:
    """Those of an H100 on PCIe 5, beside a current CPU."""
    speeds.link_bytes_per_second, speeds.gpu_update_bytes_per_second = 50e9, 1e12
    speeds.host_seconds = len(job.uses) * _USUAL_SECONDS_PER_USE


def flops_per_token(anatomy: Anatomy, length: int) -> tuple[float, float]:
    """The FLOPs of the forward pass and of the backward pass, for one token."""
    forward = anatomy.attention_flops(length)
    backward = forward * (_ATTENTION_BACKWARD + anatomy.recomputes)
    for product, count in anatomy.products.items():
        flops = 2 * count * product.token_share * product.inputs * product.outputs
        forward += flops
        backward += flops * (1 + product.trained + product.recomputed)
    return forward, backward


def pass_seconds(prober: Prober, subject: Subject, tokens: int, length: int) -> tuple[float, float]:
    """The seconds of the forward pass and of the backward pass, on all cores or one GPU."""
    anatomy, dtype = subject.anatomy, subject.dtype
    attention = (
        tokens
        * anatomy.attention_flops(length)
        / prober.attention_flops_per_second(length, anatomy.head_width, dtype)
    )
    rate = prober.elementwise_values_per_second(tokens * max(1, anatomy.width), dtype)
    one_pass, loss = (
        tokens * values / rate
        for values in (anatomy.values_per_token(), anatomy.vocabulary * _LOGIT_PASSES)
    )
    forward = attention + _FORWARD_PASSES * one_pass
    backward = (
        _ATTENTION_BACKWARD * attention
        + _BACKWARD_PASSES * one_pass
        + anatomy.recomputes * forward
        + loss
    )
    forward += loss
    for product, count in anatomy.products.items():
        rows = tokens * product.token_share
        output, to_input, to_weight = prober.product_seconds(
            rows, product.inputs, product.outputs, product.dtype
        )
        forward += count * output
        backward += count * (to_input + product.trained * to_weight + product.recomputed * output)
    return forward, backward
