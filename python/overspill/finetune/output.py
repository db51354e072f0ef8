"""The output folder: checked before training, and changed only once the new model is whole."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from overspill import ConfigError, StorageError
from overspill.files import check_writable, nearest_existing, sync
from overspill.finetune import interrupts
from overspill.messages import first_line

_STAGING_PREFIX = ".overspill-saving-"
_CONFIG = Path("config.json")
# Files of an earlier model that the new one may not overwrite, and that would be loaded with it.
_EARLIER_MODEL = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
    r"|(generation_config|tokenizer|added_tokens|special_tokens_map|chat_template)\.json"
    r"|chat_template\.jinja"
)


class Output:
    def __init__(self, folder: Path) -> None:
        """Raises ConfigError unless a model can be saved in `folder`. Creates nothing."""
        self.folder = Path(os.path.realpath(folder))
        try:
            check_writable(self.folder)
            self._check_contents()
        except OSError as error:
            raise ConfigError(
                f"Cannot save in {folder}: {error.strerror}. Give --output a folder that you can "
                "write to."
            ) from error
        _remove_abandoned(nearest_existing(self.folder))

    def check_room(self, size_bytes: int) -> None:
        free_bytes = shutil.disk_usage(nearest_existing(self.folder)).free
        if free_bytes < size_bytes:
            raise ConfigError(
                f"The tuned model needs {size_bytes / 2**20:,.1f} MiB in {self.folder}, and "
                f"{free_bytes / 2**20:,.1f} MiB is left for it. Free some space, or put --output "
                "on another drive."
            )

    @contextmanager
    def saving(self) -> Iterator[Path]:
        """Yields an empty folder, whose files become the output if the block succeeds.

        This must be a job's last act: signals are ignored from the moment that files move.
        """
        try:
            with _staging(nearest_existing(self.folder)) as staging:
                new = staging / "new"
                new.mkdir()
                yield new
                _settle(new)
                interrupts.ignore_signals()
                self._publish(new, staging / "old")
        except Exception as error:  # safetensors and tokenizers raise their own kinds.
            raise StorageError(
                f"Cannot save the model in {self.folder}: {first_line(error)}. What was there is "
                "unchanged. Check the drive and its free space."
            ) from error

    def _check_contents(self) -> None:
        if (self.folder / "adapter_config.json").exists():
            raise ConfigError(
                f"{self.folder} holds a PEFT adapter, which transformers would load on top of the "
                "tuned model. Give --output another folder."
            )
        if (self.folder / _CONFIG).exists() and not _describes_model(self.folder / _CONFIG):
            raise ConfigError(
                f"{self.folder / _CONFIG} is not a model's, and saving would overwrite it. Move "
                "it, or give --output another folder."
            )

    def _publish(self, new: Path, old: Path) -> None:
        if not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            new.rename(self.folder)
            sync(self.folder.parent)
            return
        # The folder itself must stay: it may hold other files, or be a mount point. Nothing loads
        # without config.json, which leaves first and comes last, so two models never mix.
        incoming = {path.relative_to(new) for path in new.rglob("*") if path.is_file()}
        names = {path.relative_to(self.folder) for path in self.folder.glob("*")}
        outgoing = {name for name in names if _EARLIER_MODEL.fullmatch(str(name))}
        outgoing |= {name for name in incoming if (self.folder / name).is_file()}
        _move_all(
            [(self.folder / name, old / name) for name in sorted(outgoing, key=_CONFIG.__ne__)]
            + [(new / name, self.folder / name) for name in sorted(incoming, key=_CONFIG.__eq__)]
        )
        sync(self.folder)
        shutil.rmtree(old, ignore_errors=True)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            done.append((source, target))
    except OSError:
        for source, target in reversed(done):
            target.rename(source)
        raise


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=parent))
    with interrupts.afterwards(lambda: _discard(staging)), (staging / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield staging


def _remove_abandoned(parent: Path) -> None:
    """Clears up after jobs that were killed while saving. A live one holds its lock."""
    for staging in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError), (staging / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _discard(staging)


def _discard(staging: Path) -> None:
    # After a crash between two moves, "old" has the only copy of part of the earlier model.
    if not any(path.is_file() for path in (staging / "old").rglob("*")):
        shutil.rmtree(staging, ignore_errors=True)


def _describes_model(config: Path) -> bool:
    try:
        return "model_type" in json.loads(config.read_bytes())
    except (ValueError, TypeError, RecursionError):
        return False


def _settle(folder: Path) -> None:
    """Makes the files durable, and as readable as the umask allows: safetensors hides its own."""
    file_mode = folder.stat().st_mode & 0o666
    for path in [*folder.rglob("*"), folder]:
        if path.is_file():
            with suppress(PermissionError):  # Some file systems have no modes.
                path.chmod(file_mode)
        sync(path)
