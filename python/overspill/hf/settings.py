"""The config that a trainer or an accelerator runs with: its sources, device and budget."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin

from overspill import _native
from overspill.config import Argument, Config, ConfigSource, load_config, with_arguments
from overspill.core.device import choose_device
from overspill.core.model import placement
from overspill.core.ranks import joining
from overspill.core.ranks.job import current_job, world_size

_LAUNCHED_FOR_DEEPSPEED = "ACCELERATE_USE_DEEPSPEED"


class MismatchError(_native.ConfigError, ValueError):
    """Also a ValueError, which is what transformers raises."""


def launchers_plugin() -> DeepSpeedPlugin | None:
    """The plugin that `accelerate launch` describes in the environment, if any. Unsets
    ACCELERATE_USE_DEEPSPEED, which would make accelerate and transformers start DeepSpeed."""
    if os.environ.pop(_LAUNCHED_FOR_DEEPSPEED, "").lower() in ("true", "1"):
        current_job().launchers_plugin = DeepSpeedPlugin()
    return current_job().launchers_plugin


def layered(*sources: ConfigSource) -> Config:
    """Each source that is given overrides those before it."""
    given = (source for source in sources if source is not None)
    config = load_config(next(given, None))
    for other in given:
        config = load_config(config, overrides=json.loads(load_config(other).to_json()))
    return config


def filled(config: Config, arguments: Sequence[Argument]) -> Config:
    try:
        return with_arguments(config, arguments)
    except _native.ConfigError as error:
        raise MismatchError(str(error)) from None


def has_deepspeed_keys(config: Config) -> bool:
    """Whether there is more than an `overspill` section. If not, `bf16` and `fp16` autocast."""
    return any(key.lower() != "overspill" for key in json.loads(config.to_json()))


def is_explicit(config: Config, key: str) -> bool:
    return config.written(key) not in (None, '"auto"')


def is_on_cpu(config: Config) -> bool:
    return choose_device(config.device).is_host


def on_cpu_if(use_cpu: bool, config: Config) -> Config:
    if not use_cpu or is_on_cpu(config):
        return config
    return load_config(config, overrides={"overspill": {"device": "cpu"}})


def sharing_budget(config: Config, models: Iterable[Any]) -> Config:
    """The config, with the settings of the first paged model, so that all share one budget."""
    modules = [model for model in models if isinstance(model, torch.nn.Module)]
    runtime = placement.runtime_of(p for module in modules for p in module.parameters())
    if runtime is None:
        return config
    section = runtime.settings.overridden_by(config).as_section()
    return load_config(config, overrides={"overspill": section})


def start_process_group(config: Config, timeout: datetime.timedelta) -> None:
    """Call it before accelerate starts a group, which would not survive a restart by torchrun."""
    if world_size() > 1 and not dist.is_initialized() and "MASTER_PORT" in os.environ:
        joining.start_default_group(choose_device(config.device), timeout)
