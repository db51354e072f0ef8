"""The optimizer that a config's `optimizer` block describes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from overspill import _native
from overspill.core.optim import muon
from overspill.core.optim.adafactor import Adafactor
from overspill.core.optim.algorithms import CLASSES
from overspill.core.optim.base import PagedOptimizer
from overspill.core.optim.decay_groups import grouped


def from_block(
    parameters: Any,
    models: Iterable[torch.nn.Module],
    block: _native.OptimizerConfig,
    *,
    spares: bool = True,
) -> PagedOptimizer:
    """`spares` lets the block keep the weight decay from biases and norms."""
    owners, rule = list(models), block.rule
    groups = grouped(parameters, owners, block) if spares else parameters
    if block.name == "Muon":
        return muon.of_config(groups, owners, block)
    if block.name == "Adafactor":
        return Adafactor(
            groups, **{x: rule.settings[x] for x in ("lr", "weight_decay", "maximize")}
        )
    return CLASSES[rule.algorithm](groups, **rule.settings)
