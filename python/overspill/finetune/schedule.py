"""The job's length, and its learning rate from step to step."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import transformers

from overspill.config import Argument, Config, with_arguments
from overspill.finetune import team
from overspill.finetune.console import counted, note, warn
from overspill.finetune.options import Options


@dataclass(frozen=True)
class Length:
    steps: int
    sequences: int | None  # where the epochs end, which may be within the last step


def length_of(options: Options, sequences: int, global_batch: int) -> Length:
    if options.steps:
        return Length(options.steps, None)
    # Rounded first, since 1.1 x 100 is a little over 110.
    total = max(1, math.ceil(round((options.epochs or 1) * sequences, 6)))
    return Length(-(-total // global_batch), total)


def with_auto_filled(config: Config, options: Options, steps: int) -> Config:
    """A config's schedule takes its "auto" values from the job, as it does from the Trainer."""
    if config.schedule is None or options.schedule:
        return config
    assert config.optimizer is not None
    warmup = _warmup_steps(options, steps)
    values = {
        "warmup_num_steps": warmup,
        "warmup": min(1, warmup / steps),
        "lr_range_test_min_lr": config.optimizer.rule.lr,
        "cycle_first_step_size": warmup or max(1, steps // 2),
    }
    arguments = [
        Argument(f"scheduler.params.{key}", value, "the job", must_match=False)
        for key, value in values.items()
    ]
    return with_arguments(config, arguments)


def scheduler_of_flags(config: Config, options: Options, steps: int) -> Any:
    """The `lr_scheduler` for `initialize`. None leaves the rate to the config."""
    if not options.schedule and (config.schedule or not options.warmup):
        return None
    name = options.schedule or "constant"
    return functools.partial(
        transformers.get_scheduler,
        "constant_with_warmup" if name == "constant" else name,
        num_warmup_steps=_warmup_steps(options, steps),
        num_training_steps=steps,
    )


def describe(config: Config, options: Options, steps: int) -> None:
    """Tells the user the length and the rate, and warns of a warm-up that outlasts the job."""
    assert config.optimizer is not None
    sequences = counted(config.batch_sizes(team.size()).total or 1, "sequence")
    is_configs = config.schedule is not None and not options.schedule
    own, usual = config.optimizer.options, config.optimizer.rule.lr
    rate = f"--lr {own.get('muon_lr', usual):g}"
    if config.optimizer.name == "Muon":
        rate += f" for Muon and {own.get('adam_lr', usual):g} for AdamW"
    rate = "the config's schedule" if is_configs else rate
    note(f"{counted(steps, 'step')} of {sequences}, with {rate}.")
    written = config.written("scheduler.params.warmup_num_steps") if is_configs else None
    warmup = int(written) if written and written.isdecimal() else _warmup_steps(options, steps)
    if warmup >= steps:
        warn(
            f"The warm-up of {counted(warmup, 'step')} outlasts the job, so the learning rate "
            "never reaches its peak. Give --warmup a fraction, such as 0.1."
        )


def follow_new_length(engine: Any) -> None:
    """Recomputes the learning rate after a resume, since the job's length may have changed."""
    scheduler = engine.lr_scheduler
    for index, factor in enumerate(getattr(scheduler, "lr_lambdas", ())):
        rate = scheduler.base_lrs[index] * factor(scheduler.last_epoch)
        engine.optimizer.param_groups[index]["lr"] = rate


def _warmup_steps(options: Options, steps: int) -> int:
    warmup = options.warmup or 0
    return int(warmup) if warmup >= 1 else math.ceil(warmup * steps)
