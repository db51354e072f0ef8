"""The Trainer's saves and loads.

`checkpoint-N` has the Trainer's usual files, with a checkpoint of ours in the place of optimizer.pt
and scheduler.pt. trainer_state.json comes last, once all else is durable, and marks it as whole.
"""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import torch
import transformers

from overspill import _core
from overspill.checkpoint import loading, peers, refusal
from overspill.checkpoint.run import Run
from overspill.checkpoint.tensors import Reader
from overspill.engine.functions import save_checkpoint
from overspill.files import sync
from overspill.hf import files, stored_run
from overspill.hf.attributes import replaced
from overspill.messages import first_line

_MARKER = "trainer_state.json"
_RUN_STATE = re.compile(
    r"global_step\d+|latest|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|(model|pytorch_model|adapter_model)\.(safetensors|bin)(\.index\.json)?"
)
_STOCK_STATES = ("optimizer", "scheduler")

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class CheckpointsMixin(_Trainer):
    _resumed: stored_run.Opened | None = None  # verified, and loaded once there is an optimizer
    _own_checkpoint: Path | None = None  # the last that this run has saved or resumed from

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._own_checkpoint = None
        with contextlib.ExitStack() as self._open_files:
            self._open_files.callback(setattr, self, "_resumed", None)
            if resume_from_checkpoint is True:
                resume_from_checkpoint = self._open_newest(Path(self.args.output_dir))
            elif resume_from_checkpoint:
                folder = Path(resume_from_checkpoint).expanduser()
                # This is what get_last_checkpoint picks after a job was killed while it saved.
                if _checkpoints(folder.parent)[:1] == [folder] and not (folder / _MARKER).exists():
                    resume_from_checkpoint = self._open_newest(folder.parent)
                else:
                    self._open(folder)
                    resume_from_checkpoint = str(folder)
            return super().train(resume_from_checkpoint or None, *args, **kwargs)

    def _open_newest(self, root: Path) -> str:
        problems = []
        for folder in _checkpoints(root):
            try:
                self._open(folder)
            except _core.CheckpointError as error:
                problems.append(error)
                continue
            for problem in problems:
                warnings.warn(f"Resuming from {folder}. {problem}", stacklevel=3)
            return str(folder)
        if problems:
            raise problems[0]
        raise _NoCheckpoint(
            f"No valid checkpoint found in {root}. To start afresh, omit resume_from_checkpoint."
        )

    def _open(self, folder: Path) -> None:
        try:
            step = transformers.TrainerState.load_from_json(str(folder / _MARKER)).global_step
        except (OSError, ValueError, TypeError) as error:
            raise _NoCheckpoint(
                f"{folder} is not a finished checkpoint of a Trainer's ({_MARKER}: "
                f"{getattr(error, 'strerror', None) or first_line(error)}). With "
                "resume_from_checkpoint=True, the newest whole one in output_dir is taken."
            ) from error
        if tag := _tag_in(folder, step):
            opening = stored_run.opened(folder, tag, Run(self.model))
            self._resumed = self._open_files.enter_context(opening)
        self._own_checkpoint = folder.resolve()

    def _resumes_one_group(self) -> bool:
        saved = self._resumed and self._resumed[1].get("optimizer")
        return bool(saved and len(saved["groups"]) == 1)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self._resumed is None:
            self._load_weights(folder)
        elif self._has_adapter_files(folder):
            files.load_frozen_weights(self.model, folder)
            files.load_inactive_adapters(self.model, folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer_file, schedule_file = (Path(checkpoint, f"{x}.pt") for x in _STOCK_STATES)
        if self._resumed is not None:
            has_schedule = self._resumed[1].get("lr_scheduler") is not None
            run = Run(self.model, self.optimizer, self.lr_scheduler if has_schedule else None)
            _restore(run, Path(checkpoint), *self._resumed)
            stored_run.restore_loss_scale(self.accelerator.scaler, self._resumed)
            self._open_files.close()
            if not has_schedule:
                _load_stock_state(self.lr_scheduler, schedule_file)
        elif optimizer_file.is_file():
            _load_stock_state(self.optimizer, optimizer_file)
            _load_stock_state(self.lr_scheduler, schedule_file)
        else:
            warnings.warn(
                f"{checkpoint} has weights only, so the optimizer and its schedule start afresh.",
                stacklevel=2,
            )

    def _load_best_model(self) -> None:
        folder, run = Path(self.state.best_model_checkpoint), Run(self.model)
        self.accelerator.wait_for_everyone()
        tag = _tag_in(folder, self.state.best_global_step)
        if tag is None:
            self._load_weights(folder)
            return
        with stored_run.opened(folder, tag, run, with_optimizer=False) as (reader, state):
            _restore(run, folder, reader, {**state, "random": None}, with_optimizer=False)

    def _load_weights(self, folder: Path) -> None:
        if self._has_adapter_files(folder):
            # Left alone, PEFT puts fp32 parameters in the place of 16-bit ones as it loads.
            load = functools.partial(self.model.load_adapter, autocast_adapter_dtype=False)
            with replaced(self.model, load_adapter=load):
                super()._load_from_checkpoint(str(folder))
        else:
            files.load_weights(self.model, folder, self.accelerator.overspill_config)
        self.accelerator.page(self.model)

    def _has_adapter_files(self, folder: Path) -> bool:
        found = [*folder.glob("adapter_model.*"), *folder.glob("*/adapter_model.*")]
        return bool(found) and transformers.trainer._is_peft_model(self.model)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        # Saved again by this run, each part is replaced at once, so the folder stays whole.
        if folder.resolve() != self._own_checkpoint and self.args.should_save:
            with _writing(folder):
                _remove_other_run(folder)
        self._own_checkpoint = folder.resolve()
        self.accelerator.wait_for_everyone()
        mark = functools.partial(_mark_as_whole, self.state.save_to_json)
        with replaced(self.state, save_to_json=mark):
            super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_checkpoint(
            output_dir,
            self.model,
            self.optimizer,
            self.lr_scheduler,
            tag=f"global_step{self.state.global_step}",
            exclude_frozen_parameters=transformers.trainer._is_peft_model(self.model),
        )

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # before rank 0 marks the folder as whole

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """The files are whole and durable when it returns, on every rank that calls it."""
        run = Run(self.model)
        refusal.check(run)
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if folder.is_file():
            raise _core.CheckpointError(f"{folder} is a file. Give a folder to save the model in.")
        joint = peers.joining(run.ranks, "save_model()", None)
        with peers.all_or_none(joint), peers.alone(run.ranks), _writing(folder):
            super().save_model(str(folder), _internal_call=True)
            if self.args.should_save:
                files.sync_files(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


class _NoCheckpoint(_core.CheckpointError, ValueError):
    """Also a ValueError, which scripts catch to start afresh."""


def _checkpoints(root: Path) -> list[Path]:
    """The newest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in root.glob("checkpoint-*/"))
    return [root / match[0] for match in sorted(filter(None, matches), key=lambda m: -int(m[1]))]


def _restore(run: Run, folder: Path, reader: Reader, state: dict[str, Any], **options: Any) -> None:
    if transformers.trainer._is_peft_model(run.model):  # DeepSpeed does not list what it leaves out
        frozen = {id(each) for each in run.parameters.values() if not each.requires_grad}
        names = [name for name, value in run.contents.items() if id(value) in frozen]
        state = {**state, "model": {**state["model"], "excluded": names}}
    try:
        loading.restore(run, reader, state, **options)
    except _core.CheckpointError as error:  # in the terms of a Trainer, which has no such options
        text = re.sub(r", or load with load_\w+=False", "", str(error))
        raise _core.CheckpointError(text.replace(str(reader.path), str(folder))) from error


def _tag_in(folder: Path, step: int) -> str | None:
    """DeepSpeed's count of steps may differ from the Trainer's."""
    tags = sorted(path.name for path in folder.glob("global_step*") if path.is_dir())
    return f"global_step{step}" if f"global_step{step}" in tags else next(iter(tags), None)


def _load_stock_state(target: Any, file: Path) -> None:
    try:
        target.load_state_dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    except _core.Error:
        raise
    except Exception as error:
        raise _core.CheckpointError(
            f"Cannot resume from {file} ({type(error).__name__}: {first_line(error)}). Use the "
            "optimizer and schedule that saved it, or remove optimizer.pt to start them afresh."
        ) from error


def _remove_other_run(folder: Path) -> None:
    """What the new save does not overwrite would be loaded as a part of it."""
    if not folder.is_dir():
        return
    (folder / _MARKER).unlink(missing_ok=True)
    sync(folder)
    for path in [path for path in folder.iterdir() if _RUN_STATE.fullmatch(path.name)]:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _mark_as_whole(save_to_json: Any, name: str) -> None:
    """Older checkpoints are deleted right after this."""
    marker = Path(name)
    draft = marker.with_suffix(".partial")
    with _writing(marker.parent):
        save_to_json(str(draft))
        files.sync_files(marker.parent)
        draft.replace(marker)
        sync(marker.parent)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise _core.CheckpointError(
            f"Cannot save in {folder}: {first_line(error)}. Check the folder and its free space."
        ) from error
