"""Runs commands under time limits, logs what they print, and ends all that they started."""

import collections
import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from kit.results import append_text

_LOGGED_BYTES = 1_000_000  # of one command; of the rest, only the last lines
_LINE_BYTES = 2000
_LAST_LINES = 200
_DUMP_SECONDS = 1.0
_EXIT_SECONDS = 15.0  # to unpin and free 100 GB takes a while
_PR_SET_CHILD_SUBREAPER = 36


class Process:
    """A command in a process group of its own. It stays in the caller's session, so that whatever
    ends that session ends it too."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        log: Path,
    ) -> None:
        self.last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        self._name, self._log = name, log
        self._started = time.monotonic()
        self._write(f"$ {' '.join(command)}")
        self._process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        # If RAM runs out, the kernel should take this and not the runner. Some sandboxes lack it.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def exit_status(self) -> int | None:
        return self._process.poll()

    def end(self) -> None:
        """If it still runs, each Python in it first prints where its threads are."""
        if self._process.poll() is None:
            root = psutil.Process(self._process.pid)
            family = [root, *root.children(recursive=True)]
            _send(family, signal.SIGABRT)
            time.sleep(_DUMP_SECONDS)
            _send(family, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._reader.join(_DUMP_SECONDS)  # one that left the group may still hold the pipe

    def _read(self) -> None:
        assert self._process.stdout
        logged_bytes = unlogged_lines = 0
        while line := self._process.stdout.readline(_LINE_BYTES):
            self.last_lines.append(line.decode(errors="replace").rstrip())
            if logged_bytes < _LOGGED_BYTES:
                logged_bytes += self._write(self.last_lines[-1])
            else:
                unlogged_lines += 1
        if unlogged_lines:
            kept = list(self.last_lines)[-unlogged_lines:]
            self._write(f"[{unlogged_lines - len(kept)} lines are left out]")
            for text in kept:
                self._write(text)

    def _write(self, text: str) -> int:
        line = f"{self._name} {self.seconds:5.1f}| {text}\n"
        # A part may have filled the disk. Its pipe must still be read, and its last lines are kept.
        with contextlib.suppress(OSError):
            append_text(self._log, line)
        return len(line.encode())


class Sweeper:
    """Finds the processes that left their group, as torchrun's ranks do, by adopting orphans."""

    def __init__(self) -> None:
        self._callers = set(psutil.Process().children(recursive=True))  # such as a shell's `tee`
        arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
        self.adopts = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *arguments) == 0
        # The core of a process that holds a model would fill the disk.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def reap(self, watched: Iterable[Process]) -> None:
        """As init would: a test may wait for an orphan's id to go."""
        others = {process.pid for process in watched}
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in others:
                    return
                os.waitpid(ended.si_pid, 0)

    def sweep(self) -> list[int]:
        """Kills all that this process started. Returns the ids of those that do not go."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while left := set(psutil.Process().children(recursive=True)) - self._callers:
            if time.monotonic() > deadline:
                break
            _send(list(left), signal.SIGKILL)
            psutil.wait_procs(list(left), timeout=0.2)
        return sorted(process.pid for process in left)


def _send(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
