"""How much memory the device cache gets."""

from __future__ import annotations

import warnings
from collections import deque

from overspill import _native
from overspill.core.device import Device

_REMEMBERED_STEPS = 100
_USES_BETWEEN_LOOKS = 8  # while a third of the GPU is free; a look takes as long as a launch or two


def planned_bytes(total_bytes: int) -> int:
    """What stands for `device_memory`, if that is not stated, in the choice of where to update."""
    return total_bytes // 4 * 3


def reserved_bytes(total_bytes: int) -> int:
    """What the default leaves free, for gaps in the allocator and for growth between two looks."""
    return total_bytes // 10


def usual_bytes(free_bytes: int, activation_bytes: int) -> int:
    """For a plan: about where the default will settle."""
    left_bytes = free_bytes - reserved_bytes(free_bytes) - activation_bytes
    return min(planned_bytes(free_bytes), left_bytes)


class Budget:
    """A part of `memory` on the CPU, where nothing is resident, and `device_memory` on a GPU. By
    default that is what all else on the GPU has left free in the last steps."""

    def __init__(self, engine: _native.Engine, device: Device, device_bytes: int | None) -> None:
        self._engine, self._device = engine, device
        self.follows_activations = device_bytes is None and not device.is_host
        free_bytes, self._total_bytes = device.free_bytes(), device.total_bytes()
        self._planned_bytes = device_bytes or planned_bytes(self._total_bytes)
        # The window cannot be given back.
        self._window_limit_bytes = device_bytes or min(free_bytes // 4, self._planned_bytes)
        self._window_bytes = self.update_room_bytes = 0
        self.device_bytes = device_bytes or 0
        self.capacity_bytes = 0  # all that this process's tensors can take
        self._other_peaks = deque([0], maxlen=_REMEMBERED_STEPS)  # of the other tensors, by step
        self._other_bytes = self._own_bytes = self._peak_bytes = 0  # at the last look
        self._uses_until_look = 0
        if self.follows_activations:
            self._peak_bytes = device.allocated_and_peak_bytes()[1]
            self.end_step()
            self.look(0)
        elif not device.is_host and self.device_bytes > free_bytes:
            warnings.warn(
                f"`device_memory` is {_native.format_size(self.device_bytes)}, but only "
                f"{_native.format_size(free_bytes)} are free on the GPU. A model that fills "
                "the budget will run out of memory: lower it.",
                stacklevel=2,
            )

    @property
    def resident_bytes(self) -> int:
        return max(0, self.device_bytes - self._window_bytes)

    @property
    def reserve_bytes(self) -> int:
        return reserved_bytes(self._total_bytes)

    def divide(self, largest_bytes: int, operand_bytes: int) -> tuple[int, int]:
        """The window's and the residents' bytes. Raises ConfigError, naming the least budget."""
        least = max(_native.least_cache_bytes(largest_bytes), operand_bytes)
        if self._device.is_host:
            return self._engine.set_aside(largest_bytes, least), 0
        self._engine.set_aside(largest_bytes, 0)
        floor = least if self.follows_activations else 0
        self._window_bytes, _ = _native.divide_device_budget(
            max(self._window_limit_bytes, floor), largest_bytes, operand_bytes
        )
        _, self.update_room_bytes = _native.divide_device_budget(
            max(self._planned_bytes, floor), largest_bytes
        )
        self.device_bytes = max(self.device_bytes, self._window_bytes)
        return self._window_bytes, self.resident_bytes

    def count_use(self) -> bool:
        """Before an operator. Returns whether it is time for a look."""
        self._uses_until_look -= 1
        return self.follows_activations and self._uses_until_look <= 0

    def look(self, own_bytes: int, coming_bytes: int = 0) -> None:
        """Sets the default budget. The other tensors are expected to grow by `coming_bytes`, or
        else as they have since the last look."""
        allocated_bytes, peak_bytes = self._device.allocated_and_peak_bytes()
        is_roomy = 3 * allocated_bytes < 2 * self.capacity_bytes
        self._uses_until_look = _USES_BETWEEN_LOOKS if is_roomy else 1
        other_bytes = allocated_bytes - own_bytes
        growth_bytes = min(other_bytes - self._other_bytes, self.reserve_bytes)
        heights = [self._other_peaks[-1], other_bytes + max(0, coming_bytes, growth_bytes)]
        if peak_bytes > self._peak_bytes:
            heights.append(peak_bytes - max(own_bytes, self._own_bytes))
        self._other_peaks[-1] = max(heights)
        self._other_bytes, self._own_bytes, self._peak_bytes = other_bytes, own_bytes, peak_bytes
        left_bytes = self.capacity_bytes - self.reserve_bytes - max(self._other_peaks)
        self.device_bytes = max(self._window_bytes, left_bytes)

    def end_step(self) -> None:
        """Another process may have taken memory, or freed it."""
        self.capacity_bytes = self._device.available_bytes() + self._device.allocated_bytes()
        self._other_peaks.append(0)
