"""Has the gradients of linear layers, embeddings and casts computed in the store or one buffer.

Autograd would allocate each one anew, which costs page faults and a copy into the store. But the
operator that makes it has no paged operand, and so is not dispatched here. A hook therefore marks
the gradient that flows into that operator, with a subclass.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from overspill.core import torch_internals
from overspill.core.paging import tiled_gradients
from overspill.core.paging.dispatch import dispatch, whole_gradient
from overspill.core.paging.execute import execute
from overspill.core.paging.operands import map_tensors
from overspill.core.paging.shared_gradients import is_plain
from overspill.core.paging.tensor import PagedTensor, matches, storage_of
from overspill.core.paging.view import View
from overspill.core.torch_internals import hidden_from_compiler, make_subclass

aten = torch.ops.aten
_MAKING = (aten.mm.default, aten.embedding_dense_backward.default, torch_internals.TO_COPY.default)
_BLOCK_ELEMENTS = 2 << 20


class Scratch:
    """One buffer for the gradients of a backward pass that are added to others, on a CPU."""

    def __init__(self) -> None:
        self._memory = torch.UntypedStorage(0, device="cpu")

    def take(self, view: View, device: torch.device) -> torch.Tensor:
        if device.type != "cpu":  # a GPU's allocator reuses memory by itself
            return view.allocate(device)
        size_bytes = view.byte_range[1]
        in_use = torch_internals.tensor_count(self._memory) > 0
        if in_use or self._memory.nbytes() < size_bytes:
            self._memory = torch.UntypedStorage(size_bytes, device=device)
        return view.over(self._memory)

    def take_zeros(self, view: View) -> torch.Tensor:
        """Zeros on the CPU: in the buffer if it is large enough, or else on fresh pages, which take
        no memory until they are written."""
        if (size_bytes := view.byte_range[1]) <= self._memory.nbytes():
            return self.take(view, torch.device("cpu")).zero_()
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel may have no huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return view.over(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage())


@dataclass
class Destination:
    """Where one node's gradient of a weight goes."""

    weight: PagedTensor
    scratch: Scratch
    only_use: bool
    may_add: bool  # straight to `.grad`, which rounds otherwise than autograd's sum does
    has_added: bool = False
    sums: Any = None  # the step's, if the gradient of a tiled weight goes to their early sum

    def fits(self, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        return shape == self.weight.shape and dtype == self.weight.dtype and 0 not in shape

    @property
    def is_in_store(self) -> bool:
        weight = self.weight
        return self.only_use and weight.grad is None and weight.grad_dtype == weight.dtype

    @property
    def can_add(self) -> bool:
        """A 16-bit gradient needs its carry, and a sharded one belongs to all ranks."""
        gradient: Any = self.weight.grad
        if not (self.may_add and self.only_use and (storage := whole_gradient(gradient))):
            return False
        is_wide = gradient.dtype == self.weight.dtype and gradient.itemsize >= 4
        return is_wide and gradient.is_contiguous() and storage.shard_id is None

    def add(self, op: Any, *args: Any) -> torch.Tensor:
        """Calls `op(gradient, *args)`. Returns a stand-in, which `drop_added` takes away."""
        gradient: Any = self.weight.grad
        execute(op, (gradient, *args), {})
        torch.autograd.graph.increment_version(gradient)
        self.has_added = True
        return args[-1].new_zeros(()).expand(gradient.shape)

    def by_tiles(self, like: torch.Tensor, compute: tiled_gradients.Compute) -> torch.Tensor:
        """For a tiled weight. Micro-batches that take turns all add to one tile before the next,
        so the sum must exist before any of them has a whole part."""
        weight, total = self.weight, self._tiled_total() if self.may_add else None
        if total is None:
            return tiled_gradients.make(weight, like.dtype, compute)
        tiled_gradients.add(weight, total, compute)
        self.has_added = True
        return like.new_zeros(()).expand(weight.shape)

    def _tiled_total(self) -> PagedTensor | None:
        weight = self.weight
        if self.sums is not None:
            return self.sums.early_sum(weight)
        if weight.grad is None:
            weight.grad = tiled_gradients.zeros(weight)
        total: Any = weight.grad
        if not (whole_gradient(total) and matches(total, weight, total.dtype)):
            return None
        return None if any(tile.shard_id for tile in storage_of(total).tiles) else total

    def make(self, compute: Callable[..., Any]) -> torch.Tensor:
        """`compute(out=tensor)` sets every element."""
        weight = self.weight
        view = View.of(weight).row_major()
        if self.is_in_store:
            storage = storage_of(weight).new_gradient(view.dtype, view.numel)
            return PagedTensor.over(storage.fill_with(view, compute), view)
        out = self.scratch.take(view, weight.device)
        compute(out=out)
        return out


class _Marked(torch.Tensor):
    """Acts as the tensor that it wraps, except in the operator that makes the weight's gradient."""

    plain: torch.Tensor
    destination: Destination
    transposed: bool

    dispatches_before_paging = True  # the gradient's lease must not wait on an operator's leases

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Only a user's hook on the node uses a marked gradient from Python."""
        return _call_unwrapped(func, args, kwargs)

    @staticmethod
    def wrap(plain: torch.Tensor, destination: Destination, transposed: bool) -> _Marked:
        self = make_subclass(_Marked, plain)
        self.plain, self.destination, self.transposed = plain, destination, transposed
        return self

    @classmethod
    @hidden_from_compiler
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is aten.t.default or (op is aten.transpose.int and args[0].plain.dim() == 2):
            marked = args[0]
            return _Marked.wrap(marked.plain.t(), marked.destination, not marked.transposed)
        marked = args[0] if type(args[0]) is _Marked else args[1]
        if storage_of(marked.destination.weight).is_tiled:
            result = _tiled_gradient(op, marked, args)
            return _call_unwrapped(op, args, kwargs) if result is NotImplemented else result
        result = NotImplemented
        if op in _MAKING:  # unpacking a saved tensor may have recomputed other weights' layers
            take_turn(marked.destination.weight)
        if op is aten.mm.default:
            result = _product(*args)
        elif op is aten.embedding_dense_backward.default:
            result = _embedding_gradient(*args)
        elif op is torch_internals.TO_COPY.default:
            result = _cast_gradient(args[0], kwargs or {})
        if result is not NotImplemented:
            return result
        if op is aten.mm.default and isinstance(args[1], PagedTensor):  # the input's gradient
            return dispatch(op, (args[0].plain, args[1]), {})
        return _call_unwrapped(op, args, kwargs)


@hidden_from_compiler
def take_turn(weight: PagedTensor, _: Any = None) -> None:
    """Also a node's hook. A gradient can be made without its weight, and must wait all the same."""
    if (step := (storage := storage_of(weight)).runtime.job.step) is not None:
        step.before_use([storage])


@hidden_from_compiler
def redirect(destination: Destination, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The hook before a node that makes a gradient of the weight."""
    gradient = gradients[0]
    if not (is_plain(gradient) and gradient.is_floating_point() and not gradient.requires_grad):
        return None
    return (_Marked.wrap(gradient, destination, transposed=False),)


@hidden_from_compiler
def drop_added(
    destination: Destination, position: int, results: tuple[Any, ...], _: Any
) -> tuple[Any, ...] | None:
    """The hook after a node that may have added its gradient to `.grad` itself."""
    has_added, destination.has_added = destination.has_added, False
    return (*results[:position], None, *results[position + 1 :]) if has_added else None


@hidden_from_compiler
def unmark(results: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    """The hook after the node of addmm or a cast, which may pass the gradient on as it is. Autograd
    would take the mark for a tensor that nothing else holds, and add to it in place."""
    return (results[0].plain, *results[1:]) if type(results[0]) is _Marked else None


def _call_unwrapped(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    plain_kwargs = {name: map_tensors(_unwrap, value) for name, value in (kwargs or {}).items()}
    return function(*map_tensors(_unwrap, args), **plain_kwargs)


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.plain if type(tensor) is _Marked else tensor


def _product(left: Any, right: Any) -> Any:
    """The weight's gradient is `marked.t() @ input` or `input.t() @ marked`. The input's
    gradient has the transposition on the other side."""
    marked, other = (left, right) if type(left) is _Marked else (right, left)
    on_its_side = marked.transposed == (marked is left)
    left, right = _unwrap(left), _unwrap(right)
    if not (
        on_its_side
        and type(other) is torch.Tensor
        and marked.destination.fits((left.shape[0], right.shape[1]), other.dtype)
    ):
        return NotImplemented
    if marked.destination.can_add:
        return marked.destination.add(aten.addmm_.default, left, right)
    return marked.destination.make(functools.partial(_multiply, left, right))


def _multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    """On a CPU without 16-bit instructions, PyTorch makes the whole product in fp32 first. Blocks
    of rows keep that copy from outgrowing the budget."""
    if not out.is_cpu or out.itemsize >= 4:
        torch.mm(left, right, out=out)
        return
    rows = max(1, _BLOCK_ELEMENTS // out.shape[1])
    for factor, block in zip(left.split(rows), out.split(rows), strict=True):
        torch.mm(factor, right, out=block)


def _tiled_gradient(op: Any, marked: _Marked, args: tuple[Any, ...]) -> Any:
    destination, plain = marked.destination, map_tensors(_unwrap, args)
    if op is aten.embedding_dense_backward.default and type(plain[1]) is torch.Tensor:
        upstream, rows, _, *options = plain
        return destination.by_tiles(
            upstream, tiled_gradients.of_embedding(upstream, rows, *options)
        )
    is_grouped = op.overloadpacket is torch_internals.GROUPED_MM
    if not (op is aten.mm.default or is_grouped) or marked.transposed != (marked is args[0]):
        return NotImplemented
    left, right, *ends = plain
    left, right = (x.to_plain() if isinstance(x, PagedTensor) else x for x in (left, right))
    if (*map(len, ends), len(left), right.shape[1]) != destination.weight.shape:
        return NotImplemented
    product = tiled_gradients.of_grouped_product if is_grouped else tiled_gradients.of_product
    return destination.by_tiles(marked.plain, product(left, right, *ends))


def _cast_gradient(marked: _Marked, options: dict[str, Any]) -> Any:
    plain, destination = marked.plain, marked.destination
    if not (
        destination.fits(plain.shape, options.get("dtype") or plain.dtype)
        and plain.device == destination.weight.device
    ):
        return NotImplemented
    return destination.make(lambda out: out.copy_(plain))


def _embedding_gradient(
    marked: Any, rows: Any, count: int, padding: int, by_frequency: bool
) -> Any:
    """PyTorch's own operator does the sums, over a table of only the rows that were used."""
    if not (
        type(rows) is torch.Tensor
        and rows.is_cpu  # reading a GPU's indices would hold up the host
        and rows.numel() < count // 2  # else the table of used rows would be nearly as large
        and marked.destination.fits((count, marked.plain.shape[-1]), marked.plain.dtype)
    ):
        return NotImplemented
    used, places = rows.unique(return_inverse=True)
    padding_place = next(iter((used == padding).nonzero().flatten().tolist()), -1)
    sums = aten.embedding_dense_backward(
        marked.plain, places, len(used), padding_place, by_frequency
    )
    destination = marked.destination
    if destination.can_add:
        return destination.add(aten.index_add_.default, 0, used, sums)
    if destination.is_in_store or not sums.is_cpu:
        return destination.make(lambda out: out.zero_().index_copy_(0, used.long(), sums))
    zeros = destination.scratch.take_zeros(View.of(destination.weight).row_major())
    return zeros.index_copy_(0, used.long(), sums)
