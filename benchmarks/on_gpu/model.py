"""A case's model and batches, with the same values in every system."""

import contextlib
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.initialization import no_init_weights

from on_gpu.cases import Case

_WEIGHT_DEVIATION = 0.02


def build(case: Case, within: AbstractContextManager[Any] | None = None) -> torch.nn.Module:
    """In bf16 on the GPU. The Llama is constructed `within` a system's own block, if it has one."""
    llama = case.llama
    config = LlamaConfig(
        hidden_size=llama.width,
        intermediate_size=llama.mlp_width,
        num_hidden_layers=llama.layers,
        num_attention_heads=llama.heads,
        num_key_value_heads=llama.key_value_heads,
        vocab_size=llama.vocabulary,
        tie_word_embeddings=llama.tied,
        max_position_embeddings=case.length,
        use_cache=False,
    )
    with torch.device("cuda"), within or contextlib.nullcontext(), no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
        model.tie_weights()  # which is skipped with the initialisation
    if case.recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora_rank is not None:
        model = _with_adapters(model, case.lora_rank)
    _draw(model)
    if (count := sum(each.numel() for each in trained_parameters(model))) != case.trained:
        raise RuntimeError(f"The model trains {count} parameters, and not {case.trained}.")
    return model.train()


def trained_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def batches(case: Case) -> list[torch.Tensor]:
    """Every step has these, so that the loss falls quickly and a wrong update shows."""
    shape = (case.micro_batches, case.sequences, case.length)
    tokens = torch.randint(case.llama.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    return list(tokens.to("cuda"))


def _with_adapters(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    import peft  # the other cases run without it

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    # FSDP2 and DeepSpeed compute with adapters in bf16 whatever PEFT does, so all systems do.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


@torch.no_grad()
def _draw(model: torch.nn.Module) -> None:
    torch.cuda.manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.empty(parameter.shape, dtype=torch.bfloat16, device="cuda")
        if parameter.dim() == 1:
            values.fill_(1)
        elif "lora_B" in name:
            values.zero_()
        elif "lora_A" in name:
            bound = 1 / math.sqrt(parameter.shape[1])  # as PEFT draws them
            values.uniform_(-bound, bound)
        else:
            values.normal_(0, _WEIGHT_DEVIATION)
        parameter.copy_(values)
