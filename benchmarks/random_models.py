"""Writes models of any size with random weights, in the layouts that they are published in."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from distilgpt2 import MODEL

from overspill import _native
from overspill.core.checkpoint.tensors import produced

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
# The class's defaults are the published model's sizes.
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "quantization_config": _FP8}
_POOL, _SPREAD, _FP8_SPREAD = 1 << 24, 0.02, 64


def save_config(fields: dict[str, Any], folder: Path) -> Any:
    """Returns the model with shapes and no weights."""
    config = transformers.AutoConfig.for_model(**fields, dtype="bfloat16")
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    return skeleton


def save(fields: dict[str, Any], folder: Path) -> int:
    """In bf16, or FP8 if the config says so. Returns the size of the weights' files."""
    skeleton = save_config(fields, folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    normal = torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0))
    pools = {
        "values": (normal * _SPREAD).bfloat16(),
        "codes": (normal * _FP8_SPREAD).to(torch.float8_e4m3fn),
        "scales": torch.full((2 * _POOL,), _SPREAD / _FP8_SPREAD),
        "ones": torch.ones(2 * _POOL, dtype=torch.bfloat16),
    }

    def entry(number: int, name: str, kind: str, shape: tuple[int, ...]) -> _native.Entry:
        def read(begin: int, end: int) -> torch.Tensor:
            first = hash((number, begin)) % _POOL
            return pools[kind][first : first + end - begin]

        return produced(name, pools[kind].dtype, shape, read)

    files: dict[str, list[_native.Entry]] = {}
    index = {}
    for number, (name, kind, shape) in enumerate(
        _tensors(skeleton, "quantization_config" in fields)
    ):
        part = name.split(".")[2] if name.startswith("model.layers.") else "outer"
        index[name] = f"model-{part}.safetensors"
        files.setdefault(index[name], []).append(entry(number, name, kind, shape))
    for file, entries in files.items():
        _native.write_safetensors(folder / file, entries)
    text = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(text)
    return sum((folder / file).stat().st_size for file in files)


def _tensors(skeleton: Any, in_fp8: bool) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each name, what it holds, and its shape. Files have a tensor for each matrix of an expert."""
    for name, tensor in skeleton.state_dict().items():
        matrices = {name: tuple(tensor.shape)}
        if tensor.dim() == 3:
            stem, _, last = name.rpartition(".")
            parts = ("gate", "up") if last == "gate_up_proj" else ("down",)
            shape = (tensor.shape[1] // len(parts), tensor.shape[2])
            matrices = {
                f"{stem}.{i}.{x}_proj.weight": shape for i in range(len(tensor)) for x in parts
            }
        for own, sizes in matrices.items():
            if in_fp8 and "_proj" in own:
                yield own, "codes", sizes
                yield f"{own}_scale_inv", "scales", tuple(math.ceil(x / 128) for x in sizes)
            else:
                yield own, "ones" if "norm" in own else "values", sizes
