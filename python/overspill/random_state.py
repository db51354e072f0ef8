"""The global random generators of PyTorch, Python and NumPy."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {
        **gpu,
        "torch": torch.get_rng_state(),
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    torch.set_rng_state(state["torch"])
    if state.get("cuda") is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """What the block draws leaves no trace."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
