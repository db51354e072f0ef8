"""A real GPU, beside plain PyTorch on that GPU."""

import copy

import pytest
import ranks_support as ranks
import support
import torch
from ranks_support import mean_history, on_ranks
from support import assert_identical, run_engine, tight, tiny, train, weights

import overspill

GPUS = torch.cuda.device_count()
ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
ON_GPU = {"device": "cuda", "device_memory": "4MiB"}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}  # more than that

pytestmark = pytest.mark.skipif(GPUS == 0, reason="PyTorch finds no GPU")
two_gpus = pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each rank")


def loss_of(model, step):
    ids = ranks.own_rows(support.tokens(step, ranks.GLOBAL_ROWS)).cuda()
    return model(input_ids=ids, labels=ids).loss


def twins(model, folder):
    paged = overspill.spill(copy.deepcopy(model), tight(model, folder, **ON_GPU))
    return model.cuda(), paged


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "led", "mixtral", "mamba", "lora"])
def test_models_match_pytorch(name, tmp_path):
    plain, paged = twins(tiny(name), tmp_path)
    expected = train(plain, torch.optim.AdamW(plain.parameters(), **ADAMW), loss_of, 5, 1.0, 2)
    actual = train(paged, overspill.AdamW(paged.parameters(), **ADAMW), loss_of, 5, 1.0, 2)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert all(tensor.is_cuda for tensor in paged.state_dict().values())


def test_the_device_is_picked_without_being_named(tmp_path, monkeypatch):
    monkeypatch.delenv("OVERSPILL_DEVICE")
    tiny("llama").save_pretrained(tmp_path / "model")
    model = overspill.from_pretrained(tmp_path / "model", support.roomy(tmp_path))
    assert overspill.stats(model)["device"] == "cuda:0"
    torch.testing.assert_close(loss_of(model, 0), loss_of(tiny("llama").cuda(), 0))


def test_copies_wait_for_a_gpu_that_lags(tmp_path):
    plain, paged = twins(tiny("llama", **WIDE), tmp_path)
    for layer in paged.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
        layer.register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    expected = train(plain, torch.optim.SGD(plain.parameters(), lr=0.1), loss_of)
    actual = train(paged, overspill.SGD(paged.parameters(), lr=0.1), loss_of)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert overspill.stats(paged)["stage_peak_bytes"] <= 4 << 20


def test_the_host_does_not_wait_for_the_gpu(tmp_path):
    model = overspill.spill(support.mlp(width=512, depth=8), support.roomy(tmp_path, **ON_GPU))
    inputs = torch.ones(8, 512, device="cuda")
    train(model, overspill.SGD(model.parameters(), lr=0.1), lambda m, _: m(inputs).sum())
    torch.cuda._sleep(4_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    model(inputs).sum().backward()
    assert not slept.query()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("activations", ["memory", "disk"])
def test_a_run_resumes_with_its_dropout(precision, activations, tmp_path):
    def start():
        model = tiny("gpt2")
        config = {
            **tight(model, tmp_path, 1 << 20, activations=activations, **ON_GPU),
            precision: {"enabled": True, **({"loss_scale": 128} if precision == "fp16" else {})},
            "optimizer": {"type": "AdamW", "params": ADAMW},
        }
        return overspill.initialize(model=model, config=config)[0]

    engine, resumed = start(), start()
    run_engine(engine, loss_of)
    saving = engine.save_checkpoint(tmp_path / "run", wait=False)
    expected = loss_of(engine, 0)
    saving.result()
    resumed.load_checkpoint(tmp_path / "run")
    assert_identical(loss_of(resumed, 0), expected)


def test_saved_models_open_without_a_gpu(tmp_path):
    _, paged = twins(tiny("llama", hidden_size=512, intermediate_size=512), tmp_path)
    train(paged, overspill.SGD(paged.parameters(), lr=0.1), loss_of)
    paged.save_pretrained(tmp_path / "model")
    torch.save(paged.state_dict(), tmp_path / "model.pt")
    expected = {name: value.cpu() for name, value in weights(paged).items()}
    assert_identical(weights(type(paged).from_pretrained(tmp_path / "model")), expected)
    assert_identical(torch.load(tmp_path / "model.pt"), expected)


def test_a_triton_kernel_reads_and_writes_a_weight(tmp_path):
    pytest.importorskip("triton", reason="Triton is not installed")
    from triton_kernel import double

    plain, paged = twins(support.mlp(), tmp_path)
    for model in (plain, paged):
        double[(64,)](model[0].weight, model[2].weight, 64)
    assert_identical(weights(paged), weights(plain))


def train_on_gpus(folder, diverge):
    config = ranks.config(folder, memory_mib=16, **ON_GPU)
    model = overspill.spill(tiny("llama", seed=ranks.rank(), **WIDE), config)
    optimizer = overspill.AdamW(model.parameters(), **ADAMW)
    first = train(model, optimizer, loss_of, steps=2)
    if diverge:
        model.generate(support.tokens(0).cuda(), max_new_tokens=1 + 3 * ranks.rank())
        if ranks.rank() == 0:
            overspill.save_checkpoint(folder / "run", model, optimizer)
        torch.distributed.barrier()
        overspill.load_checkpoint(folder / "run", model, optimizer)
    return torch.cat([first, train(model, optimizer, loss_of, steps=2, start=2)])


@two_gpus
@pytest.mark.parametrize("diverge", [False, True])
def test_two_gpus_match_one(diverge, tmp_path):
    plain = tiny("llama", **WIDE).cuda()
    expected = train(plain, torch.optim.AdamW(plain.parameters(), **ADAMW), loss_of, steps=4)
    actual = mean_history(on_ranks(2, train_on_gpus, tmp_path, diverge))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
