"""Cuts models into *units*: the weights that all micro-batches use before the next are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch

from overspill.core.paging import PagedTensor, Storage, storage_of, tiling
from overspill.core.paging.accumulation import CARRIED_DTYPES

Weights = list[torch.Tensor]


def cut(
    models: Iterable[torch.nn.Module], loose: Iterable[torch.Tensor], window_bytes: int
) -> list[Weights]:
    """The largest modules that fit half of the window, in the order of registration. The other
    half is for the next unit's weights and the last unit's gradients."""
    units: list[Weights] = []
    taken: set[int] = set()

    def add(weights: Iterable[torch.Tensor], *, must: bool = False) -> bool:
        new = [weight for weight in weights if id(weight) not in taken]
        if not (must or _room_bytes(new) <= window_bytes // 2):
            return False
        taken.update(map(id, new))
        units.extend([new] if new else [])
        return True

    def split(module: torch.nn.Module) -> None:
        if add(module.parameters()):
            return
        if not add(own := list(module.parameters(recurse=False))):
            large = [weight for weight in own if weight.dim() > 1]
            add([*large[:1], *(weight for weight in own if weight.dim() <= 1)], must=True)
            for weight in large[1:]:
                add([weight], must=True)
        for child in module.children():
            split(child)

    for model in models:
        split(model)
    for weight in loose:
        add([weight], must=True)
    return units


def by_tiles(weights: Weights, window_bytes: int) -> Iterator[list[Storage]]:
    """The storages of a unit, or of several if its tiles do not fit half of the window."""
    paged = [each for each in weights if isinstance(each, PagedTensor)]
    tiled = [each for each in paged if storage_of(each).is_tiled]
    group = [storage_of(each) for each in paged]
    room_bytes, is_first = window_bytes // 2, True
    for weight in tiled:
        for holder in storage_of(weight).holders():
            size_bytes = holder.size_bytes * (1 + gradient_bytes(weight) / weight.nbytes)
            if size_bytes > room_bytes and not is_first:
                yield group
                group, room_bytes = [], window_bytes // 2
            group.append(holder)
            room_bytes, is_first = room_bytes - int(size_bytes), False
    yield group


def _whole_bytes(weight: torch.Tensor) -> int | None:
    """As it is stored. None for a large weight, whose tiles pass one by one."""
    size_bytes = _stored_bytes(weight)
    return size_bytes if size_bytes <= tiling.LARGE_BYTES else None


def wished_window_bytes(
    models: Iterable[torch.nn.Module], size_of: Callable[[torch.Tensor], int | None] = _whole_bytes
) -> int:
    """A window in which no layer is cut up, and the largest weight fits beside its gradient. Inside
    a layer, each waiting micro-batch would hold temporaries that cannot be spilled."""

    def rooms(module: torch.nn.Module) -> list[int]:
        return [size + gradient_bytes(x) for x in module.parameters() if (size := size_of(x))]

    sizes = [0]
    for model in models:
        sizes += [2 * sum(rooms(layer)) for layer in _layers(model)]
        sizes += [room * 9 // 8 for room in rooms(model)]
    return max(sizes)


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The items of the outermost lists."""
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        yield from module.children()
    else:
        for child in module.children():
            yield from _layers(child)


def gradient_bytes(weight: torch.Tensor) -> int:
    """With the carry that keeps a 16-bit sum exact."""
    if not weight.requires_grad:
        return 0
    dtype = weight.grad_dtype or weight.dtype
    return weight.numel() * dtype.itemsize * (2 if dtype in CARRIED_DTYPES else 1)


def _room_bytes(weights: Iterable[torch.Tensor]) -> int:
    return sum(_stored_bytes(weight) + gradient_bytes(weight) for weight in weights)


def _stored_bytes(weight: torch.Tensor) -> int:
    if isinstance(weight, PagedTensor) and storage_of(weight).is_tiled:
        return sum(each.size_bytes for each in storage_of(weight).holders())
    return weight.nbytes
