"""What one rank's model holds and rank 0's does not: buffers, extra state and frozen weights.

The forward pass may write any of them, from that rank's part of the data.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from overspill import _native
from overspill.core.checkpoint.run import Run
from overspill.core.checkpoint.tensors import Collector, as_bytes, elements_of, is_storable
from overspill.core.optim import masters
from overspill.core.paging import PagedTensor, storage_of
from overspill.core.ranks.interface import Group


def differing(run: Run, group: Group, edited: set[int], *, exclude_frozen: bool) -> list[str]:
    """The tensors that are not as on rank 0. All ranks must call this, after a barrier."""
    with group.all_or_none(_native.CheckpointError), torch.no_grad():
        digests = {
            name: digest(value)
            for name, value in run.contents.items()
            if run.names.get(id(value)) == name
            and not (name in run.parameters and (exclude_frozen or value.requires_grad))
            and is_storable(value)
            and not _is_sharded(value, edited)
        }
    first = group.broadcast(digests)
    return [name for name, own in digests.items() if first.get(name) != own]


def collect(run: Run, collector: Collector, names: list[str], rank: int) -> dict[str, Any]:
    keys = {name: f"{prefix(rank)}model/{name}" for name in names}
    for name, key in keys.items():
        collector.add_own(key, run.contents[name], _native.Part.STATE)
    values = {k: v for k, v in run.contents.items() if not isinstance(v, torch.Tensor)}
    return {"tensors": keys, "values": values}


def prefix(rank: int) -> str:
    """The start of the names of a rank's own tensors."""
    return f"state/rank{rank}/" if rank else ""


def _is_sharded(tensor: torch.Tensor, edited: set[int]) -> bool:
    if not isinstance(tensor, PagedTensor):
        return False
    return all(x.shard_id and x.shard_id not in edited for x in storage_of(tensor).holders())


def digest(tensor: torch.Tensor) -> str:
    hashed = hashlib.sha256(repr((tensor.dtype, tuple(tensor.shape))).encode())
    read, count = elements_of(tensor), tensor.numel()
    for begin in range(0, count, masters.PIECE_ELEMENTS):
        end = min(count, begin + masters.PIECE_ELEMENTS)
        hashed.update(as_bytes(read(begin, end)).numpy().data)
    return hashed.hexdigest()
