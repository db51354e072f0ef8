"""Calls a linear layer whose weights stay on the GPU at nearly PyTorch's own cost.

The layer gets ordinary tensors over the weights' buffers, so no operator of either pass comes back
to Python. Any call that is out of the ordinary takes the usual way.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from overspill.core import torch_internals
from overspill.core.cache.device_cache import whole
from overspill.core.cache.gpu_cache import GpuCache
from overspill.core.paging import dispatch
from overspill.core.paging.addresses import end_old_device_copies
from overspill.core.paging.tensor import PagedTensor
from overspill.core.paging.view import View
from overspill.core.store import Runtime

_LINEAR_FORWARD = torch.nn.Linear.forward
_MOST_CAST_BYTES = 4 << 20  # autograd keeps the cast of an ordinary tensor, outside the budget
_LOSS_COPIES = 7  # of 16-bit logits: themselves, and in fp32 a copy, a softmax and a gradient
_weights_memory = weakref.WeakSet[torch.UntypedStorage]()


class _Alias(NamedTuple):
    weight: weakref.ref[PagedTensor]
    view: View
    values: torch.Tensor  # shares the weight's version, so a graph notices a change as usual


class _Attached(torch.autograd.Function):
    """Passes the gradient of the values on to the weight."""

    @staticmethod
    def forward(context: Any, _: PagedTensor, alias: _Alias) -> torch.Tensor:
        return alias.values.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


_attach = torch_internals.bare_apply(_Attached)


def is_weights_memory(memory: torch.UntypedStorage) -> bool:
    return memory in _weights_memory


def taking_shortcuts(_: Any) -> Callable[..., Any]:
    """For the call of `Linear` alone. Other patches of all modules' calls must still act."""

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and len(args) == 1 and not kwargs:
            result = _linear(module, args[0])
            if result is not None:
                return result
        return torch_internals.call_as_module(module, *args, **kwargs)

    return call


def _linear(module: torch.nn.Linear, inputs: Any) -> torch.Tensor | None:
    parameters = torch_internals.own_parameters(module)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if type(weight) is not PagedTensor or type(inputs) is not torch.Tensor or weight.dim() != 2:
        return None
    runtime = weight._paged_storage.runtime
    if (cache := runtime.cache) is not None and cache.budget.follows_activations:
        outputs, width = weight.shape
        coming_bytes = _LOSS_COPIES * inputs.nbytes * outputs // max(1, width)
        if coming_bytes > cache.budget.reserve_bytes // 2:
            cache.make_room(coming_bytes)
    if runtime.gpu_cache is None or not _is_plain_call(module, runtime):
        return None
    end_old_device_copies()
    runtime.gpu_cache.poll()
    values = _values_of(weight, runtime.gpu_cache)
    offsets = None if values is None or bias is None else _values_of(bias, runtime.gpu_cache)
    if values is None or (offsets is None) != (bias is None):
        return None
    result = torch.nn.functional.linear(inputs, values, offsets)
    _count(runtime, weight, inputs, result)
    return result


def _is_plain_call(module: torch.nn.Linear, runtime: Runtime) -> bool:
    """Micro-batches that take turns hand over in the operators of a backward pass."""
    step = runtime.job.step
    return (
        type(module) is torch.nn.Linear
        and torch.nn.Linear.forward is _LINEAR_FORWARD
        and "forward" not in vars(module)
        and (step is None or not step.joins_passes)
        and not torch_internals.has_any_hooks(module)
        and not torch_internals.has_modes_besides_device()
        and not torch_internals.is_in_func_transform()
        and not (torch.is_inference_mode_enabled() or torch.jit.is_tracing())
    )


def _values_of(weight: Any, cache: GpuCache) -> torch.Tensor | None:
    """The choice does not depend on whether the weight has been fetched yet, or the first step
    after a resume could round otherwise."""
    if type(weight) is not PagedTensor or weight.is_inference():
        return None
    storage = weight._paged_storage
    if not (storage.store is cache and storage.is_settled and cache.may_lend(storage.stored)):
        return None
    is_cast = torch.is_autocast_enabled("cuda") and weight.dtype != torch.get_autocast_dtype("cuda")
    if is_cast and storage.size_bytes > _MOST_CAST_BYTES:
        return None
    if (buffer := cache.direct(storage.stored)) is None:
        cache.acquire([whole(storage.stored)])
        buffer = cache.direct(storage.stored)
    if buffer is None or not storage.stored.slot.is_resident:
        return None
    alias, view = buffer.alias, View.of(weight)
    if alias is None or alias.weight() is not weight or alias.view != view:
        memory = buffer.bytes(0, 0).untyped_storage()
        _weights_memory.add(memory)
        values = dispatch.with_version_of(weight, view.over(memory))
        alias = buffer.alias = _Alias(weakref.ref(weight), view, values)
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    return _attach(weight, alias) if is_trained else alias.values


def _count(runtime: Runtime, weight: PagedTensor, inputs: torch.Tensor, result: Any) -> None:
    """No Python sees the backward pass's products, so the meter expects them. Gradient
    checkpointing repeats under hooks a forward pass that has announced them already."""
    flops = 2 * result.numel() * weight.shape[1]
    rows = result.numel() / max(1, len(weight))
    later = (inputs.requires_grad + weight.requires_grad) * torch.is_grad_enabled()
    runtime.meter.count_product(flops, rows)
    if later and not (torch_internals.is_in_backward() and torch_internals.top_pack_hook()):
        runtime.meter.expect_product(later * flops, rows)
