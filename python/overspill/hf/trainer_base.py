"""The Trainer's methods that Overspill replaces outright.

PagedTrainer goes directly before transformers.Trainer in the order of resolution. So another
trainer's overrides, such as GRPO's, run first, and reach these through `super()`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from overspill import _native
from overspill.base.attributes import replaced, wrapped
from overspill.base.messages import first_line
from overspill.core.checkpoint import loading
from overspill.core.checkpoint.model_state import owner_of_scales
from overspill.core.checkpoint.run import Run
from overspill.core.checkpoint.saving import save_checkpoint
from overspill.hf import files, private_names, stored_run, trainer_reference
from overspill.hf.trainer_loop import LoopProgress

private_names.check("trainer", "accelerator")

MARKER = "trainer_state.json"
_DATA = "trainer_data"  # a key in `client_state`, which each rank saves for itself


class NoCheckpoint(_native.CheckpointError, ValueError):
    """Also a ValueError, which scripts catch to start afresh."""


@dataclasses.dataclass
class Source:
    """A verified checkpoint, kept open: the Trainer loads the weights first, and the rest later."""

    folder: Path
    found: stored_run.Opened | None  # None if the folder has only the stock files
    open_files: contextlib.ExitStack
    loaded: list[torch.Tensor] = dataclasses.field(default_factory=list)  # parameters already set
    is_used_up: bool = False

    @classmethod
    def open(cls, folder: Path, model: torch.nn.Module) -> Source:
        try:
            step = transformers.TrainerState.load_from_json(str(folder / MARKER)).global_step
        except (OSError, ValueError, TypeError) as error:
            raise NoCheckpoint(
                f"{folder} is not a finished checkpoint of a Trainer's ({MARKER}: "
                f"{getattr(error, 'strerror', None) or first_line(error)}). With "
                "resume_from_checkpoint=True, the newest whole one in output_dir is taken."
            ) from error
        stack, found = contextlib.ExitStack(), None
        if tag := _tag_in(folder, step):
            found = stack.enter_context(stored_run.opened(folder, tag, Run(model)))
        return cls(folder, found, stack)

    def progress(self) -> dict[str, Any] | None:
        return self.found[1]["client_state"].get(_DATA) if self.found else None

    def close(self) -> None:
        self.found, self.loaded, self.is_used_up = None, [], True
        self.open_files.close()


class PagedTrainer(transformers.Trainer):
    _source: Source | None = None  # the checkpoint that `train` resumes from
    _progress: LoopProgress | None = None  # during `train`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with private_names.Calls.to(self) as calls:
            super().__init__(*args, **kwargs)
        if self.place_model_on_device and not getattr(self.model, "quantization_method", None):
            calls.require("_move_model_to_device", "as the trainer was made")

    functools.update_wrapper(__init__, transformers.Trainer.__init__)  # scripts read its signature

    def create_accelerator_and_postprocess(self) -> None:
        with private_names.Calls.to(self) as calls:
            super().create_accelerator_and_postprocess()
        calls.require("_build_accelerator_args", "as the trainer was made")

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        self.accelerator.page(model)

    def _source_for(self, folder: Path) -> Source | None:
        source = self._source
        return source if source and source.folder.resolve() == folder.resolve() else None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        source = self._source_for(folder)
        if source is None or source.found is None:
            self._load_weights(folder)
            return
        self.accelerator.page(self.model)
        run = Run(self.model)
        # The Trainer may yet add parameters. A mismatch that remains fails the optimizer's load.
        with contextlib.suppress(_native.CheckpointError):
            _restore(run, folder, source.found, with_optimizer=False, module_only=True)
            source.loaded = list(run.parameters.values())
        if self._has_adapter_files(folder):
            files.load_frozen_weights(self.model, folder)
            files.load_inactive_adapters(self.model, folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        trainer_reference.load(self, folder)
        source = self._source_for(folder)
        is_retry = source is not None and source.is_used_up  # under auto_find_batch_size
        if source is None or is_retry:
            source = Source.open(folder, self.model)
        with contextlib.closing(source):
            if source.found is not None:
                self._restore_run(source, source.found)
                return
            if is_retry:  # the first try may have taken steps
                self._load_weights(folder)
                self.optimizer.state.clear()
            if (folder / "optimizer.pt").is_file():
                _load_stock_state(self.optimizer, folder / "optimizer.pt")
                _load_stock_state(self.lr_scheduler, folder / "scheduler.pt")
            else:
                warnings.warn(
                    f"{folder} has weights only, so the optimizer and its schedule start afresh.",
                    stacklevel=2,
                )

    def _restore_run(self, source: Source, found: stored_run.Opened) -> None:
        has_schedule = found[1].get("lr_scheduler") is not None
        run = Run(self.model, self.optimizer, self.lr_scheduler if has_schedule else None)
        _restore(run, source.folder, found, loaded=source.loaded)
        stored_run.restore_loss_scale(self.accelerator.scaler, found)
        if not has_schedule:
            _load_stock_state(self.lr_scheduler, source.folder / "scheduler.pt")

    def _undo_changes_since(self, folder: Path) -> None:
        """Loads the weights, the optimizer's state and the random state from `folder` again."""
        with (
            warnings.catch_warnings(),
            contextlib.closing(Source.open(folder, self.model)) as source,
        ):
            warnings.simplefilter("ignore")  # the first load has already warned
            assert source.found is not None, "the run has resumed from it"
            _restore(Run(self.model, self.optimizer), folder, source.found, with_schedule=False)

    def _load_best_model(self) -> None:
        folder, run = Path(self.state.best_model_checkpoint), Run(self.model)
        self.accelerator.wait_for_everyone()
        tag = _tag_in(folder, self.state.best_global_step)
        if tag is None:
            self._load_weights(folder)
            return
        with stored_run.opened(folder, tag, run, with_optimizer=False) as (reader, state):
            _restore(run, folder, (reader, {**state, "random": None}), with_optimizer=False)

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

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        def check_and_mark(save_to_json: Any, name: str) -> None:
            if not self.args.save_only_model:
                calls.require("_save_optimizer_and_scheduler", "in a save")
                calls.require("_save_rng_state", "in a save")
            save_to_json(name)

        with (
            private_names.Calls.to(self) as calls,
            wrapped(self.state, save_to_json=check_and_mark),
        ):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        trainer_reference.save(self, Path(output_dir))
        save_checkpoint(
            output_dir,
            self.model,
            self.optimizer,
            self.lr_scheduler,
            tag=f"global_step{self.state.global_step}",
            client_state={_DATA: self._progress and self._progress.state_to_save(output_dir)},
            exclude_frozen_parameters=transformers.trainer._is_peft_model(self.model),
        )


def insert_into(kind: type) -> None:
    """If `kind` is a Trainer, puts PagedTrainer after the other trainers among its bases."""
    if not issubclass(kind, transformers.Trainer) or issubclass(kind, PagedTrainer):
        return
    bases = [base for base in kind.__bases__ if base is not transformers.Trainer]
    last = max(at for at, x in enumerate(kind.__bases__) if issubclass(x, transformers.Trainer))
    at = last if len(bases) < len(kind.__bases__) else last + 1
    kind.__bases__ = (*bases[:at], PagedTrainer, *bases[at:])


def _restore(run: Run, folder: Path, found: stored_run.Opened, **options: Any) -> None:
    reader, state = found
    if transformers.trainer._is_peft_model(run.model):  # DeepSpeed omits frozen weights silently
        frozen = {id(each) for each in run.parameters.values() if not each.requires_grad}
        owners = {name: run.contents.get(owner_of_scales(name)) for name in run.contents}
        names = [name for name, owner in owners.items() if id(owner) in frozen]
        state = {**state, "model": {**state["model"], "excluded": names}}
    try:
        loading.restore(run, reader, state, **options)
    except _native.CheckpointError as error:  # drop the advice on options that a Trainer lacks
        text = re.sub(r", or load with load_\w+=False", "", str(error))
        raise _native.CheckpointError(text.replace(str(reader.path), str(folder))) from error


def _tag_in(folder: Path, step: int) -> str | None:
    """The tag for this step, or else the folder's first: DeepSpeed may count steps differently."""
    tags = sorted(path.name for path in folder.glob("global_step*") if path.is_dir())
    return f"global_step{step}" if f"global_step{step}" in tags else next(iter(tags), None)


def _load_stock_state(target: Any, file: Path) -> None:
    try:
        target.load_state_dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    except _native.Error:
        raise
    except Exception as error:
        raise _native.CheckpointError(
            f"Cannot resume from {file} ({type(error).__name__}: {first_line(error)}). Use the "
            "optimizer and schedule that saved it, or remove optimizer.pt to start them afresh."
        ) from error
