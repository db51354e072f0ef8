"""Checks before the first step that `output_dir` is writable and has room for a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from overspill import _native
from overspill.base.files import free_bytes, trial_folder
from overspill.core.checkpoint import trial
from overspill.core.checkpoint.run import Run
from overspill.core.model import placement
from overspill.core.optim.base import PagedOptimizer

_CURE = (
    "Give output_dir a folder that you can write to, on a drive or a shared file system. For a "
    "bucket, copy the files there afterwards."
)
_ENTRY_BYTES = 1 << 10  # a tensor's lines in the headers, the manifest and the state
_SMALL_FILES_BYTES = 1 << 17  # such as the random state, and the ends of blocks


def make_output_dir(args: Any) -> None:
    """Runs before the Trainer, whose own error names no cure. Every rank checks the path."""
    folder = Path(args.output_dir)
    found = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not os.path.isdir(found):
        kind = "a file" if os.path.exists(found) else "a link that leads nowhere"
        raise _native.ConfigError(
            f"Cannot save in {folder}: {found} is {kind}. Remove it, or give output_dir a folder."
        )
    try:
        if args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _native.ConfigError(f"Cannot save in {folder}: {error.strerror}. {_CURE}") from error


class OutputCheck(transformers.TrainerCallback):
    """The check runs as a callback, because `train()` first changes the model's configs."""

    def __init__(self, reference: torch.nn.Module | None) -> None:
        """`reference` is a second model that the checkpoints hold."""
        self._reference = reference

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        folder, run = Path(args.output_dir), Run(given["model"])
        # Without checkpoints the script may yet mend its configs, or save on another drive.
        saves = args.save_strategy != "no" or args.enable_jit_checkpoint
        with run.group.all_or_none(_native.CheckpointError):
            if args.should_save:
                parts = (run.model, given.get("processing_class")) if saves else (None, None)
                small_bytes = _try_model(folder, *parts)
                if saves and state.global_step < state.max_steps:
                    whole = Run(run.model, given["optimizer"])
                    _check_room(folder, small_bytes + _bytes_for(whole, self._reference, args))
        if saves and not args.save_only_model:
            trial.try_checkpoint(folder, run.group, _CURE)


def _try_model(folder: Path, model: Any, processor: Any) -> int:
    """Makes a trial save. Returns the bytes of the model's configs and tokenizer."""
    try:
        with trial_folder(folder) as place:
            trial.write_weights(place)
            if isinstance(model, transformers.PreTrainedModel):
                trial.write_configs(model, place)
            if hasattr(processor, "save_pretrained"):
                trial.write_processor(processor, place)
            return sum(path.stat().st_size for path in place.rglob("*"))
    except OSError as error:
        raise _native.ConfigError(f"Cannot save in {folder}: {error.strerror}. {_CURE}") from error


def _check_room(folder: Path, needed_bytes: int) -> None:
    if (free := free_bytes(folder)) < needed_bytes:
        raise _native.ConfigError(
            f"A checkpoint needs about {_native.format_size(needed_bytes)} in {folder}, and "
            f"{_native.format_size(free)} is free. Free some space, or put output_dir on another "
            "drive."
        )


def _bytes_for(run: Run, reference: torch.nn.Module | None, args: Any) -> int:
    """The size of a checkpoint of all ranks, without the configs and the tokenizer."""
    model: Any = run.model
    weights = [x for name, x in run.contents.items() if run.names.get(id(x)) == name]
    buffers = [x for x in weights if run.names[id(x)] not in run.parameters]
    trained = [x for x in run.parameters.values() if x.requires_grad]
    exported, kept = weights, weights
    if transformers.trainer._is_peft_model(model):
        adapters = set(model.peft_config)
        exported = [
            x
            for name, x in run.parameters.items()
            if x.requires_grad or adapters & {*name.split(".")}
        ]
        kept = [*trained, *buffers]
    total = _bytes_of(exported) + _SMALL_FILES_BYTES
    if args.save_only_model:
        return total
    total += _bytes_of(kept) + (args.world_size - 1) * _bytes_of(buffers)
    if isinstance(run.optimizer, PagedOptimizer):
        for group in run.groups:
            moments = len(run.optimizer.state_operands(group))
            for weight in (each for each in group["params"] if each.requires_grad):
                is_coded = run.optimizer.codes_state_of(weight)
                total += placement.state_bytes(weight.numel(), weight.dtype, moments, is_coded)
                total += (moments + 1) * args.world_size * _ENTRY_BYTES
    total += args.world_size * (_SMALL_FILES_BYTES + len(kept) * _ENTRY_BYTES)
    if reference is not None:
        total += _bytes_of(reference.parameters()) + _SMALL_FILES_BYTES
        total += args.world_size * _bytes_of(reference.buffers())
    return total


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() * each.itemsize + _ENTRY_BYTES for each in tensors)
