import atexit
import gc
import os

# Two test processes share two cores; more threads than that only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The references are on the CPU. The tests for a GPU ask for it in their configs.
os.environ["OVERSPILL_DEVICE"] = "cpu"
# TRL would report each trainer that the tests make.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    # The imports leave a great many objects, which each full collection would walk again.
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
