"""`initialize`: from a script's arguments to a DeepSpeed engine."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch

from overspill import _native
from overspill.config import ConfigSource, load_config
from overspill.core import process_group
from overspill.core.model.spilling import page_model
from overspill.core.optim.adoption import adopted
from overspill.core.optim.blocks import from_block
from overspill.core.optim.schedule import ConfigScheduler
from overspill.core.ranks import job
from overspill.deepspeed.engine import DeepSpeedEngine


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags, which `initialize` reads from its `args`."""
    add = parser.add_argument_group("Overspill").add_argument
    add("--deepspeed", action="store_true", help="for the script's own use")
    add("--deepspeed_config", help="the config file")
    add("--deepscale", action="store_true", help="the old name of --deepspeed")
    add("--deepscale_config", help="the old name of --deepspeed_config")
    return parser


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: torch.utils.data.Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = process_group.DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource = None,
    mesh_param: Any = None,
    config_params: ConfigSource = None,
    *,
    total_steps: int | None = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Pages the model, and returns (engine, optimizer, data loader, scheduler).

    An `optimizer` or `lr_scheduler`, or a function that makes one, beats the config's block.
    `total_steps` fills a schedule's `"total_num_steps": "auto"`.
    """
    if model is None:
        raise _native.ConfigError("initialize needs a model. Call it as initialize(model=...).")
    parsed = load_config(_config_source(args, config, config_params))
    process_group.follow_launcher(parsed, distributed_port, dist_init_required)
    process_group.require_data_parallel(mpu, mesh_param)
    sizes = parsed.batch_sizes(job.world_size())  # refuses a mismatch before the model is touched
    if training_data is not None and sizes.micro is None:
        raise _native.ConfigError(
            "`training_data` needs a batch size. Set `train_micro_batch_size_per_gpu`."
        )

    block = parsed.optimizer if optimizer is None else None
    page_model(model, parsed, block)
    parameters = model.parameters() if model_parameters is None else model_parameters
    if block is not None:
        optimizer = from_block(parameters, [model], block)
    elif optimizer is not None:
        if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
            optimizer = optimizer(parameters)
        optimizer = adopted(optimizer)

    if optimizer is not None:
        if lr_scheduler is None and parsed.schedule is not None:
            lr_scheduler = ConfigScheduler(optimizer, parsed.schedule, total_steps)
        elif isinstance(lr_scheduler, type) or not (
            lr_scheduler is None or hasattr(lr_scheduler, "step")
        ):
            lr_scheduler = lr_scheduler(optimizer)
    engine = DeepSpeedEngine(model, parsed, optimizer, lr_scheduler, collate_fn=collate_fn)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, pin_memory=False)
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def _config_source(args: Any, *sources: ConfigSource) -> ConfigSource:
    flags = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    given = [source for source in (*sources, *flags) if source is not None]
    if any(source != given[0] for source in given[1:]):
        raise _native.ConfigError(
            "The config was given twice. Use one of `config`, `config_params` and "
            "`args.deepspeed_config`."
        )
    return given[0] if given else None
