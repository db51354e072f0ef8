"""Where a tensor's elements lie in a flat run of bytes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from overspill.core import torch_internals

Index = tuple[slice, ...]  # one for each dimension, with its start and its stop


class View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    # PyTorch's lazy signs: the values are the conjugates, or the negatives, of what is stored.
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> View:
        dtype, offset = tensor.dtype, int(tensor.storage_offset())
        conj = dtype.is_complex and tensor.is_conj()
        return View(dtype, tensor.shape, tensor.stride(), offset, conj, tensor.is_neg())

    @staticmethod
    def flat(dtype: torch.dtype, count: int, offset: int = 0) -> View:
        return View(dtype, (count,), (1,), offset)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_signed(self) -> bool:
        return self.conj or self.neg

    @property
    def byte_range(self) -> tuple[int, int]:
        """From the first element to just past the last."""
        return _byte_range(self)

    @property
    def dense(self) -> bool:
        """Whether the elements fill the byte range, each once."""
        return _is_dense(self)

    def packed(self, dtype: torch.dtype | None = None) -> View:
        """The layout of a copy: the same order of elements if it is dense, else row-major."""
        if self.dense:
            return View(dtype or self.dtype, self.shape, self.strides)
        return self.row_major(dtype)

    def row_major(self, dtype: torch.dtype | None = None) -> View:
        strides = tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return View(dtype or self.dtype, self.shape, strides)

    def narrow(self, dim: int, start: int, count: int) -> View:
        shape = (*self.shape[:dim], count, *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.strides[dim])

    def part(self, index: Index) -> View:
        shift = sum(each.start * stride for each, stride in zip(index, self.strides, strict=True))
        shape = tuple(each.stop - each.start for each in index)
        return self._replace(shape=shape, offset=self.offset + shift)

    def same_order(self, other: View) -> bool:
        """Whether the two views have each element at the same index in memory."""
        return self.shape == other.shape and (
            self.strides == other.strides
            or all(
                size <= 1 or mine == theirs
                for size, mine, theirs in zip(self.shape, self.strides, other.strides, strict=True)
            )
        )

    def over(self, memory: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        tensor.set_(memory, self.offset, self.shape, self.strides)
        return self.sign(tensor) if self.conj or self.neg else tensor

    def sign(self, tensor: torch.Tensor) -> torch.Tensor:
        torch_internals.set_conj(tensor, self.conj)
        torch_internals.set_neg(tensor, self.neg)
        return tensor

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


# A model has few distinct views, and asks these of each at every operator.


@functools.lru_cache(maxsize=4096)
def _byte_range(view: View) -> tuple[int, int]:
    if 0 in view.shape:
        return 0, 0
    last = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    return view.offset * view.dtype.itemsize, (view.offset + last + 1) * view.dtype.itemsize


@functools.lru_cache(maxsize=4096)
def _is_dense(view: View) -> bool:
    expected = 1
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride != expected:
            return 0 in view.shape
        expected *= size
    return True
