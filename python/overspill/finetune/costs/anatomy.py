"""What a step does with a model's weights, read from its modules."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from overspill import _native
from overspill.core.model.placement import StateKind
from overspill.core.paging.storage import native_type
from overspill.finetune.model import towers
from overspill.finetune.model.packing import Stored

_ROUTING_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


class Product(NamedTuple):
    """A matrix product of the activations with one weight."""

    inputs: int
    outputs: int
    trained: bool
    recomputed: bool
    dtype: torch.dtype
    token_share: float = 1  # the share of tokens that reach the weight; below 1 for an expert


@dataclass
class Anatomy:
    weights: list[_native.PlannedWeight] = field(default_factory=list)
    uses: list[_native.PlannedUse] = field(default_factory=list)
    products: Counter[Product] = field(default_factory=Counter)
    attentions: int = 0
    heads: int = 1
    head_width: int = 64
    vocabulary: int = 0
    layers: int = 1
    width: int = 0
    recomputes: bool = False

    def attention_flops(self, length: int) -> float:
        """Attention's FLOPs for one token of a forward pass. A causal mask spares half."""
        return 2 * self.attentions * self.heads * self.head_width * length

    def values_per_token(self) -> float:
        """The inputs and outputs of the products, which is about what autograd keeps."""
        return sum(
            count * product.token_share * (product.inputs + product.outputs)
            for product, count in self.products.items()
        )


def layer_config(model: Any) -> Any:
    """The text model's config. Where layers differ, as Gemma 4's do, the first stands for all."""
    text = model.config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def running_modules(model: Any) -> list[Any]:
    """The modules that text reaches. Vision and audio towers are stored, and never used."""
    names = towers.tensor_names(model)
    idle = {id(each) for name, each in model.named_parameters() if name in names}
    return [m for m in model.modules() if not idle or set(map(id, m.parameters())) - idle]


def dissect(
    model: Any,
    gradient_dtype: torch.dtype | None,
    recomputes: bool,
    kinds: dict[int, StateKind],
    stored: dict[int, Stored],
) -> Anatomy:
    text, modules = layer_config(model).get_text_config(), running_modules(model)
    anatomy = Anatomy(recomputes=recomputes, width=_number(text, "hidden_size"))
    anatomy.vocabulary = _number(text, "vocab_size")
    anatomy.heads = _number(text, "num_attention_heads") or 1
    anatomy.head_width = _number(text, "head_dim", "d_kv") or max(1, anatomy.width // anatomy.heads)

    indices: dict[int, range] = {}
    for _, parameter in sorted(model.named_parameters(), key=_loading_order):
        counts, dtype, is_in_place = stored[id(parameter)]
        first = len(anatomy.weights)
        gradient = native_type(gradient_dtype or dtype) if parameter.requires_grad else None
        anatomy.weights += [
            _native.PlannedWeight(
                count, native_type(dtype), gradient, *kinds[id(parameter)], is_in_place
            )
            for count in filter(None, counts)
        ]
        indices[id(parameter)] = range(first, len(anatomy.weights))

    layers = [each for each in modules if isinstance(each, GradientCheckpointingLayer)]
    anatomy.layers = max(1, len(layers))
    layer_of = {module: i for i, layer in enumerate(layers) for module in layer.modules()}
    for module in modules:
        anatomy.attentions += _is_attention(module) and not any(
            map(_is_attention, module.children())
        )
        layer = layer_of.get(module) if recomputes else None
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.numel() == 0:
                continue
            kind = _kind_of(module, name)
            if kind == _native.UseKind.FACTOR and parameter.dim() > 1:
                _count_products(anatomy, module, parameter, layer is not None, text)
            tiles = indices[id(parameter)]
            share = 1 / len(tiles) if kind == _native.UseKind.LOOKUP else 1.0
            if _holds_experts(module, parameter) and len(tiles) >= len(parameter):
                share = _expert_share(parameter, text)
            anatomy.uses += [_native.PlannedUse(index, kind, layer, share) for index in tiles]
    return anatomy


def _number(config: Any, *keys: str) -> int:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def _loading_order(named: tuple[str, torch.Tensor]) -> tuple[bool, str]:
    """transformers loads by name, and adapters come afterwards. Early weights get the RAM."""
    return "lora_" in named[0], re.sub(r"\d+", lambda digits: digits[0].zfill(8), named[0])


def _is_attention(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def _kind_of(module: torch.nn.Module, name: str) -> _native.UseKind:
    if isinstance(module, torch.nn.Embedding):
        return _native.UseKind.LOOKUP
    is_term = name.endswith("bias") and not isinstance(module, torch.nn.LayerNorm)
    return _native.UseKind.TERM if is_term else _native.UseKind.FACTOR


def _holds_experts(module: torch.nn.Module, weight: torch.Tensor) -> bool:
    return weight.dim() == 3 and "Experts" in type(module).__name__


def _expert_share(weight: torch.Tensor, config: Any) -> float:
    return min(1.0, (_number(config, *_ROUTING_KEYS) or 1) / len(weight))


def _count_products(
    anatomy: Anatomy, module: torch.nn.Module, weight: torch.Tensor, recomputed: bool, config: Any
) -> None:
    count, share = 1, 1.0
    outputs, inputs = weight.shape[0], weight.numel() // weight.shape[0]
    if isinstance(module, Conv1D):
        outputs, inputs = inputs, outputs
    elif _holds_experts(module, weight):
        (count, outputs, inputs), share = weight.shape, _expert_share(weight, config)
    product = Product(inputs, outputs, weight.requires_grad, recomputed, weight.dtype, share)
    anatomy.products[product] += count
