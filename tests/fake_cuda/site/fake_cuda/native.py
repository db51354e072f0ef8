"""The C++ half of the device, and the counts and settings that tests use."""

import ctypes
import os
from ctypes import c_bool, c_double, c_int64, c_size_t, c_uint64, c_void_p

library = ctypes.CDLL(os.environ["FAKE_CUDA"], ctypes.RTLD_GLOBAL)


class Panel(ctypes.Structure):
    """As in machine.h."""

    _fields_ = (
        ("uploaded_bytes", c_int64),
        ("downloaded_bytes", c_int64),
        ("pageable_bytes", c_int64),
        ("host_waits", c_int64),
        ("pinned_bytes", c_int64),
        ("allocated_bytes", c_int64),
        ("peak_allocated_bytes", c_int64),
        ("kernel_seconds", c_double),
        ("copy_seconds", c_double),
        ("host_seconds", c_double),
        ("launch_seconds", c_double),
        ("kernel_bytes_per_second", c_double),
        ("link_bytes_per_second", c_double),
        ("flops_per_second", c_double),
        ("follows_real_time", c_int64),
        ("total_bytes", c_int64),
        ("is_erratic", c_int64),
        ("checks_races", c_int64),
        ("warns_of_waits", c_int64),
    )


def _function(name, result=None, *arguments):
    function = getattr(library, f"fake_cuda_{name}")
    function.restype, function.argtypes = result, arguments
    return function


panel = _function("panel", ctypes.POINTER(Panel))().contents
install_hooks = _function("install_hooks")
reset = _function("reset", None, c_uint64)
sleep = _function("sleep", None, c_double)
event_seconds = _function("event_seconds", c_double, c_void_p)
pin = _function("pin", ctypes.c_int, c_void_p, c_size_t)
unpin = _function("unpin", ctypes.c_int, c_void_p)
launch_on = _function("launch_on", c_bool, c_void_p)
resize_storage = _function("resize_storage", None, c_void_p, c_int64)
