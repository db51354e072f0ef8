from __future__ import annotations

import contextlib
from typing import Any

import torch


class OnDevice:
    """Inside this block new tensors are on `device`, and of `dtype`."""

    def __init__(self, dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> None:
        self._dtype, self._device, self._enabled = dtype, device, enabled
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        if self._enabled:
            device = torch.device(self._device)
            before = torch.get_default_dtype()
            torch.set_default_dtype(self._dtype or before)
            self._stack.callback(torch.set_default_dtype, before)
            self._stack.enter_context(device)

    def __exit__(self, *failure: Any) -> None:
        self._stack.close()
