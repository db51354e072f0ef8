"""Large tensors, which page by tiles. Here "large" is lowered, so that small models have them."""

import copy
import functools
import json
import math

import pytest
import ranks_support
import safetensors.torch
import support
import test_finetune
import torch
from base_support import config, gpt_oss, gradients, small_tiles, tiled_names
from hypothesis import given, settings
from hypothesis import strategies as st
from interleaving_support import text_batches, text_loss
from support import assert_identical, assert_same_weights, language_loss, tiny, train, weights

import overspill
from overspill.core.paging import storage_of, tiling

CLOSE = {"rtol": 1e-3, "atol": 2e-5}
MODELS = {
    "llama": lambda: tiny("llama", use_cache=False),
    "tied": lambda: tiny("llama", tie_word_embeddings=True, use_cache=False),
    "gpt2": lambda: tiny("gpt2").eval(),
    "mixtral": lambda: tiny("mixtral", use_cache=False),
    "gpt-oss": gpt_oss,
}


@pytest.fixture(autouse=True)
def _tiles():
    with small_tiles():
        yield


def twins(name, folder, dtype=torch.float32, **settings):
    plain = MODELS[name]().to(dtype)
    paged = overspill.spill(copy.deepcopy(plain), config(folder, **settings))
    assert tiled_names(paged)
    return plain, paged


def matrix(folder, *shape, dtype=torch.float32):
    torch.manual_seed(0)
    plain = torch.nn.ParameterList([torch.randn(shape, dtype=dtype)])
    paged = overspill.spill(copy.deepcopy(plain), config(folder))
    assert tiled_names(paged)
    return plain[0], paged[0]


@given(st.lists(st.integers(1, 700), min_size=1, max_size=3), st.sampled_from([1, 2, 4]))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_tiles_cover_a_tensor_and_none_is_too_large(shape, width):
    with small_tiles(1 << 20, 1 << 19):
        counts = tiling.tile_counts(shape, width, on_gpu=False)
    assert sum(counts) == math.prod(shape) and min(counts) > 0
    assert max(counts) * width <= (1 << 20 if len(counts) == 1 else 1 << 19)


@pytest.mark.parametrize("name", MODELS)
def test_training_gives_pytorchs_numbers(name, tmp_path):
    plain, paged = twins(name, tmp_path)
    options = {"lr": 1e-3, "eps": 1e-5}
    expected = train(plain, torch.optim.AdamW(plain.parameters(), **options), micro_steps=2)
    found = train(paged, overspill.AdamW(paged.parameters(), **options), micro_steps=2)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    assert_same_weights(paged, plain, **CLOSE)
    for each in map(paged.get_parameter, tiled_names(paged)):
        assert storage_of(each).is_tiled


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("autocast", [False, True])
def test_no_gradient_is_ever_whole(name, autocast, tmp_path, monkeypatch):
    plain, paged = twins(name, tmp_path)
    monkeypatch.setattr(type(storage_of(next(paged.parameters())).runtime), "expect", None)
    for model in (plain, paged):
        with torch.autocast("cpu", enabled=autocast):
            loss = language_loss(model, 0)
        loss.backward()
    tolerance = {"rtol": 0.05, "atol": 3e-3} if autocast else {}
    torch.testing.assert_close(gradients(paged), gradients(plain), **tolerance)
    assert all(storage_of(paged.get_parameter(x).grad).is_tiled for x in tiled_names(paged))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neither_the_budget_nor_the_order_changes_a_bit(name, dtype, tmp_path):
    results = []
    # The first run fills oneDNN's cache, which would count as the micro-batches' memory.
    for memory, order in (("1GiB", "auto"), ("8MiB", "interleaved")):
        plain, paged = twins(name, tmp_path, dtype, memory=memory, accumulation=order)
        optimizer = overspill.AdamW(paged.parameters())
        by_step = []
        for step in range(2):
            overspill.accumulate(text_loss(paged), text_batches(step))
            by_step.append(gradients(paged))
            optimizer.step()
            optimizer.zero_grad()
        stats = overspill.stats(paged)
        assert stats["accumulation"] == order.replace("auto", "sequential"), stats[
            "accumulation_reason"
        ]
        results.append(weights(paged))
    assert_identical(*results)
    if dtype is torch.float32:
        for batch in text_batches(0):
            text_loss(plain)(batch).backward()
        torch.testing.assert_close(by_step[0], gradients(plain))


@pytest.mark.parametrize(
    ("own", "stock"),
    [
        (overspill.Adafactor, torch.optim.Adafactor),
        (torch.optim.AdamW, torch.optim.AdamW),
        (functools.partial(torch.optim.SGD, momentum=0.9),) * 2,
    ],
)
def test_other_optimizers(own, stock, tmp_path):
    plain, paged = twins("llama", tmp_path)
    train(plain, stock(plain.parameters(), lr=1e-3))
    train(paged, own(paged.parameters(), lr=1e-3))
    assert_same_weights(paged, plain, rtol=1e-3, atol=2e-4)


def engine_of(name, folder, state="fp32", seed=0):
    settings = config(folder, f"{16 * ranks_support.size()}MiB", optimizer_state=state)
    settings |= {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": True}}
    settings |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 3}
    model = tiny(name, seed, use_cache=False, tie_word_embeddings=True)
    return overspill.initialize(model=model, config=settings)[0]


@pytest.mark.parametrize("state", ["fp32", "8bit"])
@pytest.mark.parametrize("wait", [True, False])
def test_a_resume_is_exact_and_the_checkpoint_needs_no_tiles(state, wait, tmp_path):
    first = engine_of("mixtral", tmp_path, state)
    support.run_engine(first, steps=2)
    saved, pending = weights(first.module), first.save_checkpoint(tmp_path / "run", wait=wait)
    support.run_engine(first, steps=2, start=2)
    assert wait or pending.exception() is None
    second = engine_of("mixtral", tmp_path, state, seed=1)
    second.load_checkpoint(tmp_path / "run")
    support.run_engine(second, steps=2, start=2)
    assert_identical(weights(second.module), weights(first.module))
    (manifest,) = (tmp_path / "run").glob("*/manifest.json")
    assert json.loads(manifest.read_text())["version"] == 2
    with small_tiles(1 << 30):
        whole = engine_of("mixtral", tmp_path, state, seed=2)
        whole.load_checkpoint(tmp_path / "run")
    assert not tiled_names(whole.module)
    assert_identical(weights(whole.module), saved)


def _train_on_ranks(name, folder, interleaves):
    with small_tiles():
        model = overspill.spill(MODELS[name](), ranks_support.config(folder, 16))
        optimizer = overspill.AdamW(model.parameters(), eps=1e-5)
        loss_of = functools.partial(ranks_support.language_loss, model)
        for step in range(2):
            if interleaves:
                overspill.accumulate(loss_of, [2 * step, 2 * step + 1])
            for number in () if interleaves else (2 * step, 2 * step + 1):
                loss_of(number).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert all(storage_of(model.get_parameter(x)).shard_id for x in tiled_names(model))
        return weights(model)


@pytest.mark.parametrize("name", ["tied", "mixtral"])
@pytest.mark.parametrize("interleaves", [False, True])
def test_ranks_shard_each_tile(name, interleaves, tmp_path):
    plain = MODELS[name]()
    optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-5)
    train(plain, optimizer, ranks_support.language_loss, steps=2, micro_steps=2)
    for found in ranks_support.on_ranks(2, _train_on_ranks, name, tmp_path, interleaves):
        torch.testing.assert_close(found, weights(plain), **CLOSE)


def _resume_on_ranks(folder):
    with small_tiles():
        engines = [engine_of("mixtral", folder, seed=seed) for seed in (0, 1)]
        support.run_engine(engines[0], ranks_support.language_loss, steps=1)
        engines[0].save_checkpoint(folder / "run")
        saved = weights(engines[0].module)
        engines[1].load_checkpoint(folder / "run")
        for each in engines:
            support.run_engine(each, ranks_support.language_loss, steps=1, start=1)
        assert_identical(*(weights(each.module) for each in engines))
        return saved


def test_ranks_resume_exactly_and_one_rank_loads_their_checkpoint(tmp_path):
    saved, _ = ranks_support.on_ranks(2, _resume_on_ranks, tmp_path)
    alone = engine_of("mixtral", tmp_path, seed=2)
    alone.load_checkpoint(tmp_path / "run")
    assert_identical(weights(alone.module), saved)


def test_building_draws_pytorchs_numbers(tmp_path):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(300, 64, 5), torch.nn.Linear(64, 300))

    with overspill.zero.Init(config_dict_or_path=config(tmp_path)):
        paged = build()
    assert tiled_names(paged) == ["0.weight", "1.weight"]
    assert_identical(weights(paged), weights(build()))


USES = {
    "a row": lambda w: w[70] * 2,
    "columns": lambda w: w[:, 3:9].clone(),
    "rows by number": lambda w: w[torch.tensor([[0, -1], [77, 0]])],
    "index_select": lambda w: w.index_select(0, torch.tensor([149, 3])),
    "as the left factor": lambda w: w @ torch.ones(50, 3),
    "transposed, on the left": lambda w: torch.addmm(torch.ones(3), w.t(), torch.ones(150, 3)),
    "with itself": lambda w: w.t() @ w,
    "a sum": lambda w: w.sum(0),
    "as bytes": lambda w: w.view(torch.uint8)[::7, ::5].clone(),
    "a cast": lambda w: w.double().clone(),
    "equal": lambda w: torch.tensor([torch.equal(w, w), torch.equal(w, w.flip(0))]),
    "scaled in place": lambda w: w[10:140].mul_(torch.arange(50)),
    "filled by columns": lambda w: w.t()[5].fill_(3),
    "written by number": lambda w: w.index_fill_(0, torch.tensor([1, 120]), 7),
    "clamped": lambda w: w.clamp_(-1, 1),
    "through numpy": lambda w: torch.from_numpy(w.numpy()).add_(1),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_operators_give_pytorchs_results(use, tmp_path):
    plain, paged = (each.detach() for each in matrix(tmp_path, 150, 50))
    torch.testing.assert_close(use(paged).clone(), use(plain), rtol=1e-4, atol=1e-4)
    assert_identical(paged.clone(), plain)


@pytest.mark.parametrize("row", [150, -1])
def test_a_row_outside_the_table_is_refused(row, tmp_path):
    with pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([row]), matrix(tmp_path, 150, 50)[1])


def test_an_operator_that_needs_it_whole_names_the_budget(tmp_path):
    with small_tiles(1 << 20, 1 << 19):
        _, paged = matrix(tmp_path, 2048, 1024)
        for use in (lambda: paged.sort(), lambda: paged[5].sum().backward()):
            with pytest.raises(overspill.ConfigError, match=r"whole\. .*at least \d+MiB"):
                use()
        (torch.ones(1, 1024) @ paged.t()).sum().backward()
    assert paged.grad.clone().eq(1).all()


def test_an_expert_that_no_token_chose_is_not_read_and_none_is_read_twice(tmp_path):
    with small_tiles(1 << 20, 1 << 19):
        plain, paged = (each.detach() for each in matrix(tmp_path, 64, 256, 256))
    inputs, before = torch.randn(6, 256), None
    for chosen in ([60, 61, 62], [3, 30, 50], [4, 20, 40]):
        ends = torch.zeros(64, dtype=torch.int32).index_fill_(0, torch.tensor(chosen), 2).cumsum(0)
        before = support.settled_stats(torch.nn.ParameterList([paged]))["bytes_read"]
        found, expected = (torch._grouped_mm(inputs, x.mT, ends.int()) for x in (paged, plain))
        torch.testing.assert_close(found, expected)
    after = support.settled_stats(torch.nn.ParameterList([paged]))["bytes_read"]
    assert after - before == 3 * plain[0].nbytes


def test_saved_files_have_the_values(tmp_path):
    plain, paged = twins("mixtral", tmp_path)
    for name, model in (("plain", plain), ("paged", paged)):
        model.save_pretrained(tmp_path / name)
    files = (tmp_path / name / "model.safetensors" for name in ("paged", "plain"))
    assert_identical(*map(safetensors.torch.load_file, files))
    torch.save(paged.state_dict(), tmp_path / "state.pt")
    assert_identical(dict(torch.load(tmp_path / "state.pt")), weights(plain))
    assert_identical(weights(copy.deepcopy(paged).double()), weights(plain.double()))


@pytest.mark.parametrize("flags", ["", "--lora 2 --lora-targets q_proj"])
@pytest.mark.parametrize("tied", [False, True])
def test_finetune_takes_its_loss_from_a_tiled_head(flags, tied, tmp_path):
    model = test_finetune.llama(vocab_size=3000, tie_word_embeddings=tied)
    job = test_finetune.Job(tmp_path, test_finetune.save_model(tmp_path / "base", model))
    job.write_records([{"prompt": "the", "completion": f" {x}"} for x in ("cat", "dog", "mat")])
    flags += " --lr 1e-3 --accumulate 3 --memory 8MiB --overwrite --keep-checkpoints"
    with small_tiles(1 << 30):
        expected = job.run(f"{flags} --steps 4").losses
        job.run(f"{flags} --steps 2 --restart")
    with small_tiles(1 << 17, 1 << 16):  # which also finds the base of the checkpoint unchanged
        assert job.run(f"{flags} --steps 4").losses == pytest.approx(expected, rel=1e-5)


def test_an_embedding_of_no_tokens_has_a_gradient_of_zeros(tmp_path):
    plain, paged = matrix(tmp_path, 2000, 64)
    for weight in (plain, paged):
        torch.nn.functional.embedding(torch.zeros(0, 3, dtype=torch.long), weight).sum().backward()
    assert_identical(paged.grad.clone(), plain.grad)


READS = {
    "sum": lambda w: w.sum(),
    "rows": lambda w: w[3:-2].mean(0, keepdim=True),
    "columns": lambda w: w.t().sum(-2, dtype=torch.float64),
    "mean": lambda w: w.mean(),
    "centred": lambda w: w - torch.arange(64),
    "compared": lambda w: torch.tensor(0.5) < w.t(),
    "with itself": lambda w: w[1:] * w[:-1],
    "added to": lambda w: torch.ones(w.shape).add_(w, alpha=2),
    "out": lambda w: torch.neg(w, out=torch.empty_like(w)),
    "rows replaced": lambda w: w.index_copy(0, torch.tensor([7]), torch.ones(1, 64, dtype=w.dtype)),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_and_element_wise_reads_need_no_room(name, dtype, tmp_path, monkeypatch):
    plain, paged = (each.detach() for each in matrix(tmp_path, 2000, 64, dtype=dtype))
    monkeypatch.setattr(type(storage_of(paged).runtime), "expect", None)
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if dtype is torch.float32 else {}
    torch.testing.assert_close(READS[name](paged), READS[name](plain), **tolerance)
    assert_identical(paged.clone(), plain)


def test_a_tiled_embedding_is_resized_in_a_budget_that_it_does_not_fit(tmp_path):
    with small_tiles(1 << 20, 1 << 19):
        plain = tiny("llama", vocab_size=40_000, tie_word_embeddings=True)
        paged = overspill.spill(copy.deepcopy(plain), config(tmp_path, memory="12MiB"))
        for model in (plain, paged):
            torch.manual_seed(0)
            model.resize_token_embeddings(40_008)
            language_loss(model, 0).backward()
    assert_same_weights(paged, plain, **CLOSE)
    torch.testing.assert_close(gradients(paged), gradients(plain))
