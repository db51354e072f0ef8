"""All that can be known of the model to be tuned before its weights are fetched."""

import copy
import difflib
import functools
import glob
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)

from overspill._native import ConfigError
from overspill.base.messages import first_line
from overspill.base.text import decode
from overspill.finetune.model import lora, towers
from overspill.finetune.model.base_files import BaseFiles
from overspill.finetune.options import DEFAULT_SEQ_LEN, Shape

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len"),
    *("max_encoder_position_embeddings", "max_decoder_position_embeddings"),
)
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

    @functools.cached_property
    def files(self) -> BaseFiles:
        vocabulary_files = set(self.tokenizer.vocab_files_names.values())
        return BaseFiles(self.name, self.config, self.skeleton(torch.float32), vocabulary_files)

    @functools.cached_property
    def generation_config(self) -> Any:
        """The generation settings that transformers would load with the model."""
        if "generation_config.json" in self.files.small:
            return _load(GenerationConfig, self.name, "generation_config.json of")
        # Old models keep these settings in config.json, where only the file still has them.
        return GenerationConfig.from_pretrained(
            self.name, config_file_name="config.json", _from_model_config=True
        )

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with shapes and no weights."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return self.auto_class.from_config(copy.deepcopy(self.config), dtype=dtype)


def find_model(name: str, *, old_layout: bool = False) -> BaseModel:
    """Raises ConfigError if there is no such model, or if it does not generate text.

    `old_layout` is for resuming a checkpoint from before towers were told apart, which holds the
    parameters of whichever class AutoModelForCausalLM gives.
    """
    config = _load(AutoConfig, name, "model", trust_remote_code=False)
    auto_class = _auto_class(name, config, old_layout)
    tokenizer = _load(AutoTokenizer, name, "tokenizer of", trust_remote_code=False)
    # Given no tokenizer files, transformers makes up a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ConfigError(f"{name} has no tokenizer. Save the model's tokenizer in its folder.")
    base = BaseModel(name, config, auto_class, tokenizer)
    if not tokenizer.chat_template and towers.is_multimodal(config) and not old_layout:
        tokenizer.chat_template = _template_of_processor(base)
    return base


def adapted(model: Any, options: Shape, *, old_layout: bool = False) -> Any:
    """The model, ready to train. For `old_layout`, see `find_model`."""
    if not options.lora and (options.lora_alpha or options.lora_targets):
        flag = "--lora-alpha" if options.lora_alpha else "--lora-targets"
        raise ConfigError(f"{flag} has no effect without --lora. Add --lora RANK, or leave it out.")
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(
                f"{type(model).__name__} cannot recompute its activations. Leave out "
                "--gradient-checkpointing."
            )
        # Newer releases of transformers have renamed the method.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    # GPT-2 names no loss, and transformers would warn each user that it chose this one.
    if model.loss_type is None and not model.config.is_encoder_decoder:
        model.loss_type = "ForCausalLM"
    towers.expect_only_text(model)
    if options.lora:
        return lora.add_adapters(
            model, options.lora, options.lora_alpha, options.lora_targets, old_layout=old_layout
        )
    for name in () if old_layout else towers.tensor_names(model):
        model.get_parameter_or_buffer(name).requires_grad_(False)
    return model


def sequence_length(config: Any, asked: int | None, tell: Callable[[str], None]) -> int:
    """--seq-len or its default, within the model's limit. A recurrent model has no limit."""
    limits = (getattr(config.get_text_config(), key, None) for key in _LENGTH_KEYS)
    length = min([asked or DEFAULT_SEQ_LEN, *(n for n in limits if isinstance(n, int) and n > 0)])
    if asked and length < asked:
        tell(f"--seq-len is {length}, not {asked}: the model takes no more.")
    return length


def _load(auto_class: Any, name: str, what: str, **keywords: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, **keywords)
    except Exception as error:  # The hub, JSON and the tokenizers have no common error type.
        reason = first_line(error)
        if os.path.isdir(name):
            cure = "Give a folder that save_pretrained wrote, with the model and its tokenizer."
        else:
            cure = "Check the name and the network; a gated model needs `hf auth login` first."
            if auto_class is AutoConfig:  # which is loaded first: later, the model has been found
                reason = f"there is no such folder{_similar_folder(name)}, and on the hub: {reason}"
        raise ConfigError(f"Cannot load the {what} {name}: {reason}. {cure}") from error


def _similar_folder(name: str) -> str:
    configs = glob.glob(os.path.join(glob.escape(str(Path(name).parent)), "*", "config.json"))
    folders = {Path(each).parent.name: Path(each).parent for each in configs}
    close = difflib.get_close_matches(Path(name).name, folders, n=1)
    return f" (did you mean {str(folders[close[0]])!r}?)" if close else ""


def _template_of_processor(base: BaseModel) -> str | None:
    """Older multimodal models keep their template in a file that only the processor reads."""
    if (content := base.files.small.get("chat_template.json")) is None:
        return None
    try:
        return json.loads(decode(content, "chat_template.json"))["chat_template"]
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(
            f'The chat_template.json of {base.name} is not a JSON object with a "chat_template". '
            "Correct it, or delete it."
        ) from error


def _auto_class(name: str, config: Any, old_layout: bool) -> Any:
    if config.is_encoder_decoder:
        auto_class = AutoModelForSeq2SeqLM
        generates = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    elif (whole := towers.whole_class(config)) and not (old_layout and _is_causal(config)):
        auto_class, generates = whole, True
    else:
        auto_class = AutoModelForCausalLM
        generates = _is_causal(config)
    architecture = (config.architectures or [config.model_type])[0]
    if not (generates and towers.trains_on_text(config)) or architecture.endswith(_OTHER_HEADS):
        raise ConfigError(
            f"{name} ({architecture}) does not generate text from text. Choose a causal or "
            "encoder-decoder language model, or train this one with overspill.initialize."
        )
    return auto_class


def _is_causal(config: Any) -> bool:
    """Whether the model trains as a causal one. Some causal classes see the tokens they predict."""
    kind = type(config)
    encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = encoder and not getattr(config, "is_decoder", False)
    # These models expect labels that are shifted already.
    unshifted = (
        kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or config.model_type == "xlnet"
    )
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not sees_ahead and not unshifted
