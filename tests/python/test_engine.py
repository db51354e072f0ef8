"""DeepSpeed's loop, with the kinds of config that its users bring."""

import argparse
import copy
import json

import pytest
import support
import torch
from support import (
    assert_identical,
    assert_same_weights,
    mlp,
    mlp_loss,
    run_engine,
    tight,
    tiny,
    train,
)

import overspill

SGD_BLOCK = {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}


def start(model, folder, settings, **arguments):
    config = {**tight(model, folder, spare=1 << 20), **settings}
    return overspill.initialize(model=copy.deepcopy(model), config=config, **arguments)[0]


def test_four_micro_batches_equal_one_batch(tmp_path):
    plain = tiny("llama")
    engine = start(
        plain, tmp_path, {**SGD_BLOCK, "train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
    )
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    for step in range(3):
        batch = support.tokens(step, rows=8)
        expected = train(plain, optimizer, lambda m, _, b=batch: m(input_ids=b, labels=b).loss, 1)
        applied = []
        for micro_batch in batch.split(2):
            engine.backward(engine(input_ids=micro_batch, labels=micro_batch).loss)
            engine.step()
            applied.append(engine.was_step_applied())
        assert applied == [False, False, False, True]
        assert engine.get_global_grad_norm() == pytest.approx(expected[0, 1].item(), rel=1e-5)
        assert_same_weights(engine.module, plain)
    assert (engine.micro_steps, engine.global_steps, engine.global_samples) == (12, 3, 24)


@pytest.mark.parametrize("limit", [1e-3, 1e3, 0])
def test_clipping_matches_pytorch_and_the_norm_is_from_before_it(limit, tmp_path):
    plain = mlp()
    engine = start(plain, tmp_path, {**SGD_BLOCK, "gradient_clipping": limit})
    expected = train(
        plain, torch.optim.SGD(plain.parameters(), lr=0.5), mlp_loss, clip=limit or 1e9
    )
    torch.testing.assert_close(run_engine(engine, mlp_loss), expected, rtol=1e-5, atol=0)
    assert_same_weights(engine.module, plain)


def test_five_groups_learn_alike_in_ram_and_on_disk(tmp_path):
    initial = tiny("llama")
    results = []
    for config in (support.roomy(tmp_path), tight(initial, tmp_path)):
        model = copy.deepcopy(initial)
        parameters = list(model.parameters())
        groups = [{"params": parameters[i::5], "lr": 1e-3 * (i + 1)} for i in range(5)]
        config["optimizer"] = {"type": "Adam"}
        engine, *_ = overspill.initialize(model=model, model_parameters=groups, config=config)
        results.append((run_engine(engine, steps=30), support.weights(model)))
    assert_identical(*results)
    assert not any(torch.equal(results[0][1][name], p) for name, p in initial.named_parameters())


def test_dynamic_loss_scale_skips_then_matches_masters(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 26, "hysteresis": 1}
    engine = start(mlp(), tmp_path, {**SGD_BLOCK, "fp16": fp16})
    plain = mlp().half()
    with pytest.warns(RuntimeWarning, match="skipped.*loss scale is now"):  # noqa: PT031
        while not engine.was_step_applied():
            assert_same_weights(engine.module, plain, rtol=0, atol=0)
            run_engine(engine, mlp_loss, steps=1)
    scale = engine.loss_scale
    assert scale == 2 ** (26 - engine.skipped_steps)
    masters = support.Masters(plain, torch.optim.SGD, loss_scale=scale, lr=0.5)
    expected = train(plain, masters, lambda model, step: mlp_loss(model, step) * scale, steps=1)
    assert engine.get_global_grad_norm() == pytest.approx(expected[0, 1].item(), rel=1e-5)
    assert_same_weights(engine.module, plain)


def test_a_skipped_step_moves_neither_weights_nor_schedule(tmp_path):
    warmup = {
        "warmup_min_lr": 0.1,
        "warmup_max_lr": 0.5,
        "warmup_num_steps": 4,
        "warmup_type": "linear",
    }
    engine = start(
        mlp(), tmp_path, {**SGD_BLOCK, "scheduler": {"type": "WarmupLR", "params": warmup}}
    )
    with pytest.warns(RuntimeWarning, match="skipped"):
        run_engine(engine, lambda model, step: mlp_loss(model, step) * torch.nan, steps=1)
    assert_same_weights(engine.module, mlp(), rtol=0, atol=0)
    rates = []
    for _ in range(7):
        rates += engine.get_lr()
        run_engine(engine, mlp_loss, steps=1)
    assert rates == pytest.approx([0.1, 0.1, 0.2, 0.3, 0.4, 0.5, 0.5])


def test_gradients_can_be_summed_in_fp32(tmp_path):
    settings = {"gradient_accumulation_steps": 4, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = start(mlp(), tmp_path, {**SGD_BLOCK, **settings, "bf16": {"enabled": True}})
    plain = mlp().bfloat16()
    total = [torch.zeros(p.shape) for p in plain.parameters()]
    for step in range(4):
        gradients = torch.autograd.grad(mlp_loss(plain, step) / 4, list(plain.parameters()))
        torch._foreach_add_(total, gradients)
        engine.backward(mlp_loss(engine, step))
    assert_identical([p.grad.clone() for p in engine.parameters()], total)
    for _ in range(4):
        engine.step()
    expected = (plain[0].weight.float() - 0.5 * total[0]).bfloat16()
    torch.testing.assert_close(engine.module[0].weight.detach().clone(), expected)


@pytest.mark.parametrize("settings", [{}, {"bf16": {"enabled": True}}])
def test_fp32_adapters_on_a_bf16_base_keep_their_types(settings, tmp_path):
    plain = support.with_lora(tiny("llama").bfloat16())
    plain.register_buffer("extra", torch.ones(3))
    engine = start(plain, tmp_path, {**SGD_BLOCK, **settings})
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
    train(plain, optimizer, steps=1)
    run_engine(engine, steps=1)
    assert {p.dtype for p in plain.parameters()} == {torch.float32, torch.bfloat16}
    assert_same_weights(engine.module, plain)  # and the same types
    expected = train(plain, optimizer, start=1)
    torch.testing.assert_close(run_engine(engine, start=1), expected, rtol=1e-2, atol=0)


def test_modules_that_transformers_keeps_in_fp32_compute_in_fp32(tmp_path):
    tiny("t5").save_pretrained(tmp_path / "base")
    plain = type(tiny("t5")).from_pretrained(tmp_path / "base", dtype=torch.float16)
    assert {p.dtype for p in plain.parameters()} == {torch.float32, torch.float16}
    engine = start(plain, tmp_path, {"fp16": {"enabled": True}})
    assert_identical(support.language_loss(engine, 0), support.language_loss(plain, 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "Adagrad", "RMSprop"])
def test_a_torch_optimizer_and_its_scheduler_can_be_passed_in(name, tmp_path):
    plain, model = mlp(), mlp()
    optimizers = [
        getattr(torch.optim, name)(m.parameters(), lr=1e-3, weight_decay=0.1)
        for m in (plain, model)
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    engine, optimizer, _, schedule = overspill.initialize(
        model=model,
        optimizer=optimizers[1],
        lr_scheduler=schedules[1],
        config=tight(model, tmp_path),
    )
    for step in range(3):
        train(plain, optimizers[0], mlp_loss, steps=1, start=step)
        schedules[0].step()
    run_engine(engine, mlp_loss)
    assert schedule is schedules[1]
    assert type(optimizer) is getattr(overspill, name, torch.optim.RMSprop)
    assert_same_weights(model, plain)


def test_a_scheduler_still_steers_after_the_optimizer_state_is_loaded(tmp_path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append("step"))
    optimizer.register_load_state_dict_post_hook(lambda each: seen.append(len(each.state)))
    engine = overspill.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=tight(model, tmp_path)
    )[0]
    run_engine(engine, mlp_loss, steps=1)
    optimizer.load_state_dict(optimizer.state_dict())
    run_engine(engine, mlp_loss, steps=2)
    assert engine.get_lr() == [0.125]
    assert seen == ["step", 8, "step", "step"]


def test_half_of_each_loop_is_refused(tmp_path):
    engine = start(mlp(), tmp_path, {**SGD_BLOCK, "fp16": {"enabled": True, "loss_scale": 64}})
    mlp_loss(engine, 0).backward()
    with pytest.raises(overspill.Error, match=r"Call engine.backward\(loss\)"):
        engine.step()
    engine.zero_grad()
    engine.backward(mlp_loss(engine, 0))
    with pytest.raises(overspill.Error, match=r"call engine.step\(\)"):
        engine.optimizer.step()
    assert_same_weights(engine.module, mlp().half(), rtol=0, atol=0)
    engine.step()
    assert engine.was_step_applied()


def test_sparse_gradients_are_clipped(tmp_path):
    plain = torch.nn.Embedding(50, 8, sparse=True)
    engine = start(plain, tmp_path, SGD_BLOCK)
    run_engine(engine, lambda model, _: 100 * model(torch.tensor([1, 1, 4])).sum(), steps=1)
    assert (engine.module.weight - plain.weight).norm().item() == pytest.approx(0.5)


def test_the_loader_and_a_config_file_named_in_args(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({**tight(mlp(), tmp_path), "train_batch_size": 4})
    )
    arguments = argparse.Namespace(deepspeed_config=str(tmp_path / "config.json"))
    engine, _, loader, _ = overspill.initialize(arguments, mlp(), training_data=list(range(10)))
    assert [len(batch) for batch in loader] == [4, 4, 2]
    with pytest.raises(overspill.ConfigError, match="no optimizer"):
        engine.step()


def test_what_would_train_wrongly_is_refused(tmp_path, monkeypatch):
    config = {**tight(mlp(), tmp_path), "bf16": {"enabled": True}}
    with pytest.raises(overspill.ConfigError, match=r"RMSprop .* without fp32 masters"):
        overspill.initialize(model=mlp(), optimizer=torch.optim.RMSprop, config=config)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(overspill.ConfigError, match="WORLD_SIZE"):
        overspill.initialize(model=mlp(), config=config)


def offload_config(model, folder, **buffers):
    """DeepSpeed's way to name the folder, with its knobs set as given."""
    device = {"device": "nvme", "nvme_path": str(folder)}
    zero = {
        "stage": 3,
        "stage3_prefetch_bucket_size": 1e12,
        "stage3_max_reuse_distance": 1e12,
        "offload_param": {**device, **buffers},
        "offload_optimizer": device,
    }
    return {
        "zero_optimization": zero,
        "overspill": {"memory": tight(model, folder)["overspill"]["memory"]},
    }


class TwelveAtOnce(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = torch.nn.ParameterList(torch.randn(64, 64) / 8 for _ in range(12))

    def forward(self, inputs):
        return torch.linalg.multi_dot([inputs, *self.factors])


@pytest.mark.parametrize(
    ("build", "loss_of", "buffers"),
    [
        (TwelveAtOnce, mlp_loss, {"buffer_count": 2}),
        (
            lambda: torch.nn.Embedding(5000, 64),
            lambda m, i: m(support.tokens(i) * 39).sin().mean(),
            {"buffer_size": 1000},
        ),
    ],
)
def test_deepspeeds_buffer_limits_do_not_matter(build, loss_of, buffers, tmp_path):
    plain = build()
    config = {**offload_config(plain, tmp_path, **buffers), **SGD_BLOCK}
    engine, *_ = overspill.initialize(model=copy.deepcopy(plain), config=config)
    expected = train(plain, torch.optim.SGD(plain.parameters(), lr=0.5), loss_of)
    torch.testing.assert_close(run_engine(engine, loss_of), expected, rtol=1e-4, atol=0)
    assert_same_weights(engine.module, plain)


@pytest.mark.parametrize("count", [14_412_000, 14_155_775, 14_155_777])
def test_a_shard_of_an_awkward_size_comes_back_whole(count, tmp_path):
    """The config asks for five buffers of 1e9 elements, and has no batch size or optimizer."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(count).half() for _ in range(3))
    expected = [(p.detach().float() - 2).half() for p in model]
    config = offload_config(model, tmp_path, buffer_size=1e9, buffer_count=5, max_in_cpu=1e9)
    engine, *_ = overspill.initialize(
        model=model,
        optimizer=overspill.SGD(model.parameters(), lr=1),
        config={**config, "gradient_clipping": 0},
    )
    for _ in range(2):
        engine.backward(sum(p.sum(dtype=torch.float32) for p in model))
        engine.step()
    assert all(torch.equal(*each) for each in zip(model, expected, strict=True))
    stats = overspill.stats(model)
    assert stats["bytes_read"] > 6 * count
    assert stats["peak_memory_bytes"] < 100e6


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_a_gpu_that_is_not_there(tmp_path):
    with pytest.raises(overspill.ConfigError, match="finds no GPU"):
        overspill.spill(support.mlp(), support.roomy(tmp_path, device="cuda"))
