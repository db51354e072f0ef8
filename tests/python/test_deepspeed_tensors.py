"""GatheredParameters, safe_get_* and safe_set_*, and that no way of saving loses a value."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import ranks_support
import safetensors.torch
import support
import torch
from deepspeed_support import ADAMW, BF16, SGD, is_divided, masters_of, start, whole_batch_loss
from ranks_support import mlp_loss, on_ranks, rank, size
from support import assert_identical, mlp, run_engine, weights

import overspill as deepspeed
from overspill import utils
from overspill.runtime.zero.partition_parameters import ZeroParamStatus
from overspill.utils import zero_to_fp32
from overspill.zero import GatheredParameters

DATA = Path(__file__).parents[1] / "data/deepspeed"


def check_the_modifier_ranks_edits_reach_all(folder):
    engine = start(mlp(depth=2), folder, ADAMW, BF16)
    model, last = engine.module, size() - 1
    model[2].bias.requires_grad_(False)
    run_engine(engine, mlp_loss, steps=2)
    expected = masters_of(model)
    assert not torch.equal(expected["0.weight"], model[0].weight.float())
    with GatheredParameters(model.parameters(), modifier_rank=last):
        if rank() == last:
            model[0].weight.data[40:] = 0.5
            model[0].bias.data = torch.full((64,), 2.0).bfloat16()
            model[2].bias.data.fill_(3)
        else:
            model[2].weight.data.zero_()  # not this rank's to edit
    expected["0.weight"][40:], expected["0.bias"][:] = 0.5, 2
    assert_identical(masters_of(model), expected)
    assert model[2].bias.eq(3).all() and (size() == 1 or is_divided(model))

    missing = [p for p in model.parameters() if p.ds_status == ZeroParamStatus.NOT_AVAILABLE]
    with GatheredParameters(missing, modifier_rank=0):
        if rank() == 0:
            model[2].bias.data.fill_(4)
    with GatheredParameters(model[0].bias):
        model[0].bias.data.add_(1)
    assert model[2].bias.eq(4).all() and model[0].bias.eq(3).all()
    if rank() == 0:  # only reading, so the others need not come
        with GatheredParameters(model[0].weight, modifier_rank=0):
            assert model[0].weight.ds_numel == model[0].weight.ds_shape.numel() == 64 * 64
    run_engine(engine, mlp_loss, steps=1)  # which compares the ranks' weights


def check_edits_while_the_model_is_built(folder):
    last = size() - 1
    with deepspeed.zero.Init(config_dict_or_path=ranks_support.config(folder)):
        model = mlp(width=300, depth=3)  # of which the last layer is not paged yet
        for layer in model[::2]:
            with GatheredParameters([layer.weight, layer.bias, None], modifier_rank=last):
                if rank() == last:
                    torch.nn.init.constant_(layer.weight, 0.25)
                    torch.nn.init.constant_(layer.bias, 0.25)
    assert all(p.eq(0.25).all() for p in model.parameters())


def check_masters_gradients_and_moments(folder):
    plain = mlp(width=33, depth=2).half()
    plain[2].bias.requires_grad_(False)
    model = mlp(width=33, depth=2).half()
    model[2].bias.requires_grad_(False)
    fp16 = {"fp16": {"enabled": True, "loss_scale": 128}, "gradient_clipping": 0}
    engine = start(model, folder, ADAMW, fp16)
    masters = support.Masters(plain, torch.optim.AdamW, loss_scale=128, lr=1e-2, weight_decay=0)
    weight, master, frozen = model[0].weight, masters.pairs[0][1], model[2].bias
    assert_identical(utils.safe_get_full_optimizer_state(weight, "exp_avg"), torch.zeros(33, 33))
    values = torch.rand(4, 33, 33, generator=torch.Generator().manual_seed(0)) / 8
    length = -(-33 * 33 // size())

    def part(whole):
        return torch.nn.functional.pad(whole.flatten(), (0, length)).split(length)[rank()]

    for step, (cut, kind) in enumerate([(torch.clone, "full"), (part, "local")]):

        def call(verb, what, *arguments, kind=kind):
            return getattr(utils, f"safe_{verb}_{kind}_{what}")(*arguments)

        engine.backward(whole_batch_loss(engine, step))
        (whole_batch_loss(plain, step) * 128).backward()
        assert_identical(call("get", "grad", weight), cut(plain[0].weight.grad.float()))
        call("set", "grad", weight, cut(values[0]))
        plain[0].weight.grad.copy_(values[0])
        call("set", "fp32_param", weight, cut(values[1]))
        assert_identical(weight.detach().clone(), master.copy_(values[1]).half())
        state = masters.inner.state[master]
        state.setdefault("step", torch.tensor(0.0))
        for key, value in zip(("exp_avg", "exp_avg_sq"), values[2:], strict=True):
            call("set", "optimizer_state", weight, cut(value), key)
            state[key] = value.clone()
        engine.step()
        masters.clip(1e9)
        masters.step()
        masters.zero_grad()
        tolerance = {"rtol": 1e-6, "atol": 1e-8}
        torch.testing.assert_close(call("get", "fp32_param", weight), cut(master), **tolerance)
        for key in ("exp_avg", "exp_avg_sq"):
            found = call("get", "optimizer_state", weight, key)
            torch.testing.assert_close(found, cut(state[key]), **tolerance)
        assert call("get", "grad", weight) is call("get", "grad", frozen) is None
        assert call("get", "fp32_param", frozen) is None
        assert call("get", "optimizer_state", frozen, "exp_avg") is None


def tied_model(width=200):
    """It has tied, frozen and tiny weights, and buffers."""
    model = mlp(width, depth=3)
    model[4].weight = model[0].weight
    model[2].weight.requires_grad_(False)
    model.register_buffer("counts", torch.arange(3))
    model.register_buffer("shift", torch.ones(3).bfloat16())
    return model


def check_every_save_is_whole(folder):
    for gathers in (False, True):
        zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": gathers}
        engine = start(tied_model(), folder, ADAMW, BF16, {"zero_optimization": zero})
        run_engine(engine, mlp_loss, steps=1)
        model, out, own = engine.module, folder / f"{gathers}", folder / f"{gathers}{rank()}.pt"
        assert engine.save_16bit_model(out) and engine.save_checkpoint(out)
        expected = weights(model)
        assert [each.shape for each in expected.values()] == [
            each.shape for each in tied_model().state_dict().values()
        ]
        assert not torch.equal(expected["0.weight"], tied_model()[0].weight.bfloat16())
        assert_identical(torch.load(out / "pytorch_model.bin"), expected)
        for enabled in (False, True):
            with GatheredParameters(model.parameters(), modifier_rank=0, enabled=enabled):
                if rank() == size() - 1:
                    torch.save(model.state_dict(), own)
                    assert_identical(torch.load(own), expected)
        consolidated = engine._zero3_consolidated_16bit_state_dict()
        exact = {name: v.float() if v.is_floating_point() else v for name, v in expected.items()}
        exact |= masters_of(model)
        exact["4.weight"] = exact["0.weight"]
        run_engine(engine, mlp_loss, steps=1)
        assert_identical(consolidated, expected if rank() == 0 else None)
        assert_identical(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(out), exact)
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(out, out / "fp32")
        assert_identical(torch.load(out / "fp32/pytorch_model.bin"), exact)


def check_a_custom_load_function(folder):
    saved = start(mlp(width=200, depth=2), folder, ADAMW, BF16)
    run_engine(saved, mlp_loss, steps=2)
    saved.save_checkpoint(folder / "custom")
    expected = masters_of(saved.module)

    same = start(mlp(width=200, depth=2, seed=1), folder, ADAMW, BF16)
    same.load_checkpoint(
        folder / "custom", custom_load_fn=lambda src, dst: dst.load_state_dict(src)
    )
    assert size() == 1 or is_divided(same.module)
    assert_identical(*(run_engine(each, mlp_loss, start=2) for each in (same, saved)))
    assert_identical(masters_of(same.module), masters_of(saved.module))

    def renaming(src, dst):
        dst[0].load_state_dict(src)

    nested = start(torch.nn.Sequential(mlp(width=200, depth=2, seed=1)), folder, ADAMW, BF16)
    with pytest.raises(deepspeed.CheckpointError, match=r"0.0.weight.*load_optimizer_states=False"):
        nested.load_checkpoint(folder / "custom", custom_load_fn=renaming)
    nested.load_checkpoint(folder / "custom", load_optimizer_states=False, custom_load_fn=renaming)
    torch.testing.assert_close(masters_of(nested.module[0]), expected, rtol=2**-8, atol=0)
    assert nested.global_steps == 2


CHECKS = [value for name, value in dict(globals()).items() if name.startswith("check_")]


@pytest.mark.parametrize("check", CHECKS)
def test_on_one_rank(check, tmp_path):
    check(tmp_path)


def all_checks(folder):
    for check in CHECKS:
        check(folder)


def test_on_two_ranks(tmp_path):
    on_ranks(2, all_checks, tmp_path)


def edit_alone(folder):
    engine = start(mlp(), folder, SGD)
    if rank() == 0:
        with GatheredParameters(engine.module[0].bias, modifier_rank=0):
            engine.module[0].bias.data.zero_()
    run_engine(engine, mlp_loss)


def test_an_edit_in_a_block_that_the_others_skip_stops_all_ranks(tmp_path):
    for failure in ranks_support.outcomes_on_ranks(2, edit_alone, tmp_path):
        assert failure.kind == "RankError" and "Enter the block on every rank" in failure.message


def test_a_bf16_master_survives_being_set_and_bad_calls_are_named(tmp_path):
    engine = start(mlp(), tmp_path, ADAMW, BF16)
    weight, frozen = engine.module[0].weight, engine.module[0].bias.requires_grad_(False)
    value = torch.randn(64, 64)
    utils.safe_set_full_fp32_param(weight, value)
    assert_identical(utils.safe_get_full_fp32_param(weight), value)
    engine.backward(mlp_loss(engine, 0))
    gradient = utils.safe_get_full_grad(weight)
    utils.safe_update_full_grad_vectorized([weight, frozen], lambda each, _: -2 * each)
    assert_identical(utils.safe_get_full_grad(weight), -2 * gradient)
    assert not hasattr(weight, "ds_id")
    for problem, call in {
        r"shape \(64, 64\)": lambda: utils.safe_set_full_fp32_param(weight, value[0]),
        "4096 elements": lambda: utils.safe_set_local_grad(weight, value[0]),
        "exp_avg, exp_avg_sq": lambda: utils.safe_get_full_optimizer_state(weight, "sum"),
        "frozen": lambda: utils.safe_set_full_grad(frozen, value[0]),
        "no optimizer": lambda: utils.safe_get_full_optimizer_state(mlp()[0].bias, "exp_avg"),
        "modifier_rank is 1": lambda: GatheredParameters(weight, modifier_rank=1),
    }.items():
        with pytest.raises(deepspeed.Error, match=problem):
            call()


def read_folder(folder, name):
    load = torch.load if name.endswith(".bin") else safetensors.torch.load_file
    index = folder / f"{name}.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {name}
    assert {path.name for path in folder.iterdir()} - {index.name} == files
    return {key: value for file in files for key, value in load(folder / file).items()}


def test_a_checkpoint_converts_to_fp32_files_and_loads_into_a_model(tmp_path, monkeypatch):
    engine = start(tied_model(), tmp_path, ADAMW, BF16)
    run_engine(engine, mlp_loss, steps=2)
    run = tmp_path / "run"
    engine.save_checkpoint(run, "lean", exclude_frozen_parameters=True)
    engine.save_checkpoint(run)
    get = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    expected = get(run)
    for name in ("pytorch_model.bin", "model.safetensors"):
        for shard_size in (None, "200KB", "5GB"):  # each replaces the one before
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(
                run, tmp_path / name, shard_size, safe_serialization=name.startswith("model")
            )
            assert_identical(read_folder(tmp_path / name, name), expected)
            assert (tmp_path / name / name).exists() == (shard_size != "200KB")
    assert_identical({k: v.contiguous() for k, v in get(run, lazy_mode=True).items()}, expected)

    plain = zero_to_fp32.load_state_dict_from_zero_checkpoint(tied_model(), run)
    paged = start(tied_model(), tmp_path, ADAMW, BF16).module
    zero_to_fp32.load_state_dict_from_zero_checkpoint(paged, run)
    assert_identical([masters_of(plain), masters_of(paged)], [masters_of(engine.module)] * 2)
    with pytest.raises(deepspeed.CheckpointError, match=r"shape \(200, 200\) there"):
        zero_to_fp32.load_state_dict_from_zero_checkpoint(tied_model(8), run)

    del expected["2.weight"]
    assert_identical(get(run, exclude_frozen_parameters=True), expected)
    monkeypatch.setattr(sys, "argv", ["", str(run), str(tmp_path / "lean"), "-t", "lean"])
    with pytest.warns(UserWarning, match="without its frozen weights, such as 2.weight"):
        zero_to_fp32.main()
    assert_identical(read_folder(tmp_path / "lean", "pytorch_model.bin"), expected)
    with pytest.raises(deepspeed.CheckpointError, match="no latest checkpoint"):
        get(tmp_path / "model.safetensors")


@pytest.mark.parametrize("name", ["fp32_two_ranks", "bf16_three_ranks"])
def test_deepspeeds_own_checkpoints_convert_too(name, tmp_path):
    folder = shutil.copytree(DATA / name, tmp_path / name)
    saved = safetensors.torch.load_file(folder / "expected.safetensors")
    expected = {
        key.partition("/")[2]: value.float()
        for key, value in saved.items()
        if key.startswith(("weights/", "frozen/", "buffers/"))
    }
    expected["head.weight"] = expected["embed.weight"]
    model = runpy.run_path(str(DATA / "job.py"))["Model"]()
    assert_identical(
        weights(zero_to_fp32.load_state_dict_from_zero_checkpoint(model, folder)), expected
    )

    get = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    deepspeed.save_checkpoint(folder, mlp(), tag="migrated")
    assert_identical(get(folder), weights(mlp()))
    assert_identical(get(folder, "global_step4"), expected)
