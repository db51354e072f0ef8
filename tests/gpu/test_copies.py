"""The copies between the host and the GPU: their order, their bytes, and who waits for them."""

import gc
import os
import signal
import threading
import types
from unittest import mock

import pytest
import support
import torch
from gpu_support import (
    WIDE,
    assert_close,
    assert_trains_alike,
    cramped,
    synchronizing_operators,
    twins,
)
from support import assert_identical, language_loss, mlp, mlp_loss, roomy, tiny, train

import overspill
from overspill.core.cache import buffers, copies
from overspill.core.device import cuda


def test_copies_wait_for_a_gpu_that_lags(tmp_path):
    plain, paged = twins(tiny("llama", **WIDE), tmp_path)
    for layer in paged.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
        layer.register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    assert_trains_alike(plain, paged)
    assert overspill.stats(paged)["stage_peak_bytes"] <= 4 << 20


@pytest.mark.parametrize("activations", ["memory", "disk"])
def test_the_host_does_not_wait_for_the_gpu(activations, tmp_path):
    config = roomy(tmp_path, device_memory="4MiB", activations=activations)
    model = overspill.spill(mlp(width=512, depth=8)[::2], config)  # each input is saved once
    inputs = torch.ones(16, 512, device="cuda")
    train(model, overspill.SGD(model.parameters(), lr=0.1), lambda m, _: m(inputs).sum())
    torch.cuda._sleep(4_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    loss = model(inputs).sum()
    if activations == "memory":  # else the first read waits for the last write
        loss.backward()
    assert not slept.query()


def test_clipping_reads_one_number_from_the_gpu(tmp_path):
    plain, paged = twins(tiny("llama"), tmp_path)
    for model in (plain, paged):
        language_loss(model, 0).backward()
        with synchronizing_operators() as waits:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    assert len(waits) == 1
    assert_close(paged.lm_head.weight.grad.clone(), plain.lm_head.weight.grad)


def _forget_earlier_uses(self, buffer, give_back=buffers.Window.give_back):
    buffer._writes, buffer.reads = [], {}
    buffer.has_unmarked_read = buffer.has_unmarked_write = False
    give_back(self, buffer)


def _without_events(copy):
    return lambda self, target, source, after: copy(self, target, source, [])


MISSING_WAITS = {
    "compute for an upload": (cuda.Cuda, "wait", lambda *_: None),
    "a frame for its copy": (copies, "_finish", lambda copy: copy.lease.commit()),
    "an upload for the buffer's last use": (cuda.Cuda, "upload", _without_events(cuda.Cuda.upload)),
    "a download for compute": (cuda.Cuda, "download", _without_events(cuda.Cuda.download)),
    "a new buffer for the old one": (buffers.Window, "give_back", _forget_earlier_uses),
}


@pytest.mark.fake
@pytest.mark.filterwarnings("ignore:A gradient is not finite")
@pytest.mark.parametrize("missing", MISSING_WAITS)
def test_a_missing_wait_is_caught(missing, panel, tmp_path):
    """A copy that is read too early gives wrong numbers. One that starts too early is a race."""
    gives_wrong_numbers = missing in list(MISSING_WAITS)[:2]
    panel.checks_races = not gives_wrong_numbers
    plain, paged = twins(mlp(width=512, depth=8), tmp_path)
    failure = (AssertionError, "not close") if gives_wrong_numbers else (RuntimeError, "Race")
    with mock.patch.object(*MISSING_WAITS[missing]), pytest.raises(failure[0], match=failure[1]):
        assert_trains_alike(plain, paged, mlp_loss)
    torch.cuda.synchronize()


@pytest.mark.fake
def test_copies_that_take_as_long_as_the_compute_are_hidden(panel, tmp_path):
    """fp16 with a dynamic loss scale, clipping and Adam, on the fake's clock."""
    config = {
        "fp16": {"enabled": True, "initial_scale_power": 8},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "weight_decay": 0.1}},
        **roomy(tmp_path, device_memory="2MiB"),
    }
    model = tiny("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=12)
    engine, *_ = overspill.initialize(model=model, config=config)
    ids = support.tokens(0)[:1, :2].cuda()

    def step():
        torch.cuda.synchronize()
        started, panel.kernel_seconds, panel.copy_seconds = panel.host_seconds, 0, 0
        loss = engine(input_ids=ids, labels=ids).loss
        waits = panel.host_waits
        engine.backward(loss)
        waits = panel.host_waits - waits
        engine.step()
        torch.cuda.synchronize()
        return panel.host_seconds - started, waits

    panel.is_erratic, panel.launch_seconds = False, 1e-7
    for _ in range(3):
        step()
    panel.link_bytes_per_second *= panel.copy_seconds / panel.kernel_seconds
    seconds, waits = step()
    print(f"A step takes {seconds / panel.kernel_seconds:.3f} times its compute.")
    assert engine.was_step_applied() and waits == 0
    assert panel.copy_seconds == pytest.approx(panel.kernel_seconds, rel=0.02)
    assert seconds <= 1.15 * panel.kernel_seconds


@pytest.mark.fake
@pytest.mark.parametrize("activations", ["memory", "disk"])
def test_stats_counts_all_that_crosses_the_link_and_it_is_pinned(activations, panel, tmp_path):
    model = mlp(width=512)
    model = overspill.spill(model, cramped(model, tmp_path, activations=activations))
    optimizer, inputs = overspill.AdamW(model.parameters()), torch.ones(64, 512, device="cuda")
    before = overspill.stats(model)
    panel.uploaded_bytes = panel.downloaded_bytes = panel.pageable_bytes = 0
    for _ in range(2):
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    for key in ("uploaded_bytes", "downloaded_bytes"):
        norm_bytes = 2 * 4 * len(list(model.parameters())) * (key == "downloaded_bytes")
        assert getattr(panel, key) == overspill.stats(model)[key] - before[key] + norm_bytes
    saved_bytes = 3 * inputs.nbytes if activations == "disk" else 0  # all but the caller's, once
    state_bytes = sum(p.nbytes for p in model.parameters())
    assert panel.downloaded_bytes == 2 * (saved_bytes + state_bytes) + norm_bytes
    assert panel.pageable_bytes == 0


def test_spilled_activations_change_no_bit(tmp_path):
    class Overwriting(torch.nn.Sequential):
        def forward(self, x):
            x = x.repeat(200, 1)
            first = self[0](x)
            x.data.mul_(2)  # which no version counter sees
            return (first.detach() + self[2](x) + self[4](x)).view(200, 8, -1).mean(0)

    histories = []
    for activations in ("memory", "disk"):
        model = Overwriting(*mlp(width=512)).requires_grad_(True)
        model = overspill.spill(model, cramped(model, tmp_path, activations=activations))
        histories.append(train(model, overspill.AdamW(model.parameters()), mlp_loss))
    assert_identical(*histories)


def test_memory_that_cannot_be_pinned_is_only_slower(tmp_path, monkeypatch, caplog):
    real = torch.cuda.cudart()
    failing = types.SimpleNamespace(
        cudaHostRegister=lambda *_: real.cudaHostRegister(0, 0, 0),  # which CUDA really refuses
        cudaGetErrorString=real.cudaGetErrorString,
        cudaMemGetInfo=real.cudaMemGetInfo,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: failing)
    cuda._warn_of_pageable_memory.cache_clear()
    plain, paged = twins(tiny("llama", **WIDE), tmp_path)
    assert_trains_alike(plain, paged)
    assert overspill.stats(paged)["unpinned_bytes"] > 0
    assert caplog.text.count("CUDA cannot pin") == 1


@pytest.mark.fake
def test_a_pin_that_ctrl_c_meets_is_undone_too(panel, tmp_path):
    def pin_and_interrupt(*arguments, pin=cuda.Cuda.pin):
        assert threading.current_thread() is not threading.main_thread()
        os.kill(os.getpid(), signal.SIGINT)
        return pin(*arguments)

    before = panel.pinned_bytes
    with mock.patch.object(cuda.Cuda, "pin", pin_and_interrupt), pytest.raises(KeyboardInterrupt):
        mlp_loss(overspill.spill(mlp(), roomy(tmp_path)), 0)
    gc.collect()
    assert panel.pinned_bytes == before


@pytest.mark.fake
def test_the_pins_and_the_gpus_memory_go_with_the_model(panel, tmp_path):
    before = panel.pinned_bytes, panel.allocated_bytes
    model = overspill.spill(mlp(), roomy(tmp_path))
    train(model, overspill.AdamW(model.parameters()), mlp_loss)
    assert panel.pinned_bytes > before[0]
    del model
    gc.collect()
    assert (panel.pinned_bytes, panel.allocated_bytes) == before
