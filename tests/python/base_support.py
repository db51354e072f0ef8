"""Small models that have tiles, or the formats that large ones are published in."""

import contextlib
import json
from unittest import mock

import safetensors.torch
import support
import torch
import transformers

from overspill.core.paging import PagedTensor, storage_of, tiling

TOKENS = {"vocab_size": support.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}


@contextlib.contextmanager
def small_tiles(large_bytes=12 << 10, tile_bytes=8 << 10):
    sizes = dict.fromkeys(("HOST_TILE_BYTES", "GPU_TILE_BYTES"), tile_bytes)
    with mock.patch.multiple(tiling, LARGE_BYTES=large_bytes, **sizes):
        yield


def tiled_names(model):
    paged = ((name, p) for name, p in model.named_parameters() if isinstance(p, PagedTensor))
    return [name for name, each in paged if storage_of(each).is_tiled]


def config(folder, memory="8MiB", **settings):
    return {"overspill": {"memory": memory, "paths": [str(folder)], **settings}}


def gradients(model):
    return {
        n: p.grad.detach().clone().cpu() for n, p in model.named_parameters() if p.requires_grad
    }


def deepseek(**options):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "n_routed_experts": 8,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    }
    return transformers.DeepseekV3ForCausalLM(
        transformers.DeepseekV3Config(**TOKENS, **{**sizes, **options})
    )


def gpt_oss():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return transformers.GptOssForCausalLM(
        transformers.GptOssConfig(**TOKENS, **sizes, **heads, **experts, use_cache=False)
    )


def rewrite(folder, change, settings):
    """Replaces each saved tensor by those that `change(name, tensor)` gives."""
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    changed = {k: v for name, each in tensors.items() for k, v in change(name, each).items()}
    safetensors.torch.save_file(changed, file, {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**fields, "quantization_config": settings}))


def fp8_of(weight, block):
    """The codes, the scales, and the values that they stand for."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % block, 0, -rows % block))
    scales = padded.unflatten(1, (-1, block)).unflatten(0, (-1, block)).abs().amax((1, 3)) / 448
    wide = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
    codes = (weight / wide).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * wide


def save_fp8(model, folder, block=16, decoded=False):
    def change(name, tensor):
        if "proj" not in name or tensor.dim() != 2:
            return {name: tensor}
        codes, scales, values = fp8_of(tensor, block)
        return {name: values} if decoded else {name: codes, f"{name}_scale_inv": scales}

    model.save_pretrained(folder)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    rewrite(folder, change, None if decoded else {**settings, "weight_block_size": [block] * 2})
    return folder


def save_mxfp4(model, folder):
    generator = torch.Generator().manual_seed(0)

    def change(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        options = {"generator": generator, "dtype": torch.uint8}
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), **options),
            f"{name}_scales": torch.randint(119, 123, shape, **options),
        }

    model.save_pretrained(folder)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    rewrite(folder, change, {"quant_method": "mxfp4", "modules_to_not_convert": spared})
    return folder


def bnb_config(kind, dtype=torch.float32):
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind.removesuffix(" twice"),
        bnb_4bit_use_double_quant=kind.endswith("twice"),
        bnb_4bit_compute_dtype=dtype,
    )


def with_adapters(model, **options):
    """With the same values, whatever the type and the device of the base."""
    import peft

    settings = {"r": 4, "target_modules": "all-linear", **options}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(3)
    for each in (each for each in adapted.parameters() if each.requires_grad):
        each.detach().copy_(torch.randn(each.shape, generator=generator) / 16)
    return adapted.train()


EXPERTS = {
    "target_modules": ["o_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
