"""How a base model's frozen weights will be stored, worked out from its config alone."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from overspill._native import ConfigError
from overspill.core.model import quantizers
from overspill.core.paging import tiling
from overspill.finetune.options import Shape

_ATTRIBUTE = "overspill_packing"
_NF4_BLOCK, _MXFP4_BLOCK, _FP8_BLOCK = 64, 32, (128, 128)


class Stored(NamedTuple):
    """One weight in the store."""

    counts: list[int]  # of its tiles
    dtype: torch.dtype  # uint8 if it is packed
    is_in_place: bool

    @property
    def size_bytes(self) -> int:
        return sum(self.counts) * self.dtype.itemsize


@dataclass(frozen=True)
class Packing:
    saved_dtype: object = None  # None if it is not known, and then nothing is read in place
    settings: dict[str, Any] | None = None  # the `quantization_config`
    is_packed_at_load: bool = False

    @staticmethod
    def find(model_config: Any, options: Shape, dtype: torch.dtype) -> "Packing":
        """Raises ConfigError for flags that do not suit the model."""
        saved = quantizers.settings_of(model_config)
        if saved and options.quantize:
            raise ConfigError(f"{options.model} is quantized already. Leave out --quantize.")
        settings = saved or (nf4_settings(dtype) if options.quantize else None)
        quantizers.require_readable(quantizers.method_of(settings))
        if settings and not options.lora:
            raise ConfigError(
                "Quantized weights cannot be trained. Add --lora RANK, to train adapters beside "
                "them, or use the model that is not quantized."
            )
        return Packing(model_config.dtype, settings, bool(options.quantize))

    @staticmethod
    def of(model: Any) -> "Packing":
        return getattr(model, _ATTRIBUTE, Packing())

    def mark(self, model: Any) -> Any:
        setattr(model, _ATTRIBUTE, self)
        return model

    def stored(self, model: Any, on_gpu: bool) -> dict[int, Stored]:
        """By each parameter's id."""
        found: dict[int, Stored] = {}
        head = model.get_output_embeddings() if self.settings else None
        for name, module in model.named_modules():
            for key, weight in module.named_parameters(recurse=False):
                if module is not head and self._packs(name, module, key, weight):
                    counts = self._packed_counts(weight, on_gpu)
                    found[id(weight)] = Stored(counts, torch.uint8, not self.is_packed_at_load)
                else:
                    counts = tiling.tile_counts(weight.shape, weight.itemsize, on_gpu)
                    is_in_place = not weight.requires_grad and weight.dtype == self.saved_dtype
                    found[id(weight)] = Stored(counts, weight.dtype, is_in_place)
        return found

    def _packs(self, name: str, module: Any, key: str, weight: torch.Tensor) -> bool:
        if self.settings is None or weight.requires_grad:
            return False
        spared = self.settings.get("modules_to_not_convert") or self.settings.get(
            "llm_int8_skip_modules"
        )
        own_name = name.removeprefix("base_model.model.").replace(".base_layer", "")
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and key == "weight"
        is_experts = weight.dim() == 3 and "expert" in name
        by_method = {"fp8": is_linear or is_experts, "mxfp4": is_experts}
        is_packed = by_method.get(quantizers.method_of(self.settings) or "", is_linear)
        return is_packed and should_convert_module(own_name, spared)

    def _packed_counts(self, weight: torch.Tensor, on_gpu: bool) -> list[int]:
        settings, count = self.settings or {}, weight.numel()
        method, matrices = quantizers.method_of(settings), math.prod(weight.shape[:-2])
        if method == "mxfp4":
            return [count // matrices // 2 + count // matrices // _MXFP4_BLOCK] * matrices
        if method == "fp8":
            parts = math.ceil(weight.nbytes / matrices / tiling.tile_bytes(on_gpu)) * matrices
            block = math.prod(settings.get("weight_block_size") or _FP8_BLOCK)
            return [math.ceil(count / parts * (1 + 4 / block))] * parts
        if not settings.get("load_in_4bit"):
            return tiling.tile_counts(weight.shape, 1, on_gpu)
        scale_bytes = 1 if settings.get("bnb_4bit_use_double_quant") else 4
        return [math.ceil(count / 2), math.ceil(count / _NF4_BLOCK) * scale_bytes]


def nf4_settings(dtype: torch.dtype) -> dict[str, Any]:
    """QLoRA's, as the arguments of a BitsAndBytesConfig."""
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": dtype,
    }
