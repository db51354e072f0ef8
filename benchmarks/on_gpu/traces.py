"""What a trace of PyTorch's profiler says about the GPU, and a copy small enough to keep."""

import gzip
import json
from collections.abc import Iterable
from typing import Any

from measure import MIB

LARGEST_TRACE_BYTES = 16 * MIB
# From the most dispensable to the least.
_HOST_CATEGORIES = ("fwdbwd", "ac2g", "cpu_op", "cuda_runtime", "cuda_driver")

Trace = dict[str, Any]


def gpu_seconds(trace: Trace) -> dict[str, float] | None:
    """How long the GPU worked, and copied each way. None if the trace has no kernel."""
    kernels, others, uploads, downloads = [], [], [], []
    for event in trace["traceEvents"]:
        category, name = event.get("cat"), event.get("name", "")
        if category == "kernel":
            kernels.append(event)
        elif category in ("gpu_memcpy", "gpu_memset"):
            (uploads if "HtoD" in name else downloads if "DtoH" in name else others).append(event)
    if not kernels:
        return None
    kinds = {"working": kernels + others, "uploading": uploads, "downloading": downloads}
    return {name: _covered_seconds(events) for name, events in kinds.items()}


def _covered_seconds(events: Iterable[dict[str, Any]]) -> float:
    """Time in which several streams work counts once."""
    microseconds, reach = 0.0, float("-inf")
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        microseconds += max(0, end - max(start, reach))
        reach = max(reach, end)
    return microseconds / 1e6


def packed(trace: Trace, limit_bytes: int = LARGEST_TRACE_BYTES) -> tuple[bytes, list[str]]:
    """The trace in gzip, and the categories of the host's events that had to be left out."""
    for count in range(len(_HOST_CATEGORIES) + 1):
        dropped = list(_HOST_CATEGORIES[:count])
        events = [event for event in trace["traceEvents"] if event.get("cat") not in dropped]
        data = gzip.compress(json.dumps({**trace, "traceEvents": events}).encode(), 6)
        if len(data) < limit_bytes:
            return data, dropped
    raise RuntimeError(f"The GPU's events alone take {len(data)} bytes, of {limit_bytes} allowed.")
