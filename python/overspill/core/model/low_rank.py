"""Keeps frozen experts and their adapters apart. PEFT adds them up with `torch.baddbmm`, which
would read every expert, and make a sum and a gradient as large as all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from overspill.core import torch_internals
from overspill.core.paging import PagedTensor
from overspill.core.paging.operands import map_tensors

Tensor = torch.Tensor
_RANK_MULTIPLE = 8  # a grouped product needs rows of a multiple of 16 bytes
_GROUPED = (torch_internals.grouped_mm, getattr(functional, "grouped_mm", None))
_PRODUCTS = (functional.linear, Tensor.matmul, Tensor.__matmul__, torch.matmul)
_DESCRIPTIONS = {"shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta"}
_MEASURES = (Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__)


def keeping_factors(baddbmm: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(baddbmm)
    def add(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and kwargs.keys() <= {"alpha"} and _is_low_rank_sum(*args):
            return LowRankSum.of(*args, kwargs.get("alpha", 1))
        return baddbmm(*args, **kwargs)

    return add


def _is_low_rank_sum(base: Any, left: Tensor, right: Tensor) -> bool:
    if not (isinstance(base, PagedTensor) and base.dim() == left.dim() == right.dim() == 3):
        return False
    fits = base.shape == (*left.shape[:2], right.shape[2]) and left.shape[::2] == right.shape[:2]
    is_alike = base.dtype == left.dtype == right.dtype
    return fits and is_alike and not base.requires_grad and not torch.compiler.is_compiling()


class LowRankSum(Tensor):
    """Stands for `base + alpha * left @ right`. It is added up for any function but a
    transposition, the choice of one expert, and a product."""

    terms: tuple[Tensor, Tensor, Tensor]
    alpha: float

    @staticmethod
    def of(base: Tensor, left: Tensor, right: Tensor, alpha: float) -> LowRankSum:
        self = torch_internals.make_wrapper_subclass(
            LowRankSum, base.shape, dtype=base.dtype, device=base.device
        )
        self.terms, self.alpha = (base, left, right), alpha
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if func in _MEASURES or attribute in _DESCRIPTIONS:
            with torch_internals.without_torch_function():
                return func(*args, **kwargs)
        if (
            func is Tensor.transpose
            and args[0].dim() == 3
            and {each % 3 for each in args[1:]} == {1, 2}
        ):
            base, left, right = (each.transpose(1, 2) for each in args[0].terms)
            return LowRankSum.of(base, right, left, args[0].alpha)
        if func is Tensor.__getitem__ and args[0].dim() == 3 and _is_one_number(args[1]):
            base, left, right = (each[int(args[1])] for each in args[0].terms)
            return LowRankSum.of(base, left, right, args[0].alpha)
        if func in _PRODUCTS and len(args) == 2 and _is_one_matrix(args[1]) and not kwargs:
            base, left, right = args[1].terms
            left, right = (right, left) if func is functional.linear else (left, right)
            return func(args[0], base).add(func(func(args[0], left), right), alpha=args[1].alpha)
        options = {name for name, value in kwargs.items() if value is not None}
        if func in _GROUPED and len(args) == 2 and options == {"offs"} and args[0].dim() == 2:
            return args[1]._multiply(args[0], kwargs["offs"])
        added = functools.partial(map_tensors, _added_up)
        return func(*added(args), **{name: added(value) for name, value in kwargs.items()})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        raise RuntimeError(
            f"{op} has met the sum of paged experts and their adapters, which is kept as its "
            'terms. Load the model with experts_implementation="grouped_mm".'
        )

    def _multiply(self, inputs: Tensor, ends: Tensor) -> Tensor:
        base, left, right = self.terms
        padding = -left.shape[2] % _RANK_MULTIPLE
        left = functional.pad(left, (0, padding)).contiguous()
        right = functional.pad(right, (0, 0, 0, padding)).contiguous()
        product = functools.partial(torch_internals.grouped_mm, offs=ends)
        return product(inputs, base).add(product(product(inputs, left), right), alpha=self.alpha)


def _is_one_number(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.dim() == 0 and index.dtype is not torch.bool
    return type(index) is int


def _is_one_matrix(tensor: Any) -> bool:
    return isinstance(tensor, LowRankSum) and tensor.dim() == 2


def _added_up(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, LowRankSum):
        return tensor
    base, left, right = tensor.terms
    with torch.autocast(base.device.type, enabled=False):
        return (base.baddbmm if base.dim() == 3 else base.addmm)(left, right, alpha=tensor.alpha)
