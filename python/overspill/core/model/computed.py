"""Sends a weight that a parametrization has computed to the store. Autograd saves it, and would
keep a whole model's worth in RAM until the backward pass."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize, prune

from overspill.core import torch_internals
from overspill.core.paging import PagedTensor, Storage, View, storage_of, tiles
from overspill.core.store import Runtime

_LEAST_BYTES = 256 << 10


def _class(module: str, name: str) -> type:
    """A function of `torch.nn.utils` hides each of these modules."""
    return getattr(importlib.import_module(f"torch.nn.utils.{module}"), name)


# Each method returns the weight. The first is called on the module that has the original weights,
# and the others are given that module.
COMPUTERS = [
    (parametrize.ParametrizationList, "forward"),
    (_class("weight_norm", "WeightNorm"), "compute_weight"),
    (_class("spectral_norm", "SpectralNorm"), "compute_weight"),
    (prune.BasePruningMethod, "apply_mask"),
]


def spilling(compute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute)
    def compute_and_spill(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        weight = compute(self, *args, **kwargs)
        if torch.compiler.is_compiling() or not _would_be_kept(weight):
            return weight
        module = self if isinstance(self, torch.nn.Module) else args[0]
        paged = (x for x in module.parameters(recurse=False) if isinstance(x, PagedTensor))
        original = next((each for each in paged if each.device == weight.device), None)
        return weight if original is None else _Spill.apply(weight, storage_of(original).runtime)

    return compute_and_spill


def _would_be_kept(weight: Any) -> bool:
    """Saved-tensor hooks, such as gradient checkpointing's, see to it themselves."""
    return (
        type(weight) is torch.Tensor
        and weight.layout is torch.strided
        and weight.nbytes >= _LEAST_BYTES
        and torch.is_grad_enabled()
        and torch_internals.can_add_saved_tensor_hooks()
        and not (torch_internals.is_in_func_transform() or torch.jit.is_tracing())
    )


class _Spill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, runtime: Runtime) -> PagedTensor:
        view = View.of(weight).packed()
        counts = tiles.counts_for(runtime, view)
        storage = tiles.joined(
            [Storage.state(runtime, view.dtype, n, weight.device) for n in counts]
        )
        return PagedTensor.over(storage.fill(view, weight), view)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        return tangent
