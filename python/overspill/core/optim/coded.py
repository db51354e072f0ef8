"""Adam's moments as 8-bit codes in an optimizer's state, and the ways to and from fp32."""

from __future__ import annotations

import math
from typing import Any

import torch

from overspill import _native
from overspill.core.cache import codes
from overspill.core.optim.masters import PIECE_ELEMENTS
from overspill.core.paging import PagedTensor, View, storage_of

FORMATS = {"exp_avg": codes.FIRST, "exp_avg_sq": codes.SECOND}
KEYS = {name: f"{name}_codes" for name in FORMATS}  # in the state, in place of the names
NAMES = {key: name for name, key in KEYS.items()}


def suits(weight: PagedTensor) -> bool:
    """An embedding does not, as its rows get rare and uneven gradients."""
    storage = storage_of(weight)
    if storage.is_table or not storage.is_filled_by(View.of(weight)):
        return False
    if any(tile.count % codes.BLOCK_ELEMENTS for tile in storage.tiles[:-1]):
        return False
    is_real = weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return is_real and weight.numel() > codes.MOST_UNCODED_ELEMENTS and weight.is_contiguous()


def shape_for(weight: torch.Tensor) -> tuple[int, int]:
    return math.ceil(weight.numel() / codes.BLOCK_ELEMENTS), codes.BLOCK_BYTES


def new_codes(weight: PagedTensor, name: str) -> PagedTensor:
    view = View(torch.uint8, shape_for(weight), (codes.BLOCK_BYTES, 1))
    return PagedTensor.over(storage_of(weight).new_coded(FORMATS[name]), view)


def codes_from(weight: PagedTensor, name: str, state: dict[str, Any]) -> PagedTensor:
    """The state's own tensor if an update can take it, or else a new one with the same values."""
    old, plain = state.get(KEYS[name]), state.get(name)
    if plain is not None:
        _require_shape(weight, plain.shape, weight.shape)
        new = new_codes(weight, name)
        for begin, end, blocks in _pieces(weight, new):
            values = _read(plain.reshape(-1)[begin:end], weight).float()
            encoded = torch.empty(blocks.shape, dtype=torch.uint8, device=weight.device)
            codes.encode_into(values, encoded, FORMATS[name], step=0)
            blocks.copy_(encoded)
        return new
    if old is None:
        return new_codes(weight, name)
    require_fit(weight, old)
    storage = storage_of(old) if isinstance(old, PagedTensor) else None
    is_here = storage is not None and storage.runtime.engine is storage_of(weight).runtime.engine
    if storage and is_here and storage.format is FORMATS[name] and old.is_contiguous():
        sizes = [FORMATS[name].size_bytes(tile.count) for tile in storage_of(weight).tiles]
        if [tile.count for tile in storage.tiles] == sizes:
            return old
    new = new_codes(weight, name)
    new.copy_(old.to_plain() if storage else old)
    return new


def decode_into(moment: torch.Tensor, blocks: torch.Tensor, name: str) -> None:
    """`moment` has the weight's shape, in any layout."""
    require_fit(moment, blocks)
    target = moment if moment.is_contiguous() else moment.new_empty(moment.shape)
    for begin, end, part in _pieces(moment, blocks):
        target.view(-1)[begin:end] = codes.decoded(_read(part, moment), FORMATS[name], end - begin)
    if target is not moment:
        moment.copy_(target)


def require_fit(weight: torch.Tensor, blocks: torch.Tensor) -> None:
    _require_shape(weight, blocks.shape, shape_for(weight))


def _pieces(weight: torch.Tensor, blocks: torch.Tensor) -> list[tuple[int, int, torch.Tensor]]:
    flat, count = blocks.reshape(-1), weight.numel()
    spans = [(x, min(x + PIECE_ELEMENTS, count)) for x in range(0, count, PIECE_ELEMENTS)]
    size_of = codes.FIRST.size_bytes
    return [(begin, end, flat[size_of(begin) : size_of(end)]) for begin, end in spans]


def _read(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return (part.to_plain() if isinstance(part, PagedTensor) else part).to(like.device)


def _require_shape(weight: torch.Tensor, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if tuple(found) != tuple(wanted):
        raise _native.Error(
            f"A parameter has shape {tuple(weight.shape)}, but its optimizer state is of another. "
            "After resizing a parameter, make a new optimizer."
        )
