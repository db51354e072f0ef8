"""Finds the tensors that an operator reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from overspill.core.paging.tensor import PagedTensor
from overspill.core.torch_internals import schema_of

aten = torch.ops.aten

# These set every element of their first argument, without reading it.
OVERWRITING = {
    aten.bernoulli_,
    aten.cauchy_,
    aten.copy_,
    aten.exponential_,
    aten.fill_,
    aten.geometric_,
    aten.log_normal_,
    aten.normal_,
    aten.random_,
    aten.uniform_,
    aten.zero_,
}


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, (*args, *kwargs.values()))
    return found


def declared_writes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for position, name in _written_arguments(op):
        map_tensors(found.append, args[position] if position < len(args) else kwargs.get(name))
    return found


def written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[PagedTensor]:
    found = declared_writes(op, args, kwargs)
    if places := _running_statistics(op):
        named = {name: args[i] if i < len(args) else kwargs.get(name) for name, i in places.items()}
        if named.get("training", named.get("use_input_stats", True)):
            map_tensors(found.append, [named["running_mean"], named["running_var"]])
    return [tensor for tensor in found if isinstance(tensor, PagedTensor)]


@functools.cache
def _running_statistics(op: Any) -> dict[str, int]:
    """Argument positions of a normalisation, whose schema may hide writes to running statistics."""
    places = {argument.name: i for i, argument in enumerate(schema_of(op).arguments)}
    only_reads = any(
        word in op.overloadpacket.__name__ for word in ("backward", "functional", "_no_")
    )
    return places if {"running_mean", "running_var"} <= places.keys() and not only_reads else {}


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = list(enumerate(schema_of(op).arguments))
    declared = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    if not declared and op.namespace == "c10d":  # collectives do not declare what they write
        return [(i, argument.name) for i, argument in arguments]
    return declared
