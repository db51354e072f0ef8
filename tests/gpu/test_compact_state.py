"""8-bit state, Adafactor and Muon on the GPU."""

import pytest
import test_8bit
import test_adafactor_muon as eager
import torch
from gpu_support import assert_close, twins
from support import assert_identical, mlp, mlp_loss, roomy, train

import overspill
from overspill.core.optim import pieces


def on_noise(folder, dtype, steps=range(4), source=None, **settings):
    model = overspill.spill(mlp(300, 8).to(dtype), roomy(folder, **settings))
    optimizer = overspill.AdamW8bit(model.parameters())
    if source:
        overspill.load_checkpoint(source, model, optimizer)
    eager.step_on_noise(list(model.parameters()), optimizer, dtype, steps)
    return model, optimizer


@pytest.mark.parametrize("dtype", test_8bit.DTYPES)
@pytest.mark.parametrize("budget", [None, "4MiB"])
def test_8bit_state_gives_the_hosts_updates(budget, dtype, tmp_path):
    first = eager.masters_of(mlp(300, 8).to(dtype))
    found, expected = (
        eager.masters_of(on_noise(tmp_path, dtype, **settings)[0])
        for settings in ({"device_memory": budget}, {"device": "cpu"})
    )
    for old, own, hosts in zip(first, found, expected, strict=True):
        assert test_8bit.error(own - old, hosts - old) < 0.02


def test_8bit_state_stays_compact_on_the_gpu_and_resumes_exactly(tmp_path):
    model, optimizer = on_noise(tmp_path, torch.bfloat16)
    stats, count = overspill.stats(model), sum(each.numel() for each in model.parameters())
    assert 5 * count < stats["stage_resident_bytes"] < 7.5 * count
    overspill.save_checkpoint(tmp_path / "run", model, optimizer)
    eager.step_on_noise(list(model.parameters()), optimizer, torch.bfloat16, range(4, 6))
    resumed, _ = on_noise(tmp_path, torch.bfloat16, range(4, 6), tmp_path / "run")
    assert_identical(eager.masters_of(resumed), eager.masters_of(model))


@pytest.mark.parametrize("budget", [None, "3MiB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", ["adafactor", "averaged", "muon"])
def test_adafactor_and_muon_follow_the_stock_ones(case, dtype, budget, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_GPU_ELEMENTS", 512)
    eager.assert_matches_stock(case, dtype, roomy(tmp_path, device_memory=budget))


@pytest.mark.parametrize("kind", [overspill.Adafactor, overspill.Muon, torch.optim.RMSprop])
def test_state_that_fits_stays_on_the_gpu(kind, tmp_path):
    dtype = torch.float32 if kind is torch.optim.RMSprop else torch.bfloat16
    model = overspill.spill(mlp(300, 3).to(dtype), roomy(tmp_path))
    train(model, optimizer := kind(model.parameters()), mlp_loss)
    before = overspill.stats(model)
    train(model, optimizer, mlp_loss)
    assert [
        overspill.stats(model)[x] - before[x] for x in ("uploaded_bytes", "downloaded_bytes")
    ] == [0, 0]


def test_torchs_own_optimizer_on_a_small_budget(tmp_path):
    models = twins(mlp(300, 8), tmp_path, device_memory="4MiB")
    assert_close(*(train(x, torch.optim.NAdam(x.parameters(), eps=1e-4), mlp_loss) for x in models))
