"""The parts of a run: their order, their shares of the time, and their commands."""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from kit.results import BENCHMARK, MACHINE, TESTS, TRACE, Results
from kit.workspace import KIT, Workspace


@dataclass(frozen=True)
class Stage:
    """Parts that run side by side. A measurement has a stage to itself."""

    parts: tuple[str, ...]
    share: int  # of the time that is left, against the shares of the later stages


STAGES = (
    # All else needs these two. They should take seconds, but a cold disk may be very slow.
    Stage(("install",), 30),
    Stage(("device", "liger", "trl"), 50),
    Stage(("machine",), 10),
    Stage(("tests", "nccl", "deepspeed"), 28),
    Stage(("trace",), 11),
    # Last, so that it gets all the time that the others leave.
    Stage(("benchmark",), 51),
)
ESSENTIAL = ("install", "device")
# Each part that can be asked for, and the carried packages that it uses. A carried package is a
# part too, which installs it. accelerate would import DeepSpeed in the tests if it could.
USES = {
    "machine": (),
    "tests": ("liger", "trl"),
    "nccl": (),
    "trace": (),
    "benchmark": ("deepspeed",),
}
CARRIED = tuple(package for packages in USES.values() for package in packages)

_NCCL_TESTS = "tests/gpu/test_nccl.py"


def is_carried(package: str) -> bool:
    return (KIT / "carried" / package).is_dir()


def packages_for(asked: Sequence[str], cases: Sequence[str]) -> list[str]:
    """Those that the parts would use. A ValueError says that a case is unknown."""
    packages = [package for part in asked for package in USES[part]]
    if cases:
        # The benchmark would refuse a wrong name too, but only after minutes of other parts.
        sys.path.append(str(KIT / "benchmarks"))
        runs = importlib.import_module("on_gpu.cases").named(list(cases))
        if all(run.system != "deepspeed" for run in runs):
            return [package for package in packages if package != "deepspeed"]
    return packages


def stages_for(parts: Sequence[str]) -> list[Stage]:
    wanted = {*ESSENTIAL, *parts}
    stages = [Stage(tuple(filter(wanted.__contains__, it.parts)), it.share) for it in STAGES]
    return [stage for stage in stages if stage.parts]


@dataclass(frozen=True)
class Commands:
    workspace: Workspace
    results: Results
    tiny: bool
    cases: Sequence[str]

    def of(self, part: str, limit_seconds: float) -> list[str]:
        scratch, cores = self.workspace.scratch(part), len(os.sched_getaffinity(0))
        tiny = ["--tiny"] if self.tiny else []
        benchmark = ["benchmarks/gpu.py", "--path", scratch, *tiny]
        # It must finish by itself, and starts its clock later than the runner does.
        benchmark += ["--seconds", max(1, int(limit_seconds - min(10, limit_seconds / 10)))]
        arguments: Sequence[object]
        match part:
            case "device":
                site = self.workspace.site("overspill")
                arguments = ["-m", "kit.device", site, self.results / MACHINE]
            case "machine":
                arguments = ["-m", "kit.machine", scratch, self.results / MACHINE, *tiny]
            case "tests":
                arguments = self._pytest(part, limit_seconds, cores * 3 // 8)
                arguments = [*arguments, "tests/gpu", f"--ignore={_NCCL_TESTS}"]
            case "nccl":
                # NCCL's own lines go straight to the log, where a hang cannot lose them.
                arguments = self._pytest(part, limit_seconds, cores // 4)
                arguments = [*arguments, "--capture=sys", _NCCL_TESTS]
            case "trace":
                # It is kept only if it is whole and small enough.
                arguments = [*benchmark, "--trace", scratch / TRACE, *self.cases]
            case "benchmark":
                arguments = [*benchmark, "--results", self.results / BENCHMARK, *self.cases]
            case _:
                package = "overspill" if part == "install" else part
                arguments = ["-m", "kit.install", package, KIT, self.workspace.site(package)]
        return [sys.executable, *map(str, arguments)]

    def variables_of(self, part: str) -> dict[str, str]:
        if part not in ("tests", "nccl"):
            return {}
        return {
            **({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "/dev/stderr"} if part == "nccl" else {}),
            "OMP_NUM_THREADS": "1",  # the workers share the cores
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's plugins are none of ours
        }

    def _pytest(self, part: str, limit_seconds: float, workers: int) -> list[object]:
        # A test that hangs must leave time for the others. A signal would not end a CUDA call.
        test_seconds = max(2, int(limit_seconds * 0.6))
        return [
            *("-m", "pytest", "-v", "-c", "pyproject.toml", "-p", "no:cacheprovider"),
            *("-p", "xdist.plugin", f"--numprocesses={max(1, workers)}", "--dist=worksteal"),
            *("-p", "pytest_timeout", f"--timeout={test_seconds}", "--timeout-method=thread"),
            *("-o", f"faulthandler_timeout={test_seconds - 1}"),
            *("-p", "kit.pytest_plugin", f"--record-file={self.results / TESTS}"),
            f"--record-part={part}",
            *(["-m", "smoke"] if self.tiny else []),
        ]
