"""Tensors whose values are still in a model's files, while a loader renames, joins and casts them.

Any other operator reads the values, and gives an ordinary tensor.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from overspill.core.cache.file_runs import FileRun
from overspill.core.paging.storage import Storage
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View
from overspill.core.store import Runtime

_HOST = torch.device("cpu")
_MOST_SEGMENTS = 1 << 14  # joining columns would make one for each row


class Segment(NamedTuple):
    """Consecutive elements: the bytes of one run, or what `decode` makes of the runs' bytes."""

    count: int  # type: ignore[assignment]
    dtype: torch.dtype
    runs: Sequence[FileRun]
    decode: Callable[[torch.Tensor], torch.Tensor] | None = None

    def part(self, begin: int, end: int) -> Segment:
        """Only of plain elements."""
        (file, offset_bytes, _), width = self.runs[0], self.dtype.itemsize
        run = FileRun(file, offset_bytes + begin * width, (end - begin) * width)
        return Segment(end - begin, self.dtype, [run])

    def read(self) -> torch.Tensor:
        data = read_runs(self.runs)
        return data.view(self.dtype) if self.decode is None else self.decode(data).view(-1)


def read_runs(runs: Sequence[FileRun]) -> torch.Tensor:
    sizes = [each.size_bytes for each in runs]
    data = torch.empty(sum(sizes), dtype=torch.uint8, device=_HOST)
    for run, target in zip(runs, data.split(sizes), strict=True):
        run.file.read(run.offset_bytes, target)
    return data


class InFiles:
    """The origin of such a tensor. The segments are cast to `dtype`."""

    def __init__(self, segments: list[Segment], dtype: torch.dtype) -> None:
        self.segments, self.dtype = segments, dtype
        self.starts = list(itertools.accumulate((each.count for each in segments), initial=0))

    def overlapping(self, begin: int, end: int) -> tuple[int, list[Segment]]:
        """The segments with those elements, and where they start. Coded ones cannot be cut."""
        first = bisect.bisect_right(self.starts, begin) - 1
        found = [
            each if each.decode else each.part(max(begin - at, 0), min(end - at, each.count))
            for number in range(first, bisect.bisect_left(self.starts, end))
            for each, at in [(self.segments[number], self.starts[number])]
        ]
        return self.starts[first] if found and found[0].decode else begin, found

    def evaluate(self, view: View) -> torch.Tensor:
        if view.numel == 0:
            return view.packed().allocate(_HOST)
        (begin, end), width = view.byte_range, self.dtype.itemsize
        start, segments = self.overlapping(begin // width, -(-end // width))
        parts = [each.read().to(self.dtype) for each in segments]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        offset = view.offset - start * width // view.dtype.itemsize
        return view._replace(offset=offset).over(values.untyped_storage())


def unread(
    runtime: Runtime, segments: list[Segment], shape: Sequence[int], dtype: torch.dtype
) -> PagedTensor:
    storage = Storage(runtime, dtype, math.prod(shape), _HOST)
    storage.origin = InFiles(segments, dtype)
    return PagedTensor.over(storage, View(dtype, tuple(shape), ()).row_major())


def segments_of(tensor: Any, begin: int = 0, end: int | None = None) -> list[Segment] | None:
    """Those elements of a row-major tensor that is still in the files. Otherwise None."""
    origin = storage_of(tensor).origin if isinstance(tensor, PagedTensor) else None
    if not (isinstance(origin, InFiles) and tensor.is_contiguous() and tensor.numel()):
        return None
    if tensor.dtype != origin.dtype or View.of(tensor).is_signed:
        return None
    end, offset = tensor.numel() if end is None else end, tensor.storage_offset()
    _, segments = origin.overlapping(offset + begin, offset + end)
    return segments if sum(each.count for each in segments) == end - begin else None


def runs_of(tensor: Any) -> list[FileRun] | None:
    """The tensor's own bytes, if the files have those."""
    segments = segments_of(tensor)
    if segments is None or any(each.decode or each.dtype != tensor.dtype for each in segments):
        return None
    return runs_in(segments)


def before_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor as the files have it, if that is in `dtype`. Otherwise the tensor itself."""
    segments = segments_of(tensor)
    if segments is None or any(each.decode or each.dtype != dtype for each in segments):
        return tensor
    assert isinstance(tensor, PagedTensor)
    return unread(storage_of(tensor).runtime, segments, tensor.shape, dtype)


def runs_in(segments: Iterable[Segment]) -> list[FileRun]:
    return [run for each in segments for run in each.runs]


def cast(tensor: PagedTensor, options: dict[str, Any]) -> Any:
    """Handles `_to_copy`. Two casts in a row may round twice, and so cannot become one."""
    segments = segments_of(tensor)
    changes = {name for name, value in options.items() if value and name != "layout"}
    if segments is None or any(each.dtype != tensor.dtype for each in segments):
        return NotImplemented
    if changes - {"dtype", "device"} or torch.device(options.get("device") or _HOST) != _HOST:
        return NotImplemented
    dtype = options.get("dtype") or tensor.dtype
    return unread(storage_of(tensor).runtime, segments, tensor.shape, dtype)


def join(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handles `cat` and `stack`, by which a loader fuses a layer's experts."""
    tensors, first = args[0], args[0][0]
    if not all(each.dtype == first.dtype and segments_of(each) for each in tensors):
        return NotImplemented
    like = op([torch.empty(x.shape, device="meta") for x in tensors], *args[1:], **kwargs)
    rows = math.prod(like.shape[: (args[1] if len(args) > 1 else 0) % like.dim()])
    if rows * len(tensors) > _MOST_SEGMENTS:
        return NotImplemented
    segments: list[Segment] = []
    for row, tensor in itertools.product(range(rows), tensors):
        width = tensor.numel() // rows
        if (part := segments_of(tensor, row * width, (row + 1) * width)) is None:
            return NotImplemented
        segments += part
    return unread(storage_of(first).runtime, segments, like.shape, first.dtype)
