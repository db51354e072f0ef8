"""When a job saves its progress, and how the same command resumes the job."""

import datetime
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from overspill import _native
from overspill._native import CheckpointError, ConfigError
from overspill.base.files import free_bytes, nearest_existing
from overspill.core.checkpoint import loading, trial
from overspill.core.checkpoint.tensors import Reader
from overspill.core.model.placement import state_kinds
from overspill.finetune import identity, team
from overspill.finetune.console import note, warn
from overspill.finetune.history import History
from overspill.finetune.model.output import cure_for
from overspill.finetune.options import Options

_RESTART = "pass --restart to delete the checkpoints and begin again"
_BASE = "checksum of the base model's weights"


class Checkpoints:
    """All ranks must make the same calls, and all then come to the same decisions."""

    def __init__(self, options: Options) -> None:
        """Raises ConfigError if the folder holds a checkpoint that no job could resume."""
        self.folder = options.checkpoint_folder
        self.resumed_ranks = 1  # the number of ranks that saved the resumed checkpoint
        self._options = options
        self._job: dict[str, Any] = {}
        self._output_bytes = 0
        self._pending: Any = None
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        # Each host's launcher keeps its own count of restarts.
        restarts = team.exchange(os.environ.get("TORCHELASTIC_RESTART_COUNT") or "0")
        self._launch = team.exchange(os.environ.get("TORCHELASTIC_RUN_ID"))[0]
        # When the launcher starts the ranks again, --restart has had its effect.
        self._deletes = options.restart and set(restarts) == {"0"}
        with team.agreed():
            trial.try_checkpoint(self.folder, team.group(), cure_for("--checkpoints"))
        with team.agreed():
            self._found = self._find()
            self._known_tags = set(_native.checkpoint_tags(self.folder))
        saved = self._found[1]["client_state"] if self._found else {}
        self.first_step: int | None = self._found[0].step if self._found else None
        self.has_old_layout = bool(saved) and identity.has_old_layout(saved["job"])
        # Some chat templates print the date, and a job's tokens must not change overnight.
        today = saved.get("date") or team.exchange(datetime.date.today().isoformat())[0]
        self.date = datetime.date.fromisoformat(today)

    def expect(self, job: dict[str, Any], steps: int) -> None:
        """Raises ConfigError if the checkpoint is of another job."""
        self._job = dict(job)
        with team.agreed():
            if self._found is not None:
                self._require_same_job(*self._found)
                if self._found[0].step > steps:
                    raise ConfigError(
                        f"{self._found[0].path} is past step {steps}. Give it more --steps or "
                        f"--epochs, or {_RESTART}."
                    )

    def resume(self, engine: Any, output_bytes: int) -> History:
        self._output_bytes = output_bytes
        found, self._found = self._found, None
        self._job[_BASE] = identity.checksum_of_base(engine.module, bool(self._options.lora))
        with team.agreed():
            if self._deletes and team.is_first():
                _native.remove_checkpoints(self.folder)
            if found is not None:
                self._require_same_job(*found)
        self._check_room(engine)
        self._saved_at = time.monotonic()
        if found is None:
            return History()
        path, client_state = loading.restore(engine._run(), *found)
        self._saved_step = engine.global_steps
        self.resumed_ranks = found[1].get("ranks", 1)
        note(f"Resuming from {path}, after step {engine.global_steps}.")
        return History(**client_state["history"])

    def is_due(self, engine: Any) -> bool:
        """Whether a save is due, by this rank's clock alone."""
        every, minutes = self._options.save_every, self._options.minutes_between_saves
        by_steps = every and engine.global_steps % every == 0
        by_time = minutes and time.monotonic() - self._saved_at >= 60 * minutes
        return bool(by_steps or by_time)

    def save_in_background(self, engine: Any, history: History) -> None:
        """Starts a save. If it cannot start, the user is warned and training goes on."""
        self.wait()
        self._saved_at = time.monotonic()
        try:
            if self._check_room(engine):
                self._pending = (engine.global_steps, self._save(engine, history, wait=False))
        except CheckpointError as error:
            warn(str(error))

    def save_now(self, engine: Any, history: History) -> None:
        self.wait()
        if any(team.exchange(self._saved_step != engine.global_steps)):
            self._save(engine, history, wait=True)
            self._saved_step = engine.global_steps

    def save_at_end(self, engine: Any, history: History) -> None:
        """Saves for --keep-checkpoints. A failure only warns, so the tuned model is still saved."""
        try:
            if self._check_room(engine):
                self.save_now(engine, history)
        except CheckpointError as error:
            warn(str(error))

    def wait(self) -> None:
        """Waits for a background save, which logs its own failure."""
        if self._pending is not None:
            (step, pending), self._pending = self._pending, None
            if pending.exception() is None:
                self._saved_step = step

    def remove(self) -> None:
        if not team.is_first():
            return
        try:
            self._require_own_folder()
            _native.remove_checkpoints(self.folder)
        except CheckpointError as error:
            warn(f"The checkpoints are no longer needed, and could not be deleted. {error}")

    def _find(self) -> Any:
        try:
            found = loading.open_checkpoint(self.folder, group=team.group())
        except CheckpointError as error:
            if self._deletes:
                return None
            raise ConfigError(f"{error} Or {_RESTART}.") from error
        if found is None:
            return None
        reader, state = found
        with loading.understanding(reader):
            saved = dict(state["client_state"].get("job") or {})
        if not saved or Path(reader.path) == self.folder.absolute():
            raise ConfigError(
                f"{self.folder} is not a folder that `overspill finetune` saved into. Give "
                "--checkpoints another one."
            )
        # The previous attempt may have died before it deleted an earlier launch's checkpoints.
        if self._options.restart and state["client_state"].get("launch") != self._launch:
            self._deletes = True
        return None if self._deletes else found

    def _require_same_job(self, reader: Reader, state: dict[str, Any]) -> None:
        changes = identity.changes(state["client_state"]["job"], self._job)
        if self._options.accept_new_data:
            changes.pop(identity.DATA, None)
        if list(changes) == [identity.DATA]:
            raise ConfigError(
                f"{reader.path} was trained on other tokens: {changes[identity.DATA]}. The data, "
                "--seq-len, the tokenizer or Overspill's release has changed. Pass "
                f"--accept-new-data to go on with these tokens, or {_RESTART}."
            )
        if changes:
            raise ConfigError(
                f"{reader.path} is of another job: {'; '.join(changes.values())}. Run that job's "
                f"command to resume it, give another --output, or {_RESTART}."
            )

    def _require_own_folder(self) -> None:
        tags = {
            tag for tag in _native.checkpoint_tags(self.folder) if tag.startswith("global_step")
        }
        if others := tags - self._known_tags:
            raise CheckpointError(
                f"Another job has saved {min(others)} into {self.folder}, so this one leaves that "
                "folder alone. Give each job its own --checkpoints."
            )

    def _save(self, engine: Any, history: History, *, wait: bool) -> Any:
        with team.agreed():
            if team.is_first():
                self._require_own_folder()
        self._known_tags.add(f"global_step{engine.global_steps}")
        with team.agreed():
            # The frozen weights are the base model's, which the same command loads again.
            return engine.save_checkpoint(
                self.folder,
                client_state={
                    "job": self._job,
                    "history": asdict(history),
                    "launch": self._launch,
                    "date": self.date.isoformat(),
                },
                exclude_frozen_parameters=bool(self._options.lora),
                wait=wait,
                keep_last=self._options.keep_last,
            )

    def _check_room(self, engine: Any) -> bool:
        """Whether a checkpoint fits beside the tuned model, on every rank. Warns if not."""
        kinds = state_kinds(engine.module, engine._config.optimizer, engine._config.has_8bit_state)
        size_bytes = sum(
            p.nbytes + kinds[id(p)].size_bytes(p.numel(), p.dtype)
            for p in engine.parameters()
            if p.requires_grad
        )
        here, output = nearest_existing(self.folder), nearest_existing(self._options.output)
        spare_bytes = self._output_bytes if here.stat().st_dev == output.stat().st_dev else 0
        fits = all(team.exchange(free_bytes(here) >= size_bytes + spare_bytes))
        if not fits:
            warn(
                f"{self.folder} has no room for a checkpoint of {_native.format_size(size_bytes)}, "
                "so this job's progress is not being saved. Free some space, or give --checkpoints "
                "a folder on another drive."
            )
        return fits
