"""Each of TRL's trainers, and its config. They are made on first use, since their set differs
between TRL's releases, and some need further packages."""

import functools

import transformers
import trl

from overspill.hf.arguments import TrainingArgumentsMixin
from overspill.hf.trainer import TrainerMixin

_MIXINS = {
    transformers.Trainer: TrainerMixin,
    transformers.TrainingArguments: TrainingArgumentsMixin,
}


@functools.cache
def __getattr__(name: str) -> type:
    stock = getattr(trl, name, None) if name.endswith(("Trainer", "Config")) else None
    for base, mixin in _MIXINS.items():
        if isinstance(stock, type) and issubclass(stock, base):
            return type(name, (mixin, stock), {"__module__": __name__})
    raise AttributeError(f"TRL {trl.__version__} has no trainer or trainer's config {name!r}")
