"""Which argument of a trainer, or of accelerate's dummies, stands for which key of a config."""

from __future__ import annotations

import dataclasses
from typing import Any

from overspill.config import Argument, Config
from overspill.hf.settings import filled

# DummyOptim's keywords. A key that the block's optimizer lacks is ignored.
_DUMMY_KEYS = (
    "betas",
    "eps",
    "amsgrad",
    "maximize",
    "momentum",
    "dampening",
    "nesterov",
    "lr_decay",
)


def with_precision(config: Config, args: Any) -> Config:
    """Fills in the precision for loading a model. The arguments may still change, so a mismatch
    is no error yet."""
    lenient = [dataclasses.replace(each, must_match=False) for each in _precision(config, args)]
    return filled(config, lenient)


def with_training_arguments(
    config: Config, args: Any, steps: int | None = None, *, casts: bool
) -> Config:
    """Fills each "auto", and raises one error that lists every mismatch with the arguments. With
    `casts`, the weights take the arguments' precision, as under DeepSpeed."""
    micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    arguments = [
        *(_precision(config, args) if casts else ()),
        Argument("train_micro_batch_size_per_gpu", micro, "per_device_train_batch_size"),
        Argument("gradient_accumulation_steps", accumulation, "gradient_accumulation_steps"),
        Argument(
            "train_batch_size",
            micro * accumulation * args.world_size,
            "per_device_train_batch_size x gradient_accumulation_steps x the number of ranks",
        ),
        Argument("gradient_clipping", max(args.max_grad_norm or 0, 0), "max_grad_norm"),
        *_optimizer(config, args),
        Argument("scheduler.params.warmup_max_lr", args.learning_rate, "learning_rate"),
    ]
    if steps is not None:
        warmup_steps = args.get_warmup_steps(steps)
        arguments += [
            Argument("scheduler.params.total_num_steps", steps, "the number of steps planned"),
            Argument(
                "scheduler.params.warmup_num_steps",
                warmup_steps,
                "warmup_steps",
                supplies=warmup_steps > 0,
            ),
        ]
    return filled(config, arguments)


def of_dummy_optimizer(dummy: Any) -> list[Argument]:
    """What the script has given fills the keys that the block leaves out. DummyOptim's own
    defaults fill only an "auto"."""
    defaults = {"lr": 1e-3, "weight_decay": 0}
    values = {"lr": dummy.lr, "weight_decay": dummy.weight_decay, **dummy.kwargs}
    return [
        Argument(
            f"optimizer.params.{key}",
            value,
            f"DummyOptim's {key}",
            must_match=False,
            supplies=value != defaults.get(key),
        )
        for key, value in values.items()
        if key in (*defaults, *_DUMMY_KEYS)
    ]


def of_dummy_scheduler(dummy: Any) -> list[Argument]:
    key, steps = "scheduler.params.warmup_num_steps", dummy.warmup_num_steps
    return [Argument(key, steps, "DummyScheduler's", must_match=False, supplies=bool(steps))]


def _precision(config: Config, args: Any) -> list[Argument]:
    arguments = []
    for name in ("bf16", "fp16"):
        wanted = args.mixed_precision == name or getattr(args, f"{name}_full_eval")
        # With its own autocast, a config keeps fp32 weights unless it says otherwise.
        if config.autocast_dtype != name:
            supplies = wanted and config.precision in (None, name)
            arguments.append(Argument(f"{name}.enabled", wanted, name, supplies=supplies))
    return arguments


def _optimizer(config: Config, args: Any) -> list[Argument]:
    """The arguments supply the keys that the block leaves out, so that none is ignored."""
    if config.optimizer is None:
        return []
    is_adam = config.optimizer.name in ("Adam", "AdamW", "Muon")
    betas = [args.adam_beta1, args.adam_beta2]
    return [
        Argument("optimizer.params.lr", args.learning_rate, "learning_rate", supplies=True),
        Argument("optimizer.params.weight_decay", args.weight_decay, "weight_decay", supplies=True),
        Argument("optimizer.params.betas", betas, "[adam_beta1, adam_beta2]", supplies=is_adam),
        Argument("optimizer.params.eps", args.adam_epsilon, "adam_epsilon", supplies=is_adam),
    ]
