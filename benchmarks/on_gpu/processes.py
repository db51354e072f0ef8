"""Runs a job in its own process, within a time and an amount of RAM, and clears up after it."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import measure
from measure import GIB

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 60  # giving back 100 GiB of pinned memory takes a while
_LOG_CHARACTERS = 30_000  # the stacks of several threads


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[str]:
    """It goes even after `kill -9`: a shell waits for this process and its forks to end."""
    folder = tempfile.mkdtemp(prefix="gpu-benchmark-", dir=parent)
    command = ["sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet):
        yield folder


def run(
    job: Callable[..., None], *arguments: Any, method: str, seconds: float, ram_bytes: int | None
) -> dict[str, Any]:
    """Calls `job(report, *arguments)`, and merges its reports. `step` and `notes` add up.

    The result's `status` is "measured", "failed", "out of memory" or "timed out".
    """
    started = time.monotonic()
    found: dict[str, Any] = {"steps": [], "notes": []}
    context: Any = multiprocessing.get_context(method)
    reports, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+", errors="replace") as log, reports:
        log_path = f"/proc/{os.getpid()}/fd/{log.fileno()}"  # it has no name to leave behind
        process = context.Process(target=_serve, args=(theirs, log_path, job, arguments))
        process.start()
        theirs.close()
        try:
            while "status" not in found:
                _merge(found, _next_report(process, reports, started, seconds, ram_bytes))
        finally:
            process.kill()
            _kill_session(process.pid)
            process.join(_EXIT_SECONDS)
        found["log"] = log.read()[-_LOG_CHARACTERS:]
    return {**found, "run_seconds": time.monotonic() - started}


def _kill_session(leader: int) -> None:
    """A job may leave compilers, which ninja puts in process groups of their own."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def _merge(found: dict[str, Any], report: dict[str, Any]) -> None:
    found["steps"] += [report.pop("step")] if "step" in report else []
    found["notes"] += report.pop("notes", [])
    found.update(report)


def _next_report(
    process: Any, reports: Connection, started: float, seconds: float, ram_bytes: int | None
) -> dict[str, Any]:
    code = process.exitcode  # first, so that no report can come after the pipe was found empty
    if reports.poll(_POLL_SECONDS):
        with contextlib.suppress(EOFError):
            return reports.recv()
        process.join(_POLL_SECONDS)
    if code is not None:
        cause = signal.strsignal(-code) if code < 0 else f"status {code}"
        return {"status": "failed", "reason": f"its process ended: {cause}"}
    if time.monotonic() > started + seconds:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)  # the log then shows where it was
        time.sleep(4 * _POLL_SECONDS)
        return {"status": "timed out", "reason": f"it was stopped after {seconds:.0f} s"}
    if ram_bytes is not None and _resident_bytes(process.pid) > ram_bytes:
        reason = f"it was stopped when it took over {ram_bytes / GIB:.1f} GiB of RAM"
        return {"status": "out of memory", "reason": reason}
    return {}


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError, StopIteration):  # it has just ended
        return measure.resident_bytes(pid)
    return 0


def _serve(reports: Connection, log: str, job: Callable[..., None], arguments: Any) -> None:
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # should the kernel have to choose, it spares the others
        Path("/proc/self/oom_score_adj").write_text("1000")
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(descriptor)
    faulthandler.register(signal.SIGUSR1, descriptor)
    ending = {"status": "measured"}
    try:
        job(reports.send, *arguments)
    except Exception as error:
        os.write(descriptor, traceback.format_exc().encode())
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        lacks_memory = isinstance(error, MemoryError) or "out of memory" in reason
        ending = {"status": "out of memory" if lacks_memory else "failed", "reason": reason}
    sys.stdout.flush()
    reports.send(ending)
