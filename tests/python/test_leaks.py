"""Steps, saves and evaluations leave nothing behind. `benchmarks/run soak` takes thousands."""

import collections
import contextlib
import gc
import os
import time
from pathlib import Path

import pytest
import ranks_support
import support
import torch

import overspill

WARM_UP_ROUNDS = 2
ROUNDS = 4
# Bounded pools that follow the load: io_uring's in the kernel, the `threads` back end, and OpenMP.
POOLS = ("iou-", "overspill-io", "overspill-omp")


def holdings():
    """Live objects are counted by class: ours, and the kinds that would hold on to ours."""
    gc.collect()
    kinds = collections.Counter(map(type, gc.get_objects()))
    found = collections.Counter(
        {
            kind.__qualname__: count
            for kind, count in kinds.items()
            if str(kind.__module__).startswith(("overspill", "torch", "concurrent", "threading"))
        }
    )
    found["open files"] = len(os.listdir("/proc/self/fd"))
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            found["threads"] += not (task / "comm").read_text().startswith(POOLS)
    return found


def growth_since(before, measure=holdings):
    """A thread that has given its result may take a moment to end, but a leak stays."""
    deadline = time.monotonic() + 5
    while (growth := measure() - before) and time.monotonic() < deadline:
        time.sleep(0.01)
    return dict(growth)


def start(folder, **settings):
    config = {
        **ranks_support.config(folder, **settings),
        "optimizer": {"type": "AdamW"},
        "train_micro_batch_size_per_gpu": 1,
    }
    return overspill.initialize(model=support.tiny("llama"), config=config)[0]


def play_round(engine, folder, number):
    def step(length):
        ids = support.tokens(length, rows=8)[:, :length]
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()

    step(16 - number % 2)  # the same lengths come again, as each has a place in a bounded cache
    pending = engine.save_checkpoint(folder / "run", wait=False, keep_last=2)
    step(8 + number % 2)
    pending.result()
    with torch.no_grad():
        engine.generate(support.tokens(number, rows=1), max_new_tokens=2, pad_token_id=0)
    engine.save_checkpoint(folder / "run", keep_last=2)
    engine.save_16bit_model(folder, "model.safetensors")
    engine.load_checkpoint(folder / "run")


def growth_over_rounds(folder, activations):
    engine = start(folder, activations=activations)

    def with_native_tensors():
        """The collector cannot see these, but each takes up the budget or the disk."""
        found, stats = holdings(), support.settled_stats(engine)
        found["bytes of tensors"] = stats["resident_bytes"] + stats["drives"][0]["stored_bytes"]
        return found

    for number in range(WARM_UP_ROUNDS):
        play_round(engine, folder, number)
    before = with_native_tensors()
    assert before["PagedTensor"] > 0 and overspill.stats(engine)["bytes_written"] > 0
    for number in range(ROUNDS):
        play_round(engine, folder, number)
    return growth_since(before, with_native_tensors)


def growth_over_engines(folder):
    play_round(start(folder), folder, 0)
    before = holdings()
    for number in range(2):
        play_round(start(folder), folder, number)
    return growth_since(before)


# Each runs in a new process, where nothing is left of other tests to end meanwhile and hide a leak.
@pytest.mark.parametrize(("ranks", "activations"), [(1, "disk"), (2, "memory")])
def test_rounds_of_training_saving_and_loading(ranks, activations, tmp_path):
    growth = ranks_support.on_ranks(ranks, growth_over_rounds, tmp_path, activations)
    assert list(growth) == [{}] * ranks
    assert len(list((tmp_path / "run").glob("global_step*"))) == 2


def test_engines_that_are_dropped(tmp_path):
    assert ranks_support.on_ranks(1, growth_over_engines, tmp_path) == ({},)
