"""A GPU, through PyTorch's streams and events alone."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from overspill import _native
from overspill.core.device.interface import Device, Event, TimedEvent, Transfer
from overspill.core.torch_internals import raw_stream_getter


class Cuda(Device):
    """The compute queue is whichever stream is current."""

    backend = "nccl"

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        torch.cuda.set_device(index)
        self._uploads, self._downloads, self._exchanges = (
            torch.cuda.Stream(self.torch_device) for _ in range(3)
        )
        self._last_compute = torch.cuda.current_stream(self.torch_device)
        self._last_handle = self._last_compute.cuda_stream
        self._current_handle = functools.partial(raw_stream_getter(), index)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.torch_device)[1]

    def available_bytes(self) -> int:
        own = self.torch_device
        return (
            self.free_bytes() + torch.cuda.memory_reserved(own) - torch.cuda.memory_allocated(own)
        )

    def allocated_bytes(self) -> int:
        return self.allocated_and_peak_bytes()[0]

    def allocated_and_peak_bytes(self) -> tuple[int, int]:
        counts = torch.cuda.memory_stats_as_nested_dict(self.torch_device)["allocated_bytes"]["all"]
        return counts["current"], counts["peak"]

    def is_steady(self) -> bool:
        is_same = self._current_handle() == self._last_handle
        return is_same and not torch.cuda.is_current_stream_capturing()

    def free_thread_buffers(self) -> None:
        """All threads share PyTorch's allocator."""

    def check_usable(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise _native.Error(
                "A CUDA graph cannot capture paged weights, since they change their place on the "
                "GPU. Run the model without CUDA graphs."
            )

    def pin(self, address: int, size_bytes: int) -> bool:
        runtime: Any = torch.cuda.cudart()
        torch.cuda.set_device(self.torch_device)
        if int(status := runtime.cudaHostRegister(address, size_bytes, 0)) != 0:
            _warn_of_pageable_memory(runtime.cudaGetErrorString(status))
        return int(status) == 0

    def unpin(self, address: int) -> None:
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(self.torch_device):  # any thread may drop a model
            runtime.cudaHostUnregister(address)

    def mark(self) -> Event:
        return self._compute_stream().record_event()

    def timed_mark(self) -> TimedEvent:
        return self._compute_stream().record_event(torch.cuda.Event(enable_timing=True))

    def wait(self, event: Any) -> None:
        self._compute_stream().wait_event(event)

    def upload(self, target: torch.Tensor, host: torch.Tensor, after: Sequence[Event]) -> Event:
        return _queue(self._uploads, after, lambda: target.copy_(host, non_blocking=True))

    def download(self, host: torch.Tensor, source: torch.Tensor, after: Sequence[Event]) -> Event:
        return _queue(self._downloads, after, lambda: host.copy_(source, non_blocking=True))

    def exchange(
        self, issue: Callable[[], Transfer], buffers: Sequence[torch.Tensor], after: Sequence[Event]
    ) -> Event:
        # NCCL's stream follows the exchange stream, which wait() then makes follow NCCL's.
        return _queue(self._exchanges, after, lambda: issue().wait())

    def _compute_stream(self) -> torch.cuda.Stream:
        """Compute is one queue, so a stream that takes over must follow the last."""
        if (handle := self._current_handle()) != self._last_handle:
            stream = torch.cuda.current_stream(self.torch_device)
            stream.wait_stream(self._last_compute)
            self._last_compute, self._last_handle = stream, handle
        return self._last_compute


@functools.cache
def _warn_of_pageable_memory(cause: str) -> None:
    logging.getLogger("overspill").warning(
        "CUDA cannot pin all of the memory budget (%s). Training goes on, but copies to and from "
        "the rest are slower and hold up the host. Lower `memory`, or free some RAM.",
        cause,
    )


def _queue(stream: torch.cuda.Stream, after: Sequence[Any], work: Callable[[], object]) -> Event:
    with torch.cuda.stream(stream):
        for event in after:
            stream.wait_event(event)
        work()
        return stream.record_event()
