"""The GPU's path through the stage, on a simulated device."""

import copy
import ctypes
import gc
from unittest import mock

import pytest
import support
import torch
from simulated_device import Race, SimulatedDevice, simulated
from support import assert_identical, mlp, mlp_loss, roomy, run_engine, tight, tiny, train, weights

import overspill
from overspill.paging import View
from overspill.paging.addresses import read_to_disk
from overspill.stage import copies, room

ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}


def run(model, config, loss_of=support.language_loss, **options):
    paged = overspill.spill(copy.deepcopy(model), config)
    history = train(paged, overspill.AdamW(paged.parameters(), **ADAMW), loss_of, **options)
    return (history, weights(paged)), overspill.stats(paged)


def on_cpu(model, folder, **options):
    return run(model, roomy(folder, io="threads"), **options)[0]


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "led", "mixtral", "mamba", "lora"])
def test_models_get_the_bits_that_they_get_on_the_cpu(name, tmp_path):
    model = tiny(name)
    expected = on_cpu(model, tmp_path, micro_steps=2)
    with simulated() as device:
        actual, stats = run(model, tight(model, tmp_path, device_memory="2MiB"), micro_steps=2)
    assert_identical(actual, expected)
    assert min(stats["uploaded_bytes"], stats["downloaded_bytes"], stats["bytes_read"]) > 0
    assert device.unpinned_copies == 0


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate([torch.float32, torch.bfloat16] * 2)))
def test_the_least_budgets_with_late_copies(seed, dtype, tmp_path):
    model = tiny("llama", **WIDE).to(dtype)
    with simulated(seed), pytest.raises(overspill.ConfigError, match="device_memory") as refusal:
        overspill.spill(copy.deepcopy(model), tight(model, tmp_path, device_memory=1))
    least = support.named_minimum(refusal.value)
    expected = on_cpu(model, tmp_path, micro_steps=1 + seed // 2)
    with simulated(seed):
        config = tight(model, tmp_path, device_memory=least)
        actual, stats = run(model, config, micro_steps=1 + seed // 2)
    assert_identical(actual, expected)
    assert stats["stage_peak_bytes"] <= least


def _forget_earlier_uses(give_back):
    def mutant(self, buffer):
        buffer.writes, buffer.reads = [], {}
        give_back(self, buffer)

    return mutant


def _without_events(copy):
    return lambda self, target, source, after: copy(self, target, source, [])


MISSING_WAITS = {
    "compute for an upload": lambda: (SimulatedDevice, "wait", lambda *_: None),
    "an upload for the buffer's last use": lambda: (
        SimulatedDevice,
        "upload",
        _without_events(SimulatedDevice.upload),
    ),
    "a download for compute": lambda: (
        SimulatedDevice,
        "download",
        _without_events(SimulatedDevice.download),
    ),
    "a new buffer for the old one": lambda: (
        room.Room,
        "give_back",
        _forget_earlier_uses(room.Room.give_back),
    ),
    "a frame for its copy": lambda: (copies.Copier, "reap", lambda self: self._flying.clear()),
}


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
@pytest.mark.parametrize("missing", MISSING_WAITS)
def test_a_missing_wait_is_caught(missing, tmp_path):
    model = mlp(width=512, depth=8)
    expected = on_cpu(model, tmp_path, loss_of=mlp_loss)
    config = tight(model, tmp_path, device_memory="4MiB")
    with (
        pytest.raises(AssertionError) as caught,
        simulated(),
        mock.patch.object(*MISSING_WAITS[missing]()),
    ):
        assert_identical(run(model, config, mlp_loss)[0], expected)
    assert caught.type is Race or "not equal" in str(caught.value)


def test_case_b_hides_its_copies(tmp_path):
    """fp16 with a dynamic loss scale, clipping and Adam. The copies take as long as the compute."""
    config = {
        "fp16": {"enabled": True, "initial_scale_power": 8},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "weight_decay": 0.1}},
        **roomy(tmp_path, device_memory="2MiB"),
    }
    model = tiny("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=12)

    def loss_of(model, step):
        ids = support.tokens(step)[:1, :2]
        return model(input_ids=ids, labels=ids).loss

    with simulated(slowness=[1.06]) as device:
        engine, *_ = overspill.initialize(model=model, config=config)
        run_engine(engine, loss_of, steps=2)
        started, busy_before, waits_before = (
            device.finish(),
            +device.busy_seconds,
            device.host_waits,
        )
        engine.backward(loss_of(engine, 2))
        assert device.host_waits == waits_before  # until it needs the norm
        engine.step()
        seconds, busy = device.finish() - started, device.busy_seconds - busy_before
    assert engine.was_step_applied()
    assert 1 <= (busy["upload"] + busy["download"]) / busy["compute"] < 1.02
    print(f"A step takes {seconds / busy['compute']:.3f} times its compute.")
    assert seconds <= 1.15 * busy["compute"]


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_weights_that_fit_stay_on_the_device(name, tmp_path):
    model = tiny(name)
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    with simulated():
        paged = overspill.spill(model, roomy(tmp_path, device_memory="64MiB"))
        optimizer = overspill.AdamW(paged.parameters())
        train(paged, optimizer, steps=2)
        before = overspill.stats(paged)["uploaded_bytes"]
        train(paged, optimizer, steps=1)
        assert overspill.stats(paged)["uploaded_bytes"] - before == trained


def test_an_operator_that_cannot_fit_names_the_budget(tmp_path):
    with simulated():
        model = overspill.spill(mlp(width=512), roomy(tmp_path, device_memory="4MiB"))
        with pytest.raises(overspill.ConfigError, match="`device_memory` to at least 5MiB"):
            torch.cat([*list(model.parameters())[::2], copy.deepcopy(model[0].weight)])
        assert mlp_loss(model, 0).isfinite()


def test_edits_views_and_saves(tmp_path):
    plain = mlp(width=512).bfloat16()
    with simulated():
        paged = overspill.spill(copy.deepcopy(plain), tight(plain, tmp_path, device_memory="3MiB"))
        for model in (plain, paged):
            with torch.no_grad():
                model[0].weight[3:5].mul_(2)
                model[0].weight[7] = 1
                model[2].weight.t()[1].zero_()
                model[4].weight.data = model[4].weight.data * 3
                with pytest.raises(RuntimeError):
                    model[6].weight.copy_(torch.ones(3))
        assert_identical(paged[0].weight[3:9].clone(), plain[0].weight[3:9].clone())
        torch.save(paged.state_dict(), tmp_path / "model.pt")
        assert_identical(weights(paged), weights(plain))
    assert_identical(torch.load(tmp_path / "model.pt"), weights(plain))


def test_a_raw_pointer_leads_to_the_values_and_takes_writes(tmp_path):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            out = torch.empty(weight.shape)
            ctypes.memmove(out.data_ptr(), weight.data_ptr(), out.nbytes)
            return out

    plain = mlp(depth=20)
    with simulated():
        paged = overspill.spill(copy.deepcopy(plain), roomy(tmp_path))
        assert_identical(Kernel.apply(paged[0].weight[2:]), plain[0].weight[2:])
        for model in (plain, paged):
            for parameter in model.parameters():  # more than are lent at once
                ctypes.memset(parameter.data_ptr(), 0, 8)
        assert_identical(weights(paged), weights(plain))


@pytest.mark.parametrize("wait", [True, False])
def test_a_checkpoint_moves_between_the_device_and_the_cpu(wait, tmp_path):
    def engine_for(folder, **settings):
        config = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": ADAMW}}
        model = tiny("llama")
        return overspill.initialize(model=model, config=config | tight(model, folder, **settings))[
            0
        ]

    expected = run_engine(engine_for(tmp_path), steps=6)
    with simulated():
        engine = engine_for(tmp_path, device_memory="2MiB")
        run_engine(engine, steps=2)
        saving = engine.save_checkpoint(tmp_path / "run", wait=wait)
        run_engine(engine, steps=2, start=2)
        assert wait or saving.result()
        engine.load_checkpoint(tmp_path / "run")
        assert_identical(run_engine(engine, steps=2, start=2), expected[2:4])
        engine.save_checkpoint(tmp_path / "run")
    engine = engine_for(tmp_path)
    engine.load_checkpoint(tmp_path / "run")
    assert_identical(run_engine(engine, steps=2, start=4), expected[4:])


def test_the_pins_go_with_the_model(tmp_path):
    with simulated() as device:
        model = overspill.spill(mlp(), roomy(tmp_path))
        assert device.pinned
        del model
        gc.collect()
        assert not device.pinned


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_a_gpu_that_is_not_there(tmp_path):
    with pytest.raises(overspill.ConfigError, match="finds no GPU"):
        overspill.spill(mlp(), roomy(tmp_path, device="cuda"))


def test_a_kernels_pointers_last_until_its_launch(tmp_path):
    plain = mlp()
    with simulated():
        paged = overspill.spill(copy.deepcopy(plain), roomy(tmp_path))
        for step in range(12):
            for model in (plain, paged):
                for address in [model[layer].weight.data_ptr() for layer in (0, 2, 4)]:
                    ctypes.memset(address + 4 * step, 0, 4)
            assert_identical(weights(paged), weights(plain))


def test_copies_for_the_host_are_of_any_view(tmp_path):
    plain = mlp()[0].weight.detach()
    with simulated():
        paged = overspill.spill(mlp(), roomy(tmp_path))[0].weight.detach()
        for pick in (lambda w: w, lambda w: w[3:9].t(), lambda w: w[:, ::2].contiguous()):
            part = pick(paged)
            assert_identical(read_to_disk(part._paged_storage, View.of(part)), pick(plain))
