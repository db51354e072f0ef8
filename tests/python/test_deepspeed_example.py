"""One script gives the same losses under DeepSpeed and under Overspill; and users' own configs."""

import contextlib
import copy
import importlib.util
import io
import json
import os
import runpy
import sys
import types
from pathlib import Path

import pytest
import ranks_support
import support
import torch

import overspill

DATA = Path(__file__).parents[1] / "data/deepspeed"
CASES = Path(__file__).parents[3] / "shared/cases"
recorder = types.SimpleNamespace(**runpy.run_path(str(DATA / "record_loop.py")))
# Of the loss, the gradient norm and the rate. They leave room for the rounding of other CPUs.
TOLERANCES = {"fp32": (5e-5, 5e-5, 1e-7), "bf16": (2e-2, 2e-2, 1e-7)}


def run_example(folder):
    folder = folder / str(ranks_support.rank())
    folder.mkdir()
    os.chdir(folder)
    results = {}
    for precision in TOLERANCES:
        sys.argv = ["train.py", "--deepspeed_config", str(recorder.write_config(precision, folder))]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(recorder.EXAMPLE), run_name="__main__")
        results[precision] = recorder.figures(output.getvalue())
    return results


def assert_alike(ours, theirs, precision):
    assert len(ours) == len(theirs) == 12
    largest = (torch.tensor(ours).double() - torch.tensor(theirs)).abs().amax(dim=0)
    assert (largest <= torch.tensor(TOLERANCES[precision])).all(), largest


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_gives_the_losses_that_deepspeed_gave(ranks, tmp_path):
    recorded = json.loads((DATA / "loop.json").read_text())
    for precision, ours in ranks_support.on_ranks(ranks, run_example, tmp_path)[0].items():
        assert_alike(ours, recorded[f"{precision} on {ranks}"], precision)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
@pytest.mark.timeout(900)  # its first use compiles
def test_the_example_gives_the_losses_of_the_installed_deepspeed(tmp_path):
    ours = ranks_support.on_ranks(1, run_example, tmp_path)[0]["fp32"]
    assert_alike(ours, recorder.under_deepspeed("fp32", 1), "fp32")


def users_config(name, old_path, folder):
    if not (CASES / name).exists():
        pytest.skip(f"the users' configs are not in {CASES}")
    (folder / name).write_text((CASES / name).read_text().replace(old_path, str(folder)))
    return folder / name


def with_least_memory(path, model):
    memory = support.tight(model, path.parent, spare=1 << 20)["overspill"]["memory"]
    return overspill.config.load_config(path, overrides={"overspill": {"memory": memory}})


def test_a_config_with_huge_buffers_and_no_optimizer_keeps_every_byte(tmp_path):
    path = users_config("a.yaml", "/nvme", tmp_path)
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(14_412_000).half() for _ in range(3))
    expected = [(p.detach().float() - 0.5).half() for p in model]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 * 2**14)
    config = with_least_memory(path, model)
    engine, *_ = overspill.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(sum(p.sum(dtype=torch.float32) for p in model) / 2**14)  # too small to clip
    engine.step()
    assert all(torch.equal(*pair) for pair in zip(model, expected, strict=True))
    stats = overspill.stats(model)
    assert stats["bytes_read"] > 2 * 14_412_000 and stats["peak_memory_bytes"] < 100e6


def test_the_same_config_with_a_line_out_of_place_is_refused(tmp_path):
    path = users_config("a_as_posted.yaml", "/nvme", tmp_path)
    with pytest.raises(overspill.ConfigError, match=r"a_as_posted.yaml(:|, line )\d+"):
        overspill.initialize(model=support.mlp(), config=path)


def own_fp16_config(folder):
    disk = {"device": "nvme", "nvme_path": str(folder)}
    config = {
        "fp16": {"enabled": True},
        "optimizer": {
            "type": "Adam",
            "params": {"lr": 1e-4, "betas": [0.9, 0.95], "weight_decay": 0.1},
        },
        "activation_checkpointing": {"cpu_checkpointing": True},
        "zero_optimization": {"stage": 3, "offload_param": disk, "offload_optimizer": disk},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
@pytest.mark.parametrize(
    "config_in", [own_fp16_config, lambda folder: users_config("b.json", "/ssd1", folder)]
)
def test_fp16_with_a_dynamic_scale_and_recomputation_equals_explicit_masters(config_in, tmp_path):
    path = config_in(tmp_path)
    plain = support.mlp().half()
    engine, optimizer, *_ = overspill.initialize(
        model=copy.deepcopy(plain), config=with_least_memory(path, plain)
    )
    overspill.checkpointing.configure(None, deepspeed_config=path)
    options = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
    masters = support.Masters(plain, torch.optim.AdamW, loss_scale=2**16, **options)

    def loss_of(forward, step):
        inputs = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
        return (forward(inputs.half()).float() - inputs.sin()).pow(2).sum() / 4

    overflows = 0
    for step in range(10):
        loss = loss_of(lambda x: overspill.checkpointing.checkpoint(engine, x), step)
        engine.backward(loss)
        engine.step()
        expected = loss_of(plain, step)
        (expected * masters.loss_scale).backward()
        norm = masters.clip(1.0)
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
        if norm.isfinite():
            masters.step()
            assert norm > 1 and engine.get_global_grad_norm() == pytest.approx(
                norm.item(), rel=1e-4
            )
        else:
            overflows += 1
            masters.loss_scale /= 2 if overflows > 1 else 1  # the default forgives the first
        masters.zero_grad()
        assert (optimizer.overflow, optimizer.cur_scale) == (~norm.isfinite(), masters.loss_scale)
    assert 1 < engine.skipped_steps == overflows < 7
    torch.testing.assert_close(
        [overspill.utils.safe_get_full_fp32_param(p) for p in engine.parameters()],
        [master for _, master in masters.pairs],
        rtol=0,
        atol=1e-6,
    )
    stats = overspill.stats(engine.module)
    assert stats["tflops"] > 0 and 0 <= stats["io_wait_share"] <= 1
