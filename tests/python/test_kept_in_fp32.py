"""A cast to 16 bits spares the weights that transformers spares when it loads in that type."""

import peft
import pytest
import torch
from deepspeed_support import ADAMW, masters_of
from hf_support import on_disk, reset_accelerate
from support import assert_identical, language_loss, run_engine, tiny
from transformers import T5Config, T5ForConditionalGeneration

import overspill
from overspill.hf import Accelerator


class StrictT5(T5ForConditionalGeneration):
    _keep_in_fp32_modules_strict = ["encoder.*.wo"]  # noqa: RUF012


def through_engine(model, config):
    return overspill.initialize(model=model, config=config)[0]


def through_accelerator(model, config):
    reset_accelerate()
    return Accelerator(overspill=config).prepare(model)


@pytest.fixture(params=[through_engine, through_accelerator])
def prepare(request):
    yield request.param
    reset_accelerate()


@pytest.mark.parametrize(
    ("saved", "precision", "dtype"),
    [
        (torch.float32, "fp16", torch.float16),
        (torch.float32, "bf16", torch.bfloat16),
        (torch.bfloat16, "fp16", torch.float16),
    ],
)
def test_weights_and_logits_are_those_of_transformers(tmp_path, prepare, saved, precision, dtype):
    config = T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = StrictT5(config).to(saved).eval()
    model.save_pretrained(tmp_path / "model")
    stock = StrictT5.from_pretrained(tmp_path / "model", dtype=dtype)
    assert {parameter.dtype for parameter in stock.parameters()} == {dtype, torch.float32}
    prepared = prepare(model, {precision: True, **on_disk(tmp_path)})
    ours = {name: value.clone() for name, value in model.state_dict().items()}
    torch.testing.assert_close(ours, dict(stock.state_dict()), rtol=0, atol=0)
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), torch.arange(16)[None])
    assert torch.equal(prepared(**inputs).logits, stock(**inputs).logits)


def test_an_fp32_copy_of_the_head_runs_under_autocast(tmp_path, prepare):
    adapter = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny("llama").bfloat16(), adapter).eval()
    model.base_model.model.lm_head.modules_to_save.float()
    with torch.autocast("cpu", torch.bfloat16):
        expected = language_loss(model, 0).item()
    prepared = prepare(model, {"bf16": True, **on_disk(tmp_path)})
    assert language_loss(prepared, 0).item() == pytest.approx(expected, rel=1e-6)


def test_a_run_that_had_them_in_16_bits_resumes_with_their_masters(tmp_path):
    config = {"fp16": {"enabled": True, "loss_scale": 1}, **ADAMW, **on_disk(tmp_path)}
    model = tiny("t5")
    for module in model.modules():
        module._keep_in_fp32_modules = None
    first = through_engine(model, config)
    run_engine(first, steps=2)
    first.save_checkpoint(tmp_path / "saved")
    second = through_engine(tiny("t5"), config)
    second.load_checkpoint(tmp_path / "saved")
    assert [len({p.dtype for p in each.parameters()}) for each in (first, second)] == [1, 2]
    assert_identical(masters_of(second), masters_of(first))
