"""PyTorch's loop and DeepSpeed's, beside plain PyTorch on the same GPU."""

import copy

import pytest
import random_programs
import support
import torch
from gpu_support import (
    ADAMW,
    MODELS,
    WIDE,
    assert_all_paged_on_gpu,
    assert_close,
    assert_trains_alike,
    cramped,
    twins,
)
from support import assert_identical, language_loss, mlp, roomy, run_engine, tiny, train, weights

import overspill


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.smoke), *MODELS[1:]])
def test_models_match_pytorch(name, tmp_path):
    plain, paged = twins(tiny(name), tmp_path, device_memory="2MiB")
    assert_trains_alike(plain, paged, steps=4, micro_steps=2)
    assert_all_paged_on_gpu(paged)
    stats = overspill.stats(paged)
    assert stats["uploaded_bytes"] > 0 == stats["unpinned_bytes"]
    assert (stats["downloaded_bytes"] == 0) == (name == "lora")


@pytest.mark.parametrize("micro_steps", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_least_budgets_change_no_bit(dtype, micro_steps, tmp_path):
    def run(config):
        model = overspill.spill(
            tiny("llama", attn_implementation="eager", **WIDE).to(dtype), config
        )
        history = train(
            model, overspill.AdamW(model.parameters(), **ADAMW), micro_steps=micro_steps
        )
        return (history, weights(model)), overspill.stats(model)

    model = tiny("llama", **WIDE).to(dtype)
    with pytest.raises(overspill.ConfigError, match="device_memory") as refusal:
        run(support.tight(model, tmp_path, device_memory=1))
    least = support.named_minimum(refusal.value)
    actual, stats = run(support.tight(model, tmp_path, device_memory=least))
    assert_identical(actual, run(roomy(tmp_path, device_memory=2 * least))[0])
    assert stats["stage_peak_bytes"] <= least and stats["bytes_read"] > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_initialize_matches_pytorch_with_masters(precision, tmp_path):
    plain = tiny("llama").cuda()
    blocks = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "loss_scale": 128}}
    config = {
        **cramped(plain, tmp_path),
        **({precision: blocks[precision]} if precision in blocks else {}),
        "optimizer": {"type": "AdamW", "params": ADAMW},
    }
    engine, *_ = overspill.initialize(model=tiny("llama"), config=config)
    for parameter in plain.parameters():  # and not the buffers
        parameter.data = parameter.data.to(engine.module.dtype)
    scale = 128 if precision == "fp16" else 1
    masters = support.Masters(plain, torch.optim.AdamW, scale, **ADAMW)
    expected = train(plain, masters, lambda *each: language_loss(*each) * scale, steps=5)
    expected[:, 0] /= scale
    tolerance = 1e-4 if precision == "fp32" else 1e-2
    torch.testing.assert_close(run_engine(engine, steps=5), expected, rtol=tolerance, atol=0)


def test_autocast_and_recomputation(tmp_path):
    def loss_of(model, step):
        with torch.autocast("cuda", torch.bfloat16):
            return language_loss(model, step)

    histories = []
    for model, library in zip(twins(tiny("gpt2"), tmp_path), (torch.optim, overspill), strict=True):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        histories.append(train(model, library.AdamW(model.parameters(), **ADAMW), loss_of))
    torch.testing.assert_close(*histories, rtol=5e-3, atol=0)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_pytorchs_own_optimizer(options, tmp_path):
    pair = twins(tiny("llama"), tmp_path)
    assert_close(*(train(each, torch.optim.AdamW(each.parameters(), **options)) for each in pair))


def test_autocast_with_a_gradient_scaler(tmp_path):
    losses = []
    for model, library in zip(
        twins(tiny("llama"), tmp_path), (torch.optim, overspill), strict=True
    ):
        optimizer, scaler = library.AdamW(model.parameters()), torch.amp.GradScaler()
        for _ in range(4):
            with torch.autocast("cuda"):
                loss = language_loss(model, 0)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=2e-3)


def test_a_stream_of_the_users_own(tmp_path):
    plain, paged = twins(mlp(width=512, depth=6), tmp_path)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert_trains_alike(plain, paged, support.mlp_loss)
    torch.cuda.current_stream().wait_stream(side)
    assert_trains_alike(plain, paged, support.mlp_loss)


def test_random_programs(tmp_path):
    random_programs.check([random_programs.play_all(tmp_path)])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("activations", ["memory", "disk"])
def test_a_run_resumes_with_its_dropout(precision, activations, tmp_path):
    def start():
        model = tiny("gpt2")
        config = {
            **cramped(model, tmp_path, activations=activations),
            precision: {"enabled": True, **({"loss_scale": 128} if precision == "fp16" else {})},
            "optimizer": {"type": "AdamW", "params": ADAMW},
        }
        return overspill.initialize(model=model, config=config)[0]

    engine, resumed = start(), start()
    run_engine(engine)
    saving = engine.save_checkpoint(tmp_path / "run", wait=False)
    expected = language_loss(engine, 0)
    saving.result()
    resumed.load_checkpoint(tmp_path / "run")
    assert_identical(language_loss(resumed, 0), expected)


@pytest.mark.parametrize("wait", [True, False])
def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(wait, tmp_path):
    def engine_on(device):
        model = mlp(width=256)
        config = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": ADAMW}}
        config |= cramped(model, tmp_path, device=device)
        return overspill.initialize(model=model, config=config)[0]

    on_gpu, on_cpu = engine_on("cuda"), engine_on("cpu")
    run_engine(on_gpu, support.mlp_loss, steps=2)
    saving = on_gpu.save_checkpoint(tmp_path / "first", wait=wait)
    expected = run_engine(on_gpu, support.mlp_loss, start=2)
    assert wait or saving.result()
    on_cpu.load_checkpoint(tmp_path / "first")
    on_cpu.save_checkpoint(tmp_path / "second")
    on_gpu.load_checkpoint(tmp_path / "second")
    assert_identical(run_engine(on_gpu, support.mlp_loss, start=2), expected)


def test_a_cuda_graph_is_refused(tmp_path, monkeypatch):
    _, model = twins(mlp(), tmp_path)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for use in (model[0].weight.sum, model[0].weight.data_ptr):
        with pytest.raises(overspill.Error, match="CUDA graph"):
            use()


def test_a_budget_that_the_gpu_lacks_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="are free on the GPU"):
        overspill.spill(mlp(), roomy(tmp_path, device_memory="4TiB"))


def test_an_operator_that_cannot_fit_names_the_budget(tmp_path):
    model = overspill.spill(mlp(width=512), roomy(tmp_path, device_memory="4MiB"))
    with pytest.raises(overspill.ConfigError, match="`device_memory` to at least 5MiB"):
        torch.cat([*list(model.parameters())[::2], copy.deepcopy(model[0].weight)])
    assert_close(support.mlp_loss(model, 0), support.mlp_loss(mlp(width=512).cuda(), 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_16_bit_gradients_sum_as_in_fp32(dtype, tmp_path):
    plain, paged = twins(support.mlp(depth=2).to(dtype), tmp_path)
    parts = []
    for step in range(12):
        support.mlp_loss(paged, step).backward()
        parts.append(torch.autograd.grad(support.mlp_loss(plain, step), plain[0].weight)[0])
    exact = sum((part.float() for part in parts[2:]), (parts[0] + parts[1]).float())
    assert (paged[0].weight.grad != exact.to(dtype)).float().mean() < 0.01
