"""How much memory the stage gets."""

from __future__ import annotations

from typing import NamedTuple

from overspill import _core
from overspill.device import Device

_MIB = 1 << 20
_READ_AHEAD_BYTES = 512 * _MIB


class Sizes(NamedTuple):
    window_bytes: int
    resident_bytes: int


class Budget:
    """On the CPU it is a part of `memory`, and nothing stays. On a GPU it is `device_memory`."""

    def __init__(self, engine: _core.Engine, device: Device, device_bytes: int | None) -> None:
        self._engine, self._device = engine, device
        self._is_stated = device_bytes is not None
        # The rest is for the activations, whose size nobody knows yet.
        self.device_bytes = device.free_bytes() // 4 if device_bytes is None else device_bytes

    def divide(self, largest_bytes: int, operand_bytes: int) -> Sizes:
        """Raises ConfigError, naming the budget that would do."""
        least = max(_core.least_stage_bytes(largest_bytes), operand_bytes)
        if self._device.is_host:
            return Sizes(self._engine.set_aside(largest_bytes, least), 0)
        self._engine.set_aside(largest_bytes, 0)
        if not self._is_stated:
            self.device_bytes = max(self.device_bytes, least)
        return divide_device_budget(self.device_bytes, largest_bytes, operand_bytes)


def divide_device_budget(device_bytes: int, largest_bytes: int, operand_bytes: int = 0) -> Sizes:
    check_device_budget(device_bytes, largest_bytes, operand_bytes)
    least = max(_core.least_stage_bytes(largest_bytes), operand_bytes)
    spare = device_bytes - least
    # Up to a few large tensors, all spare room is better spent on hiding copies.
    for_copies = min(spare, 4 * largest_bytes)
    window = least + for_copies + min((spare - for_copies) // 4, _READ_AHEAD_BYTES)
    return Sizes(window, device_bytes - window)


def check_device_budget(device_bytes: int, largest_bytes: int, operand_bytes: int = 0) -> None:
    usual = _core.least_stage_bytes(largest_bytes)
    least = -(-max(usual, operand_bytes) // _MIB) * _MIB
    if device_bytes >= max(usual, operand_bytes):
        return
    reason = f"a largest tensor of {_core.format_size(largest_bytes)}"
    if operand_bytes > usual:
        reason = f"one operator that uses {_core.format_size(operand_bytes)} of paged tensors"
    raise _core.ConfigError(
        f"The GPU's budget is too small: set `device_memory` to at least {least // _MIB}MiB "
        f"({least} bytes). That is the minimum for {reason}, and it is now "
        f"{_core.format_size(device_bytes)}."
    )
