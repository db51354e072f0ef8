"""Every lasting change that Overspill makes to PyTorch. Ordinary tensors keep their results.

Importing changes nothing: the patches go in when the first weights are paged.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from overspill import _native
from overspill.core import torch_internals
from overspill.core.model import activations, computed, ddp, low_rank, saved
from overspill.core.paging import (
    PagedTensor,
    backward,
    patching,
    rank_optimizers,
    residents,
    stock_state,
)
from overspill.core.paging.assignment import taking_paged_values
from overspill.core.paging.patching import Entry, Patch, Wrapper
from overspill.core.paging.recurrent import unless_paged
from overspill.core.ranks.job import current_job


def install(*, for_activations: bool = False) -> None:
    patching.install(_PATCHES + _ACTIVATION_PATCHES if for_activations else _PATCHES)


def install_for_gpus() -> None:
    patching.install(_GPU_PATCHES)


def install_for_interleaving() -> None:
    patching.install(_INTERLEAVING_PATCHES)


def _mending_first(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    @torch_internals.hidden_from_compiler
    def mend_and_run(*args: Any, **kwargs: Any) -> Any:
        patching.mend()
        return run_backward(*args, **kwargs)

    return mend_and_run


def _refusing_paged(save: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript's writer follows raw pointers, and would save zeros."""

    @functools.wraps(save)
    def checked(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(parameter, PagedTensor) for parameter in module.parameters()):
            raise _native.Error(
                "TorchScript cannot save paged weights. Save the state_dict, load it into an "
                "ordinary model, and script that."
            )
        return save(module, *args, **kwargs)

    return checked


def _telling_the_step(register_hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook runs the script's own code in a backward pass, where nothing is checked."""

    @functools.wraps(register_hook)
    def tell_and_register(tensor: torch.Tensor, hook: Any) -> Any:
        if (step := current_job().step) is not None:
            step.before_hook()
        return register_hook(tensor, hook)

    return tell_and_register


def _telling_of_reads(gradient: Any) -> property:
    def read(tensor: torch.Tensor) -> Any:
        if (step := current_job().step) is not None:
            step.before_gradient_read()
        return gradient.fget(tensor)

    return property(read, gradient.fset, gradient.fdel)


def _find_older_objects() -> None:
    """The DDP wrappers and optimizers whose constructors ran without the patches. Objects that
    gc.freeze() has hidden are missed."""
    kinds = (DistributedDataParallel, torch.optim.Optimizer)
    objects = gc.get_objects()
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    found = [each for each in objects if type(each) in wanted] if wanted else []
    del objects
    optimizers = [each for each in found if isinstance(each, torch.optim.Optimizer)]
    rank_optimizers.note_older(filter(torch_internals.is_constructed, optimizers))
    for each in found:
        if isinstance(each, DistributedDataParallel) and "reducer" in vars(each):
            ddp.note_stock(each)
    ddp.follow_paging()


_PATCHES: list[Patch] = [
    # On the base class, because the tensor that is assigned to need not be paged.
    Wrapper(torch.Tensor, "data", lambda old: saved.following_data(taking_paged_values(old))),
    # Every backward pass goes through both of these, and each mends the other.
    Wrapper(*torch_internals.AUTOGRAD_ENGINE, backward.with_gradient_hooks),
    Wrapper(*torch_internals.RUN_BACKWARD, _mending_first),
    # So that clip_grad_norm_ asks for its norms in one list operator, which answers in fp32.
    Entry(*torch_internals.FOREACH_TYPES, PagedTensor),
    Wrapper(torch.nn.RNNBase, "flatten_parameters", unless_paged),
    # These keep what is computed from weights out of RAM.
    *(Wrapper(owner, name, computed.spilling) for owner, name in computed.COMPUTERS),
    Wrapper(torch, "baddbmm", low_rank.keeping_factors),
    # These two give a script DDP's numbers beside a paged model.
    Wrapper(DistributedDataParallel, "__init__", ddp.taking_paged_models, _find_older_objects),
    Wrapper(
        torch.optim.Optimizer,
        "add_param_group",
        rank_optimizers.enrolling_new_parameters,
        _find_older_objects,
    ),
    # These two keep torch.optim's state in the store.
    Wrapper(torch.optim.Optimizer, "load_state_dict", stock_state.paging_loaded_state),
    Wrapper(*torch_internals.SGD_GROUP, stock_state.with_paged_momentum),
    *(Wrapper(owner, name, _refusing_paged) for owner, name in torch_internals.SCRIPT_SAVES),
]
_ACTIVATION_PATCHES: list[Patch] = [Wrapper(*torch_internals.MODULE_CALL, activations.spilling)]
_GPU_PATCHES: list[Patch] = [Wrapper(*torch_internals.LINEAR_CALL, residents.taking_shortcuts)]
_INTERLEAVING_PATCHES: list[Patch] = [
    Wrapper(*torch_internals.REFUSE_SAVED_HOOKS, activations.giving_way),
    Wrapper(torch.Tensor, "register_hook", _telling_the_step),
    Wrapper(PagedTensor, "grad", _telling_of_reads),
]
