"""Training arguments that take `deepspeed=` and do not start DeepSpeed."""

from __future__ import annotations

import datetime
import json
import os
import warnings
from collections.abc import Callable
from typing import Any

import transformers

from overspill.base.attributes import replaced
from overspill.config import Config, load_config
from overspill.hf import filling, loaders, settings


def post_init(arguments: Any, stock_post_init: Callable[[], None]) -> None:
    if isinstance(arguments.deepspeed, Config):  # loggers write the arguments out as JSON
        arguments.deepspeed = json.loads(arguments.deepspeed.to_json())
    elif isinstance(arguments.deepspeed, os.PathLike):
        arguments.deepspeed = os.fsdecode(arguments.deepspeed)
    plugin = settings.launchers_plugin()
    source = arguments.deepspeed or (plugin.deepspeed_config if plugin else None)
    config = load_config(source)
    # Otherwise transformers refuses bf16 on a CPU, and takes each CPU rank for the only one.
    arguments.use_cpu = arguments.use_cpu or settings.is_on_cpu(config)
    config = settings.on_cpu_if(arguments.use_cpu, config)
    settings.start_process_group(config, datetime.timedelta(seconds=arguments.ddp_timeout))
    with replaced(arguments, deepspeed=None):
        stock_post_init()
    if source is not None:
        arguments.overspill_config = config
        loaders.announce(arguments, filling.with_precision(config, arguments))


class TrainingArgumentsMixin:
    """Goes before TrainingArguments, or one of TRL's configs, among a class's bases."""

    # `deepspeed`, parsed once. Not a dataclass field, so no argument parser asks for it.
    overspill_config: Config | None = None
    has_overspill_trainer = False

    def __post_init__(self) -> None:
        post_init(self, super().__post_init__)  # type: ignore[misc]

    @property
    def deepspeed_plugin(self) -> None:
        """Every trainer reads this property, so it warns of a trainer that ignores the config."""
        if self.overspill_config is not None and not self.has_overspill_trainer:
            warnings.warn(
                "There is no DeepSpeed plugin, and only Overspill's trainers read `deepspeed=`: "
                "any other keeps the whole model in RAM. Import the trainer from overspill.hf, or "
                "add overspill.hf.TrainerMixin to its bases.",
                stacklevel=2,
            )

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, plugin: None) -> None:
        pass


class TrainingArguments(TrainingArgumentsMixin, transformers.TrainingArguments):
    pass


class Seq2SeqTrainingArguments(TrainingArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    pass
