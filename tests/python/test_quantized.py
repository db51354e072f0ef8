"""Quantized bases, against the same models in stock transformers or their decoded twins."""

import contextlib
import functools
import json

import base_support
import bitsandbytes as bnb
import peft
import pytest
import ranks_support
import support
import test_finetune
import torch
import transformers
from base_support import EXPERTS, bnb_config, config, gradients, small_tiles, with_adapters
from interleaving_support import text_batches, text_loss
from support import assert_identical, language_loss, settled_stats, tiny, train, weights

import overspill
from overspill import _native, hf
from overspill.core.model import decoding, four_bit

KINDS = ["nf4", "nf4 twice", "fp4", "int8"]
Auto = transformers.AutoModelForCausalLM
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def assert_same_gradients(paged, plain, **tolerance):
    losses = [language_loss(each, 0) for each in (paged, plain)]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses, **tolerance)
    found, expected = gradients(paged), gradients(plain)
    assert all(each.any() for each in expected.values())
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.fixture
def base(tmp_path):
    tiny("llama", use_cache=False, attention_bias=True).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("saved", [False, True])
def test_bitsandbytes_gives_stock_codes_and_gradients(kind, name, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("overspill.core.model.bitsandbytes_weights._HOST_ELEMENTS", 1024)
    monkeypatch.setattr(four_bit, "HOST_ELEMENTS", 2048)
    tiny(name).save_pretrained(base := tmp_path / "base")
    plain = Auto.from_pretrained(base, quantization_config=bnb_config(kind))
    if saved:
        plain.save_pretrained(tmp_path / "packed")
        paged = overspill.from_pretrained(tmp_path / "packed", config(tmp_path))
        assert settled_stats(paged)["bytes_written"] == 0
    else:
        paged = overspill.from_pretrained(
            base, config(tmp_path), quantization_config=bnb_config(kind)
        )
    assert all(hasattr(each, "to_plain") for each in paged.parameters())
    assert_identical(weights(paged), weights(plain))
    models = [with_adapters(each) for each in (paged, plain)]
    for module in (x for each in models for x in each.modules() if type(x) is torch.nn.Dropout):
        module.p = 0
    models[0].config.attn_pdrop = 0
    assert_same_gradients(*models, rtol=1e-4, atol=1e-5)


def _qlora(loaders, base, folder, kind, **settings):
    """As the usual scripts do it."""
    arguments = loaders.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=2,
        gradient_checkpointing=True,
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    model = loaders.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=bnb_config(kind), device_map="auto", dtype=torch.bfloat16
    )
    layers = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)
    names = {name.split(".")[-1] for name, x in model.named_modules() if isinstance(x, layers)}
    model = with_adapters(peft.prepare_model_for_kbit_training(model), target_modules=list(names))
    rows = [{"input_ids": row, "labels": row} for row in support.tokens(0, 16)]
    return loaders.Trainer(model, arguments, train_dataset=rows)


def _losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


@pytest.mark.parametrize("kind", ["nf4 twice", "int8"])
def test_a_stock_script_trains_resumes_and_saves_for_stock_peft(kind, base, tmp_path):
    plain = _qlora(transformers, base, tmp_path / "plain", kind)
    plain.train()
    paged = _qlora(hf, base, tmp_path / "paged", kind, deepspeed=config(tmp_path))
    paged.train()
    assert _losses(paged) == pytest.approx(_losses(plain), rel=1e-3)
    resumed = _qlora(hf, base, tmp_path / "resumed", kind, deepspeed=config(tmp_path))
    resumed.train(str(tmp_path / "paged" / "checkpoint-2"))
    assert_identical(weights(resumed.model), weights(paged.model))
    manifest = next((tmp_path / "paged" / "checkpoint-2").rglob("manifest.json"))
    assert not [x for x in json.loads(manifest.read_text())["tensors"] if "base_layer" in x]

    paged.save_model(tmp_path / "adapter")
    plain.model.load_adapter(tmp_path / "adapter", "loaded")
    plain.model.set_adapter("loaded")
    with torch.no_grad():
        torch.testing.assert_close(*(language_loss(x.model.train(), 0) for x in (paged, plain)))


@pytest.mark.parametrize("kind", ["nf4 twice", "int8"])
def test_a_quantized_model_generates_merges_and_saves_as_in_stock(kind, base, tmp_path):
    options = {"quantization_config": bnb_config(kind)}
    results = []
    for number, model in enumerate(
        (
            overspill.from_pretrained(base, config(tmp_path), **options),
            Auto.from_pretrained(base, **options),
        )
    ):
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # which rounds otherwise
        text = model.generate(support.tokens(0), max_new_tokens=4, do_sample=False)
        model.save_pretrained(tmp_path / str(number))
        merged = with_adapters(model).merge_and_unload()
        results.append(
            (text, weights(Auto.from_pretrained(tmp_path / str(number))), weights(merged))
        )
    assert_identical(*results)


def test_micro_batches_share_each_read_of_the_codes(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12}
    tiny("llama", use_cache=False, **sizes).save_pretrained(tmp_path)
    settings = config(tmp_path, "12MiB", accumulation="interleaved")
    model = overspill.from_pretrained(
        tmp_path, settings, quantization_config=bnb_config("nf4 twice")
    )
    model = with_adapters(model, target_modules=["q_proj"])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    read = []
    for count in (1, 1, 4, 4):
        before = settled_stats(model)["bytes_read"]
        overspill.accumulate(text_loss(model), text_batches(0, count))
        read.append(settled_stats(model)["bytes_read"] - before)
    assert overspill.stats(model)["interleaved_micro_batches"] == 4
    assert read[3] < 2 * read[1]


def _twins(name, folder, dtype):
    if name == "fp8":
        packed = base_support.save_fp8(base_support.deepseek(), folder / "packed")
        settings = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(16, 16))
    else:
        packed = base_support.save_mxfp4(base_support.gpt_oss(), folder / "packed")
        settings = transformers.Mxfp4Config(dequantize=True)
    plain = Auto.from_pretrained(packed, quantization_config=settings, dtype=dtype)
    for name, each in plain.named_parameters():  # older releases decode MXFP4 only to bf16
        each.data = each.data.to(dtype) if "experts" in name else each.data
    return packed, plain


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tile_bytes", [2 << 10, 1 << 20])
def test_block_formats_stay_packed_and_give_stock_gradients(name, dtype, tile_bytes, tmp_path):
    packed, plain = _twins(name, tmp_path, dtype)
    with small_tiles(1 << 20, tile_bytes):
        paged = overspill.from_pretrained(packed, config(tmp_path), dtype=dtype)
    assert_identical(weights(paged), weights(plain))
    decoded = base_support.tiled_names(paged)
    assert any("experts" in each for each in decoded)
    storages = [paged.get_parameter(each)._paged_storage for each in decoded]
    tolerance = {} if dtype is torch.float32 else {"rtol": 0.05, "atol": 0.02}
    models = [with_adapters(each, **EXPERTS) for each in (paged, plain)]
    assert_same_gradients(*models, **tolerance)
    train(models[0], overspill.AdamW(models[0].parameters()))
    paged.save_pretrained(tmp_path / "saved")
    assert all(tile.origin is not None for each in storages for tile in each.tiles)


@pytest.mark.parametrize("is_in_place", [True, False])
def test_fp8_blocks_may_be_cut_short(is_in_place, tmp_path, monkeypatch):
    """As in DeepSeek-V3, which stock transformers cannot decode."""
    if not is_in_place:
        monkeypatch.setattr("overspill.core.model.in_place.TensorFile.tensor", lambda *_: None)
    build = functools.partial(base_support.deepseek, kv_lora_rank=24, intermediate_size=72)
    packed = base_support.save_fp8(build(), tmp_path / "packed", block=32)
    twin = base_support.save_fp8(build(), tmp_path / "twin", block=32, decoded=True)
    paged = overspill.from_pretrained(packed, config(tmp_path))
    assert_identical(weights(paged), weights(Auto.from_pretrained(twin)))


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_decoded_weight_that_is_trained_is_stored(name, tmp_path):
    packed, plain = _twins(name, tmp_path, torch.float32)
    paged = overspill.from_pretrained(packed, config(tmp_path), dtype=torch.float32)
    expected = train(plain, torch.optim.AdamW(plain.parameters(), eps=1e-5))
    found = train(paged, overspill.AdamW(paged.parameters(), eps=1e-5))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    support.assert_same_weights(paged, plain, rtol=1e-3, atol=2e-5)


def _on_ranks(packed, folder, options, adapters):
    settings = ranks_support.config(folder, 16)
    model = with_adapters(overspill.from_pretrained(packed, settings, **options), **adapters)
    history = train(model, overspill.AdamW(model.parameters()), ranks_support.language_loss)
    frozen = [each._paged_storage for each in model.parameters() if not each.requires_grad]
    assert all(each.shard_id for each in frozen)
    assert all(x.origin for each in frozen if each.is_tiled for x in each.tiles)
    return history


@pytest.mark.parametrize("name", ["fp8", "nf4 twice"])
def test_ranks_shard_the_codes(name, base, tmp_path):
    options, adapters = {"quantization_config": bnb_config("nf4 twice")}, {}
    if name == "fp8":
        (base, plain), options, adapters = _twins(name, tmp_path, torch.float32), {}, EXPERTS
    else:
        plain = Auto.from_pretrained(base, **options)
    plain = with_adapters(plain, **adapters)
    expected = train(plain, torch.optim.AdamW(plain.parameters()), ranks_support.language_loss)
    histories = ranks_support.on_ranks(2, _on_ranks, base, tmp_path, options, adapters)
    torch.testing.assert_close(ranks_support.mean_history(histories), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "made-up"])
def test_another_format_is_refused_by_name_before_its_weights_are_read(method, base, tmp_path):
    base_support.rewrite(base, lambda *_: {}, {"quant_method": method, "bits": 4})
    with pytest.raises(overspill.ConfigError, match=f"the {method} format"):
        overspill.from_pretrained(base, config(tmp_path))


@pytest.mark.parametrize("target", _native.simd_targets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_instruction_set_decodes_as_pytorch_does(target, dtype):
    generator = torch.Generator().manual_seed(0)
    cases = [
        ((5, 2102), (2, 32)),
        ((1, 77), (1, 64)),
        ((3, 10), (3, 10)),
        ((4, 96), (2, 32)),
        ((1100, 2048), (1, 64)),
    ]
    with contextlib.ExitStack() as stack:
        _native.use_simd_target(target)
        stack.callback(_native.use_simd_target, "")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(4)
        for (shape, block), size, high_first in (
            (case, size, size == 16 and case[1][0] == 1) for case in cases for size in (16, 256)
        ):
            count = shape[0] * shape[1]
            places = torch.randint(size, (count + count % 2,), generator=generator)
            table = torch.randn(size, generator=generator)
            grid = [-(-extent // side) for extent, side in zip(shape, block, strict=True)]
            scales = torch.randn(grid, generator=generator)
            wide = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            expected = table[places[:count]].view(shape) * wide[: shape[0], : shape[1]]
            pairs = places.view(-1, 2) * torch.tensor([16, 1] if high_first else [1, 16])
            codes = (pairs.sum(1) if size == 16 else places[:count]).to(torch.uint8)
            found = decoding.decode(
                codes, table, scales, shape, block, dtype, high_first=high_first
            )
            assert_identical(found, expected.to(dtype))
    with pytest.raises(overspill.Error, match="do not fit"):
        decoding.decode(codes[1:], table, scales, shape, block, dtype)


def _job(folder, model):
    (folder / "job").mkdir()
    return test_finetune.Job(folder / "job", model)


def test_finetune_quantizes_resumes_and_saves_adapters_for_stock_peft(tmp_path):
    job = _job(tmp_path, test_finetune.save_model(tmp_path / "base", test_finetune.llama()))
    flags = "--quantize nf4 --lora 4 --lr 1e-2 --keep-checkpoints --steps"
    job.run(f"{flags} 3")
    with pytest.raises(overspill.ConfigError, match="--quantize was nf4"):
        job.run(f"{flags} 6".replace("--quantize nf4", ""))
    resumed = job.run(f"{flags} 6")
    plain = Auto.from_pretrained(job.model, quantization_config=bnb_config("nf4 twice"))
    tokens = test_finetune.text_tokens()
    assert resumed.losses[0] == pytest.approx(plain.train()(tokens, labels=tokens).loss.item())
    tuned = peft.PeftModel.from_pretrained(plain, job.output / "adapter").train()
    longer = job.run(f"{flags} 7 --restart --overwrite")
    assert longer.losses[:6] == resumed.losses and longer.losses[6] < longer.losses[0]
    assert longer.losses[6] == pytest.approx(tuned(tokens, labels=tokens).loss.item(), rel=1e-5)
    assert not (job.output / "config.json").exists()


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_finetune_adapts_the_experts_of_a_packed_model(name, tmp_path):
    test_finetune.save_model(tmp_path / "packed", test_finetune.llama())
    packed, plain = _twins(name, tmp_path, torch.float32)
    job, tokens = _job(tmp_path, packed), test_finetune.text_tokens()
    with small_tiles():
        losses = job.run("--lora 2 --lr 1e-2 --steps 4 --dtype float32").losses
    assert losses[0] == pytest.approx(plain(tokens, labels=tokens).loss.item(), rel=1e-5)
    tuned = peft.PeftModel.from_pretrained(plain, job.output / "adapter")
    assert tuned(tokens, labels=tokens).loss < losses[3] < losses[0]
    for flags, cure in (("", "Add --lora"), ("--lora 2 --quantize nf4", "Leave out --quantize")):
        with pytest.raises(overspill.ConfigError, match=cure):
            job.run(f"--overwrite {flags}")


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_of_adapters_fits_its_base_whether_quantized_or_not(order, base, tmp_path):
    first, second = (
        with_adapters(overspill.from_pretrained(base, config(tmp_path), **options))
        for options in [{}, {"quantization_config": bnb_config("nf4 twice")}][::order]
    )
    train(first, overspill.AdamW(first.parameters()))
    overspill.save_checkpoint(tmp_path / "run", first, exclude_frozen_parameters=True)
    overspill.load_checkpoint(tmp_path / "run", second)
    trained = [[x.clone() for x in m.parameters() if x.requires_grad] for m in (first, second)]
    assert_identical(*trained)
