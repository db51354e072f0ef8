"""Small things that all who write users' folders need."""

import os
import tempfile
from pathlib import Path

from overspill import _core


def sync(path: Path) -> None:
    """Of a file's bytes, or a folder's names. Raises OSError or StorageError."""
    if path.is_dir():
        _core.sync_folder(path)  # which knows the file systems that cannot, and need not
        return
    with path.open("rb") as file:
        os.fsync(file.fileno())


def nearest_existing(path: Path) -> Path:
    """The path or, until it exists, the folder that it will be created under."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def check_writable(folder: Path) -> None:
    """Raises OSError unless files can be made there, once it exists. Creates nothing."""
    tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
