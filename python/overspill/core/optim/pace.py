"""Ends a step on the engine's meter, and warns the user if the disk has become the limit."""

from __future__ import annotations

import logging
import time

import torch

from overspill.base import wear
from overspill.core.device import Device
from overspill.core.ranks.job import local_ranks
from overspill.core.store import Runtime

_log = logging.getLogger("overspill")
_ROWS, _WIDTH = 512, 1024
_GPU_WIDTHS = (256, 1024, 4096)
_PROBE_SECONDS = 0.05


def end_step(runtime: Runtime, dtype: torch.dtype, *, could_be_8bit: bool) -> None:
    """`dtype` is the weights' type, in which the device's speed is measured for the warning."""
    runtime.store.end_step()
    runtime.flush_timeline()
    meter = runtime.meter
    if meter.disk_became_the_limit():
        rate = _flops_per_second(dtype, runtime.device)
        advice = [meter.describe_limit(rate, runtime.micro_batches_together)]
        if steps := wear.steps_in_life(meter.written_in_last_step() * len(local_ranks())):
            advice.append(f"{steps:,} such steps use up {wear.DRIVE}.")
        if could_be_8bit:
            advice.append("`optimizer_state: 8bit` moves little more than half the bytes.")
        _log.warning("%s", " ".join(advice))


def _flops_per_second(dtype: torch.dtype, device: Device) -> float:
    """Timed on a large matrix product, because a step of few tokens runs far below the peak."""
    if device.is_host:
        return _rate_of_product(_ROWS, _WIDTH, dtype, device)
    for width in _GPU_WIDTHS:
        rate = _rate_of_product(width, width, dtype, device)
        if 2 * (4 * width) ** 3 / rate > 10 * _PROBE_SECONDS:  # the next would take too long
            break
    return rate


def _rate_of_product(rows: int, width: int, dtype: torch.dtype, device: Device) -> float:
    inputs = torch.ones(rows, width, dtype=dtype, device=device.torch_device)
    weight = torch.ones(width, width, dtype=dtype, device=device.torch_device)
    times: list[float] = []
    while sum(times) < _PROBE_SECONDS:
        start = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)
        device.mark().synchronize()
        times.append(time.perf_counter() - start)
    return 2 * rows * width * width / min(times)
