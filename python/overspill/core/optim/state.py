"""Paged optimizer state, and its way into and out of torch.optim's state dicts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from overspill import _native
from overspill.core.optim import coded, masters
from overspill.core.optim.master_holders import MASTER_KEYS, holder_of
from overspill.core.paging import PagedTensor, View, storage_of
from overspill.core.paging.storage import moment_dtype
from overspill.core.paging.tensor import matches


@dataclass
class _Uncast:
    """Carries a tensor through torch.optim's loading, which would cast it to its weight's type."""

    tensor: Any


def new_moment(
    parameter: PagedTensor, values: torch.Tensor | float = 0, dtype: torch.dtype | None = None
) -> PagedTensor:
    view = View.of(parameter).packed(dtype or moment_dtype(parameter.dtype))
    moment = PagedTensor.over(storage_of(parameter).new_state(view.dtype, view.numel), view)
    if isinstance(values, torch.Tensor):
        if values.shape != parameter.shape:
            raise _native.Error(
                f"A parameter has shape {tuple(parameter.shape)}, but its optimizer state has "
                f"{tuple(values.shape)}. After resizing a parameter, make a new optimizer."
            )
        if isinstance(values, PagedTensor) and not storage_of(moment).is_tiled:
            values = values.to_plain()
        moment.copy_(values)
    elif values != 0:
        moment.fill_(complex(values, values) if moment.is_complex() else values)
    return moment


def plain_moment(
    parameter: PagedTensor, name: str, state: dict[str, Any], first_value: float
) -> PagedTensor:
    """The state's own tensor if an update can take it, or else a new one with the same values."""
    old: Any = state.get(name)
    if matches(old, parameter, moment_dtype(parameter.dtype)):
        return old
    blocks = state.get(coded.KEYS.get(name, "")) if old is None else None
    moment = new_moment(parameter, first_value if old is None else old)
    if blocks is not None:
        coded.decode_into(moment, blocks, name)
    return moment


def add_masters(optimizer: Any, packed: dict[str, Any]) -> None:
    """Adds the masters of 16-bit weights to the optimizer's state dict."""
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for parameter, index in zip(group["params"], numbered["params"], strict=True):
            entries = packed["state"].get(index, {})
            # To torch.optim, a weight that has any state has a step count.
            if MASTER_KEYS[0] in entries or (not entries and optimizer.counts_steps):
                continue
            holder = holder_of(optimizer, parameter)
            if (remainder := masters.remainder_of(holder)) is not None:
                halves = zip(MASTER_KEYS, (holder.detach(), remainder), strict=True)
                packed["state"][index] = {**entries, **dict(halves)}


def with_casts_prevented(optimizer: Any, loaded: dict[str, Any]) -> dict[str, Any]:
    """A state dict for torch.optim to load. `page_loaded` unwraps the tensors again."""
    kept = {*optimizer.state_names, *optimizer.small_state_names, *MASTER_KEYS, *coded.NAMES}
    state = {
        index: {k: _Uncast(v) if k in kept else v for k, v in entries.items()}
        for index, entries in loaded["state"].items()
    }
    return {**loaded, "state": state}


def page_loaded(optimizer: Any, state: dict[Any, dict[str, Any]]) -> None:
    for parameter, entries in state.items():
        for name, value in entries.items():
            if isinstance(value, _Uncast):
                tensor = entries[name] = value.tensor
                if not isinstance(parameter, PagedTensor) or tensor is None:
                    continue
                if name in optimizer.small_state_names:
                    if torch.is_tensor(tensor):
                        entries[name] = tensor.to(parameter.device, copy=True)
                elif name in coded.NAMES:  # a copy, as of any other state
                    coded.require_fit(parameter, tensor)
                    entries[name] = coded.new_codes(parameter, coded.NAMES[name])
                    entries[name].copy_(
                        tensor.to_plain() if isinstance(tensor, PagedTensor) else tensor
                    )
                else:
                    dtype = tensor.dtype if name in MASTER_KEYS else None
                    entries[name] = new_moment(parameter, tensor, dtype)
