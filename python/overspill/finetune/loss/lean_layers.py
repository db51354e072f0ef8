"""Forms of two layers that keep less for the backward pass, and give the same numbers."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import activations

from overspill.core import torch_internals

# Each spells GELU's tanh form out in operators, which keep four tensors where PyTorch's keeps one.
_SPELLED_OUT_GELUS = (
    activations.AccurateGELUActivation,
    activations.FastGELUActivation,
    activations.NewGELUActivation,
)
_SCORES_AT_ONCE = 1 << 19


@contextmanager
def lean_layers(model: torch.nn.Module) -> Iterator[None]:
    """The block must span both passes, since gradient checkpointing runs the layers again."""
    # Whole modules are replaced: transformers resets a module's `forward` at each change of mode.
    gelus = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) in _SPELLED_OUT_GELUS
    ]
    stock = functional.scaled_dot_product_attention
    try:
        for parent, name, child in gelus:
            setattr(parent, name, torch.nn.GELU("tanh").train(child.training))
        functional.scaled_dot_product_attention = functools.partial(_attention, stock)
        yield
    finally:
        functional.scaled_dot_product_attention = stock
        for parent, name, child in gelus:
            setattr(parent, name, child.train(parent.training))


def _attention(
    stock: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With dropout, PyTorch's attention on a CPU keeps 12 bytes for each score. This one draws the
    same mask, keeps only that byte, and makes the scores again in the backward pass."""
    shape = (*query.shape[:-1], key.shape[-2])
    if not (
        query.is_cpu
        and 0 < dropout_p < 1
        and 0 not in shape
        and query.dim() == key.dim() == 4
        and key.shape[:2] == value.shape[:2] == (shape[0], key.shape[1] if enable_gqa else shape[1])
        and (attn_mask is None or not is_causal)
    ):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return stock(query, key, value, attn_mask, dropout_p, is_causal, **options)

    is_autocast = torch.is_autocast_enabled("cpu") and query.dtype is not torch.float64
    dtype = torch.get_autocast_dtype("cpu") if is_autocast else query.dtype
    if (group := shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    kept = torch.empty(shape, dtype=torch.bool, device="cpu").bernoulli_(1 - dropout_p)
    heads = max(1, _SCORES_AT_ONCE * shape[1] // kept.numel())
    parts: list[Any] = [each.to(dtype).split(heads, 1) for each in (query, key, value)]
    parts.append(kept.split(heads, 1))
    if attn_mask is not None and attn_mask.dim() > 2 and attn_mask.shape[-3] > 1:
        parts.append(attn_mask.split(heads, -3))
    else:
        parts.append([attn_mask] * len(parts[0]))
    settings = (query.shape[-1] ** -0.5 if scale is None else scale, dropout_p, is_causal)
    with torch.autocast("cpu", enabled=False):
        results = [
            checkpoint(_attend, *part, *settings, use_reentrant=False, preserve_rng_state=False)
            for part in zip(*parts, strict=True)
        ]
    return torch.cat(results, 1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kept: Tensor,
    mask: Tensor | None,
    scale: float,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(wide) * scale) @ key.to(wide).mT
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    elif mask is not None:
        scores += torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
    # Only a mask can hide every key from a query, whose result is then 0.
    weights = scores.softmax(-1) if mask is None else torch_internals.safe_softmax(scores, -1)
    dropped = weights * kept.view(torch.uint8)  # which converts faster than bool
    return (dropped @ value.to(wide) / (1 - dropout)).to(query.dtype)
