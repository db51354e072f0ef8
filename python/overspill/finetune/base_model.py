"""All that can be known of the model to be tuned before its weights are fetched."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from overspill import ConfigError
from overspill.finetune import lora
from overspill.finetune.options import Shape
from overspill.messages import first_line

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")


@dataclass(frozen=True)
class BaseModel:
    name: str
    config: Any
    auto_class: Any
    tokenizer: Any

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @property
    def longest_sequence(self) -> int | None:
        return longest_sequence(self.config)

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with shapes and no weights."""
        with torch.device("meta"):
            return self.auto_class.from_config(copy.deepcopy(self.config), dtype=dtype)


def find_model(name: str) -> BaseModel:
    """Raises ConfigError if there is no such model, or if it does not generate text."""
    config = _load(AutoConfig, name, "model")
    auto_class = _auto_class(name, config)
    tokenizer = _load(AutoTokenizer, name, "tokenizer of")
    # Given no tokenizer files, transformers makes up a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"{name} has no tokenizer. Save the model's tokenizer in its folder.")
    return BaseModel(name, config, auto_class, tokenizer)


def adapted(model: Any, options: Shape) -> Any:
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(
                f"{type(model).__name__} cannot recompute its activations. Leave out "
                "--gradient-checkpointing."
            )
        # Newer releases of transformers have renamed it.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    # GPT-2 names no loss, and transformers would warn each user that it chose this one.
    if model.loss_type is None and not model.config.is_encoder_decoder:
        model.loss_type = "ForCausalLM"
    return lora.add_adapters(model, options.lora) if options.lora else model


def longest_sequence(config: Any) -> int | None:
    """None for a model with no limit, such as a recurrent one."""
    keys = (*_LENGTH_KEYS, "max_encoder_position_embeddings", "max_decoder_position_embeddings")
    limits = [getattr(config.get_text_config(), key, None) for key in keys]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _load(auto_class: Any, name: str, what: str) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, the JSON readers and the tokenizers each have their own.
        if os.path.isdir(name):
            cure = "Give a folder that save_pretrained wrote, with the model and its tokenizer."
        else:
            cure = "Check the name and the network; a gated model needs `hf auth login` first."
        raise ConfigError(f"Cannot load the {what} {name}: {first_line(error)}. {cure}") from error


def _auto_class(name: str, config: Any) -> Any:
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"{name} is quantized. Fine-tune the model that it was made from.")
    if config.is_encoder_decoder:
        auto_class = AutoModelForSeq2SeqLM
        generates = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        auto_class = AutoModelForCausalLM
        generates = _is_causal(config)
    architecture = (config.architectures or [config.model_type])[0]
    if not generates or architecture.endswith(_OTHER_HEADS):
        raise ConfigError(
            f"{name} ({architecture}) does not generate text from text. Choose a causal or "
            "encoder-decoder language model, or train this one with overspill.initialize."
        )
    return auto_class


def _is_causal(config: Any) -> bool:
    """Some models have a causal class in which they would see the very tokens that they predict."""
    kind = type(config)
    encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = encoder and not getattr(config, "is_decoder", False)
    # These expect labels that are shifted already.
    unshifted = (
        kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or config.model_type == "xlnet"
    )
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not sees_ahead and not unshifted
