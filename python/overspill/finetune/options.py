"""The flags of `overspill finetune`. Each is a dataclass's field, which also says how to parse it.

A value of None means that the flag was absent, so the config or a default decides.
"""

# ruff: noqa: RUF009 (`flag` and its variants return a `dataclasses.field`)

import argparse
import difflib
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from overspill.base.commands import Parser, dtype_name, flag_type, path

DEFAULT_SEQ_LEN = 512
DEFAULT_LR = 5e-5
RELATIVE_RATE_FACTOR = 20  # at one rate, Adafactor's and Muon's steps are that much below AdamW's
DEFAULT_LORA_LR = 2e-4
DEFAULT_SAVE_MINUTES = 15


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    return flag_type(
        lambda text: int(text) if text.isdecimal() else -1,  # int() alone takes "+1" and "1_0"
        lambda number: least <= number <= most,
        f"a whole number from {least} to {most}",
    )


def _source(text: str) -> str:
    """A value of --data. It is not a Path, which would rewrite a URL or a hub name."""
    path(text)
    return os.path.expanduser(text)


_count, _seed = whole_number(1), whole_number(0, 2**32 - 1)
_positive = flag_type(float, lambda x: 0 < x < math.inf, "a number above 0")
_not_negative = flag_type(float, lambda x: 0 <= x < math.inf, "a number of 0 or more")
_fraction = flag_type(float, lambda x: 0 < x < 1, "a fraction such as 0.05")
_warmup = flag_type(
    _not_negative,
    lambda x: x < 1 or x.is_integer(),
    "whole steps, or a fraction below 1 such as 0.03",
)


def flag(metavar: str | None, parse: Callable[[str], Any], text: str, **settings: Any) -> Any:
    """A field for a flag that takes a value. `settings` go to `add_argument`, except for `name`,
    which replaces the field's name, and `exclusive`: see `add_flags`."""
    return field(metadata={"metavar": metavar, "type": parse, "help": text, **settings})


def switch(text: str) -> Any:
    return field(metadata={"action": "store_true", "help": text})


def _choice(choices: str, text: str) -> Any:
    return flag(None, str.lower, text, choices=choices.split())


def _names(parse: Callable[[str], str], text: str) -> Any:
    return flag("NAME", parse, text, nargs="+", action="extend")


def add_flags(group: argparse._ActionsContainer, *classes: Any) -> None:
    """Adds a flag for each field. At most one of the `exclusive` ones may be given."""
    exclusive = None
    for each in (each for kind in classes for each in fields(kind)):
        settings, target = dict(each.metadata), group
        name = settings.pop("name", each.name).replace("_", "-")
        if settings.pop("exclusive", False):
            target = exclusive = exclusive or group.add_mutually_exclusive_group()
        target.add_argument(f"--{name}", dest=each.name, **settings)


@dataclass(frozen=True)
class MemoryFlags:
    memory: str | None = flag(
        "SIZE", str, "RAM for the training state, such as 4GiB (default: half of what is available)"
    )
    paths: list[Path] | None = flag(
        "DIR",
        path,
        "a folder for what does not fit; repeat for each drive (default: the user's cache)",
        name="path",
        action="append",
    )
    device: str | None = _choice(
        "auto cpu cuda", "where to compute (default: auto, which is a GPU if there is one)"
    )
    device_memory: str | None = flag(
        "SIZE",
        str,
        "to use on each GPU, besides the activations (default: what they leave free)",
    )
    dtype: str | None = flag(
        "TYPE",
        dtype_name,
        "float32, bfloat16 or float16 (default: the config's; with no config, bfloat16 if the "
        "model is, else float32)",
    )
    gradient_checkpointing: bool = switch("recompute activations instead of keeping them")
    activations: str | None = _choice(
        "memory disk", "where activations wait for the backward pass (default: memory)"
    )


@dataclass(frozen=True)
class StepFlags:
    seq_len: int | None = flag(
        "N",
        whole_number(2),
        f"tokens in a sequence, up to the model's limit (default: {DEFAULT_SEQ_LEN})",
    )
    batch_size: int | None = flag("N", _count, "sequences in each rank's batch (default: 1)")
    accumulate: int | None = flag("N", _count, "batches in a step (default: 1)")
    optimizer: str | None = _choice(
        "adamw adamw-8bit adafactor muon",
        "the update rule (default: the config's, or adamw)",
    )
    lora: int | None = flag("RANK", _count, "train LoRA adapters, not every weight")
    lora_alpha: float | None = flag("X", _positive, "their scale (default: twice the rank)")
    lora_targets: list[str] | None = _names(
        str, "layers to adapt, such as q_proj (default: all linear ones and experts)"
    )
    quantize: str | None = _choice("nf4", "keep the frozen weights in 4 bits, with --lora (QLoRA)")


@dataclass(frozen=True, kw_only=True)
class Shape(MemoryFlags, StepFlags):
    """The flags that decide what a run costs. `overspill plan` takes them too."""

    model: str
    config: Path | None


@dataclass(frozen=True)
class _MainFlags:
    data: list[str] = flag(
        "PATH",
        _source,
        "text, prompts or chats: a file, folder, glob or name on the hub; repeat it for more",
        required=True,
        action="append",
    )
    output: Path = flag("DIR", path, "for the tuned model")
    overwrite: bool = switch("replace a model that the output holds")
    preview: int | None = flag(
        "N",
        _count,
        "show N examples as the model sees them, with the trained part marked, and stop",
    )
    report_to: list[str] | None = _names(
        str.lower, "loggers for the losses, such as tensorboard or wandb"
    )
    json: bool = switch("print one JSON object with losses and stats")
    timeline: Path | None = flag("FILE", path, "record I/O and compute, for Perfetto")


@dataclass(frozen=True)
class _TrainingFlags:
    epochs: float | None = flag("X", _positive, "passes over the data (default: 1)", exclusive=True)
    steps: int | None = flag("N", _count, "updates, in place of --epochs", exclusive=True)
    lr: float | None = flag(
        "X",
        _positive,
        f"learning rate (default: {DEFAULT_LR:g}, or {DEFAULT_LORA_LR:g} with --lora; "
        f"{RELATIVE_RATE_FACTOR} times that for adafactor and muon)",
    )
    schedule: str | None = _choice(
        "constant linear cosine",
        "how the rate goes on after the warm-up (default: the config's, or constant)",
    )
    warmup: float | None = flag("X", _warmup, "steps, or a fraction of them (default: 0)")
    weight_decay: float | None = flag(
        "X", _not_negative, "for all weights but biases and norms (default: 0)"
    )
    seed: int = flag("N", _seed, "for data order, dropout and new weights (default: 0)", default=0)


@dataclass(frozen=True)
class _EvaluationFlags:
    eval_data: list[str] | None = flag(
        "PATH",
        _source,
        "held-out data, in any form that --data takes",
        action="append",
        exclusive=True,
    )
    eval_split: float | None = flag("FRACTION", _fraction, "of --data to hold out", exclusive=True)
    eval_every: int | None = flag("N", _count, "also after every N steps")


@dataclass(frozen=True)
class _CheckpointFlags:
    checkpoints: Path | None = flag("DIR", path, "(default: checkpoints, in the output)")
    save_every: int | None = flag("N", whole_number(0), "steps between saves; 0 for never")
    save_minutes: float | None = flag(
        "X",
        _not_negative,
        f"minutes between saves (default: {DEFAULT_SAVE_MINUTES}, without --save-every)",
    )
    keep_last: int = flag("N", _count, "checkpoints to keep (default: 2)", default=2)
    keep_checkpoints: bool = switch(
        "end with a checkpoint, from which more --steps can go on (default: delete them)"
    )
    restart: bool = switch("delete the checkpoints and begin again")
    accept_new_data: bool = switch("resume although the data, or its tokens, have changed")


@dataclass(frozen=True)
class Options(_CheckpointFlags, _EvaluationFlags, _TrainingFlags, _MainFlags, Shape):
    @property
    def checkpoint_folder(self) -> Path:
        return self.checkpoints or self.output / "checkpoints"

    @property
    def minutes_between_saves(self) -> float:
        """0 means that the clock never starts a save."""
        if self.save_minutes is not None:
            return self.save_minutes
        return DEFAULT_SAVE_MINUTES if self.save_every is None else 0


def parse_options(arguments: Sequence[str]) -> Options:
    """Raises ConfigError for bad usage. --help prints and exits."""
    parser = Parser(
        prog="overspill finetune",
        usage="%(prog)s MODEL --data PATH --output DIR [options]",
        description="Fine-tune a Hugging Face model, with its training state on SSDs.",
        epilog="Flags beat the config file, which beats the defaults. "
        "Exit status: 0 done, 1 failed, "
        "2 bad usage or input, 128 and more stopped by a signal.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument("--config", metavar="FILE", type=path, help="a DeepSpeed config file")
    add_flags(parser, _MainFlags)
    add_flags(parser.add_argument_group("memory"), MemoryFlags)
    add_flags(parser.add_argument_group("training"), _TrainingFlags, StepFlags)
    summary = "The held-out loss is measured before the first step and after the last."
    add_flags(parser.add_argument_group("evaluation", summary), _EvaluationFlags)
    summary = "Progress is saved now and then, and on SIGTERM or Ctrl-C. The same command resumes."
    add_flags(parser.add_argument_group("checkpoints", summary), _CheckpointFlags)
    known, others = parser.parse_known_args(arguments)
    if others:
        parser.error(f"unrecognized arguments: {' '.join(others)}{_hint(parser, others[0])}")
    flags = vars(known)
    if flags["output"] is None and not flags["preview"]:
        parser.error("the following arguments are required: --output")
    if flags["eval_every"] and not (flags["eval_data"] or flags["eval_split"]):
        parser.error("--eval-every has nothing to evaluate on: add --eval-data or --eval-split")
    return Options(**{**flags, "output": flags["output"] or Path()})


def _hint(parser: argparse.ArgumentParser, word: str) -> str:
    if not word.startswith("-"):
        return ". For several files, repeat --data, or put a pattern in quotes"
    name = word.partition("=")[0].replace("_", "-").replace("learning-rate", "lr")
    flags = re.findall(r"--[a-z-]+", parser.format_help())
    return "".join(f". The nearest is {flag}" for flag in difflib.get_close_matches(name, flags, 1))
