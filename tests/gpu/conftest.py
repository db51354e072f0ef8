"""These tests need a GPU. They run alike on a real one, and under tests/fake_cuda/run."""

import atexit
import gc
import os
import zlib

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("OVERSPILL_DEVICE", None)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The references use PyTorch's own operators. The tests of kernels switch this back on.
os.environ["USE_HUB_KERNELS"] = "0"

import pytest
import torch
from gpu_support import IS_FAKE


def pytest_configure():
    if torch.cuda.device_count() == 0:
        raise pytest.UsageError("PyTorch finds no GPU. `scripts/test gpu` gives it a fake one.")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("fake") and not IS_FAKE:
        pytest.skip("only the fake GPU has these counts and settings")


@pytest.fixture(autouse=True)
def panel(request):
    """The fake's counts and settings, fresh for each test, which has delays of its own."""
    if not IS_FAKE:
        yield None
        return
    from fake_cuda import native

    native.reset(zlib.crc32(request.node.name.encode()))
    yield native.panel
    gc.collect()
    torch.empty(1, device="cuda")  # raises if memory was freed under a copy
