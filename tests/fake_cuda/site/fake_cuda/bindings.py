"""What a CUDA build has in `torch._C`, on top of PyTorch's streams and events for any device."""

import enum
import functools
import os
import sys
import types

import torch

from fake_cuda import native
from fake_cuda.native import library

C = sys.modules["torch._C"]
_CUDA = 1  # its c10::DeviceType
_CYCLES_PER_SECOND = 2e9
_state = types.SimpleNamespace(is_started=False, is_bad_fork=False)


class Stream(C.Stream):
    def __new__(cls, priority=0, **identity):
        if not identity:
            made = C.Stream(C.device("cuda", library.fake_cuda_device()))
            identity = {"stream_id": made.stream_id, "device_index": made.device_index}
        return super().__new__(cls, **{**identity, "device_type": _CUDA})

    cuda_stream = property(lambda self: self.stream_id)


class Event(C.Event):
    cuda_event = property(lambda self: self.event_id)

    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def elapsed_time(self, end):
        """PyTorch's own takes no subclass."""
        if not (self.event_id and end.event_id and self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1e3 * (native.event_seconds(end.event_id) - native.event_seconds(self.event_id))


class CudaError(enum.IntEnum):
    success = 0
    invalid_value = 1


def _start():
    """As with CUDA, even counting the GPUs spoils a later fork."""
    _state.is_started = True
    return library.fake_cuda_device_count()


def _set_device(index):
    if index >= library.fake_cuda_device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    torch.cuda._lazy_init()
    library.fake_cuda_set_device(index)


def _exchange_device(index):
    if index < 0:
        return -1
    old = library.fake_cuda_device()
    _set_device(index)
    return old


def _set_stream(stream_id, device_index, device_type):
    _set_device(device_index)
    library.fake_cuda_set_stream(stream_id)


def _nothing(*_):
    return None


def install():
    library.fake_cuda_install_device()
    os.register_at_fork(after_in_child=lambda: setattr(_state, "is_bad_fork", _state.is_started))
    C._has_cuda, C._has_cudnn = True, False
    C._CUDAGraph, C._graph_pool_handle = type("CUDAGraph", (), {}), _nothing
    C._nccl_version, C._nccl_version_suffix = lambda: 2 << 32 | 28 << 16 | 9, lambda: b"fake"
    C._nvtx = types.SimpleNamespace(rangePushA=_nothing, rangePop=_nothing, markA=_nothing)
    C._CudaStreamBase, C._CudaEventBase = Stream, Event
    C._cudart = types.SimpleNamespace(
        cudaError=CudaError,
        cudaGetErrorString=lambda error: error.name.replace("_", " "),
        cudaHostRegister=lambda address, size, _: CudaError(native.pin(address, size)),
        cudaHostUnregister=lambda address: CudaError(native.unpin(address)),
        cudaMemGetInfo=C._accelerator_getMemoryInfo,
    )
    functions = {
        "init": _start,
        "isInBadFork": lambda: _state.is_bad_fork,
        "getDeviceCount": _start,
        "getDevice": library.fake_cuda_device,
        "setDevice": _set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "getCurrentStream": lambda index: (library.fake_cuda_stream(), index, _CUDA),
        "getCurrentRawStream": lambda _: library.fake_cuda_stream(),
        "getDefaultStream": lambda index: (0, index, _CUDA),
        "setStream": _set_stream,
        "synchronize": lambda: C._accelerator_synchronizeDevice(library.fake_cuda_device()),
        "sleep": lambda cycles: native.sleep(cycles / _CYCLES_PER_SECOND),
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "get_sync_debug_mode": lambda: native.panel.warns_of_waits,
        "set_sync_debug_mode": lambda mode: setattr(native.panel, "warns_of_waits", mode),
        "isCurrentStreamCapturing": lambda: False,
        "getAllocatorBackend": lambda: "native",
        **dict.fromkeys(("emptyCache", "ipc_collect"), _nothing),
        "getArchFlags": lambda: "sm_90",
    }
    for name, function in functions.items():
        # The compiler keeps a table of these, in which each must be hashable and distinct.
        setattr(C, f"_cuda_{name}", functools.partial(function))
