"""Optimizers whose state lives in the store, and the schedules that a config names."""

from overspill.core.optim.adafactor import Adafactor
from overspill.core.optim.algorithms import SGD, Adagrad, Adam, AdamW, AdamW8bit, Lion
from overspill.core.optim.muon import Muon

__all__ = ["SGD", "Adafactor", "Adagrad", "Adam", "AdamW", "AdamW8bit", "Lion", "Muon"]
