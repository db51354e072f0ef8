"""Runs an operator that has a tiled operand: tile by tile if it can, or else on a whole copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from overspill import _native
from overspill.core import torch_internals
from overspill.core.paging import links, tiled_products
from overspill.core.paging.operands import OVERWRITING, map_tensors, tensors_in, written_tensors
from overspill.core.paging.storage import Storage
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.tiled_products import is_tiled
from overspill.core.paging.view import Index, View

aten = torch.ops.aten
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Execute = Callable[..., Any]

_SUMS = {aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim}
_COMPOSITE = {aten.linear, aten.matmul}  # which inference mode hands over whole


def run(execute: Execute, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """`execute` runs an operator, and comes back here if an operand is tiled."""
    written = [each for each in written_tensors(op, args, kwargs) if is_tiled(each)]
    for tensor in filter(is_tiled, tensors_in(args, kwargs)):
        storage_of(tensor).check()
    for tensor in written:
        storage_of(tensor).begin_write()
    result = _in_one_tile(execute, op, args, kwargs)
    if result is NotImplemented and written and _is_elementwise(op):
        result = _by_elements(execute, op, args, kwargs, written)
    if result is NotImplemented and not written:
        result = _reading(execute, op, args, kwargs)
    if result is NotImplemented:
        result = _on_copies(execute, op, args, kwargs, written)
    for tensor in written:
        links.give_out(storage_of(tensor))
    return result


def require_room(storage: Storage, size_bytes: int, purpose: str) -> None:
    """Sets as much of the budget aside as a tensor of that size would take without tiles."""
    try:
        storage.runtime.expect(size_bytes, 0, 0)
    except _native.ConfigError as error:
        raise _native.ConfigError(f"{purpose} needs a large tensor whole. {error}") from None


def part_of(tensor: torch.Tensor, index: Index) -> torch.Tensor:
    """`tensor[index]`, without a dispatch."""
    if not isinstance(tensor, PagedTensor):
        return tensor[index]
    return PagedTensor.over(storage_of(tensor), View.of(tensor).part(index))


def _call_with(
    execute: Execute, op: Any, args: Args, kwargs: Kwargs, stand_ins: dict[int, torch.Tensor]
) -> Any:
    """`stand_ins` replace operands, by their ids. A result that is one of them is changed back."""
    originals = {id(stand_ins[id(x)]): x for x in tensors_in(args, kwargs) if id(x) in stand_ins}
    replace = functools.partial(map_tensors, lambda each: stand_ins.get(id(each), each))
    result = execute(op, replace(args), {name: replace(each) for name, each in kwargs.items()})
    return map_tensors(lambda each: originals.get(id(each), each), result)


def _in_one_tile(execute: Execute, op: Any, args: Args, kwargs: Kwargs) -> Any:
    stand_ins: dict[int, torch.Tensor] = {}
    for tensor in filter(is_tiled, tensors_in(args, kwargs)):
        blocks = storage_of(tensor).split(View.of(tensor))
        _, tile, view = next(blocks)
        if next(blocks, None) is not None:
            return NotImplemented
        stand_ins[id(tensor)] = PagedTensor.over(tile, view)
    return _call_with(execute, op, args, kwargs, stand_ins)


def _is_elementwise(op: Any) -> bool:
    packet = op.overloadpacket
    if packet.__name__.startswith(torch_internals.LIST_PREFIXES):
        return not packet.__name__.startswith("_fused_")
    return torch.Tag.pointwise in op.tags or packet in OVERWRITING or packet is aten.masked_fill_


def _by_elements(
    execute: Execute, op: Any, args: Args, kwargs: Kwargs, written: list[PagedTensor]
) -> Any:
    target, operands = written[0], tensors_in(args, kwargs)
    shaped = [each for each in operands if each is target or each.numel() > 1]
    try:
        expanded = [_expanded(each, target.shape) for each in shaped]
    except RuntimeError:  # the operator has the better message
        return NotImplemented
    result = None
    for index, tile, view in storage_of(target).split(View.of(target)):
        parts = {id(x): part_of(wide, index) for x, wide in zip(shaped, expanded, strict=True)}
        parts[id(target)] = PagedTensor.over(tile, view)
        result = _call_with(execute, op, args, kwargs, parts)
    return result


def _expanded(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _reading(execute: Execute, op: Any, args: Args, kwargs: Kwargs) -> Any:
    packet, first = op.overloadpacket, args[0]
    if packet in _COMPOSITE:
        return torch_internals.run_composite(op, args, kwargs)
    if op in (aten.mm.default, aten.addmm.default) and not kwargs:
        *bias, left, right = args
        fits = left.dim() == right.dim() == 2 and left.shape[1] == len(right)
        if fits and (is_tiled(left) or is_tiled(right)):
            return tiled_products.product(left, right, *bias)
    elif packet is torch_internals.GROUPED_MM and len(args) == 3 and not kwargs:
        _, weights, ends = args
        fits = (first.dim(), weights.dim()) == (2, 3) and first.shape[1] == weights.shape[1]
        if fits and is_tiled(weights) and ends is not None and len(ends) == len(weights):
            return tiled_products.grouped_product(first, weights, ends)
    elif op is aten.copy_.default and not isinstance(first, PagedTensor):
        return storage_of(args[1]).read_into(first, View.of(_expanded(args[1], first.shape)))
    elif op is aten.clone.default or packet is torch_internals.TO_COPY:
        copy = torch.empty_like(first, **{k: v for k, v in kwargs.items() if k != "non_blocking"})
        return storage_of(first).read_into(copy, View.of(first))
    elif op is aten.equal.default and first.shape == args[1].shape:
        tiled, other = args if is_tiled(first) else args[::-1]
        return all(
            execute(op, (PagedTensor.over(tile, view), part_of(other, index)), {})
            for index, tile, view in storage_of(tiled).split(View.of(tiled))
        )
    elif op in _SUMS and first.is_floating_point() and set(kwargs) <= {"dtype"}:
        return _sum(execute, op, *args, **kwargs)
    elif op is aten.index_copy.default and is_tiled(first):
        return _call_with(execute, aten.index_copy_.default, (first.to_plain(), *args[1:]), {}, {})
    elif torch.Tag.pointwise in op.tags and len(torch_internals.schema_of(op).returns) == 1:
        return _pointwise(execute, op, args, kwargs)
    return NotImplemented


def _sum(
    execute: Execute,
    op: Any,
    tensor: PagedTensor,
    dims: list[int] | None = None,
    keeps_dims: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if not all(-tensor.dim() <= each < tensor.dim() for each in dims or ()) or (
        dtype is not None and not dtype.is_floating_point
    ):
        return NotImplemented
    dims = [each % tensor.dim() for each in dims or range(tensor.dim())]
    wide = torch.promote_types(
        torch.promote_types(tensor.dtype, torch.float32), dtype or torch.half
    )
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    total = torch.zeros(shape, dtype=wide, device=tensor.device)
    for index, tile, view in storage_of(tensor).split(View.of(tensor)):
        tiled_products.take_turn(tile)
        place = tuple(slice(None) if dim in dims else each for dim, each in enumerate(index))
        operands = (PagedTensor.over(tile, view), dims, True)
        total[place] += execute(aten.sum.dim_IntList, operands, {"dtype": wide})
    if op.overloadpacket is aten.mean:
        total /= tensor.numel() // total.numel()
    return (total if keeps_dims else total.squeeze(dims)).to(dtype or tensor.dtype, copy=True)


def _pointwise(execute: Execute, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result is an ordinary tensor, as it is for a weight that has no tiles."""
    operands = [each for each in tensors_in(args, kwargs) if each.dim() > 0]
    lead, result = max(filter(is_tiled, operands), key=torch.numel), None
    try:
        expanded = [_expanded(each, lead.shape) for each in operands]
    except RuntimeError:  # the result is larger than the weight, or the shapes do not fit
        return NotImplemented
    for index, tile, view in storage_of(lead).split(View.of(lead)):
        tiled_products.take_turn(tile)
        parts = {id(x): part_of(wide, index) for x, wide in zip(operands, expanded, strict=True)}
        parts[id(lead)] = PagedTensor.over(tile, view)
        values = _call_with(execute, op, args, kwargs, parts)
        if any(values is each for each in operands):  # written in place
            result = values
        else:
            result = values.new_empty(lead.shape) if result is None else result
            result[index] = values
    return result


def _on_copies(
    execute: Execute, op: Any, args: Args, kwargs: Kwargs, written: list[PagedTensor]
) -> Any:
    tiled = {id(each): each for each in tensors_in(args, kwargs) if is_tiled(each)}
    for tensor in tiled.values():
        require_room(storage_of(tensor), tensor.nbytes, f"{op}, on a {tuple(tensor.shape)} weight,")
        tiled_products.take_turn(storage_of(tensor))
    copies = {key: tensor.to_plain() for key, tensor in tiled.items()}
    result = _call_with(execute, op, args, kwargs, copies)
    for tensor in written:
        for index, tile, view in storage_of(tensor).split(View.of(tensor)):
            _store_changes(execute, PagedTensor.over(tile, view), copies[id(tensor)][index])
    return result


def _store_changes(execute: Execute, part: PagedTensor, values: torch.Tensor) -> None:
    """Unlike `copy_`, which would reset them all, this leaves other elements their masters."""
    everywhere = torch.ones((), dtype=torch.bool, device=part.device)
    execute(aten.where.self_out, (everywhere, values, values), {"out": part})
