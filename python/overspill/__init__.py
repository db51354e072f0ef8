"""Train PyTorch models that do not fit in memory, from SSDs."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from overspill._core import CheckpointError, ConfigError, Error, RankError, StorageError

# The commands answer --help and check their input before they spend seconds on importing PyTorch.
if TYPE_CHECKING or not os.path.basename([*sys.argv, ""][0]).startswith("overspill-"):
    from overspill import zero
    from overspill.checkpoint.functions import load_checkpoint, save_checkpoint
    from overspill.engine import Engine, initialize
    from overspill.loader import DataLoader
    from overspill.model import check_training, spill, stats
    from overspill.optim import SGD, Adagrad, Adam, AdamW, Lion
if TYPE_CHECKING:
    from overspill.pretrained import from_pretrained

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CheckpointError",
    "ConfigError",
    "DataLoader",
    "Engine",
    "Error",
    "Lion",
    "RankError",
    "StorageError",
    "check_training",
    "from_pretrained",
    "initialize",
    "load_checkpoint",
    "save_checkpoint",
    "spill",
    "stats",
    "zero",
]

for _error in (Error, ConfigError, StorageError, CheckpointError, RankError):
    _error.__module__ = __name__

# Where the names that are not imported above come from, on first use.
_HOMES = {
    **dict.fromkeys(("SGD", "Adagrad", "Adam", "AdamW", "Lion"), "optim"),
    **dict.fromkeys(("check_training", "spill", "stats"), "model"),
    **dict.fromkeys(("Engine", "initialize"), "engine"),
    **dict.fromkeys(("load_checkpoint", "save_checkpoint"), "checkpoint.functions"),
    "DataLoader": "loader",
    "from_pretrained": "pretrained",
}


def __getattr__(name: str) -> Any:
    if name in ("config", "zero"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
