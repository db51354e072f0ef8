"""Tensors on their way into a checkpoint, and out of one."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from overspill import _native
from overspill.core.optim import masters
from overspill.core.paging import PagedTensor, Storage, View, storage_of, tiles
from overspill.core.store import Runtime

# Older checkpoints hold these as bytes.
_NEWER_NAMES = {
    torch.float4_e2m1fn_x2: "F4_X2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex32: "C32",
    torch.complex128: "C128",
}
_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
    **_NEWER_NAMES,
}
DTYPES = {name: dtype for dtype, name in _NAMES.items()}

ReadElements = Callable[[int, int], torch.Tensor]


def describe(dtype: torch.dtype, shape: Sequence[int]) -> _native.TensorInfo:
    """A type that the manifest has no name for is stored as its bytes, in one more dimension."""
    if dtype in _NAMES:
        return _native.TensorInfo(_NAMES[dtype], list(shape))
    return _describe_bytes(dtype, shape)


def _describe_bytes(dtype: torch.dtype, shape: Sequence[int]) -> _native.TensorInfo:
    return _native.TensorInfo("U8", [*shape, dtype.itemsize])


def require_safetensors_type(name: str, dtype: torch.dtype, shape: Sequence[int]) -> None:
    """Other programs would misread a type that is stored as raw bytes."""
    lacks_type = dtype not in _NAMES or dtype in (torch.complex32, torch.complex128)
    if lacks_type or (dtype is torch.float4_e2m1fn_x2 and not shape):
        raise _native.CheckpointError(
            f"{name} is {dtype} of shape {tuple(shape)}, which safetensors cannot hold. Save the "
            "model as a *.bin file, with save_16bit_model or torch.save."
        )


def is_storable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's bytes, type and shape describe it fully."""
    dispatch = type(tensor).__torch_dispatch__
    ordinary = isinstance(tensor, PagedTensor) or dispatch is torch.Tensor.__torch_dispatch__
    special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return ordinary and tensor.layout is torch.strided and not special


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor's bytes: a view if the tensor is row-major, else a copy."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def produced(
    name: str,
    dtype: torch.dtype,
    shape: Sequence[int],
    read: ReadElements,
    part: _native.Part = _native.Part.WEIGHTS,
) -> _native.Entry:
    """`read(begin, end)` gives that range of elements when the file is written."""
    width = dtype.itemsize
    return _native.Entry(
        name,
        describe(dtype, shape),
        lambda begin, end: as_bytes(read(begin // width, end // width)),
        part,
    )


def elements_of(tensor: torch.Tensor) -> ReadElements:
    """Reads the tensor once, in order. A tensor that is not row-major is held in RAM meanwhile."""
    tensor = tensor.detach()
    held: list[torch.Tensor] = []

    def read(begin: int, end: int) -> torch.Tensor:
        if not held:
            row_major = tensor.is_contiguous()
            whole = tensor if row_major else tensor.clone(memory_format=torch.contiguous_format)
            held.append(whole.view(-1))
        part = (held.pop() if end == tensor.numel() else held[0])[begin:end]
        return part.to_plain() if isinstance(part, PagedTensor) else part

    return read


def _whole_storage(tensor: torch.Tensor) -> Storage | None:
    """The storage whose bytes are exactly this tensor's, in row-major order."""
    if not isinstance(tensor, PagedTensor) or tensor.numel() == 0 or not tensor.is_contiguous():
        return None
    if View.of(tensor).is_signed:
        return None
    storage = storage_of(tensor)
    return storage if tensor.numel() * tensor.itemsize == storage.size_bytes else None


class Collector:
    """Gathers a save's entries. With `outlasts_call`, later changes must not reach them.

    In a joint save each rank gives its shards, and rank 0 all the rest. `edited` then has the
    shard ids of the tensors of which some rank has changed a local copy.
    """

    def __init__(
        self,
        runtime: Runtime | None,
        *,
        outlasts_call: bool,
        edited: set[int] | None = None,
        rank: int = 0,
    ) -> None:
        self._edited, self._rank = edited, rank
        self.entries: list[_native.Entry] = []
        self._runtime = runtime
        self._outlasts_call = outlasts_call

    def add(self, name: str, tensor: torch.Tensor, part: _native.Part) -> None:
        """Adds this rank's part of a tensor that all ranks have."""
        storage = _whole_storage(tensor)
        if storage is not None and self._is_saved_in_shards(storage):
            self._add_stored(name, tensor, storage, part)
        elif self._rank == 0:
            self.add_own(name, tensor, part)

    def add_own(self, name: str, tensor: torch.Tensor, part: _native.Part) -> None:
        if not is_storable(tensor):
            raise _native.CheckpointError(
                f"{name} is a quantized, sparse or meta tensor, or of a special class, which a "
                "checkpoint cannot hold. If it is frozen, save with exclude_frozen_parameters=True."
            )
        storage = self._storage_for(tensor)
        if storage is not None:
            self._add_stored(name, tensor, storage, part)
            return
        if self._outlasts_call:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format).cpu()
        self.entries.append(produced(name, tensor.dtype, tensor.shape, elements_of(tensor), part))

    def _add_stored(
        self, name: str, tensor: torch.Tensor, storage: Storage, part: _native.Part
    ) -> None:
        """A piece for each tile, or for this rank's shard of it."""
        info, start = describe(tensor.dtype, tensor.shape), 0
        width = tensor.itemsize if tensor.dtype in _NAMES else 1
        for tile in storage.tiles:
            begin, end = (
                tile.stored.shard_range(self._rank) if tile.shard_id else (0, tile.size_bytes)
            )
            if begin < end:
                span = (start + begin) // width, (start + end) // width
                self.entries.append(_native.Entry(name, info, tile.in_engine(), part, span))
            start += tile.size_bytes

    def _is_saved_in_shards(self, storage: Storage) -> bool:
        if self._edited is None or not self._is_in_engine(storage):
            return False
        return all(x.shard_id and x.shard_id not in self._edited for x in storage.tiles)

    def _is_in_engine(self, storage: Storage) -> bool:
        """Whether the engine can supply the values. If so, brings the engine's copy up to date."""
        if self._runtime is None or storage.runtime.engine is not self._runtime.engine:
            return False
        if storage.shard_id is not None and storage.factor != 1:  # the factor must stay unapplied
            return False
        if storage.holders() != storage.tiles:  # it would be stored decoded for good
            return False
        storage.check()
        if not all(tile.is_settled for tile in storage.tiles):
            storage.for_writing()
        return True

    def _storage_for(self, tensor: torch.Tensor) -> Storage | None:
        runtime, storage = self._runtime, _whole_storage(tensor)
        if runtime is None or not isinstance(tensor, PagedTensor) or tensor.numel() == 0:
            return None
        is_in_engine = storage is not None and self._is_in_engine(storage)
        if storage and is_in_engine and not any(tile.shard_id for tile in storage.tiles):
            return storage
        if not self._outlasts_call:
            return None
        # A full disk that one of the engine's workers finds would end the training.
        free_bytes = max(shutil.disk_usage(folder).free for folder in runtime.settings.folders())
        if free_bytes < 2 * tensor.numel() * tensor.itemsize:
            raise _native.CheckpointError(
                "A background save needs a copy of each weight that is not row-major, and the "
                "drives in `paths` have no room for them. Save with wait=True."
            )
        view = View.of(tensor).row_major()
        copy = tiles.joined(
            [Storage.state(runtime, view.dtype, n) for n in tiles.counts_for(runtime, view)]
        )
        return copy.fill(view, tensor if copy.is_tiled else tensor.to_plain())


class Reader:
    """A checkpoint that has been verified."""

    def __init__(self, native: _native.Checkpoint) -> None:
        self.path = str(native.path)
        self.step: int = native.step
        self.infos: dict[str, _native.TensorInfo] = native.tensors()
        self._native = native

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self.infos[name].dtype]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.infos[name].shape)

    def holds(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> bool:
        if (found := self.infos.get(name)) is None:
            return False
        is_older = found.dtype == "U8" and dtype in _NEWER_NAMES
        wanted = (_describe_bytes if is_older else describe)(dtype, shape)
        return (found.dtype, found.shape) == (wanted.dtype, wanted.shape)

    def elements(
        self, name: str, begin: int, end: int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """`dtype` says how to take the bytes, and converts nothing."""
        values = torch.empty(end - begin, dtype=dtype or self.dtype(name), device="cpu")
        if end > begin:
            self._native.read(name, begin * values.itemsize, values.view(torch.uint8))
        return values

    def tensor(self, name: str) -> torch.Tensor:
        return self.elements(name, 0, math.prod(self.shape(name))).view(self.shape(name))

    def master(self, parameter: str, begin: int, end: int) -> torch.Tensor:
        """The most exact values that there are of a parameter."""
        weight = self.elements(f"model/{parameter}", begin, end)
        if (name := f"remainder/{parameter}") not in self.infos:
            return weight
        return masters.join(weight, self.elements(name, begin, end))

    def load(self, name: str, target: Any) -> None:
        """Converts the type if need be. A paged target gets no remainder.

        On several ranks each reads its own shard, so all must load the same tensors in one order.
        """
        storage = _whole_storage(target)
        if storage is None or not self.holds(name, target.dtype, target.shape):
            self.copy_into(name, target)
            return
        runtime = storage.runtime
        storage.for_writing()
        storage.remainder = None
        start = 0
        for tile in storage.tiles:
            offset_bytes = runtime.sharding.shard_to_fill(tile.stored)
            if storage.is_tiled:
                offset_bytes = start + (offset_bytes or 0)
            if (stored := tile.in_engine()).size_bytes > 0:
                self._native.load(name, runtime.engine, stored, offset_bytes)
            if runtime.cache is not None:
                runtime.cache.note_change(tile.stored)
            start += tile.size_bytes

    def copy_into(self, name: str, target: torch.Tensor) -> None:
        """As `load`, but through operators and in pieces, so one rank may do it by itself."""
        dtype = target.dtype if self.holds(name, target.dtype, target.shape) else None
        for begin, (part,) in masters.pieces(target):
            part.copy_(self.elements(name, begin, begin + part.numel(), dtype).view(part.shape))
