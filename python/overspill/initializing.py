"""`initialize`: from a script's arguments to an engine."""

from __future__ import annotations

import argparse
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

from overspill import _core, optim
from overspill.config import ConfigSource, load_config
from overspill.engine import Engine
from overspill.model import page_model
from overspill.paged_optimizer import PagedOptimizer
from overspill.ranks import job, starting
from overspill.schedule import ConfigScheduler
from overspill.training_loader import make_loader

# The optimizers of these packages hand several weights' addresses to native code at once.
_NATIVE_PACKAGES = {
    "deepspeed": "Import it from overspill.ops, in the place of deepspeed.ops.",
    **dict.fromkeys(
        ("apex", "bitsandbytes", "transformer_engine"),
        "Use overspill.AdamW, whose state is on disk.",
    ),
}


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
    distributed_port: int = starting.DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource = None,
    mesh_param: Any = None,
    config_params: ConfigSource = None,
    *,
    total_steps: int | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Pages the model, and returns (engine, optimizer, data loader, scheduler).

    An `optimizer` or `lr_scheduler`, or a function that makes one, beats the config's block.
    `total_steps` fills a schedule's `"total_num_steps": "auto"`.
    """
    if model is None:
        raise _core.ConfigError("initialize needs a model. Call it as initialize(model=...).")
    parsed = load_config(_config_source(args, config, config_params))
    starting.follow_launcher(parsed, distributed_port, dist_init_required)
    starting.require_data_parallel(mpu, mesh_param)
    sizes = parsed.batch_sizes(job.world_size())  # refuses a mismatch before the model is touched
    if training_data is not None and sizes.micro is None:
        raise _core.ConfigError(
            "`training_data` needs a batch size. Set `train_micro_batch_size_per_gpu`."
        )

    block = parsed.optimizer if optimizer is None else None
    page_model(model, parsed, _core.moment_count(block.rule) if block else None)
    loader = None
    if training_data is not None:  # paging has joined the ranks, on the model's device
        loader = make_loader(
            training_data,
            sizes.micro,
            accumulation=sizes.accumulation,
            collate_fn=collate_fn,
            drop_last=parsed.dataloader_drop_last,
        )
    parameters = model.parameters() if model_parameters is None else model_parameters
    if block is not None:
        optimizer = optim.from_rule(parameters, block.rule)
    elif optimizer is not None:
        if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
            optimizer = optimizer(parameters)
        optimizer = _adopted(optimizer)

    if optimizer is not None:
        if lr_scheduler is None and parsed.schedule is not None:
            lr_scheduler = ConfigScheduler(optimizer, parsed.schedule, total_steps)
        elif isinstance(lr_scheduler, type) or not (
            lr_scheduler is None or hasattr(lr_scheduler, "step")
        ):
            lr_scheduler = lr_scheduler(optimizer)
    engine = Engine(model, parsed, optimizer, lr_scheduler, loader, collate_fn)
    return engine, optimizer, loader, lr_scheduler


def _config_source(args: Any, *sources: ConfigSource) -> ConfigSource:
    flags = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    given = [source for source in (*sources, *flags) if source is not None]
    if any(source != given[0] for source in given[1:]):
        raise _core.ConfigError(
            "The config was given twice. Use one of `config`, `config_params` and "
            "`args.deepspeed_config`."
        )
    return given[0] if given else None


def _adopted(optimizer: Any) -> torch.optim.Optimizer:
    """Ours, or else one that works through the paged tensors."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise _core.ConfigError(
            f"The optimizer is a {name}. Give a torch.optim.Optimizer, or a function to make one."
        )
    if isinstance(optimizer, optim.MadeEarly):
        optimizer.follow_paging()
    if isinstance(optim.take_over(optimizer), PagedOptimizer):
        return optimizer
    if problem := _problem_with(optimizer):
        raise _core.ConfigError(f"{name} {problem}")
    logging.getLogger("overspill").warning(
        "%s keeps its state in RAM, outside the memory budget.", name
    )
    return optimizer


def _problem_with(optimizer: torch.optim.Optimizer) -> str | None:
    for kind in type(optimizer).__mro__:
        if cure := _NATIVE_PACKAGES.get(package := kind.__module__.partition(".")[0]):
            return f"is an optimizer of {package}, whose kernels cannot reach paged weights. {cure}"
    if "_optimizer_step_pre_hooks" not in vars(optimizer):
        return "has not run torch.optim.Optimizer's constructor. Pass the optimizer that it wraps."
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        return (
            "needs a closure, which engine.step() cannot give. Use it in PyTorch's loop, after "
            "overspill.spill."
        )
    if isinstance(optimizer, torch.optim.SparseAdam) and job.world_size() > 1:
        return "needs sparse gradients, and the ranks average dense ones. Use Adam."
    if any(p.itemsize < 4 and p.requires_grad for g in optimizer.param_groups for p in g["params"]):
        return (
            "would update 16-bit weights without fp32 masters. Use AdamW, Adam, SGD, Lion or "
            "Adagrad, or train in fp32."
        )
    return None
