"""How fast the drives, the arithmetic and the network are: as the flags say, or as timed here."""

import os
import statistics

from overspill import _native
from overspill._native import ConfigError
from overspill.config import Config, load_config
from overspill.core.device import choose_device
from overspill.core.store import Settings
from overspill.finetune.costs.probes import Prober, busy_cores, loopback_bytes_per_core_second
from overspill.finetune.costs.speeds import (
    ASSUMED_NETWORK_BYTES_PER_SECOND,
    assume_gpu_speeds,
    flops_per_token,
    pass_seconds,
    time_passes,
)
from overspill.finetune.costs.subject import Subject
from overspill.tools.plan.options import Options

_LARGE_BATCH_TOKENS = 2048
_ASSUMED_MEMORY_BYTES_PER_SECOND = 50e9


def find_speeds(
    options: Options,
    config: Config,
    job: _native.PlannedJob,
    subject: Subject,
    length: int,
    spills: bool,
    notes: list[str],
) -> _native.PlannedSpeeds:
    speeds = _native.PlannedSpeeds()
    busy = 0.0 if options.tflops else busy_cores()
    is_busy = busy > max(0.4, (os.cpu_count() or 1) / 10)
    prober = None if options.tflops else _prober_for(config, is_busy)
    if is_busy:
        notes.append(
            f"Other programs were using {busy:.1f} cores, so the times and the drives' wear are "
            "rough guesses for an idle machine. Plan again when it is idle."
        )
    if spills:
        beside = None if job.on_gpu or is_busy else prober
        _set_drives(speeds, options, Settings().overridden_by(config), beside, notes)
    if job.ranks > 1:
        _set_network(speeds, options, timed=prober is not None and not job.on_gpu, notes=notes)

    if prober is None:
        assert options.tflops is not None
        flops = flops_per_token(subject.anatomy, length)
        forward, backward = (each / options.tflops / 1e12 for each in flops)
        speeds.forward_seconds = forward * job.tokens
        speeds.backward_seconds = backward * job.tokens
        speeds.memory_bytes_per_second = _ASSUMED_MEMORY_BYTES_PER_SECOND
        assume_gpu_speeds(speeds, job)
    else:
        small = {"memory": "64MiB", "device": config.device, "paths": config.paths or None}
        seconds_per_use = prober.seconds_per_paged_use(load_config({"overspill": small}))
        time_passes(speeds, prober, subject, job, length, seconds_per_use, spills)
        # The time for a token is that in a large batch, such as one that would hide the disk.
        large = max(job.tokens, _LARGE_BATCH_TOKENS)
        forward, backward = (each / large for each in pass_seconds(prober, subject, large, length))
    speeds.link_bytes_per_second = options.link_speed or speeds.link_bytes_per_second
    sharers = 1 if job.on_gpu else job.local_ranks  # ranks that divide the timed cores
    speeds.forward_seconds *= sharers
    speeds.backward_seconds *= sharers
    speeds.forward_seconds_per_token = forward * sharers
    speeds.backward_seconds_per_token = backward * sharers
    return speeds


def _prober_for(config: Config, is_busy: bool) -> Prober:
    try:
        return Prober(choose_device(config.device), cores_are_busy=is_busy)
    except ConfigError as error:
        raise ConfigError(
            f"{error} To plan for another machine's GPU, give its --tflops."
        ) from None


def _set_drives(
    speeds: _native.PlannedSpeeds,
    options: Options,
    settings: Settings,
    prober: Prober | None,
    notes: list[str],
) -> None:
    if options.disk_speed:
        speeds.read_bytes_per_second = speeds.update_bytes_per_second = options.disk_speed
        return
    try:
        trial = _native.DriveTrial(
            settings.folders(), settings.io or _native.IoBackend.AUTO, settings.io_tuning(), 1 << 30
        )
    except _native.StorageError as error:
        raise ConfigError(f"{error} To plan without timing a drive, give --disk-speed.") from None
    rounds = [(trial.time_updates(0.4), trial.time_reads(0.25)) for _ in range(3)]
    speeds.update_bytes_per_second = statistics.median(updates for updates, _ in rounds)
    speeds.read_bytes_per_second = statistics.median(reads for _, reads in rounds)
    if prober is not None:
        paces = prober.paces_side_by_side(trial, speeds.update_bytes_per_second)
        speeds.compute_pace_beside_disk, speeds.disk_pace_beside_compute = paces
    notes.extend(trial.notes())


def _set_network(
    speeds: _native.PlannedSpeeds, options: Options, timed: bool, notes: list[str]
) -> None:
    if options.network_speed:
        speeds.network_bytes_per_second = options.network_speed * options.local_ranks
    elif timed and options.local_ranks == options.ranks:
        cores = min(len(os.sched_getaffinity(0)), 2 * options.ranks)
        speeds.network_bytes_per_second = cores * loopback_bytes_per_core_second()
    else:
        speeds.network_bytes_per_second = ASSUMED_NETWORK_BYTES_PER_SECOND * options.local_ranks
        notes.append("Each rank is taken to send 12.5 GB/s. Give --network-speed if it does not.")
