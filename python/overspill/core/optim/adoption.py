"""A script's own optimizer: taken over, left to work through the paged tensors, or refused."""

from __future__ import annotations

import inspect
import logging
import re
from typing import Any

import torch

from overspill import _native
from overspill.core import torch_internals
from overspill.core.optim.adafactor import Adafactor, TransformersAdafactor
from overspill.core.optim.algorithms import CLASSES, AdamW, AdamW8bit
from overspill.core.optim.base import PagedOptimizer
from overspill.core.optim.muon import Muon
from overspill.core.optim.owners import DeferredOptimizer
from overspill.core.paging import stock_state
from overspill.core.paging.rank_optimizers import parameters_of
from overspill.core.ranks import job

# The optimizers of these packages hand several weights' addresses to native code at once.
_NATIVE_PACKAGES = {
    "deepspeed": "Import it from overspill.ops, in the place of deepspeed.ops.",
    **dict.fromkeys(
        ("apex", "bitsandbytes", "torchao", "transformer_engine"),
        "Use overspill.AdamW or overspill.AdamW8bit, whose state is on disk.",
    ),
}
_OURS = {**CLASSES, "Adafactor": Adafactor, "Muon": Muon}
# For each class of torch.optim, Overspill's class of the same name.
_TWINS = {getattr(torch.optim, k): ours for k, ours in _OURS.items() if hasattr(torch.optim, k)}


def adopted(optimizer: Any) -> torch.optim.Optimizer:
    """The same object: as one of Overspill's optimizers if it can be, or else unchanged."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise _native.ConfigError(
            f"The optimizer is a {name}. Give a torch.optim.Optimizer, or a function to make one."
        )
    if isinstance(optimizer, DeferredOptimizer):
        optimizer.follow_paging()
    if (kind := _TWINS.get(type(optimizer)) or _twin_of_a_stranger(optimizer)) is not None:
        _take_over(optimizer, kind)
    job.current_job().optimizers.add(optimizer)
    if isinstance(optimizer, PagedOptimizer):
        return optimizer
    if problem := _problem_with(optimizer):
        raise _native.ConfigError(f"{name} {problem}")
    if not stock_state.is_stock(type(optimizer).step):
        logging.getLogger("overspill").warning(
            "%s may keep its state in RAM, outside the memory budget.", name
        )
    return optimizer


def _twin_of_a_stranger(optimizer: Any) -> type[Any] | None:
    """For transformers' Adafactor, or before its first step the AdamW of bitsandbytes or torchao.
    bitsandbytes decouples the weight decay of its Adam too."""
    package, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    if (package, name) == ("transformers", "Adafactor"):
        return TransformersAdafactor
    if optimizer.state:
        return None
    if package == "torchao":
        return AdamW8bit if name == "AdamW8bit" else None
    if package == "bitsandbytes" and re.fullmatch("(Paged)?AdamW?(8bit|32bit)?", name):
        return AdamW8bit if optimizer.args.optim_bits == 8 else AdamW
    return None


def _problem_with(optimizer: torch.optim.Optimizer) -> str | None:
    for kind in type(optimizer).__mro__:
        if cure := _NATIVE_PACKAGES.get(package := kind.__module__.partition(".")[0]):
            return f"is an optimizer of {package}, whose kernels cannot reach paged weights. {cure}"
    if not torch_internals.is_constructed(optimizer):
        return "has not run torch.optim.Optimizer's constructor. Pass the optimizer that it wraps."
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        return (
            "needs a closure, which neither the engine nor a trainer can give. Use it in "
            "PyTorch's loop, after overspill.spill."
        )
    if isinstance(optimizer, torch.optim.SparseAdam) and job.world_size() > 1:
        return "needs sparse gradients, and the ranks average dense ones. Use Adam."
    if any(each.itemsize < 4 and each.requires_grad for each in parameters_of(optimizer)):
        return (
            "would update 16-bit weights without fp32 masters. Use one of Overspill's "
            f"optimizers ({', '.join(_OURS)}), or train in fp32."
        )
    return None


def _take_over(optimizer: torch.optim.Optimizer, kind: type[Any]) -> None:
    """Only the class changes, so the optimizer keeps its schedulers, hooks and state."""
    twin = kind(optimizer.param_groups)  # checks the groups, and adds Overspill's defaults
    optimizer.defaults = {**twin.defaults, **optimizer.defaults}
    optimizer.__class__ = kind
    torch_internals.disable_fused_unscaling(optimizer)
    torch_internals.renew_scheduler_wrapper(optimizer)
