"""`accumulate` gives the plain loop's numbers in one pass over the weights."""

import contextvars
import gc
import os
import signal
import threading
import traceback
import weakref

import pytest
import torch
from interleaving_support import (
    llama,
    orders_of,
    paged_copy,
    plain_loop,
    run,
    text_batches,
    text_loss,
    traffic,
)
from support import mlp, roomy, tight, tiny, with_lora

import overspill

ALWAYS = ["interleaved"] * 3


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


MODELS = {
    "llama": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "recomputed": lambda: checkpointed(llama(), reentrant=False),
    "reentrant": lambda: checkpointed(llama(tie_word_embeddings=True), reentrant=True),
    "lora": lambda: with_lora(llama()),
    "lora with dropout": lambda: with_lora(llama(), lora_dropout=0.2),
    "experts": lambda: tiny("mixtral", output_router_logits=True, use_cache=False),
    "gpt2": lambda: tiny("gpt2"),
    "gpt2 recomputed": lambda: checkpointed(tiny("gpt2"), reentrant=False),
    "t5": lambda: tiny("t5"),
}


@pytest.mark.parametrize("name", MODELS)
def test_gives_the_plain_loops_numbers(name, tmp_path):
    assert orders_of(MODELS[name](), tmp_path)[1:] == ALWAYS[1:]


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16]
)
@pytest.mark.parametrize("name", ["tied", "reentrant", "gpt2"])
def test_the_budget_changes_no_bit(name, dtype, tmp_path):
    model = MODELS[name]().to(dtype)
    small, orders = run(paged_copy(model, tmp_path), overspill.accumulate)
    large, others = run(overspill.spill(model, roomy(tmp_path)), overspill.accumulate)
    assert orders == ALWAYS and "stay in memory" in others[-1]
    assert all(map(torch.equal, small, large))


@pytest.mark.parametrize("around", [True, False])
def test_autocast_reaches_every_micro_batch(around, tmp_path):
    def make_loss(model):
        return (
            torch.autocast("cpu", enabled=True)(text_loss(model))
            if not around
            else text_loss(model)
        )

    with torch.autocast("cpu", enabled=around, cache_enabled=False):
        assert orders_of(llama(), tmp_path, make_loss, tolerance=0.03) == ALWAYS


def test_16_bit_gradients_are_summed_in_fp32(tmp_path):
    model = mlp().bfloat16()
    paged, batch = paged_copy(model, tmp_path), torch.ones(2, 64, dtype=torch.bfloat16)
    model(batch).sum().backward()
    for _ in range(4):
        overspill.accumulate(lambda inputs: paged(inputs).sum(), [batch] * 75)
    for ours, one in zip(paged.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.float(), 300 * one.grad.float(), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["llama", "tied", "recomputed", "lora"])
def test_eight_micro_batches_move_the_bytes_of_one(name, dtype, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    model = llama(**sizes, tie_word_embeddings=name == "tied").to(dtype)
    model = {"lora": with_lora, "recomputed": lambda m: checkpointed(m, False)}.get(
        name, lambda m: m
    )(model)
    model = paged_copy(model, tmp_path, spare=1 << 20)
    optimizer = overspill.AdamW([each for each in model.parameters() if each.requires_grad])

    def steps(count):
        for _ in range(2):
            overspill.accumulate(text_loss(model), [torch.randint(512, (1, 3))] * count)
            optimizer.step()
            optimizer.zero_grad()

    moved = {
        count: [traffic(model, lambda n=count: steps(n)) for _ in range(2)][1] for count in (8, 1)
    }
    assert moved[8] <= 1.15 * moved[1]


def test_a_frozen_reference_is_read_once(tmp_path):
    model, reference = paged_copy(llama(), tmp_path), paged_copy(llama(), tmp_path)
    reference.requires_grad_(False)

    def loss_of(ids):
        return (model(ids).logits - reference(ids).logits).square().mean()

    def moved(count):
        model.zero_grad()
        return traffic(
            model, lambda: overspill.accumulate(loss_of, [torch.tensor([[5, 6]])] * count)
        )

    assert [moved(8) for _ in range(3)][-1] <= 1.3 * [moved(1) for _ in range(3)][-1]


def test_adapters_that_are_switched_off_for_a_pass_stay_on_for_the_others(tmp_path):
    def make_loss(model):
        def loss_of(ids):
            logits = model(ids).logits
            with torch.no_grad(), model.disable_adapter():
                reference = model(ids).logits
            return (logits - reference).square().mean()

        return loss_of

    assert orders_of(with_lora(llama()), tmp_path, make_loss)[1:] == ALWAYS[1:]


@pytest.mark.parametrize("setting", ["sequential", "interleaved"])
def test_the_config_sets_the_order(setting, tmp_path):
    model = overspill.spill(llama(), roomy(tmp_path, accumulation=setting))
    overspill.accumulate(text_loss(model), text_batches(0))
    stats = overspill.stats(model)
    assert stats["accumulation"] == setting
    assert stats["interleaved_micro_batches"] == (4 if setting == "interleaved" else 1)


def test_large_activations_run_in_sequence(tmp_path):
    def batches(step):
        return [torch.randint(128, (8, 64), generator=torch.Generator().manual_seed(step))] * 3

    orders = orders_of(llama(), tmp_path, text_loss, batches)
    assert all("would move more bytes" in each for each in orders)


def test_waiting_micro_batches_keep_no_activations_in_memory(tmp_path):
    model, most = paged_copy(mlp(256, 8), tmp_path, accumulation="interleaved"), []

    def loss_of(inputs):
        own = []
        for layer in model:
            inputs = layer(inputs)
            own.append(weakref.ref(inputs.untyped_storage()))
        most.append(sum(each() is not None for each in own))
        return inputs.sum()

    for _ in range(2):
        overspill.accumulate(loss_of, [torch.ones(64, 256)] * 4)
    assert max(most[4:]) <= 3


class Gated(torch.nn.Module):
    def __init__(self, meddle):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(256, 256) for _ in range(3))
        self.meddle = meddle

    def forward(self, inputs):
        scale = inputs.pow(2).mean(-1, keepdim=True).rsqrt()
        normal = inputs * scale
        gate = torch.nn.functional.silu(self.gate(normal))
        product = gate * self.up(normal)
        self.meddle(product)
        return inputs + self.down(product)


def gated_steps(model, accumulate):
    def batches(step):
        return list(torch.randn(4, 2, 32, 256, generator=torch.Generator().manual_seed(step)))

    return run(model, accumulate, lambda m: lambda x: m(x).pow(2).mean(), batches)[0]


def test_products_are_computed_again_and_not_spilled(tmp_path):
    """A write that leaves no trace in the graph must still reach the backward pass."""
    moved = []
    for meddle in (lambda _: None, lambda x: x.data.mul_(2), lambda x: x.detach().numpy().fill(1)):
        model = torch.nn.Sequential(*(Gated(meddle) for _ in range(12)))
        paged = paged_copy(model, tmp_path, accumulation="interleaved", spare=8 << 20)
        found = []
        moved.append(
            traffic(paged, lambda p=paged, f=found: f.extend(gated_steps(p, overspill.accumulate)))
        )
        torch.testing.assert_close(found, gated_steps(model, plain_loop))
    products_bytes = 3 * 12 * 4 * 64 * 256 * 4
    assert moved[0] < min(moved[1:]) - products_bytes // 2


def test_adapters_are_not_rewritten_at_each_step(tmp_path):
    model = with_lora(llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=8))
    model = paged_copy(model, tmp_path, spare=96 << 20)
    optimizer = overspill.AdamW([each for each in model.parameters() if each.requires_grad])
    figures = []
    for step in range(5):
        plain_loop(text_loss(model), text_batches(step, 1))
        optimizer.step()
        optimizer.zero_grad()
        figures.append(overspill.stats(model))
    assert figures[-1]["bytes_read"] > figures[2]["bytes_read"]
    assert figures[-1]["bytes_written"] == figures[2]["bytes_written"]


def test_what_cannot_be_spilled_narrows_the_cohort(tmp_path):
    model = paged_copy(mlp(256, 4), tmp_path)

    def loss_of(inputs):
        ballast = torch.ones(10 << 20)
        return model(inputs).sum() * ballast[0].item()

    for _ in range(2):
        overspill.accumulate(loss_of, [torch.ones(1, 256)] * 4)
        stats = overspill.stats(model)
        assert stats["interleaved_micro_batches"] == 1 and "memory" in stats["accumulation_reason"]


def test_threads_inherit_the_callers_settings(tmp_path):
    model, variable = (
        paged_copy(mlp(256), tmp_path, accumulation="interleaved"),
        contextvars.ContextVar("variable"),
    )
    seen = []

    def loss_of(inputs):
        loss = model(inputs).sum()
        seen.append((variable.get(), torch.get_num_threads(), threading.get_ident()))
        return loss

    variable.set("outer")
    overspill.accumulate(loss_of, [torch.ones(1, 256)] * 3)
    assert {each[:2] for each in seen} == {("outer", torch.get_num_threads())}
    assert len({each[2] for each in seen}) == 3


def test_torch_func_works_in_the_forward_pass(tmp_path):
    def make_loss(model):
        def loss_of(inputs):
            return model(torch.func.grad(lambda x: x.sin().sum())(inputs)).sum()

        return loss_of

    assert orders_of(mlp(256), tmp_path, make_loss, lambda _: [torch.ones(2, 256)] * 3) == ALWAYS


class Raises(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, act):
        ctx.act = act
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.act()
        return gradient, None


def own_mistake():
    raise ValueError("the user's own")


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait(0.3)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("act", "error"), [(own_mistake, ValueError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_an_error_ends_all_micro_batches(act, error, phase, index, steps_before, tmp_path):
    model = mlp(256)
    paged = paged_copy(model, tmp_path)

    def loss_of(batch, model=paged):
        inputs, fails = batch
        hidden = model[:4](inputs)
        if fails and phase == "forward":
            act()
        return model[4:](Raises.apply(hidden, act) if fails else hidden).sum()

    inputs, threads = torch.ones(1, 256), threading.active_count()
    for _ in range(steps_before):
        overspill.accumulate(loss_of, [(inputs, False)] * 4)
    with pytest.raises(error) as raised:
        overspill.accumulate(loss_of, [(inputs, each == index) for each in range(4)])
    assert threading.active_count() == threads
    if error is ValueError:
        assert traceback.extract_tb(raised.tb)[-1].name == "own_mistake"

    paged.zero_grad()
    overspill.accumulate(loss_of, [(inputs, False)] * 4)
    plain_loop(lambda batch: loss_of(batch, model), [(inputs, False)] * 4)
    assert overspill.stats(paged)["accumulation"] == "interleaved"
    for ours, theirs in zip(paged.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.clone(), theirs.grad)


def test_bad_arguments_are_named(tmp_path):
    model = paged_copy(mlp(), tmp_path)
    with pytest.raises(TypeError, match="and then a list of batches"):
        overspill.accumulate([1, 2], model)
    with pytest.raises(TypeError, match="returned float"):
        overspill.accumulate(lambda x: model(x).sum().item(), [torch.ones(1, 64)] * 2)
    with pytest.raises(overspill.Error, match="inside another"):
        overspill.accumulate(lambda _: overspill.accumulate(model, [1, 2]), [1, 2])
    assert overspill.accumulate(model, []) == []


def test_works_on_a_model_that_is_not_paged():
    found, expected = (
        run(llama(), lambda *a, f=f: f(*a))[0] for f in (overspill.accumulate, plain_loop)
    )
    assert all(map(torch.equal, found, expected))


def test_keeps_no_model_alive(tmp_path):
    model = paged_copy(with_lora(llama()), tmp_path)
    overspill.accumulate(text_loss(model), text_batches(0))
    engine = weakref.ref(next(model.parameters())._paged_storage.runtime)
    del model
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize(
    "precision",
    [{}, {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 20}}],
)
def test_the_deepspeed_engine_steps_as_its_loop_does(precision, tmp_path):
    def start():
        model = llama(tie_word_embeddings=True)
        config = {
            **tight(model, tmp_path),
            **precision,
            "gradient_accumulation_steps": 3,
            "gradient_clipping": 0.5,
            "optimizer": {"type": "SGD", "params": {"lr": 0.05}},
            "zero_optimization": {"stage": 3},
        }
        return overspill.initialize(model=model, config=config)[0]

    batches, looping, engine = text_batches(0, 8) + text_batches(1, 8), start(), start()
    expected = []
    for ids in batches:
        loss = text_loss(looping)(ids)
        looping.backward(loss)
        looping.step()
        expected.append(loss.detach())
    losses = engine.accumulate(text_loss(engine), batches[:4])
    losses += engine.accumulate(text_loss(engine), iter(batches[4:8]))
    losses += engine.accumulate(text_loss(engine), batches[8:15])
    assert overspill.stats(engine)["accumulation"] == "interleaved"
    losses += engine.accumulate(text_loss(engine), batches[15:])
    for name in ("micro_steps", "global_steps", "global_samples", "skipped_steps", "loss_scale"):
        assert getattr(engine, name) == getattr(looping, name)
    torch.testing.assert_close(losses, expected, rtol=2e-3 if precision else 1e-6, atol=0)


def test_a_resumed_run_has_the_same_bits(tmp_path):
    def start():
        model = tiny("gpt2")
        config = {
            **tight(model, tmp_path),
            "gradient_accumulation_steps": 4,
            "optimizer": {"type": "AdamW"},
        }
        return overspill.initialize(model=model, config=config)[0]

    def steps(engine, first):
        return [engine.accumulate(text_loss(engine), text_batches(s)) for s in (first, first + 1)]

    engine = start()
    steps(engine, 0)
    engine.save_checkpoint(tmp_path / "run")
    expected, resumed = steps(engine, 2), start()
    resumed.load_checkpoint(tmp_path / "run")
    torch.testing.assert_close(steps(resumed, 2), expected, rtol=0, atol=0)
    assert all(map(torch.equal, resumed.parameters(), engine.parameters()))
