"""Lays the flags over the config file, and the defaults under it."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from overspill._native import ConfigError
from overspill.base import extras
from overspill.config import Config, load_config
from overspill.finetune import team
from overspill.finetune.options import (
    DEFAULT_LORA_LR,
    DEFAULT_LR,
    RELATIVE_RATE_FACTOR,
    Options,
    Shape,
)

_SCHEDULE_RATE_KEYS = ("warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr")


def resolve_config(options: Options) -> Config:
    """The result has an optimizer, a learning rate and batch sizes. Raises ConfigError."""
    # The ranks would all write one file.
    timeline = options.timeline if team.is_first() else False
    config = _override(resolve_shape(options, team.size()), {"overspill": {"timeline": timeline}})
    return _with_warmup(_with_weight_decay(_with_learning_rate(config, options), options), options)


def resolve_shape(options: Shape, ranks: int) -> Config:
    if options.lora:
        extras.require("peft", "--lora")
    config = load_config(options.config)
    config = _override(config, {"managed_gradient_accumulation": True})
    config = _with_optimizer(config, options.optimizer) if options.optimizer else config
    config = _with_batch_sizes(_with_storage(config, options), options, ranks)
    return with_dtype(config, options.dtype) if options.dtype else config


def with_dtype(config: Config, dtype: str) -> Config:
    keys = {"bf16": {"enabled": dtype == "bfloat16"}, "fp16": {"enabled": dtype == "float16"}}
    return _override(config, keys)


def choose_dtype(config: Config, options: Shape, stored_dtype: object) -> str:
    if options.dtype or options.config:
        return {"bf16": "bfloat16", "fp16": "float16"}.get(config.precision or "", "float32")
    # float16 is never chosen unasked: it overflows, and skips steps while it finds its scale.
    return "bfloat16" if str(stored_dtype).endswith("bfloat16") else "float32"


def _override(config: Config, keys: dict[str, Any]) -> Config:
    return load_config(config, overrides=keys)


def _with_storage(config: Config, options: Shape) -> Config:
    for key, size in {"memory": options.memory, "device_memory": options.device_memory}.items():
        try:
            config = _override(config, {"overspill": {key: size}})
        except ConfigError:
            raise ConfigError(
                f"--{key.replace('_', '-')} {size!r} is not a size above 0. Write one such as "
                "512MiB or 4GB."
            ) from None
    for path in options.paths or ():
        _check_writable(path)
    section = {"activations": options.activations, "device": options.device, "paths": options.paths}
    return _override(config, {"overspill": section})


def _check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot use --path {folder}: {error.strerror}. Give a folder that exists and that "
            "you can write to."
        ) from error


def _with_batch_sizes(config: Config, options: Shape, ranks: int) -> Config:
    """Keeps the file's train_batch_size, unless the flags make that impossible."""
    keys = {
        "train_micro_batch_size_per_gpu": options.batch_size,
        "gradient_accumulation_steps": options.accumulate,
    }
    micro, accumulation = options.batch_size, options.accumulate
    if micro is None or accumulation is None:
        try:
            sizes = _override(config, keys).batch_sizes(ranks)
        except ConfigError:
            sizes = config.batch_sizes(ranks)
        micro, accumulation = micro or sizes.micro or 1, accumulation or sizes.accumulation
    keys = {
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
        "train_batch_size": micro * accumulation * ranks,
    }
    return _override(config, keys)


def _with_optimizer(config: Config, choice: str) -> Config:
    """Of another rule's settings, only the weight decay and the clipping mean the same."""
    name, block = choice.removesuffix("-8bit"), config.optimizer
    if block and block.name.lower().removesuffix("w") != name.removesuffix("w"):
        keys = json.loads(config.to_json())
        params = keys["optimizer"].get("params") or {}
        kept = params.keys() & {"weight_decay", "max_grad_norm"}
        keys["optimizer"]["params"] = {key: params[key] for key in kept}
        config = load_config(keys)
    state = "8bit" if choice == "adamw-8bit" else "fp32"
    return _override(config, {"optimizer": {"type": name}, "overspill": {"optimizer_state": state}})


def _with_learning_rate(config: Config, options: Options) -> Config:
    block, rates = config.optimizer, {"lr": options.lr}
    factor = RELATIVE_RATE_FACTOR if block and block.name in ("Adafactor", "Muon") else 1
    if options.lr is None and not (block and (block.lr_given or "muon_lr" in block.options)):
        rates["lr"] = factor * (DEFAULT_LORA_LR if options.lora else DEFAULT_LR)
    if block and block.name == "Muon" and (rate := rates["lr"]):
        rates["muon_lr"] = rate
        if options.lr or config.written("optimizer.params.adam_lr") in (None, '"auto"'):
            rates["adam_lr"] = rate / factor
    config = _override(config, {"optimizer": {"params": rates}})
    if options.lr and config.schedule:
        # A schedule may have a rate of its own, and refuses the keys of the other schedules.
        for key in _SCHEDULE_RATE_KEYS:
            with suppress(ConfigError):
                config = _override(config, {"scheduler": {"params": {key: options.lr}}})
    return config


def _with_weight_decay(config: Config, options: Options) -> Config:
    if options.weight_decay is None:
        return config
    block = {"params": {"weight_decay": options.weight_decay}, "spare_biases_and_norms": True}
    return _override(config, {"optimizer": block})


def _with_warmup(config: Config, options: Options) -> Config:
    """--warmup beats the length in a config's schedule, once the job's steps are known."""
    if options.warmup is None or options.schedule or config.schedule is None:
        return config
    kind = json.loads(config.written("scheduler.type") or '""')
    if not kind.lower().startswith("warmup"):
        raise ConfigError(
            f"--warmup cannot change the config's {kind} schedule. Leave it out, or add --schedule "
            "to replace that schedule."
        )
    return _override(config, {"scheduler": {"params": {"warmup_num_steps": "auto"}}})
