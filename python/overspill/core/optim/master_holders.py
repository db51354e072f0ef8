"""Which tensor holds a parameter's fp32 master, and masters that were loaded from a state dict."""

from __future__ import annotations

from typing import Any

import torch

from overspill.core.optim import masters
from overspill.core.paging import PagedTensor, View, storage_of
from overspill.core.paging.tensor import matches
from overspill.core.paging.tiles import new_weight

# In a state dict, the two halves of a 16-bit weight's master. After loading they wait in the state
# for the next step, since the model's weights may be loaded before the optimizer or after it.
MASTER_KEYS = ("master_rounded", "master_remainder")


def target_of(optimizer: torch.optim.Optimizer, parameter: PagedTensor) -> PagedTensor:
    """The tensor that takes the step: a packed copy, if the parameter is part of a larger one."""
    if storage_of(parameter).is_filled_by(View.of(parameter)):
        return parameter
    copies = vars(optimizer).setdefault("_packed_copies", {})
    if not matches(copies.get(parameter), parameter, parameter.dtype):
        view = View.of(parameter).packed()
        runtime = storage_of(parameter).runtime
        storage = new_weight(runtime, view, parameter.device)
        copies[parameter] = PagedTensor.over(storage, view)
    return copies[parameter]


def follow_edits(target: PagedTensor, parameter: PagedTensor) -> PagedTensor:
    """Brings a packed copy up to date. Elements that were not edited keep their masters."""
    if target is not parameter:
        values = parameter.to_plain().to(target.device)
        edited = target != values
        target[edited] = values[edited]
    return target


def adopt_loaded_master(optimizer: torch.optim.Optimizer, parameter: PagedTensor) -> None:
    state: dict[str, Any] = optimizer.state.get(parameter, {})
    if all(key in state for key in MASTER_KEYS):
        holder = follow_edits(target_of(optimizer, parameter), parameter)
        masters.adopt(holder, *(state[key] for key in MASTER_KEYS))
        for key in MASTER_KEYS:
            del state[key]


def holder_of(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> torch.Tensor:
    if not (
        isinstance(parameter, PagedTensor)
        and parameter.dtype in masters.REMAINDER_DTYPES
        and (parameter.requires_grad or parameter in optimizer.state)
    ):
        return parameter
    adopt_loaded_master(optimizer, parameter)
    return follow_edits(target_of(optimizer, parameter), parameter)
