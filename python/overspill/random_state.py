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
    return {
        "torch": torch.get_rng_state(),
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    torch.set_rng_state(state["torch"])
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
