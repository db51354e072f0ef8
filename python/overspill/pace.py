"""Ends a step on the engine's meter, and passes on what it has to tell the user."""

from __future__ import annotations

import logging
import time

import torch

from overspill.runtime import Runtime

_log = logging.getLogger("overspill")
_ROWS, _WIDTH = 512, 1024
_PROBE_SECONDS = 0.05


def end_step(runtime: Runtime, dtype: torch.dtype) -> None:
    """`dtype` is that of the weights."""
    runtime.engine.end_step()
    runtime.flush_timeline()
    meter = runtime.meter
    if meter.disk_became_the_limit():
        _log.warning("%s", meter.describe_limit(_flops_per_second(dtype)))


def _flops_per_second(dtype: torch.dtype) -> float:
    """Of a large product. A step of few tokens runs far below that, so it is no guide."""
    inputs = torch.ones(_ROWS, _WIDTH, dtype=dtype, device="cpu")
    weight = torch.ones(_WIDTH, _WIDTH, dtype=dtype, device="cpu")
    times: list[float] = []
    while sum(times) < _PROBE_SECONDS:
        start = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)
        times.append(time.perf_counter() - start)
    return 2 * _ROWS * _WIDTH * _WIDTH / min(times)
