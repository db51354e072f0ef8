"""Train PyTorch models that do not fit in memory, from SSDs.

Each public name is imported on first use, so that the commands can answer --help and check their
input before they spend seconds on importing PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from overspill import _native
from overspill._native import CheckpointError, ConfigError, Error, RankError, StorageError
from overspill.base import fileless, unsupported

if TYPE_CHECKING:
    from overspill import zero
    from overspill.core.model.pretrained import from_pretrained
    from overspill.core.process_group import init_distributed
    from overspill.deepspeed.engine import DeepSpeedEngine as Engine
    from overspill.deepspeed.initializing import add_config_arguments, initialize
    from overspill.pytorch import (
        SGD,
        Adafactor,
        Adagrad,
        Adam,
        AdamW,
        AdamW8bit,
        DataLoader,
        Lion,
        Muon,
        accumulate,
        check_training,
        load_checkpoint,
        save_checkpoint,
        spill,
        stats,
    )

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamW8bit",
    "CheckpointError",
    "ConfigError",
    "DataLoader",
    "Engine",
    "Error",
    "Lion",
    "Muon",
    "RankError",
    "StorageError",
    "accumulate",
    "add_config_arguments",
    "check_training",
    "from_pretrained",
    "init_distributed",
    "initialize",
    "load_checkpoint",
    "save_checkpoint",
    "spill",
    "stats",
    "zero",
]

for _error in (Error, ConfigError, StorageError, CheckpointError, RankError):
    _error.__module__ = __name__
DeepSpeedConfigError = ConfigError

_OPTIMIZERS = [kernel.name for kernel in _native.kernels()]
__all__ += [name for name in _OPTIMIZERS if name not in __all__]  # a new kernel needs no edit here

# Each is `module` or `module:name`. The other names of `__all__` come from `pytorch`.
_HOMES = {
    **{x: f"core.optim.algorithms:{x}" for x in _OPTIMIZERS},
    **{x: x for x in ("accelerator", "checkpoint", "comm", "config", "hf", "ops", "runtime")},
    **{x: x for x in ("utils", "zero")},
    **{x: f"deepspeed.initializing:{x}" for x in ("add_config_arguments", "initialize")},
    **{x: f"deepspeed.utilities:{x}" for x in ("log_dist", "logger", "OnDevice")},
    **dict.fromkeys(("DeepSpeedEngine", "Engine"), "deepspeed.engine:DeepSpeedEngine"),
    "checkpointing": "runtime.activation_checkpointing.checkpointing",
    "dist": "comm",
    "from_pretrained": "core.model.pretrained:from_pretrained",
    "get_accelerator": "deepspeed.accelerator:get_accelerator",
    "init_distributed": "core.process_group:init_distributed",
}
_unsupported = unsupported.lookup(__name__, __path__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES and name not in __all__:
        return _unsupported(name)
    module, _, attribute = _HOMES.get(name, f"pytorch:{name}").partition(":")
    found = importlib.import_module(f"{__name__}.{module}")
    globals()[name] = getattr(found, attribute) if attribute else found
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


# Pickles of whole optimizers from release 0.1.0 look for their classes in these modules.
_PICKLED = dict.fromkeys((f"{__name__}.optim", f"{__name__}.optim.algorithms"), __getattr__)
__path__.append(fileless.Finder("pickled", _PICKLED.get).entry)
