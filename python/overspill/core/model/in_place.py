"""Leaves a model's weights in its safetensors files, and reads them there as they are needed."""

from __future__ import annotations

import itertools
import json
import math
import os
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from overspill import _native
from overspill.core.cache import file_runs
from overspill.core.cache.file_runs import FileRun
from overspill.core.model import torch_patches
from overspill.core.paging import PagedTensor, Role, Storage, View, file_values, storage_of, tiles
from overspill.core.paging.file_values import InFiles, Segment
from overspill.core.paging.storage import Decoded
from overspill.core.ranks.job import current_job
from overspill.core.store import Runtime

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
}
_HOST = torch.device("cpu")
_SAMPLES, _SAMPLE_BYTES = 4, 4096
_good_files = weakref.WeakKeyDictionary[Runtime, dict[_native.SourceFile, bool]]()


class TensorFile:
    """A file whose header the safetensors library has accepted."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = _native.SourceFile(path)
        (length,) = struct.unpack("<Q", self._bytes(0, 8))
        self._start, self._entries = 8 + length, json.loads(self._bytes(8, length))

    def tensor(self, name: str) -> PagedTensor | None:
        """Unread. None for a tensor that is no weight, such as a count."""
        entry, runtime = self._entries[name], current_job().builders[-1].runtime
        dtype, shape = _DTYPES.get(entry["dtype"]), entry["shape"]
        if runtime is None or dtype is None or not shape or 0 in shape:
            return None
        torch_patches.install()
        begin, end = entry["data_offsets"]
        run = FileRun(self._file, self._start + begin, end - begin)
        return file_values.unread(runtime, [Segment(math.prod(shape), dtype, [run])], shape, dtype)

    def _bytes(self, offset_bytes: int, size_bytes: int) -> bytes:
        run = FileRun(self._file, offset_bytes, size_bytes)
        return file_values.read_runs([run]).numpy().tobytes()


def is_unread(tensor: Any) -> bool:
    """A copy in another layout counts too, until it is made."""
    if not isinstance(tensor, PagedTensor):
        return False
    origin = storage_of(tensor).origin
    source = getattr(origin, "source", None)
    return isinstance(origin if source is None else source.origin, InFiles)


def read_buffer(module: torch.nn.Module, name: str, buffer: Any) -> Any:
    """The hook for a new buffer, which stays in RAM."""
    if not is_unread(buffer):
        return None
    values = buffer.to_plain()
    vars(values).update({k: v for k, v in vars(buffer).items() if not k.startswith("_paged")})
    return values


def can_borrow(tensor: PagedTensor, dtype: torch.dtype) -> bool:
    """Whether the files have the values as they will be stored, on a drive that is fast enough."""
    segments = file_values.segments_of(tensor) or []
    if not segments or any(each.dtype != dtype for each in segments) or tensor.dtype != dtype:
        return False
    return _are_good(storage_of(tensor).runtime, file_values.runs_in(segments))


def settle(runtime: Runtime, tensor: PagedTensor, dtype: torch.dtype) -> None:
    """Makes an unread tensor a weight of that type."""
    view, segments = View.of(tensor).row_major(dtype), file_values.segments_of(tensor) or []
    is_as_stored = segments and all(each.dtype == dtype == tensor.dtype for each in segments)
    if is_as_stored and all(each.decode for each in segments):
        storage = tiles.joined([_decoded(runtime, each) for each in segments])
    elif is_as_stored and not any(each.decode for each in segments):
        storage = _of_runs(runtime, file_values.runs_in(segments), view)
    else:
        source = _before_copying(tensor)
        storage = tiles.new_weight(runtime, view, _HOST)
        for index, tile, part in storage.split(view):
            tile.fill(part, storage_of(source).origin.evaluate(View.of(source).part(index)))  # type: ignore[union-attr]
    storage.fingerprint = fingerprint_of(tensor)
    tensor.rebind(storage, view)


def fingerprint_of(tensor: torch.Tensor) -> str | None:
    """A checksum of some of an unread tensor's bytes in the files. Training changes nearly every
    element, so they tell one model from another, in whatever type it is loaded."""
    if (segments := file_values.segments_of(tensor)) is None:
        return None
    runs = file_values.runs_in(segments)
    size_bytes = sum(each.size_bytes for each in runs)
    starts = (size_bytes * number // _SAMPLES for number in range(_SAMPLES))
    samples = [x for at in starts for x in file_runs.part_of(runs, at, at + _SAMPLE_BYTES)]
    return f"{_native.checksum(file_values.read_runs(samples)):016x}"


def _before_copying(tensor: PagedTensor) -> PagedTensor:
    """Each part of a lazy copy would cost all of it, so the parts are taken from its source."""
    origin: Any = storage_of(tensor).origin
    if isinstance(origin, InFiles) or View.of(tensor) != origin.layout:
        return tensor
    is_cast = origin.layout.dtype != origin.source_view.dtype
    return tensor if is_cast else PagedTensor.over(origin.source, origin.source_view)


def _of_runs(runtime: Runtime, runs: Sequence[FileRun], view: View) -> Storage:
    width, counts = view.dtype.itemsize, tiles.counts_for(runtime, view)
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    parts = (file_runs.part_of(runs, begin * width, end * width) for begin, end in spans)
    return tiles.joined([_stored(runtime, view.dtype, part) for part in parts])


def _decoded(runtime: Runtime, segment: Segment) -> Storage:
    assert segment.decode is not None
    tile = Storage(runtime, segment.dtype, segment.count, _HOST)
    tile.origin = Decoded(_stored(runtime, torch.uint8, segment.runs), segment.decode)
    tile.role = Role.WEIGHT
    return tile


def _stored(runtime: Runtime, dtype: torch.dtype, runs: Sequence[FileRun]) -> Storage:
    count = sum(each.size_bytes for each in runs) // dtype.itemsize
    if _are_good(runtime, runs):
        return Storage.weight(runtime, dtype, count, _HOST, runs)
    copy = Storage.weight(runtime, dtype, count, _HOST)
    return copy.fill(copy.whole, file_values.read_runs(runs).view(dtype))


def _are_good(runtime: Runtime, runs: Sequence[FileRun]) -> bool:
    known = _good_files.setdefault(runtime, {})
    files = {each.file for each in runs}
    for file in files - known.keys():
        known[file] = file.is_as_good_as(runtime.settings.folders())
    return all(known[file] for file in files)
