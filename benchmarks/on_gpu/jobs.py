"""What the benchmark's processes do. Each reports as it goes, so a kill loses little."""

import contextlib
import itertools
import json
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import measure
import torch
from torch.profiler import ProfilerActivity, profile

from on_gpu import model, traces
from on_gpu.cases import Case
from on_gpu.systems import BUILDERS, System

# Overspill applies an update in the next step, and the first update has no moments to read.
_WARM_UP_STEPS = 2
_ENOUGH_SECONDS = 8  # of timed steps
_SLOW_STEP_SECONDS = 15  # beside this, the profiler's cost is nothing
_PROFILER_SECONDS = 5  # to start, and to write a trace
_LIBRARIES = ("torch", "transformers", "peft", "deepspeed", "overspill")
_NO_KERNELS = "the profiler timed no kernel"

Report = Callable[[dict[str, Any]], None]


class _ProfilerError(Exception):
    """No fault of the system that is measured."""


def describe_machine(report: Report) -> None:
    if not torch.cuda.is_available():
        report({"machine": None})
        return
    from overspill import _native

    # A fork cannot use CUDA or OpenMP if an import has started it.
    torch.ones(1 << 20).to("cuda").sum().item()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    cpus = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "gpu_bytes": total_bytes,
        "free_gpu_bytes": free_bytes,
        "cpu": cpus[0].partition(":")[2].strip() if cpus else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "free_ram_bytes": 2 * _native.default_memory_bytes(),  # which knows of cgroups
        "kernel": platform.release(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "torch": str(torch.__version__),
    }
    report({"machine": machine})


def _disk_counts() -> tuple[int, int] | None:
    """None if the kernel was built without I/O accounting."""
    with contextlib.suppress(FileNotFoundError):
        return measure.read_bytes(), measure.written_bytes()
    return None


class _Training:
    def __init__(self, report: Report, case: Case, system: str, home: str, folder: str) -> None:
        started = time.perf_counter()
        self.steps = 0
        self._report, self._batches = report, model.batches(case)
        self._system: System = BUILDERS[system](case, home, folder)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        loaded = [name for name in _LIBRARIES if name in sys.modules]
        versions = {name: _version(name) for name in loaded}
        self._counts = _disk_counts()
        report({"build_seconds": time.perf_counter() - started, "versions": versions})

    def step(self, purpose: str) -> float:
        """Nothing waits between the phases: each ends at an event, on the GPU's clock."""
        marks, losses = [], []

        def mark(phase: str) -> None:
            marks.append((phase, torch.cuda.Event(enable_timing=True)))
            marks[-1][1].record()

        started = time.perf_counter()
        mark("start")
        system, forward = self._system, self._system.forward
        if system.accumulate is not None and len(self._batches) > 1:
            losses = system.accumulate(lambda x: forward(input_ids=x, labels=x).loss, self._batches)
            mark("backward")  # the phases are interleaved
        else:
            for batch in self._batches:
                loss = forward(input_ids=batch, labels=batch).loss
                mark("forward")
                system.backward(loss, batch is self._batches[-1])
                mark("backward")
                losses.append(loss.detach())
            system.update()
            mark("update")
        # Work that a system leaves in the background is paid for in the next step, which follows.
        marks[-1][1].synchronize()
        seconds = time.perf_counter() - started

        phases = dict.fromkeys(("forward", "backward", "update"), 0.0)
        for (_, before), (phase, after) in itertools.pairwise(marks):
            phases[phase] += before.elapsed_time(after) / 1000
        if not math.isfinite(mean_loss := torch.stack(losses).mean().item()):
            raise RuntimeError(f"The loss is {mean_loss}.")
        step = {"purpose": purpose, "seconds": seconds, "phases": phases, "loss": mean_loss}
        counts, self._counts = self._counts, _disk_counts()  # so that no byte falls between steps
        if counts and (now := self._counts):
            step |= {"read_bytes": now[0] - counts[0], "written_bytes": now[1] - counts[1]}
        self._report({"step": {**step, "stats": self._system.stats()}, **_peaks()})
        self.steps += 1
        return seconds

    def warm_up(self) -> float:
        """The seconds of its last step."""
        return [self.step("warm-up") for _ in range(_WARM_UP_STEPS)][-1]


def _version(library: str) -> str:
    with contextlib.suppress(ImportError):  # Overspill asks its installation
        return str(sys.modules[library].__version__)
    return "not installed"


def _peaks() -> dict[str, int]:
    return {
        "peak_ram_bytes": measure.peak_resident_bytes(),
        "peak_gpu_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_gpu_bytes": torch.cuda.max_memory_reserved(),
        # A full cache is emptied and filled again, which is slow and would explain a poor figure.
        "allocator_retries": torch.cuda.memory_stats().get("num_alloc_retries", 0),
    }


def _profiled_step(
    training: _Training, purpose: str, wanted: set[ProfilerActivity], folder: str
) -> traces.Trace:
    # Where there are no kernel times the profiler still runs, so that a rehearsal covers this.
    activities = wanted & torch.profiler.supported_activities() or {ProfilerActivity.CPU}
    profiler = profile(activities=activities)
    with _profiling():
        profiler.start()
    training.step(purpose)
    torch.cuda.synchronize()
    with _profiling():
        profiler.stop()
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        return json.loads(Path(path).read_text(errors="replace"), strict=False)


@contextlib.contextmanager
def _profiling() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _ProfilerError(f"the profiler failed: {error!r}") from error


def time_steps(
    report: Report, case: Case, system: str, home: str, folder: str, deadline: float
) -> None:
    """The profiled step is the last, as launches stay slower once the profiler has been on."""
    training = _Training(report, case, system, home, folder)
    last = training.warm_up()

    def has_time_for(steps: int) -> bool:
        return time.monotonic() + 1.25 * steps * last + _PROFILER_SECONDS < deadline

    timed: list[float] = []
    while last < _SLOW_STEP_SECONDS and has_time_for(2):
        timed.append(last := training.step("timed"))
        if len(timed) == case.most_timed_steps or sum(timed) > _ENOUGH_SECONDS:
            break
    if timed and not has_time_for(1):
        report({"notes": ["there was no time to profile a step"]})
        return
    if not timed:
        report({"notes": ["only one step was timed, under the profiler"]})
    try:
        purpose = "profiled" if timed else "timed"
        trace = _profiled_step(training, purpose, {ProfilerActivity.CUDA}, folder)
    except _ProfilerError as error:
        report({"notes": [str(error)]})
        if training.steps == _WARM_UP_STEPS:
            training.step("timed")
        return
    seconds = traces.gpu_seconds(trace)
    report({"gpu_seconds": seconds} if seconds else {"notes": [_NO_KERNELS]})


def write_trace(report: Report, case: Case, home: str, folder: str, file: Path) -> None:
    training = _Training(report, case, "overspill", home, folder)
    training.warm_up()
    wanted = {ProfilerActivity.CPU, ProfilerActivity.CUDA}
    trace = _profiled_step(training, "profiled", wanted, folder)
    data, dropped = traces.packed(trace)
    file.write_bytes(data)
    if dropped:
        report({"notes": [f"it lacks these events, for its size: {', '.join(dropped)}"]})
    if traces.gpu_seconds(trace) is None:
        report({"notes": [_NO_KERNELS]})
