"""Moves ordinary tensors into the store, in place."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from overspill import _native
from overspill.core.cache import codes
from overspill.core.model import ddp, torch_patches
from overspill.core.model.kept_in_fp32 import is_kept
from overspill.core.paging import PagedTensor, Role, View, links, storage_of, tiles, tiling
from overspill.core.paging.storage import moment_dtype, remainder_dtype
from overspill.core.paging.tensor import become_paged
from overspill.core.ranks import whole
from overspill.core.store import Runtime
from overspill.core.torch_internals import own_buffers

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PAGE_BYTES = 4096

can_page = whole.is_plain_and_dense


def warn_if_left_in_memory(name: str, tensor: torch.Tensor) -> None:
    if not (isinstance(tensor, PagedTensor) or can_page(tensor)):
        warnings.warn(
            f"{name} ({type(tensor).__name__}, {tensor.layout}) cannot be paged, so it stays in "
            "RAM, outside the memory budget.",
            stacklevel=3,
        )


def stored_dtype(tensor: torch.Tensor, cast: torch.dtype | None) -> torch.dtype:
    """8-bit floats are quantized weights, which no precision setting widens."""
    if not (cast and tensor.is_floating_point() and tensor.itemsize > 1):
        return tensor.dtype
    return torch.float32 if is_kept(tensor) else cast


def stored_bytes(tensor: torch.Tensor, cast: torch.dtype | None = None) -> int:
    return tensor.numel() * stored_dtype(tensor, cast).itemsize


def largest_bytes(tensor: torch.Tensor, on_gpu: bool, cast: torch.dtype | None = None) -> int:
    """The size of the tensor, or of its largest tile. It decides the least budget."""
    width = stored_dtype(tensor, cast).itemsize
    if isinstance(tensor, PagedTensor) and storage_of(tensor).origin is None:
        is_tiled = (storage := storage_of(tensor)).is_tiled
        return width * (max(x.count for x in storage.tiles) if is_tiled else tensor.numel())
    return width * max(tiling.tile_counts(tensor.shape, width, on_gpu))


def on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _PAGE_BYTES) * _PAGE_BYTES


def kept_bytes(runtime: Runtime, tensor: torch.Tensor, cast: torch.dtype | None = None) -> int:
    """What the tensor takes of this rank's disk."""
    return on_disk(runtime.kept_count(tensor.numel()) * stored_dtype(tensor, cast).itemsize)


def move_to_device(runtime: Runtime, model: torch.nn.Module) -> None:
    """As `model.cuda()` would, takes weights that are still on the CPU to their GPU. Buffers, and
    parameters that cannot be paged, go where the paged ones are used."""
    device = runtime.device.torch_device
    if not runtime.device.is_host:
        torch_patches.install_for_gpus()
    for weight in model.parameters():
        if isinstance(weight, PagedTensor):
            _move_tensor(weight, storage_of(weight).runtime.device.torch_device)
            if weight.grad is not None:
                _move_tensor(weight.grad, weight.device)
        elif not weight.is_meta:
            _move_tensor(weight, device)
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # so that ties hold
    for module in model.modules():
        buffers = own_buffers(module)
        for name, buffer in buffers.items():
            if buffer is not None and not buffer.is_meta and buffer.device != device:
                buffers[name] = moved.setdefault(id(buffer), (buffer, buffer.to(device)))[1]


def _move_tensor(tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device == device:
        return
    if isinstance(tensor, PagedTensor) and storage_of(tensor).is_filled_by(View.of(tensor)):
        tensor.move_to(device)  # which reads nothing
    else:
        tensor.data = tensor.data.to(device)


def state_sizes(count: int, dtype: torch.dtype, moments: int, is_coded: bool) -> list[int]:
    """What an optimizer adds to a weight: its moments, and the rest of its master."""
    sizes = [count * moment_dtype(dtype).itemsize] * moments
    if is_coded:
        sizes[:2] = [codes.FIRST.size_bytes(count)] * 2
    if (remainder := remainder_dtype(dtype)) is not None:
        sizes.append(count if is_coded and dtype is torch.bfloat16 else count * remainder.itemsize)
    return sizes


def state_bytes(count: int, dtype: torch.dtype, moments: int, is_coded: bool = False) -> int:
    return sum(map(on_disk, state_sizes(count, dtype, moments, is_coded)))


def tables_of(model: torch.nn.Module) -> set[int]:
    """The ids of its embeddings' weights."""
    kinds = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = (each for each in model.modules() if isinstance(each, kinds))
    return {id(weight) for each in modules for weight in each.parameters(recurse=False)}


class StateKind(NamedTuple):
    """What an optimizer will keep for a weight."""

    moments: int
    is_coded: bool = False
    is_eager: bool = False  # updated inside step()

    def size_bytes(self, count: int, dtype: torch.dtype) -> int:
        return state_bytes(count, dtype, self.moments, self.is_coded)


def hidden_matrices(model: torch.nn.Module) -> set[int]:
    """The ids of Muon's weights. DeepSpeed goes by names alone, and so takes GPT-2's tables."""
    named = list(model.named_parameters(remove_duplicate=False))
    outer = {id(each) for name, each in named if re.search("embed|lm_head", name.lower())}
    return {id(each) for _, each in named if each.dim() > 1} - outer - tables_of(model)


def state_kinds(
    model: torch.nn.Module, block: _native.OptimizerConfig | None, has_8bit_state: bool | None
) -> dict[int, StateKind]:
    """By each parameter's id. With no block, the optimizer is AdamW."""
    name, moments = (block.name, _native.moment_count(block.rule)) if block else ("AdamW", 2)
    hidden, tables = hidden_matrices(model) if name == "Muon" else (), tables_of(model)
    may_code = bool(has_8bit_state) and name in ("Adam", "AdamW")

    def kind_of(weight: torch.Tensor) -> StateKind:
        if name == "Adafactor" or id(weight) in hidden:
            return StateKind(int(name == "Muon" or weight.dim() < 2), is_eager=True)
        suits = weight.numel() > codes.MOST_UNCODED_ELEMENTS and weight.itemsize <= 4
        return StateKind(moments, may_code and suits and id(weight) not in tables)

    return {id(each): kind_of(each) for each in model.parameters()}


def runtime_of(tensors: Iterable[torch.Tensor]) -> Runtime | None:
    return next((storage_of(t).runtime for t in tensors if isinstance(t, PagedTensor)), None)


def other_tensors(modules: Iterable[torch.nn.Module]) -> Iterator[torch.Tensor]:
    """Buffers and plain attributes: some of them may be views of parameters."""
    for module in modules:
        for value in (*own_buffers(module).values(), *vars(module).values()):
            if isinstance(value, torch.Tensor) and (value.is_cpu or value.is_cuda):
                yield value


def page(
    runtime: Runtime,
    parameters: Iterable[torch.Tensor],
    cast: torch.dtype | None = None,
    others: Iterable[torch.Tensor] = (),
) -> None:
    """Tensors that overlap in memory stay views of one another; `others` are paged only for that.
    Tensors on the CPU stay there, until `move_to_device`."""
    torch_patches.install()
    parameters = list(parameters)
    wanted = set(map(id, parameters))
    others = filter(can_page, others)
    for group in _overlapping({id(tensor): tensor for tensor in (*parameters, *others)}.values()):
        if any(id(tensor) in wanted for tensor in group):
            device = group[0].device if group[0].is_cpu else None
            dtype = stored_dtype(group[0], cast)
            if not _join_paged_aliases(runtime, group, dtype):
                _page_group(runtime, group, dtype, device)
    ddp.follow_paging()


def move(
    runtime: Runtime,
    parameters: Iterable[PagedTensor],
    cast: torch.dtype | None,
    others: Iterable[torch.Tensor] = (),
) -> None:
    """Gives paged parameters another engine or type. Those `others` that view them go along."""
    by_storage: dict[int, list[PagedTensor]] = defaultdict(list)
    for parameter in parameters:
        by_storage[id(storage_of(parameter))].append(parameter)
    for other in others:
        if isinstance(other, PagedTensor) and id(storage_of(other)) in by_storage:
            by_storage[id(storage_of(other))].append(other)
    for group in by_storage.values():
        old, dtype = storage_of(group[0]), stored_dtype(group[0], cast)
        if dtype == group[0].dtype:
            if old.runtime.engine is runtime.engine:
                continue
            dtype = old.dtype
        new = old.copy(runtime, dtype, old.device if old.device.type == "cpu" else None)
        for parameter in group:
            gradient, parameter.grad = parameter.grad, None
            parameter.rebind(new, View.of(parameter)._replace(dtype=stored_dtype(parameter, cast)))
            parameter.grad = None if gradient is None else gradient.to(new.device, parameter.dtype)


def _overlapping(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Groups tensors that share memory. The order stays, as it decides which are resident."""
    spans = []
    for position, tensor in enumerate(tensors):
        begin, end = View.of(tensor).byte_range
        spans.append((tensor.data_ptr(), tensor.data_ptr() + end - begin, position, tensor))
    groups: list[list[tuple[int, torch.Tensor]]] = []
    reach = 0
    for begin, end, position, tensor in sorted(spans, key=lambda span: span[:3]):
        if begin >= reach or begin == end:
            groups.append([])
        groups[-1].append((position, tensor))
        reach = max(reach, end)
    groups.sort(key=lambda group: min(position for position, _ in group))
    return [[tensor for _, tensor in group] for group in groups]


def _join_paged_aliases(runtime: Runtime, group: list[torch.Tensor], dtype: torch.dtype) -> bool:
    """Makes the tensors views of the weight that has their values, if one was paged earlier."""
    places = []
    for tensor in group:
        place = links.holder_of(tensor) if links.can_link(tensor) else None
        if place is None or not tensor.dtype == place[0].dtype == dtype:
            return False
        if not (place[0].role is Role.WEIGHT and place[0].runtime.engine is runtime.engine):
            return False
        places.append(place)
    for tensor, place in zip(group, places, strict=True):
        become_paged(tensor, *place)
    return True


def _page_group(
    runtime: Runtime, group: list[torch.Tensor], dtype: torch.dtype, device: torch.device | None
) -> None:
    first = group[0]  # at the lowest address
    if len(group) == 1:
        view = View.of(first).packed(dtype)
        storage = tiles.new_weight(runtime, view, device)
        become_paged(first, storage.fill(view, first), view)
        return
    if any(tensor.dtype != first.dtype for tensor in group):
        raise _native.Error(
            "Parameters of different types share memory, which cannot be paged. "
            "Give one of them its own copy (tensor.data = tensor.data.clone())."
        )
    views = [
        View(dtype, t.shape, t.stride(), (t.data_ptr() - first.data_ptr()) // first.itemsize)
        for t in group
    ]
    count = max(view.byte_range[1] for view in views) // dtype.itemsize
    storage = tiles.new_weight(runtime, View.flat(dtype, count), device)
    storage.fill(storage.whole, first.detach().as_strided((storage.count,), (1,)))
    for tensor, view in zip(group, views, strict=True):
        become_paged(tensor, storage, view)
