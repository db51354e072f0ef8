"""Hugging Face's trainers, Accelerator and model loaders, as subclasses that run on Overspill.

The accelerator pages what it prepares and adds no DDP. Its optimizer wrapper scales the loss and
skips a step that overflows. Optimizer state goes into a checkpoint of Overspill's, not a pickle.

Each name is imported on first use, since some need TRL and all are slow to import.
"""

import importlib
import importlib.util
from typing import Any

from overspill.base import extras

_TRL_METHODS = ("SFT", "DPO", "GRPO", "KTO", "RLOO", "Reward", "Distillation")
_HOMES = {
    **dict.fromkeys(("Trainer", "Seq2SeqTrainer", "TrainerMixin"), "overspill.hf.trainer"),
    **dict.fromkeys(
        ("TrainingArguments", "Seq2SeqTrainingArguments", "TrainingArgumentsMixin"),
        "overspill.hf.arguments",
    ),
    **{x + kind: "overspill.hf.trl" for x in _TRL_METHODS for kind in ("Trainer", "Config")},
    "Accelerator": "overspill.hf.accelerator",
    "HfDeepSpeedConfig": "overspill.hf.loaders",
    # Accelerate's own. They need no DeepSpeed, but without it `accelerate.utils` hides the dummies.
    "DeepSpeedPlugin": "accelerate.utils",
    **dict.fromkeys(("DummyOptim", "DummyScheduler"), "accelerate.utils.deepspeed"),
}
_NEEDS = {"overspill.hf.trl": ("trl", "accelerate"), "overspill.hf.loaders": ()}

__all__ = [name for name, home in _HOMES.items() if home != "overspill.hf.trl"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        for package in _NEEDS.get(_HOMES[name], ("accelerate",)):
            extras.require(package, f"{__name__}.{name}")
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name.endswith(("Trainer", "Config")) and importlib.util.find_spec("trl"):
        return getattr(importlib.import_module("overspill.hf.trl"), name)
    if name.startswith("AutoModel"):
        return importlib.import_module("overspill.hf.loaders").streaming_auto_class(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(_HOMES)
