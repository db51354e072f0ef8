"""Bytes in a model's files, from which a weight is read in place."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from overspill import _native


class FileRun(NamedTuple):
    file: _native.SourceFile
    offset_bytes: int
    size_bytes: int


def part_of(runs: Iterable[FileRun], begin: int, end: int) -> list[FileRun]:
    """Those bytes of the runs, taken one after another."""
    part, at = [], 0
    for file, offset_bytes, size_bytes in runs:
        first, last = max(begin - at, 0), min(end - at, size_bytes)
        if first < last:
            part.append(FileRun(file, offset_bytes + first, last - first))
        if (at := at + size_bytes) >= end:
            break
    return part


def place_of(runs: Iterable[FileRun]) -> str:
    """A text that is equal on ranks that read the same bytes of the same files."""
    fields = [(x.name, x.size_bytes, x.modified_nanoseconds, *rest) for x, *rest in runs]
    return hashlib.sha256(repr(fields).encode(errors="replace")).hexdigest()[:16]
