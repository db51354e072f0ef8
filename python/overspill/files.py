"""Small things that all who write users' folders need."""

import errno
import os
import tempfile
from pathlib import Path


def sync(path: Path) -> None:
    """Of a file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # on SMB the server sees to a folder
            raise
    finally:
        os.close(descriptor)


def nearest_existing(path: Path) -> Path:
    """The path or, until it exists, the folder that it will be created under."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def check_writable(folder: Path) -> None:
    """Raises OSError unless files can be made there, once it exists. Creates nothing."""
    tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
