"""Faults that file systems of clusters and clouds have, for Python's calls in this process."""

import contextlib
import ctypes
import errno
import fcntl
import os


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def without_locks(monkeypatch):
    """Lustre, mounted without `flock`."""
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))


def without_renaming(monkeypatch, refused=os.path.exists):
    """Mountpoint for S3; or with `os.path.isdir`, gcsfuse."""
    replace = os.replace

    def rename(source, target):
        (failing(errno.ENOSYS) if refused(source) else replace)(source, target)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)


@contextlib.contextmanager
def unlistable(folder):
    """For real. Meanwhile this thread has no capabilities, so that the mode binds root too."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)  # version 3, and this thread
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, in two halves
    assert libc.capget(header, sets) == 0
    effective, sets[0] = sets[0], 0
    folder.chmod(0o311)
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
        folder.chmod(0o700)
