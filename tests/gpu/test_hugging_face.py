"""The Trainer, TRL's trainers and Accelerate, beside the stock ones on the same GPU."""

import accelerate
import hf_support
import pytest
import torch
from gpu_support import ADAMW, assert_all_paged_on_gpu, assert_close
from hf_support import assert_same_log, on_disk, our_trainer, stock_trainer, trained
from support import assert_identical, language_loss, mlp, mlp_loss, tiny, weights

import overspill.hf


@pytest.fixture(autouse=True)
def fresh_state():
    hf_support.reset_accelerate()


def test_the_trainer_evaluates_and_resumes_with_dropout(tmp_path):
    options = {"keywords": {"eval_dataset": hf_support.rows(4, seed=1)}}
    stock = stock_trainer(tmp_path, tiny("gpt2"), use_cpu=False, **options)
    expected, evaluation = trained(stock), stock.evaluate()["eval_loss"]
    options |= {"save_strategy": "steps", "save_steps": 3}
    ours = our_trainer(tmp_path, tiny("gpt2"), **options)
    assert_same_log(log := trained(ours), expected, rtol=1e-4)
    assert_close(ours.evaluate()["eval_loss"], evaluation)
    assert_all_paged_on_gpu(ours.model)
    resumed = our_trainer(tmp_path, tiny("gpt2", seed=1), **options)
    assert_close(trained(resumed, tmp_path / "ours/checkpoint-3"), log)
    ours.save_model(tmp_path / "model")
    hf_support.assert_saved_whole(tmp_path / "model", ours.model.cpu())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainer_in_16_bits(precision, tmp_path):
    stock = stock_trainer(tmp_path, tiny("llama"), use_cpu=False, **{precision: True})
    expected = trained(stock, keys=["loss"])
    hf_support.reset_accelerate()
    block = {"enabled": True, **({"initial_scale_power": 8} if precision == "fp16" else {})}
    ours = our_trainer(tmp_path, tiny("llama"), {precision: block}, **{precision: True})
    assert_same_log(trained(ours, keys=["loss"]), expected, rtol=5e-3)


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_with_no_deepspeed_config_mixed_precision_is_accelerates(precision, tmp_path):
    def run(library, **more):
        hf_support.reset_accelerate()
        scaling = accelerate.utils.GradScalerKwargs(init_scale=2.0**24, growth_interval=2)
        accelerator = library.Accelerator(
            mixed_precision=precision, kwargs_handlers=[scaling], **more
        )
        model, scales = mlp(), []
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for step in range(8):
            accelerator.backward(mlp_loss(model, step) * 16)
            optimizer.step()
            optimizer.zero_grad()
            scales.append(accelerator.scaler.get_scale() if accelerator.scaler else 1)
        return scales, weights(model)

    expected, actual = run(accelerate), run(overspill.hf, overspill=on_disk(tmp_path))
    assert actual[0] == expected[0] and (precision == "bf16" or len(set(expected[0])) > 1)
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "lora"), [("SFT", True), ("DPO", False)])
def test_trl_loads_by_name_trains_and_resumes(kind, lora, tmp_path):
    pytest.importorskip("trl", reason="TRL is not installed")
    import trl_support

    tiny("llama", attn_implementation="eager").save_pretrained(tmp_path / "base")
    trl_support.check_against_stock(tmp_path, kind, lora, use_cpu=False)


def test_accelerate_with_accumulation_and_a_loader(tmp_path):
    def run(accelerator):
        model = tiny("llama")
        loader = torch.utils.data.DataLoader(hf_support.rows(16), batch_size=2)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        seen = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
                optimizer.step()
                optimizer.zero_grad()
            seen.append(loss.item())
        return model, seen

    _, expected = run(accelerate.Accelerator(gradient_accumulation_steps=2))
    ours = overspill.hf.Accelerator(gradient_accumulation_steps=2, overspill=on_disk(tmp_path))
    model, actual = run(ours)
    assert_close(actual, expected)
    assert_all_paged_on_gpu(model)
    ours.save_state(tmp_path / "state")
    loss = language_loss(model, 0)
    model.lm_head.weight.data.zero_()
    ours.load_state(tmp_path / "state")
    assert_identical(language_loss(model, 0), loss)
