"""`tensor.data = value`, which bypasses dispatch, and left alone would lose the value or crash."""

from __future__ import annotations

from typing import Any

import torch

from overspill import _native
from overspill.core import torch_internals
from overspill.core.paging import links
from overspill.core.paging.storage import Role, Storage
from overspill.core.paging.tensor import PagedTensor, become_paged, require_pageable, storage_of
from overspill.core.paging.tiles import new_weight
from overspill.core.paging.view import View
from overspill.core.store import Runtime


def taking_paged_values(descriptor: Any) -> property:
    """Wraps the descriptor of `Tensor.data`."""

    def set_data(tensor: torch.Tensor, value: Any) -> None:
        if isinstance(value, PagedTensor) or (
            isinstance(tensor, PagedTensor) and torch.is_tensor(value)
        ):
            _assign(tensor, value)
        else:
            descriptor.__set__(tensor, value)

    return property(descriptor.__get__, set_data)


@torch_internals.hidden_from_compiler
def _assign(tensor: Any, value: torch.Tensor) -> None:
    if isinstance(value, PagedTensor):
        if isinstance(tensor, torch.nn.Parameter):
            _store_as_weight(storage_of(value))
        become_paged(tensor, storage_of(value), View.of(value), has_its_values=False)
        return
    require_pageable(value, "The value assigned to `.data`")
    if not links.can_link(value):
        _copy_in(tensor, value)
    elif (found := links.find(value, storage_of(tensor))) is not None:
        tensor.rebind(*found)
    else:
        links.end_recent()
        _copy_in(tensor, value)
        links.link(storage_of(tensor), View.of(tensor), value.untyped_storage(), View.of(value))


def _store_as_weight(storage: Storage) -> None:
    """A weight is stored, and not a cast that is made at each use."""
    if storage.is_tiled and any(tile.origin for tile in storage.tiles):
        for each in (storage, *storage.tiles):
            each.role = Role.WEIGHT
    storage.for_reading()


def _copy_in(tensor: PagedTensor, value: torch.Tensor) -> None:
    """Gives the tensor a new storage, filled with the value."""
    old, view = storage_of(tensor), View.of(value).packed()
    if value.device != old.device:
        _prepare_move(old.runtime, value.device)
        if _has_bits_of(tensor, value):
            tensor.move_to(value.device)
            return
    if old.role is Role.GRADIENT:
        storage = old.new_gradient(view.dtype, view.numel).moved(value.device)
    else:
        storage = new_weight(old.runtime, view, value.device)
    tensor.rebind(storage.fill(view, value), view)


def _prepare_move(runtime: Runtime, target: torch.device) -> None:
    own = runtime.device.torch_device
    if target.type == "cpu":
        runtime.device.mark().synchronize()  # the value may come from a copy that did not block
    elif target != own:
        raise _native.Error(
            f"This model was paged for {own}, and cannot move to {target}. Choose with the "
            "config's `device`, and torch.cuda.set_device, before the model is paged."
        )


def _has_bits_of(tensor: PagedTensor, value: torch.Tensor) -> bool:
    """Whether the value is a copy of the tensor, such as `Module.to` assigns to a parameter."""
    view, storage = View.of(tensor), storage_of(tensor)
    if not (
        storage.is_filled_by(view) and value.dtype == view.dtype and view.same_order(View.of(value))
    ):
        return False
    pair = (tensor.to_plain(), value.detach().resolve_conj().resolve_neg())
    flat = (each.as_strided((view.numel,), (1,)).view(torch.uint8).cpu() for each in pair)
    return torch.equal(*flat)
