"""Starts each run, if the machine has the room and the time for it."""

import atexit
import contextlib
import ctypes.util
import dataclasses
import gc
import importlib
import importlib.util
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from on_gpu import needs, processes, records
from on_gpu.cases import CASES, Case, Run
from on_gpu.records import Record

_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or to ask for a GPU would spoil CUDA for the forks
    "HF_HUB_OFFLINE": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for the peers' state, as Overspill's has
}
_IMPORTED_LATE = ("peft", "torch._dynamo", "torch._inductor.config", "torch.distributed.tensor")
_PROBE_SECONDS = 60
_TINY_SECONDS, _TINY_LIMIT_SECONDS = 2, 90
_COMPILING_SECONDS = 300  # DeepSpeed's operators, on few cores
_RAM_OVER_DISK = 3  # in speed
_EXIT_SHARE = 0.1  # of a run's seconds, kept back for its memory to be freed


class NoGpuError(Exception):
    pass


def _limit_seconds(run: Run, setup: needs.Setup, tiny: bool) -> float:
    """After this a run is taken to hang. Disks differ more than the rest of a machine."""
    if tiny:
        return _TINY_LIMIT_SECONDS + _COMPILING_SECONDS * (run.system == "deepspeed")
    return (6 if setup.home == "disk" else 2.5) * run.seconds + 30


class Runner:
    """It imports the libraries once, without starting CUDA, and forks for each run."""

    def __init__(self, folder: str, deadline: float, tiny: bool, ram_bytes: int | None) -> None:
        self._folder, self._deadline, self._tiny = folder, deadline, tiny
        # A build of DeepSpeed's operators that is killed leaves a lock, which would stall the next.
        for name, value in {**_ENVIRONMENT, "TORCH_EXTENSIONS_DIR": f"{folder}/built"}.items():
            os.environ.setdefault(name, value)
        if tiny:  # threads gain nothing here, and on a busy machine they wait for each other
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        self._jobs = importlib.import_module("on_gpu.jobs")
        for name in _IMPORTED_LATE:
            with contextlib.suppress(Exception):  # a run that needs it fails with the reason
                importlib.import_module(name)
        gc.freeze()  # so that no fork copies these objects, or searches them for cycles
        atexit.register(gc.unfreeze)  # or extension modules report them as leaks
        self._method = "fork"
        self._machine = self._probe()
        self._ram_bytes = ram_bytes or self._machine["free_ram_bytes"]

    def _probe(self) -> dict[str, Any]:
        found = processes.run(
            self._jobs.describe_machine, method=self._method, seconds=_PROBE_SECONDS, ram_bytes=None
        )
        if found["status"] != "measured" and self._method == "fork":
            print(f"A fork fails ({found['reason']}), so each run imports anew.", file=sys.stderr)
            self._method = "spawn"
            return self._probe()
        if found["status"] != "measured":
            raise RuntimeError(f"The GPU cannot be used: {found['reason']}\n{found['log']}")
        if found["machine"] is None:
            raise NoGpuError
        return found["machine"]

    def measure(self, run: Run) -> Record:
        return self._run(run, None)

    def trace(self, run: Run, file: Path) -> Record:
        return self._run(run, file)

    def _run(self, run: Run, trace_file: Path | None) -> Record:
        case = CASES[run.case].tiny() if self._tiny else CASES[run.case]
        record = {
            "case": run.case,
            "system": run.system,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "tiny": self._tiny,
            "settings": dataclasses.asdict(case),
            "machine": self._machine,
        }
        setup, obstacles = self._choose_setup(case, run.system)
        if setup is None:
            return {**record, "status": "skipped", "reason": "; ".join(obstacles)}
        if obstacles:  # the state is in RAM in place of the disk
            run = run._replace(seconds=run.seconds // _RAM_OVER_DISK)
        expected = _TINY_SECONDS if self._tiny else run.seconds
        limit = _limit_seconds(run, setup, self._tiny)
        left = self._deadline - time.monotonic()
        if left < expected and not trace_file:
            reason = f"it takes about {expected} s, and {max(0, math.floor(left))} s were left"
            return {**record, "status": "not run", "reason": reason}
        seconds = min(limit, max(0, left - _EXIT_SHARE * expected))

        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            if trace_file:
                job = (self._jobs.write_trace, case, setup.home, folder, trace_file)
            else:
                ending = time.monotonic() + seconds
                job = (self._jobs.time_steps, case, run.system, setup.home, folder, ending)
            limits = {"seconds": seconds, "ram_bytes": self._ram_bytes}
            found = processes.run(*job, method=self._method, **limits)
        if found["status"] == "timed out" and seconds < limit:
            found["status"] = "cut short"
        found["notes"] += [f"its state is not on disk: {each}" for each in obstacles]
        record |= {"setup": setup.label, **records.figures(found, case.tokens), **found}
        if setup.home == "disk" and "seconds" in record:
            records.check_disk_traffic(record, case.trained)
        return record

    def _choose_setup(self, case: Case, system: str) -> tuple[needs.Setup | None, list[str]]:
        """With the reasons against those that come before it."""
        libraries = ["deepspeed"] * (system == "deepspeed") + ["peft"] * bool(case.lora_rank)
        if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
            return None, [f"{name} is not installed" for name in missing]
        room = needs.Room(
            self._machine["free_gpu_bytes"],
            self._ram_bytes,
            shutil.disk_usage(self._folder).free,
            has_libaio=system == "deepspeed" and ctypes.util.find_library("aio") is not None,
        )
        obstacles = []
        for setup in needs.setups(case, system):
            if (obstacle := setup.obstacle(room)) is None:
                return setup, obstacles
            obstacles.append(obstacle)
        return None, obstacles
