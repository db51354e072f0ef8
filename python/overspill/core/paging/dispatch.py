"""Picks the cheapest right way to run an operator on paged tensors.

A handler returns NotImplemented to leave the call to `execute`, which can run anything.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from overspill import _native
from overspill.core import torch_internals
from overspill.core.paging import file_values, links, stock_state, tiled_products
from overspill.core.paging.accumulation import accumulate_in_store
from overspill.core.paging.addresses import read_to_disk
from overspill.core.paging.execute import execute, execute_reading
from overspill.core.paging.operands import declared_writes, map_tensors
from overspill.core.paging.products import PRODUCTS, count_product
from overspill.core.paging.recurrent import run_cudnn_rnn
from overspill.core.paging.shared_gradients import add_in_store
from overspill.core.paging.storage import Role, Storage, moment_dtype, native_type
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View
from overspill.core.torch_internals import counts_writes, schema_of

aten = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Any, Args, Kwargs], Any]

_UNDECLARED_VIEWS = {torch_internals.UNSAFE_VIEW, aten.unsafe_split, aten.unsafe_split_with_sizes}
_SCALING_BY_TENSOR = {torch_internals.FOREACH_MUL.Tensor, torch_internals.FOREACH_DIV.Tensor}
_LEAST_MAPPED_BYTES = 1 << 20
_borrowers: dict[int, torch.Tensor] = {}  # by thread; see `with_version_of`
_ONLY_READING = {
    aten.addmm.default,
    aten.mm.default,
    aten.mul.Tensor,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
}


@torch_internals.hidden_from_compiler
def torch_dispatch(
    cls: type, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    """`PagedTensor.__torch_dispatch__`."""
    if len(types) > 1 and any(hasattr(kind, "dispatches_before_paging") for kind in types):
        return NotImplemented
    return dispatch(op, args, kwargs or {})


def dispatch(op: Any, args: Args, kwargs: Kwargs) -> Any:
    result = _handler_for(op)(op, args, kwargs)
    return execute(op, args, kwargs) if result is NotImplemented else result


@functools.cache
def _handler_for(op: Any) -> Handler:
    packet = op.overloadpacket
    name, is_mutable = packet.__name__, schema_of(op).is_mutable
    if op is aten.t.default or op is aten.detach.default:
        return _same_elements
    if op.is_view or packet in _UNDECLARED_VIEWS:
        # In inference mode `to`, `reshape` and the like arrive whole, and may or may not copy.
        return torch_internals.run_composite if torch_internals.is_composite(op) else _view
    if torch.Tag.inplace_view in op.tags:
        return _set if packet is aten.set_ else _view_in_place
    if op.namespace == "aten" and name.startswith(torch_internals.LIST_PREFIXES):
        return _tensor_by_tensor
    if is_mutable and op.namespace not in ("aten", "c10d") and not counts_writes(op):
        return _counting_writes
    if is_mutable and not name.endswith("_"):  # an out= form
        return execute
    if packet in (aten.zeros_like, aten.full_like):
        return _filled_like
    if op.namespace == "aten" and (name.endswith("_like") or name.startswith("new_")):
        return _shape_only
    run = execute_reading if op in _ONLY_READING else execute
    return functools.partial(_counted, run) if packet in PRODUCTS else _SHORTCUTS.get(packet, run)


def _counted(run: Handler, op: Any, args: Args, kwargs: Kwargs) -> Any:
    result = run(op, args, kwargs)
    count_product(op, args, result)
    return result


# A graph that saved a tensor refuses to run once the tensor's version has moved on. Some operators
# leave the versions to the operators that they call, which do not count here, below autograd.


def _counting_writes(op: Any, args: Args, kwargs: Kwargs) -> Any:
    result = execute(op, args, kwargs)
    written = declared_writes(op, args, kwargs)
    torch.autograd.graph.increment_version(t for t in written if isinstance(t, PagedTensor))
    return result


# Views stay lazy, so what autograd saves for backward (weight.t()) holds no memory.


def _on_meta(tensor: PagedTensor) -> torch.Tensor:
    memory = torch.UntypedStorage(storage_of(tensor).size_bytes, device="meta")
    return View.of(tensor).over(memory)


def _checked_view(storage: Storage, like: torch.Tensor) -> View:
    view = View.of(like)
    if view.byte_range[1] > storage.size_bytes:
        raise _native.Error("A paged tensor cannot grow in place. Assign a new tensor to `.data`.")
    return view


def _view(op: Any, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if not isinstance(base, PagedTensor):
        return NotImplemented
    storage = storage_of(base)

    def lazy(like: torch.Tensor) -> torch.Tensor:
        return PagedTensor.over(storage, _checked_view(storage, like))

    like = base if op is aten.detach.default else op(_on_meta(base), *args[1:], **kwargs)
    if torch.is_inference_mode_enabled() == base.is_inference():
        return map_tensors(lazy, like)
    with torch.inference_mode(base.is_inference()):  # a view is of its base's kind
        return map_tensors(lazy, like)


def _same_elements(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Every linear layer takes these views, so they skip the meta tensor."""
    base = args[0]
    if _borrowers and (borrower := _borrowers.pop(threading.get_ident(), None)) is not None:
        return borrower
    if torch.is_inference_mode_enabled() != base.is_inference() or base.dim() != 2:
        return _view(op, args, kwargs)
    view = View.of(base)
    if op is aten.t.default:
        view = View(view.dtype, view.shape[::-1], view.strides[::-1], *view[3:])
    return PagedTensor.over(storage_of(base), view)


def with_version_of(tensor: PagedTensor, plain: torch.Tensor) -> torch.Tensor:
    """`plain`, but counting its writes together with the tensor: autograd gives the result of
    `detach` its operand's version counter, whatever the result."""
    try:
        _borrowers[threading.get_ident()] = plain
        return tensor.detach()
    finally:
        _borrowers.pop(threading.get_ident(), None)


def _view_in_place(op: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if not isinstance(tensor, PagedTensor):
        return NotImplemented
    rest = map_tensors(lambda other: torch.empty_like(other, device="meta"), args[1:])
    like = op(_on_meta(tensor), *rest, **kwargs)
    tensor.rebind(storage_of(tensor), _checked_view(storage_of(tensor), like))
    return tensor


def _set(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if op is not aten.set_.source_Tensor or not isinstance(args[0], PagedTensor):
        raise _native.Error("set_() cannot be used with a paged tensor here. Assign to `.data`.")
    args[0].data = args[1]
    return args[0]


def _shape_only(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(args[0], PagedTensor):
        return NotImplemented
    # The stand-in's elements overlap, so it takes next to no memory. Its strides keep their order.
    view = View.of(args[0])._replace(offset=0)
    ranks = sorted({0, *view.strides})
    strides = [0 if view == view.row_major() else ranks.index(each) for each in view.strides]
    return op(view._replace(strides=tuple(strides)).allocate(args[0].device), *args[1:], **kwargs)


def _filled_like(op: Any, args: Args, kwargs: Kwargs) -> Any:
    state = stock_state.made_like(args, kwargs)
    return _shape_only(op, args, kwargs) if state is NotImplemented else state


def _cast(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """A cast that autograd or autocast would keep is redone at each use."""
    tensor = args[0]
    if (unread := file_values.cast(tensor, kwargs)) is not NotImplemented:
        return unread
    target = torch.device(kwargs.get("device") or tensor.device)
    if target.type == "cpu" and not tensor.is_cpu:
        return _to_host(tensor, kwargs)
    in_autocast = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    storage = storage_of(tensor)
    is_large = storage.is_tiled and storage.is_filled_by(View.of(tensor))
    if not (is_large or in_autocast or (tensor.requires_grad and torch.is_grad_enabled())):
        return NotImplemented
    if (
        target != tensor.device
        or kwargs.get("layout") not in (None, torch.strided)
        or kwargs.get("memory_format") not in (None, torch.preserve_format)
        or kwargs.get("pin_memory")
    ):
        return NotImplemented
    view = View.of(tensor)
    layout = view.packed(kwargs.get("dtype"))
    if is_large and storage.role is Role.GRADIENT:
        copy = storage.new_gradient(layout.dtype, layout.numel).fill(layout, tensor)
        return PagedTensor.over(copy, layout)
    return PagedTensor.over(storage.lazy_copy(view, layout), layout)


def _to_host(tensor: PagedTensor, kwargs: Kwargs) -> Any:
    """Backs the copy by a file, as saving moves every weight to the CPU before it writes any."""
    if (
        tensor.nbytes < _LEAST_MAPPED_BYTES
        or kwargs.get("dtype") not in (None, tensor.dtype)
        or kwargs.get("memory_format") not in (None, torch.preserve_format)
        or kwargs.get("pin_memory")
    ):
        return NotImplemented
    return read_to_disk(storage_of(tensor), View.of(tensor))


def _lookup(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Reads only the rows that are asked for."""
    table, rows = args[0], args[1]
    if isinstance(table, PagedTensor) and op.overloadpacket not in (aten.index, aten.index_select):
        storage_of(table).is_table = True
    if op.overloadpacket is aten.index_select:
        rows = args[2] if args[1] == 0 else None
    elif op.overloadpacket is aten.index:
        rows = rows[0] if rows else None
    if tiled_products.is_tiled(table) and _picks_rows(op, args, rows):
        return _lookup_by_tiles(op, table, rows)
    if not (
        isinstance(table, PagedTensor)
        and table.dim() > 0
        and table.numel() > 0
        and type(rows) is torch.Tensor
        and rows.is_cpu  # reading a GPU's indices would hold up the host
        and rows.dtype in (torch.int32, torch.int64)
    ):
        return NotImplemented
    view = View.of(table)
    begin, end = View(view.dtype, view.shape[1:], view.strides[1:], view.offset).byte_range
    step = view.strides[0] * view.dtype.itemsize
    # Negative rows wrap; those out of range are left for the operator to refuse.
    wanted = {row % view.shape[0] for row in set(rows.reshape(-1).tolist())}
    return execute(op, args, kwargs, [(begin + row * step, end + row * step) for row in wanted])


def _picks_rows(op: Any, args: Args, rows: Any) -> bool:
    if op.overloadpacket in torch_internals.EMBEDDING_BAGS or args[0].dim() < 2:
        return False
    is_alone = op.overloadpacket is not aten.index or len(args[1]) == 1
    return is_alone and type(rows) is torch.Tensor and rows.dtype in (torch.int32, torch.int64)


def _lookup_by_tiles(op: Any, table: PagedTensor, rows: torch.Tensor) -> torch.Tensor:
    storage_of(table).check()
    numbers = torch.arange(len(table), device=table.device)
    # The operator itself wraps negative rows, or refuses those that are out of range.
    if op.overloadpacket is aten.index:
        rows = numbers[rows]
    else:
        rows = numbers.index_select(0, rows.reshape(-1)).view(rows.shape)
    select = aten.index_select.default
    return tiled_products.rows_of(
        table, rows, lambda part, own: dispatch(select, (part, 0, own), {})
    )


# A gradient's norm is known and its scaling is recorded, so clipping reads nothing.


def whole_gradient(tensor: Any) -> Storage | None:
    if isinstance(tensor, PagedTensor):
        storage = storage_of(tensor)
        if (
            storage.role is Role.GRADIENT
            and native_type(storage.dtype) != _native.DType.BYTE
            and storage.is_filled_by(View.of(tensor))
        ):
            return storage
    return None


def _norm(op: Any, args: Args, kwargs: Kwargs) -> Any:
    gradient = whole_gradient(args[0])
    if gradient is None or tuple(args[1:]) not in ((), (2,)):
        return NotImplemented
    dtype = kwargs.get("dtype") or gradient.dtype
    norm = torch.tensor(math.sqrt(gradient.sum_of_squares()), dtype=dtype.to_real(), device="cpu")
    return norm.to(gradient.device, non_blocking=True)


def _norms(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """Those of a list of gradients, with at most one copy to the device. Else an empty list."""
    gradients = list(filter(None, map(whole_gradient, args[0])))
    if kwargs or tuple(args[1:]) not in ((), (2,)) or len(gradients) < len(args[0]):
        return []
    # The norm that clipping sees is that of the fp32 masters' gradients.
    kinds = {(moment_dtype(each.dtype).to_real(), each.device) for each in gradients}
    if len(kinds) != 1:
        return []
    ((dtype, device),) = kinds
    cache = gradients[0].runtime.gpu_cache
    if cache is not None and all(each.store is cache and each.factor == 1 for each in gradients):
        for each in gradients:
            each.check()
        stacked = cache.norms_on_gpu([x.for_reading() for each in gradients for x in each.tiles])
        if stacked is not None and len(stacked) == len(gradients):
            return list(stacked.to(dtype))
        if stacked is not None:
            by_tiles = stacked.to(dtype).split([len(each.tiles) for each in gradients])
            return [each[0] if len(each) == 1 else each.norm() for each in by_tiles]
    norms = [math.sqrt(each.sum_of_squares()) for each in gradients]
    return list(torch.tensor(norms, dtype=dtype, device="cpu").to(device, non_blocking=True))


def _scale_all(tensors: list[torch.Tensor], gradients: list[Any], factor: Any) -> Any:
    for gradient in gradients:
        gradient.scale(factor)
        links.give_out(gradient)
    torch.autograd.graph.increment_version(tensors)


def _scale(op: Any, args: Args, kwargs: Kwargs) -> Any:
    gradient, factor = whole_gradient(args[0]), args[1]
    if type(factor) is torch.Tensor and factor.dim() == 0:
        factor = factor.item()
    if gradient is None or not isinstance(factor, int | float) or kwargs:
        return NotImplemented
    if op.overloadpacket is aten.div_:
        if factor == 0:
            return NotImplemented
        factor = 1 / factor
    gradient.scale(factor)
    links.give_out(gradient)
    return args[0]


def _zero(op: Any, args: Args, kwargs: Kwargs) -> Any:
    gradient = whole_gradient(args[0])
    if gradient is None:
        return NotImplemented
    gradient.zero_gradient()
    links.give_out(gradient)
    return args[0]


def _tensor_by_tensor(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs a list operator on one tensor at a time, so the list need not fit in memory."""
    count = next(len(arg) for arg in args if isinstance(arg, list))
    if op in _SCALING_BY_TENSOR and args[1].dim() == 0 and all(map(whole_gradient, args[0])):
        op, args = op.overloadpacket.Scalar, (args[0], args[1].item())  # one wait for a GPU
    if op.overloadpacket is torch_internals.FOREACH_NORM and (found := _norms(args, kwargs)):
        return found
    is_scaling = op is torch_internals.FOREACH_MUL.Scalar and isinstance(args[1], int | float)
    if is_scaling and all(gradients := list(map(whole_gradient, args[0]))):
        return _scale_all(args[0], gradients, args[1])
    schema = schema_of(op)
    names = [argument.name for argument in schema.arguments]

    def pick(name: str, value: Any, index: int) -> Any:
        listed = name == "scalars" or (isinstance(value, list) and len(value) > 0)
        if listed and len(value) != count:
            raise RuntimeError(f"{op}: the lists must have the same number of tensors.")
        return value[index : index + 1] if listed else value

    results = []
    for index in range(count):
        one_args = tuple(pick(name, arg, index) for name, arg in zip(names, args, strict=False))
        one_kwargs = {name: pick(name, value, index) for name, value in kwargs.items()}
        results.append(_list_of_one(op, one_args, one_kwargs))
        if schema.is_mutable and not counts_writes(op):
            torch.autograd.graph.increment_version(declared_writes(op, one_args, one_kwargs))
    if len(schema.returns) > 1:
        return tuple([each[0] for each in lists] for lists in zip(*results, strict=True))
    return [result[0] for result in results] if schema.returns else None


def _list_of_one(op: Any, args: Args, kwargs: Kwargs) -> Any:
    single = _SINGLE_FORMS.get(op.overloadpacket)
    if single is not None:
        unlisted = tuple(arg[0] if isinstance(arg, list) else arg for arg in args)
        if single is aten.linalg_vector_norm.default and whole_gradient(unlisted[0]):
            # The norm that clipping sees is that of the fp32 masters' gradients.
            wide = (unlisted[2:] or [None])[0] or moment_dtype(unlisted[0].dtype)
            result = _norm(single, unlisted[:2], {"dtype": wide})
        else:
            result = _SHORTCUTS[single.overloadpacket](single, unlisted, kwargs)
        if result is not NotImplemented:
            return [result]
    is_fused = op.__name__.startswith("_fused_") and schema_of(op).is_mutable
    return (stock_state.run_fused if is_fused else execute)(op, args, kwargs)


_SHORTCUTS: dict[Any, Handler] = {
    torch_internals.CUDNN_RNN: run_cudnn_rnn,
    torch_internals.TO_COPY: _cast,
    aten.add: add_in_store,
    aten.add_: accumulate_in_store,
    aten.cat: file_values.join,
    aten.stack: file_values.join,
    aten.embedding: _lookup,
    **dict.fromkeys(torch_internals.EMBEDDING_BAGS, _lookup),
    aten.index: _lookup,
    aten.index_select: _lookup,
    aten.linalg_vector_norm: _norm,
    aten.norm: _norm,
    aten.mul_: _scale,
    aten.div_: _scale,
    aten.zero_: _zero,
}
_SINGLE_FORMS = {
    torch_internals.FOREACH_NORM: aten.linalg_vector_norm.default,
    torch_internals.FOREACH_MUL: aten.mul_.Tensor,
    torch_internals.FOREACH_DIV: aten.div_.Tensor,
    torch_internals.FOREACH_ZERO: aten.zero_.default,
}
