"""Tiles, weights that are read in place, and quantized bases."""

import copy

import base_support
import pytest
import support
import torch
import transformers
from base_support import EXPERTS, bnb_config, config, gradients, small_tiles, with_adapters
from gpu_support import IS_FAKE, assert_all_paged_on_gpu, assert_trains_alike
from interleaving_support import text_batches, text_loss
from support import assert_identical, language_loss, tiny, train, weights

import overspill
from overspill.core.model import decoding

Auto = transformers.AutoModelForCausalLM
BUDGETS = ["2MiB", None]  # with which little stays on the GPU, and everything


def assert_same_gradients(paged, plain):
    for model in (paged, plain):
        language_loss(model, 0).backward()
    torch.testing.assert_close(gradients(paged), gradients(plain), rtol=1e-3, atol=1e-5)


def uploaded(model):
    before = overspill.stats(model)["uploaded_bytes"]
    with torch.no_grad():
        language_loss(model, 0)
    return overspill.stats(model)["uploaded_bytes"] - before


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_tiles_train_as_pytorch_does(name, budget, tmp_path):
    plain = tiny(name)
    with small_tiles():
        paged = overspill.spill(copy.deepcopy(plain), config(tmp_path, device_memory=budget))
    assert base_support.tiled_names(paged)
    assert_trains_alike(plain.cuda(), paged, micro_steps=2)
    before = weights(paged)
    assert_identical(weights(paged.cpu().cuda()), before)


@pytest.mark.parametrize("budget", BUDGETS)
def test_tiles_interleave_and_resume_exactly(budget, tmp_path):
    settings = config(tmp_path, "16MiB", device_memory=budget, accumulation="interleaved")
    settings |= {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": True}}
    settings |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4}
    results = []
    for seed in (0, 1):
        model = tiny("llama", seed, tie_word_embeddings=True, use_cache=False)
        with small_tiles():
            engine, *_ = overspill.initialize(model=model, config=settings)
        engine.accumulate(text_loss(engine), text_batches(0))
        (engine.load_checkpoint if seed else engine.save_checkpoint)(tmp_path / "run")
        engine.accumulate(text_loss(engine), text_batches(1))
        results.append(weights(model))
    assert overspill.stats(model)["accumulation"] == "interleaved"
    assert_identical(*results)


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_base_is_read_in_place(budget, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    with small_tiles():
        paged = overspill.from_pretrained(tmp_path, config(tmp_path, device_memory=budget))
    assert_all_paged_on_gpu(paged)
    models = [
        with_adapters(each, **EXPERTS) for each in (paged, Auto.from_pretrained(tmp_path).cuda())
    ]
    assert_same_gradients(*models)
    assert support.settled_stats(paged)["bytes_written"] == 0


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_block_formats_cross_the_link_packed(name, tmp_path):
    if name == "fp8":
        packed = base_support.save_fp8(base_support.deepseek(), tmp_path / "packed")
    else:
        packed = base_support.save_mxfp4(base_support.gpt_oss(), tmp_path / "packed")
    on_cpu = overspill.from_pretrained(packed, config(tmp_path, device="cpu"), dtype=torch.float32)
    plain = base_support.deepseek() if name == "fp8" else base_support.gpt_oss()
    plain.load_state_dict(weights(on_cpu))
    paged = overspill.from_pretrained(packed, config(tmp_path), dtype=torch.float32)
    assert uploaded(paged) <= (packed / "model.safetensors").stat().st_size
    assert_identical(weights(paged), weights(plain.cuda()))
    assert_same_gradients(*(with_adapters(each, **EXPERTS) for each in (paged, plain)))


@pytest.fixture
def bitsandbytes():
    """The fake GPU cannot run its CUDA kernels, so its CPU kernels stand in."""
    package = pytest.importorskip("bitsandbytes", reason="it is too large for the GPU kit to carry")
    library = torch.library.Library("bitsandbytes", "IMPL")

    def on_the_host(name):
        def run(*args):
            moved = (each.cpu() if torch.is_tensor(each) else each for each in args)
            result = getattr(torch.ops.bitsandbytes, name).default(*moved)
            return result.cuda() if torch.is_tensor(result) else tuple(x.cuda() for x in result)

        return run

    for name in ("quantize_4bit", "dequantize_4bit", "quantize_blockwise") if IS_FAKE else ():
        library.impl(name, on_the_host(name), "CUDA", allow_override=True)
    yield package
    library._destroy()


@pytest.mark.parametrize("budget", BUDGETS)
def test_nf4_crosses_the_link_packed(budget, bitsandbytes, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    settings = config(tmp_path, device_memory=budget)
    paged = overspill.from_pretrained(
        tmp_path, settings, quantization_config=bnb_config("nf4 twice")
    )
    assert_all_paged_on_gpu(paged)
    assert uploaded(paged) < (tmp_path / "model.safetensors").stat().st_size / 2
    plain = Auto.from_pretrained(tmp_path)
    for name, layer in paged.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            assert layer.weight.quant_state.absmax.is_cuda
            state = copy.copy(layer.weight.quant_state)
            state.absmax, state.state2 = state.absmax.clone(), copy.copy(state.state2)
            state.to("cpu")
            values = bitsandbytes.functional.dequantize_4bit(layer.weight.clone().cpu(), state)
            original = plain.get_submodule(name).weight.detach()
            assert (values - original).norm() < 0.15 * original.norm()
            original.copy_(values)
    models = [with_adapters(each) for each in (paged, plain.cuda())]
    assert_same_gradients(*models)
    assert train(models[0], overspill.AdamW(models[0].parameters())).isfinite().all()


@pytest.mark.parametrize("size", [16, 256])
def test_decoding_gives_the_hosts_bits(size):
    codes = torch.randint(256, (5 * 96 // (2 if size == 16 else 1),), dtype=torch.uint8)
    operands, options = (
        (codes, torch.randn(size), torch.randn(3, 2)),
        ((5, 96), (2, 64), torch.bfloat16),
    )
    found = decoding.decode(*(each.cuda() for each in operands), *options)
    assert_identical(found.cpu(), decoding.decode(*operands, *options))
