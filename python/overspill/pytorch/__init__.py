"""The way in for a plain PyTorch loop: `spill` the model, and take one of these optimizers.

`from_pretrained` belongs here too, but stays in core/model/pretrained.py: it imports transformers.
"""

from overspill.core.checkpoint.loading import load_checkpoint
from overspill.core.checkpoint.saving import save_checkpoint
from overspill.core.data.loader import DataLoader
from overspill.core.interleaving.step import accumulate
from overspill.core.model.spilling import check_training, spill, stats
from overspill.core.optim import SGD, Adafactor, Adagrad, Adam, AdamW, AdamW8bit, Lion, Muon

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamW8bit",
    "DataLoader",
    "Lion",
    "Muon",
    "accumulate",
    "check_training",
    "load_checkpoint",
    "save_checkpoint",
    "spill",
    "stats",
]
