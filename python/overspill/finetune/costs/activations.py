"""The memory that a micro-batch takes outside the budget.

The factors come from counting the tensors that autograd saves in transformers' models.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from overspill.finetune.costs.anatomy import Anatomy, layer_config, running_modules
from overspill.finetune.loss.token_loss import working_bytes

# Saved values for each input and output of a product. A frozen product saves no input.
_USUAL_SHARE, _LEAST_SHARE, _LEAST_FROZEN_SHARE = 1.05, 0.6, 0.3
_DROPOUT_KEYS = ("attention_dropout", "attn_pdrop", "dropout_rate")


@dataclass(frozen=True)
class Activations:
    kept_bytes: int  # from the forward pass to the backward pass, in memory or on disk
    passing_bytes: int  # the current layer's gradients and temporaries, or those of the loss
    least_kept_bytes: int  # a lower bound, whatever the model's code does
    remade_bytes: int  # of the kept, what an interleaved step computes again and does not spill

    def in_memory(self, *, on_disk: bool) -> int:
        return self.passing_bytes + (0 if on_disk else self.kept_bytes)


class ActivationEstimator:
    """Counts what autograd saves: operands of matrix products, attention scores and norms."""

    def __init__(self, model: Any, anatomy: Anatomy, dtype: torch.dtype, *, on_gpu: bool) -> None:
        self._anatomy, self._dtype, self._on_gpu = anatomy, dtype, on_gpu
        text = layer_config(model)
        drops = any(getattr(text, key, 0) for key in _DROPOUT_KEYS)
        is_eager = text._attn_implementation == "eager"
        keeps_mask = drops and not on_gpu  # in `lean_layers`: the CPU's kernel has no dropout
        keeps_bias = hasattr(text, "relative_attention_num_buckets")  # T5 adds it to each mask
        # The bytes for each attention score. A fused kernel keeps none.
        self._score_bytes = (12 if drops else 8) if is_eager else keeps_mask + 4 * keeps_bias
        # RMS norms are written in steps, in fp32.
        norms = [each for each in running_modules(model) if type(each).__name__.endswith("RMSNorm")]
        self._norm_widths = [each.numel() for norm in norms for each in norm.parameters()]
        self._has_adapters, self._least_share = hasattr(model, "peft_config"), _least_share(model)
        # For each input of an MLP's last product: itself, and in a gated MLP the SiLU's result.
        name, is_trained = getattr(text, "hidden_act", None), not self._has_adapters
        self._remade_values = {"silu": 1 + is_trained, "gelu": int(is_trained)}.get(str(name), 0)
        self._stacks = 2 if model.config.is_encoder_decoder else 1  # they share a batch's tokens

    def activations(self, tokens: int, length: int) -> Activations:
        """The activations of a micro-batch that has `tokens` in rows of `length`."""
        anatomy, dtype = self._anatomy, self._dtype
        operands = adapter_copies = remade = 0.0
        for product, count in anatomy.products.items():
            rows = count * product.token_share
            if self._has_adapters and product.trained:
                # An fp32 adapter saves its own copy of a 16-bit input.
                adapter_copies += rows * product.inputs * 4 * (product.dtype != dtype)
            elif not (count == 1 and product.outputs >= anatomy.vocabulary > 0):  # not the head
                operands += rows * (product.inputs + product.outputs) * dtype.itemsize
                if product.inputs > product.outputs == anatomy.width:
                    remade += rows * product.inputs * dtype.itemsize * self._remade_values
        scores = self._score_bytes * anatomy.attentions * anatomy.heads * length
        # A norm as wide as a head is applied to each head.
        normed = sum(
            n * (anatomy.heads if n == anatomy.head_width else 1) for n in self._norm_widths
        )
        usual = _USUAL_SHARE * operands + adapter_copies + scores + normed * (4 + dtype.itemsize)
        remade += 4 * normed * (dtype is torch.float32 and not self._has_adapters)
        # One of two stacks may have nearly all the tokens, and be the smaller one.
        least = self._least_share * operands / self._stacks**2

        kept = usual / self._stacks
        layer = kept / anatomy.layers
        if anatomy.recomputes:
            inputs = anatomy.layers * anatomy.width * dtype.itemsize / self._stacks
            kept, layer = inputs, 2 * layer
            least = min(least, inputs / self._stacks)
        return Activations(
            kept_bytes=int(tokens * kept),
            passing_bytes=max(
                int(tokens * layer), working_bytes(tokens, anatomy.vocabulary, self._on_gpu)
            ),
            least_kept_bytes=int(tokens * least),
            remade_bytes=0
            if self._on_gpu or anatomy.recomputes
            else int(tokens * remade / self._stacks),
        )


def _least_share(model: Any) -> float:
    """The share of the products' operands that autograd saves for certain."""
    linear = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    if any(".experts." in name and "lora_" not in name for name in linear):
        return 0  # the anatomy counts each such expert as if it saw every token
    if not hasattr(model, "peft_config"):
        return _LEAST_SHARE
    # Layers before the first adapted one save nothing, and that one may save little.
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    trains = [any(each.requires_grad for each in layer.parameters()) for layer in layers]
    later = len(layers) - 1 - trains.index(True) if any(trains) else 0
    return _LEAST_FROZEN_SHARE * later / max(1, len(layers))
