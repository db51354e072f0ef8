"""Starts other processes, and finds their children."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from overspill._native import Error

_PR_SET_PDEATHSIG = 1


def following_parent(orphan_signal: int) -> Callable[[], None]:
    """A `preexec_fn`. The child gets `orphan_signal`, unless that is 0, when this process ends."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def follow_parent() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(orphan_signal))
        if os.getppid() != parent:
            os._exit(1)

    return follow_parent


def spawn(words: list[str], orphan_signal: int, **options: Any) -> subprocess.Popen[bytes]:
    """The child has its own session, so a terminal's signals reach only this process, which passes
    them on once.

    Call this before starting any thread: Python runs between the fork and the exec."""
    follow_parent = following_parent(orphan_signal)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
    try:
        return subprocess.Popen(words, start_new_session=True, preexec_fn=follow_parent, **options)
    except OSError as error:
        raise Error(
            f"Cannot start {words[0]}: {error.strerror}. Check that it is installed on every host, "
            "and the limits that `ulimit -a` shows."
        ) from None


def output_of(words: list[str]) -> str | None:
    """The standard output of a command, or None if the command fails."""
    process = spawn(words, signal.SIGTERM, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    output = os.fsdecode(process.communicate()[0])
    return output if process.returncode == 0 else None


def children_of(parent: int) -> list[int]:
    """The ids of a process's children that are still running."""
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # the process has gone, or is hidden
            # The form is "pid (name) state parent ...", and the name can hold anything.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[1:2] == [b"%d" % parent] and fields[0] != b"Z":
                children.append(int(pid))
    return children
