"""Before the first step, a Trainer tries what its saves will need of `output_dir`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from overspill import _core
from overspill.checkpoint import peers, trial
from overspill.checkpoint.run import Run
from overspill.files import free_bytes, trial_folder

_CURE = (
    "Give output_dir a folder that you can write to, on a drive or a shared file system. For a "
    "bucket, copy the files there afterwards."
)


class OutputCheck(transformers.TrainerCallback):
    """A callback, because `train()` changes the model's configs before it begins."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        folder, run = Path(args.output_dir), Run(given["model"])
        # Without checkpoints the script may yet mend its configs, or save on another drive.
        saves = args.save_strategy != "no" or args.enable_jit_checkpoint
        with peers.all_or_none(run.ranks):
            if args.should_save:
                _try_model(folder, run.model if saves else None)
            if args.should_save and saves:
                _check_room(folder, run, copies=1 if args.save_only_model else 2)
        if saves and not args.save_only_model:
            trial.try_checkpoint(folder, run.ranks, _CURE)


def _try_model(folder: Path, model: Any) -> None:
    try:
        with trial_folder(folder) as place:
            trial.write_weights(place)
            if isinstance(model, transformers.PreTrainedModel):
                trial.write_configs(model, place)
    except OSError as error:
        raise _core.ConfigError(f"Cannot save in {folder}: {error.strerror}. {_CURE}") from error


def _check_room(folder: Path, run: Run, copies: int) -> None:
    """The least that any optimizer needs: the trained weights for transformers, and to resume."""
    least_bytes = copies * sum(p.nbytes for p in run.parameters.values() if p.requires_grad)
    if (free := free_bytes(folder)) < least_bytes:
        raise _core.ConfigError(
            f"A checkpoint needs over {_core.format_size(least_bytes)} in {folder}, and "
            f"{_core.format_size(free)} is free. Free some space, or put output_dir on another "
            "drive."
        )
