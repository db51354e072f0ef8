"""All that the device cache asks of a device, and the CPU's plain answers."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from overspill import _native
from overspill.core import torch_internals


class Event(Protocol):
    """The end of some work that has been queued."""

    def query(self) -> bool: ...

    def synchronize(self) -> None:
        """Holds up the host."""


class TimedEvent(Event, Protocol):
    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds, once both have ended."""


class Transfer(Protocol):
    """Collectives that have been issued, as torch.distributed describes them."""

    def is_completed(self) -> bool:
        """Only the host asks. A GPU has an event instead."""

    def wait(self) -> object:
        """Holds up the stream that is current, or else the host."""


class Device(ABC):
    """Has four queues: compute, upload, download and exchange. Each runs in order, and only
    events order one against another. No method waits for a queue. Tensors are flat bytes."""

    torch_device: torch.device
    backend: str  # torch.distributed's name for the collectives on this device
    is_host = False  # its memory is the host's, and counts against that budget

    @abstractmethod
    def free_bytes(self) -> int: ...

    def total_bytes(self) -> int:
        return self.free_bytes()

    def available_bytes(self) -> int:
        """The free bytes, and the bytes that PyTorch's allocator keeps for reuse."""
        return self.free_bytes()

    def allocated_bytes(self) -> int:
        """What the allocator of this device's tensors has handed out."""
        return _native.allocated_bytes()

    def allocated_and_peak_bytes(self) -> tuple[int, int]:
        return self.allocated_bytes(), 0

    def is_steady(self) -> bool:
        """Whether an operator may use what the compute queue has waited for, with no other step."""
        return False

    def free_thread_buffers(self) -> None:
        """For a thread that is about to wait while another one computes."""
        torch_internals.blas_buffer_freer()()
        _native.shrink_thread_heap()

    def check_usable(self) -> None:  # noqa: B027
        """Raises unless work that is queued now will run now, and once."""

    def allocate(self, size_bytes: int) -> torch.UntypedStorage:
        """Work that is in the compute queue may still be using the memory."""
        return torch.UntypedStorage(size_bytes, device=self.torch_device)

    @abstractmethod
    def pin(self, address: int, size_bytes: int) -> bool:
        """Readies host memory for fast copies. False if it cannot, though copies still work. Call
        it on a thread that launches nothing: PyTorch would blame a failure on the next kernel."""

    @abstractmethod
    def unpin(self, address: int) -> None: ...

    @abstractmethod
    def mark(self) -> Event:
        """The end of what is now in the compute queue."""

    def timed_mark(self) -> TimedEvent | None:
        """As `mark`. None where the queue cannot be told from the host."""
        return None

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Makes what is computed from now on follow the event."""

    @abstractmethod
    def upload(self, target: torch.Tensor, host: torch.Tensor, after: Sequence[Event]) -> Event: ...

    @abstractmethod
    def download(
        self, host: torch.Tensor, source: torch.Tensor, after: Sequence[Event]
    ) -> Event: ...

    @abstractmethod
    def exchange(
        self, issue: Callable[[], Transfer], buffers: Sequence[torch.Tensor], after: Sequence[Event]
    ) -> Event:
        """`issue` starts collectives that read and write the buffers."""


class _Finishing:
    def __init__(self, transfer: Transfer | None = None) -> None:
        self._transfer = transfer

    def query(self) -> bool:
        if self._transfer is not None and self._transfer.is_completed():
            self.synchronize()  # raises the transfer's error, if any
        return self._transfer is None

    def synchronize(self) -> None:
        if self._transfer is not None:
            self._transfer.wait()
            self._transfer = None


_DONE = _Finishing()


class Host(Device):
    """Everything but a collective is done on the spot, so here it is the host that waits."""

    torch_device = torch.device("cpu")
    backend = "gloo"
    is_host = True

    def free_bytes(self) -> int:
        return 0  # the CPU has no memory but the host's budget

    def pin(self, address: int, size_bytes: int) -> bool:
        return True

    def unpin(self, address: int) -> None:
        pass

    def mark(self) -> Event:
        return _DONE

    def wait(self, event: Event) -> None:
        event.synchronize()

    def upload(self, target: torch.Tensor, host: torch.Tensor, after: Sequence[Event]) -> Event:
        for event in after:
            event.synchronize()
        ctypes.memmove(target.data_ptr(), host.data_ptr(), len(host))  # faster than copy_
        return _DONE

    def download(self, host: torch.Tensor, source: torch.Tensor, after: Sequence[Event]) -> Event:
        return self.upload(host, source, after)

    def exchange(
        self, issue: Callable[[], Transfer], buffers: Sequence[torch.Tensor], after: Sequence[Event]
    ) -> Event:
        for event in after:
            event.synchronize()
        return _Finishing(issue())
