"""Several ranks beside one plain PyTorch process, on the same global batch."""

import copy

import pytest
import ranks_support as ranks
import support
import torch
from ranks_support import language_loss, mean_history, mlp_loss, on_ranks
from support import assert_identical, mlp, run_engine, tiny, train, weights
from test_models import Assorted

import overspill
from overspill.core.paging import storage_of

MODELS = ["llama", "gpt2", "t5", "led", "mixtral", "mamba", "lora"]
ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
STEPS = 4


def train_each_model(folder):
    """Without dropout, whose masks depend on how a batch is split."""
    results = {}
    for name in MODELS:
        model = overspill.spill(tiny(name, seed=ranks.rank()).eval(), ranks.config(folder))
        history = train(model, overspill.AdamW(model.parameters(), **ADAMW), language_loss, STEPS)
        results[name] = history, support.settled_stats(model)
    return results


@pytest.fixture(scope="module")
def references():
    models = {name: tiny(name).eval() for name in MODELS}
    return {
        name: train(model, torch.optim.AdamW(model.parameters(), **ADAMW), language_loss, STEPS)
        for name, model in models.items()
    }


@pytest.mark.parametrize(
    "count", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
)
def test_ranks_match_one_pytorch_process(count, references, tmp_path):
    results = on_ranks(count, train_each_model, tmp_path, seconds=280)
    for name, expected in references.items():
        actual = mean_history(result[name][0] for result in results)
        torch.testing.assert_close(actual, expected, rtol=2e-5, atol=0, msg=name)
        for _, stats in (result[name] for result in results):
            assert stats["bytes_written"] > 0 < stats["bytes_sent"]
            assert stats["peak_memory_bytes"] <= stats["memory_budget_bytes"] == 8 << 20


def train_in_16_bits(folder, precision):
    block = {"enabled": True, **({"initial_scale_power": 19} if precision == "fp16" else {})}
    config = {
        **ranks.config(folder),
        precision: {**block, **({"hysteresis": 1} if precision == "fp16" else {})},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_accumulation_steps": 2,
    }
    engine, *_ = overspill.initialize(model=mlp(width=384, depth=6), config=config)
    history = run_engine(engine, mlp_loss, steps=5)
    return history, weights(engine.module), engine.skipped_steps, engine.loss_scale


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_with_accumulation(precision, tmp_path):
    expected, *_ = train_in_16_bits(tmp_path, precision)
    results = on_ranks(3, train_in_16_bits, tmp_path, precision)
    actual = mean_history(result[0] for result in results)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0)
    for result in results:
        assert_identical(result[1:], results[0][1:])


def overflow_on_one_rank(folder):
    config = {
        **ranks.config(folder),
        "fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1},
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    }
    engine, *_ = overspill.initialize(model=mlp(), config=config)
    before = weights(engine.module)
    with pytest.warns(RuntimeWarning, match="skipped"):
        run_engine(engine, lambda m, i: mlp_loss(m, i) * (1e30 if ranks.rank() == 1 else 1), 1)
    assert_identical(weights(engine.module), before)
    run_engine(engine, mlp_loss, 1)
    return engine.skipped_steps, engine.loss_scale, engine.was_step_applied()


def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path):
    assert on_ranks(2, overflow_on_one_rank, tmp_path) == ((1, 8, True),) * 2


def train_with_clipping(folder, limits):
    results = []
    for limit in limits:
        model = mlp() if folder is None else overspill.spill(mlp(), ranks.config(folder))
        optimizer = (torch.optim if folder is None else overspill).SGD(model.parameters(), lr=1)
        norms = train(model, optimizer, mlp_loss, clip=limit, micro_steps=2)[:, 1]
        results.append((norms, weights(model)))
    return results


def test_clipping_is_global(tmp_path):
    expected = train_with_clipping(None, [1e-3, 1e3])
    for result in on_ranks(2, train_with_clipping, tmp_path, [1e-3, 1e3]):
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-7)


def odd_sizes():
    """Either side of every alignment, once divided by the number of ranks too."""
    edges = [16, 1024, 131072]
    sizes = {edge * count + off for edge in edges for count in (1, 2, 3, 4) for off in (-1, 0, 1)}
    return [0, 1, 2, 3, *sorted(sizes)]


def every_byte_comes_back(folder):
    """Case A's shard of 14,412,000 values is each rank's slice of the last tensor."""

    def values(count):
        return (torch.arange(count) % 2039).half()

    counts = [*odd_sizes(), 14_412_000 * ranks.size()]
    model = torch.nn.ParameterList(values(count) for count in counts)
    model[-1].requires_grad_(False)
    overspill.spill(model, ranks.config(folder, memory_mib=16 + 110 * ranks.size()))
    sum(p.float().sum() for p in list(model)[:-1]).mul(ranks.rank() * 2).backward()
    overspill.SGD(model.parameters(), lr=1).step()
    for count, parameter in zip(counts, model, strict=True):
        moved = ranks.size() - 1 if parameter.requires_grad else 0
        assert torch.equal(parameter.clone(), values(count) - moved)
    return support.settled_stats(model)["bytes_written"]


@pytest.mark.parametrize("count", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_any_size_on_any_number_of_ranks(count, tmp_path):
    assert min(on_ranks(count, every_byte_comes_back, tmp_path)) > 0


def train_assorted(folder):
    model = Assorted().eval()
    with torch.no_grad():  # or the lookup would write the rows that each rank uses
        model.lookup.max_norm = None
        model.flat = torch.nn.Parameter(torch.ones(40), requires_grad=False)
        model.part = torch.nn.Parameter(model.flat[3:35])
    if folder is not None:
        overspill.spill(model, ranks.config(folder))
    optimizer = (torch.optim if folder is None else overspill).SGD(
        model.parameters(), lr=0.05, momentum=0.9
    )

    def loss_of(model, step):
        batches = ranks.own_rows(torch.arange(6)).tolist()
        losses = [model(support.tokens(step + i)) * model.part[i] for i in batches]
        return sum(losses) / len(losses)

    return train(model, optimizer, loss_of)[:, 1], weights(model)


def test_any_module(tmp_path):
    expected = train_assorted(None)
    for result in on_ranks(3, train_assorted, tmp_path):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def start_from_different_seeds(folder):
    config, seed = ranks.config(folder), ranks.rank()
    with overspill.zero.Init(config_dict_or_path=config):
        built = tiny("llama", seed=seed, hidden_size=128, num_hidden_layers=6)
    spilled = torch.nn.Sequential(mlp(seed=seed), torch.nn.BatchNorm1d(64))
    spilled[1].running_mean += seed
    overspill.spill(spilled, config)
    loaded = overspill.from_pretrained(folder / "model", config)
    for model in (built, spilled, loaded):
        for parameter in model.parameters():
            assert storage_of(parameter).in_engine().size_bytes <= parameter.nbytes / 2 + 64 * 4
    return [weights(model) for model in (built, spilled, loaded)]


def test_all_ranks_start_from_rank_0s_weights_and_store_slices(tmp_path):
    tiny("llama", seed=9).save_pretrained(tmp_path / "model")
    expected = [
        weights(tiny("llama", hidden_size=128, num_hidden_layers=6)),
        weights(torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(64))),
        weights(tiny("llama", seed=9)),
    ]
    for result in on_ranks(2, start_from_different_seeds, tmp_path):
        assert_identical(result, expected)


def train_adapters(folder, reentrant, base_dtype):
    """The adapters are fp32, and are added after the model was paged."""
    base = tiny("llama").to(base_dtype)
    model = support.with_lora(
        base if folder is None else overspill.spill(base, ranks.config(folder))
    )
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = (torch.optim if folder is None else overspill).SGD(trained, lr=0.1)
    return train(model.train(), optimizer, language_loss), weights(model)


@pytest.mark.parametrize(
    ("reentrant", "dtype"), [(True, torch.float32), (False, torch.float32), (False, torch.bfloat16)]
)
def test_adapters_with_recomputation(reentrant, dtype, tmp_path):
    history, expected = train_adapters(None, reentrant, dtype)
    results = on_ranks(2, train_adapters, tmp_path, reentrant, dtype)
    rtol = 1e-5 if dtype is torch.float32 else 2e-2
    torch.testing.assert_close(
        mean_history(each[0] for each in results), history, rtol=rtol, atol=0
    )
    for name, value in results[1][1].items():
        slack = rtol if "lora" in name else 0
        torch.testing.assert_close(value, expected[name], rtol=slack, atol=slack / 10)


def use_gradients_as_people_do(folder):
    """Each loop leaves weights that depend on all that it did to the gradients."""
    results = []
    for kind in ("keep zeros", "clamp", "scale between", "torch.optim", "edit weights", "reload"):
        model = mlp() if folder is None else overspill.spill(mlp(), ranks.config(folder))
        home = torch.optim if folder is None or kind == "torch.optim" else overspill
        optimizer = home.SGD(model.parameters(), lr=0.5, momentum=0.5)
        for step in range(3):
            mlp_loss(model, step).backward()
            if kind == "scale between":
                model[0].weight.grad.mul_(3)
                model[2].bias.grad.add_(0.01)
                mlp_loss(model, step + 5).backward()
            if kind == "clamp":
                torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            seen = model[0].weight.grad.clone()
            optimizer.step()
            optimizer.zero_grad(set_to_none=kind != "keep zeros")
            if kind == "edit weights":
                model[0].weight.data.div_(model[0].weight.data.norm())
                model[2].weight.data = model[2].weight.data.flip(0)
            if kind == "reload":
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                model.load_state_dict(weights(model))
        results.append((seen, weights(model)))
    return results


def test_gradients_and_weights_can_be_handled_as_under_ddp(tmp_path):
    expected = use_gradients_as_people_do(None)
    for result in on_ranks(3, use_gradients_as_people_do, tmp_path):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-6)


def traffic_of_a_step(folder):
    model = overspill.spill(mlp(width=512, depth=32), ranks.config(folder, memory_mib=56))
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer, mlp_loss, steps=3)
    before = support.settled_stats(model)
    train(model, optimizer, mlp_loss, steps=2)
    after = support.settled_stats(model)
    keys = ("bytes_sent", "bytes_fetched", "bytes_written", "stage_hits", "stage_misses")
    return {key: (after[key] - before[key]) / 2 for key in keys}, after["disk_bytes"]


def test_each_rank_moves_and_stores_its_share(tmp_path):
    weight_bytes = sum(p.nbytes for p in mlp(width=512, depth=32).parameters())
    for step, disk_bytes in on_ranks(4, traffic_of_a_step, tmp_path):
        assert 2 * 0.75 < step["bytes_sent"] / weight_bytes <= 3 * 0.75 * 1.05
        assert 0 < step["bytes_written"] <= 1.05 * 4 * weight_bytes / 4
        assert disk_bytes < 2 * weight_bytes
        assert step["bytes_fetched"] == 0  # all of it came by collectives
        assert step["stage_misses"] <= 2 < step["stage_hits"]  # and ahead of its use


def too_little_memory(folder):
    section = {"overspill": {"memory": "12MiB", "paths": [str(folder)]}}
    with pytest.raises(overspill.ConfigError, match="each of this machine's 2 ranks") as refusal:
        overspill.spill(mlp(width=512), section)
    section["overspill"]["memory"] = support.named_minimum(refusal.value)
    model = overspill.spill(mlp(width=512), section)
    train(model, overspill.AdamW(model.parameters()), mlp_loss)
    return overspill.stats(model)["memory_budget_bytes"] * 2 - section["overspill"]["memory"]


def test_the_least_budget_is_named_for_the_whole_machine(tmp_path):
    assert on_ranks(2, too_little_memory, tmp_path) == (0, 0)
