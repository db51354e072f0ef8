"""Counts the bytes that each order of the micro-batches would move. `plan` asks here too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from overspill import _native
from overspill.core.interleaving.units import gradient_bytes

_LINK_SHARE = 1 / 8  # a GPU's link is about eight times as fast as a drive
_MEMORY_SHARE = 1 / 16  # and the host's memory sixteen times
FITS = "the weights and gradients stay in memory"


class Costs(NamedTuple):
    """The sizes for one rank that the choice rests on."""

    weight_bytes: int
    gradient_bytes: int
    resident_bytes: int  # of the host's memory
    spare_bytes: int  # of the resident bytes, what activations may take
    device_resident_bytes: int | None  # None on a CPU
    ranks: int
    spills_activations: bool  # in either order
    host_update_bytes: int = 0  # that the host reads and writes in updates, beside a GPU

    @staticmethod
    def sizes_of(weights: Iterable[torch.Tensor]) -> tuple[int, int]:
        """The first two fields."""
        pairs = [(weight.nbytes, gradient_bytes(weight)) for weight in weights]
        return sum(each for each, _ in pairs), sum(each for _, each in pairs)

    @property
    def sequential_bytes(self) -> float:
        """For each micro-batch after the first: two reads of each weight that is not resident, and
        a read and a write of each such gradient."""
        weights, gradients = self.weight_bytes, self.gradient_bytes
        # The order changes how the ranks' sums are rounded, so no budget has a say in it.
        if self.ranks > 1:
            return 2 * (weights + gradients)
        on_disk = 2 * max(0, weights + gradients - self.resident_bytes)
        if self.device_resident_bytes is None:
            return on_disk
        off_gpu = 2 * max(0, weights + gradients - self.device_resident_bytes)
        return min(on_disk, off_gpu) + _LINK_SHARE * off_gpu

    @property
    def hidden_bytes(self) -> float:
        """The host's updates run behind the first forward pass, which interleaving makes longer."""
        return _MEMORY_SHARE * self.host_update_bytes

    def objection(self, activation_bytes: int, count: int) -> str | None:
        """Why `count` micro-batches, which each save so many bytes, should run in sequence."""
        if (saved := (count - 1) * self.sequential_bytes + self.hidden_bytes) <= 0:
            return FITS
        total = 0 if self.spills_activations else count * activation_bytes
        cost: float = 2 * total
        if self.ranks == 1:
            over_link = 0 if self.device_resident_bytes is None else 2 * _LINK_SHARE * total
            cost = 2 * max(0, total - self.spare_bytes) + over_link
        if cost < saved:
            return None
        return (
            f"spilling {_native.format_size(activation_bytes)} of activations for each micro-batch "
            "would move more bytes than it saves; gradient checkpointing makes them smaller"
        )
