"""Whole models: moving one into the store, and asking about it."""

from __future__ import annotations

import os
import shutil
import warnings
from typing import Any, TypeVar

import torch

from overspill import _native
from overspill.config import ConfigSource, load_config
from overspill.core import torch_internals
from overspill.core.device import choose_device
from overspill.core.model import activations, placement, sharding, torch_patches
from overspill.core.model.kept_in_fp32 import mark_kept
from overspill.core.model.placement import DTYPES, kept_bytes, stored_bytes, stored_dtype
from overspill.core.paging import PagedTensor, storage_of
from overspill.core.paging.tensor import require_pageable
from overspill.core.ranks.job import current_job
from overspill.core.store import Runtime, Settings

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)


def spill(model: ModuleT, config: ConfigSource = None) -> ModuleT:
    """Moves the model's parameters into the store, in place, and returns the model.

    The config gives the memory budget, the folders and the precision. Clipping, accumulation and
    the optimizer are the training loop's own.
    """
    parsed = load_config(config)
    if parsed.precision == "fp16":
        warnings.warn(
            "PyTorch's loop does not scale the loss, so small fp16 gradients will round to zero. "
            "Use overspill.initialize, which does, or bf16.",
            stacklevel=2,
        )
    page_model(model, parsed)
    return model


def page_model(
    model: torch.nn.Module, config: _native.Config, block: _native.OptimizerConfig | None = None
) -> None:
    """With `block`, the checks at the start also cover training with that optimizer."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    plain, paged = [], []
    for name, parameter in model.named_parameters():
        placement.warn_if_left_in_memory(name, parameter)
        if isinstance(parameter, PagedTensor):
            paged.append(parameter)
        elif placement.can_page(parameter):
            require_pageable(parameter, name)
            plain.append(parameter)

    cast = _cast_for([*plain, *paged], config)
    mark_kept(model, cast)
    kinds = placement.state_kinds(model, block, config.has_8bit_state) if block else {}
    runtime = _reserve([*plain, *paged], config, cast, kinds)
    configure(runtime, config)
    scripted = [
        (module, name, parameter)
        for module in model.modules()
        if isinstance(module, torch.jit.ScriptModule)
        for name, parameter in torch_internals.own_parameters(module).items()
    ]
    with sharding.writing_weights(runtime):
        placement.move(runtime, paged, cast, placement.other_tensors(model.modules()))
        placement.page(runtime, plain, cast, placement.other_tensors(model.modules()))
    for module, name, value in scripted:  # TorchScript holds a tensor's contents, not the object
        torch_internals.own_parameters(module)[name] = value
    tables = placement.tables_of(model)
    for parameter in (*plain, *paged):
        if id(parameter) in tables and isinstance(parameter, PagedTensor):
            storage_of(parameter).is_table = True
    _cast_buffers(model, config, cast)
    placement.move_to_device(runtime, model)
    sharding.shard_model(runtime, model, DTYPES.get(config.communication_dtype or ""))
    runtime.engine.trim_heap()
    place_activations(model, runtime, config)
    if config.grad_accum_dtype is not None:
        for parameter in (*plain, *paged):
            if parameter.is_floating_point():
                parameter.grad_dtype = DTYPES[config.grad_accum_dtype]


def configure(runtime: Runtime, config: _native.Config) -> None:
    """The settings that leave the engine as it is. A config that lacks one keeps its value."""
    if config.interleaves is not None:
        runtime.interleaves = config.interleaves
    if config.has_8bit_state is not None:
        runtime.has_8bit_state = config.has_8bit_state
    if config.timeline is not None:
        stem, ending = os.path.splitext(os.path.abspath(config.timeline))
        own = f".rank{runtime.group.rank}" if runtime.group.rank else ""
        runtime.meter.write_timeline(stem + own + ending)


def place_activations(model: torch.nn.Module, runtime: Runtime, config: _native.Config) -> None:
    if activations.place(model, runtime, config.activations_on_disk):
        torch_patches.install(for_activations=True)


def check_training(model: torch.nn.Module, config: ConfigSource = None) -> None:
    """Raises the error that training the model with the config's optimizer or AdamW, then saving
    it, would meet for want of memory, a folder or disk space. The model may be on the meta
    device."""
    parsed = load_config(config)
    parameters: list[torch.Tensor] = list(model.parameters())
    cast = _cast_for(parameters, parsed)
    mark_kept(model, cast)
    kinds = placement.state_kinds(model, parsed.optimizer, parsed.has_8bit_state)
    runtime = _reserve(parameters, parsed, cast, kinds)
    # A save passes through a scratch copy in the first folder.
    folder = runtime.settings.folders()[0]
    needed = sum(stored_bytes(parameter, cast) for parameter in parameters)
    if needed > (free := shutil.disk_usage(folder).free):
        raise _native.StorageError(
            f"Not enough disk space in {folder} to save the model after training: "
            f"{_native.format_size(needed)} are needed and {_native.format_size(free)} would be "
            "free. Free some space, or name a larger drive first in `paths`."
        )


def stats(model: torch.nn.Module) -> dict[str, Any]:
    """Disk traffic, waiting time and memory use since the model was paged."""
    runtime = placement.runtime_of(model.parameters())
    if runtime is None:
        raise _native.Error("This model has no paged parameters. Pass it to overspill.spill first.")
    return runtime.stats()


def _cast_for(parameters: list[torch.Tensor], config: _native.Config) -> torch.dtype | None:
    """A model that is partly in the config's precision is mixed on purpose, and stays so."""
    dtype = None if config.precision is None else DTYPES[config.precision]
    return None if any(parameter.dtype == dtype for parameter in parameters) else dtype


def _reserve(
    parameters: list[torch.Tensor],
    config: _native.Config,
    cast: torch.dtype | None,
    kinds: dict[int, placement.StateKind],
) -> Runtime:
    """The runtime for these parameters, with its budget checked and its disk space set aside."""
    gradient_dtype = DTYPES.get(config.grad_accum_dtype or "", cast)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    runtime = placement.runtime_of(parameters)
    settings = (runtime.settings if runtime else Settings()).overridden_by(config)
    on_gpu = not choose_device(settings.device).is_host
    largest = max([0, *(placement.largest_bytes(each, on_gpu, cast) for each in parameters)])
    for each in trained:  # a gradient has its weight's tiles
        count = placement.largest_bytes(each, on_gpu, cast) // stored_dtype(each, cast).itemsize
        largest = max(largest, count * stored_dtype(each, gradient_dtype).itemsize)
    if runtime is None or runtime.settings != settings:
        runtime = Runtime(settings, largest, job=current_job())
    extra = state = 0
    for parameter in parameters:
        if placement.runtime_of([parameter]) is not runtime:
            extra += kept_bytes(runtime, parameter, cast)
        if parameter.requires_grad and kinds:
            if isinstance(parameter, PagedTensor):
                storage_of(parameter).expect_writes()
            extra += kept_bytes(runtime, parameter, gradient_dtype)
            count = runtime.kept_count(parameter.numel())
            state += kinds[id(parameter)].size_bytes(count, stored_dtype(parameter, cast))
    runtime.expect(largest, extra + state, state)
    return runtime


def _cast_buffers(model: torch.nn.Module, config: _native.Config, cast: torch.dtype | None) -> None:
    for module in model.modules():
        # Batch normalisation needs its running statistics in the type of its weights.
        follows_weights = isinstance(module, torch_internals.NormBase)
        buffers = torch_internals.own_buffers(module)
        for name, buffer in buffers.items():
            if buffer is not None and buffer.is_floating_point():
                dtype = stored_dtype(buffer, cast) if follows_weights else buffer.dtype
                buffers[name] = buffer.to(DTYPES.get(config.buffer_dtype or "", dtype))
