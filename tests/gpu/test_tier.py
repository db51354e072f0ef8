"""Weights, gradients and optimizer state that stay on the GPU, and updates that run there."""

import functools
import gc
import json
import threading

import pytest
import support
import torch
from gpu_support import ADAMW, WIDE, assert_close, assert_trains_alike, twins
from interleaving_support import plain_loop, text_batches, text_loss
from support import assert_identical, language_loss, mlp, mlp_loss, roomy, tiny, train

import overspill
from overspill import _native
from overspill.config import load_config
from overspill.core.cache import halves
from overspill.core.cache.updating_cache import is_updated_on_gpu
from overspill.core.optim import masters
from overspill.core.paging import dispatch, storage_of
from overspill.finetune.costs.subject import Batches, Subject

MIB = 1 << 20
# For the wide Llama in fp32: room for nothing, the weights, the gradients, some state, and all.
BUDGETS = ["4MiB", "15MiB", "17MiB", "29MiB", "64MiB"]


def wide(**options):
    return tiny("llama", **WIDE, use_cache=False, **options)


def on_gpu(model):
    return [is_updated_on_gpu(storage_of(p).stored) for p in model.parameters() if p.requires_grad]


def copied(model, work):
    before = overspill.stats(model)
    work()
    after = overspill.stats(model)
    return [after[key] - before[key] for key in ("uploaded_bytes", "downloaded_bytes")]


@pytest.mark.parametrize("budget", [None, *BUDGETS])
@pytest.mark.parametrize("tied", [False, True])
def test_every_share_of_the_state_gives_pytorchs_numbers(budget, tied, tmp_path):
    plain, paged = twins(wide(tie_word_embeddings=tied), tmp_path, device_memory=budget)
    assert_trains_alike(plain, paged, steps=4, micro_steps=2)
    expected = {None: {True}, "64MiB": {True}, "29MiB": {True, False}}.get(budget, {False})
    assert set(on_gpu(paged)) == expected
    stats = overspill.stats(paged)
    assert stats["stage_peak_bytes"] <= stats["device_memory_budget_bytes"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "lora", "gpt2"])
def test_state_that_fits_never_crosses_the_link(name, dtype, tmp_path):
    model = overspill.spill(tiny(name).to(dtype), roomy(tmp_path))
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer, steps=1, micro_steps=3)
    assert copied(model, lambda: train(model, optimizer, steps=2, micro_steps=3)) == [0, 0]


def test_a_gradient_leaves_the_gpu_once_a_step_and_before_the_update(tmp_path):
    model = overspill.spill(wide(), roomy(tmp_path, device_memory="25MiB"))
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer, steps=2, micro_steps=4)
    size_bytes = sum(p.nbytes for p in model.parameters())
    left = size_bytes - sum(
        p.nbytes for p, on in zip(model.parameters(), on_gpu(model), strict=True) if on
    )
    assert copied(model, lambda: plain_loop(text_loss(model), text_batches(0))) == [left, left]
    assert copied(model, optimizer.step) == [0, 0]


def test_more_micro_batches_send_no_more_over_the_link(tmp_path):
    """The fp32 sums of 16-bit gradients come before the optimizer's state."""
    model = overspill.spill(wide().bfloat16(), roomy(tmp_path, device_memory="19MiB"))
    work = functools.partial(train, model, overspill.AdamW(model.parameters()), steps=2)
    work(micro_steps=3)
    assert set(on_gpu(model)) == {True, False}
    few, many = (copied(model, functools.partial(work, micro_steps=n)) for n in (3, 8))
    assert many == pytest.approx(few, rel=0.05)


def test_gradients_that_are_zeroed_in_place_stay_too(tmp_path):
    plain, paged = twins(wide(), tmp_path, device_memory=None)
    histories = []
    for model, library in ((plain, torch.optim), (paged, overspill)):
        optimizer = library.AdamW(model.parameters(), **ADAMW)
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
        histories.append(train(model, optimizer, micro_steps=2))
    assert_close(*histories)
    assert overspill.stats(paged)["downloaded_bytes"] == 0


def test_adapters_stay_where_their_base_does_not(tmp_path):
    plain, paged = twins(support.with_lora(wide()), tmp_path, device_memory="6MiB")
    assert_trains_alike(plain, paged)
    optimizer = overspill.AdamW(paged.parameters())
    uploaded, downloaded = copied(paged, lambda: train(paged, optimizer))
    assert all(on_gpu(paged)) and uploaded > 0 == downloaded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"amsgrad": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "bias_correction": False}),
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "weight_decay": 0.1}),
        ("Lion", {"weight_decay": 0.1, "maximize": True}),
    ],
)
def test_each_rule_gives_the_hosts_masters(name, options, dtype, tmp_path):
    found = []
    for device in ("cuda", "cpu"):
        model = overspill.spill(mlp(width=300, depth=2).to(dtype), roomy(tmp_path, device=device))
        optimizer = getattr(overspill, name)(model.parameters(), lr=1e-2, **options)
        generator = torch.Generator().manual_seed(0)
        for _ in range(3):
            for each in model.parameters():
                each.grad = torch.randn(each.shape, generator=generator).to(device, dtype)
                each.grad.mul_(0.5)
            optimizer.step()
        assert set(on_gpu(model)) == {device == "cuda"}
        found.append([masters.read(each).cpu() for each in model.parameters()])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_are_split_as_on_the_host(dtype):
    bits = torch.randint(-(1 << 31), 1 << 31, (4096,), generator=torch.Generator().manual_seed(0))
    special = torch.tensor([0x7FFFFFFF, -1, 0x7F800000, -0x800000, 0x3F808000, 0x3F818000, 0])
    wide = torch.cat([bits, special]).int().view(torch.float32)
    high, low = (each.cuda() for each in masters.split(wide, dtype))
    found = torch.empty_like(high), torch.empty_like(low)
    halves.split_into(wide.cuda(), *found)
    options = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(found, (high, low), **options)
    torch.testing.assert_close(halves.joined(*found), masters.join(high, low), **options)


def engine_for(folder, precision="bf16", **settings):
    config = {"optimizer": {"type": "AdamW", "params": ADAMW}, "gradient_clipping": 0.5}
    config |= {precision: {"enabled": True}} if precision != "fp32" else {}
    config |= {"gradient_accumulation_steps": 3, **roomy(folder, **settings)}
    return overspill.initialize(model=wide(attn_implementation="eager"), config=config)[0]


def steps_of(engine, first, count=2):
    loss_of = text_loss(engine)
    steps = range(first, first + count)
    losses = [engine.accumulate(loss_of, text_batches(step, 3)) for step in steps]
    return losses, [masters.read(each).cpu() for each in engine.parameters()]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("budget", [None, "17MiB", "29MiB"])
@pytest.mark.parametrize("wait", [True, False])
def test_a_resume_is_exact(wait, budget, precision, tmp_path):
    engine = engine_for(tmp_path, precision, device_memory=budget)
    steps_of(engine, 0)
    saving = engine.save_checkpoint(tmp_path / "run", wait=wait)
    expected = steps_of(engine, 2)
    assert wait or saving.result()
    del engine, saving
    resumed = engine_for(tmp_path, precision, device_memory=budget)
    resumed.load_checkpoint(tmp_path / "run")
    assert_identical(steps_of(resumed, 2), expected)


@pytest.mark.parametrize("other", [{"device_memory": "4MiB"}, {"device": "cpu"}])
def test_a_checkpoint_resumes_wherever_the_state_will_live(other, tmp_path):
    engine, resumed = engine_for(tmp_path, "fp32"), engine_for(tmp_path, "fp32", **other)
    steps_of(engine, 0)
    engine.save_checkpoint(tmp_path / "run")
    resumed.load_checkpoint(tmp_path / "run")
    losses = [torch.stack(steps_of(each, 2)[0][-1]).cpu() for each in (engine, resumed)]
    assert_close(*losses)


@pytest.mark.fake
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_gives_memory_back_and_changes_no_bit(dtype, panel, tmp_path):
    """Activations that come to fill the GPU push the state out, and it is still updated there."""

    def run(ballast_bytes):
        gc.collect()
        panel.total_bytes = panel.allocated_bytes + 64 * MIB
        model = overspill.spill(mlp(width=256, depth=24).to(dtype), roomy(tmp_path))
        optimizer = overspill.AdamW(model.parameters(), **ADAMW)

        def loss_of(model, step):
            hidden, ballast = torch.ones(4, 256, dtype=dtype, device="cuda"), []
            for layer in model:
                hidden = layer(hidden)
                size_bytes = ballast_bytes // len(model) * (step >= 2)
                ballast.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))
            return hidden.float().square().mean()

        history = train(model, optimizer, loss_of, steps=5)
        assert all(on_gpu(model))
        downloaded_bytes = overspill.stats(model)["downloaded_bytes"]
        return downloaded_bytes, (
            history.cpu(),
            [masters.read(p).cpu() for p in model.parameters()],
        )

    (none, expected), (some, found) = run(0), run(44 * MIB)
    assert none == 0 < some
    assert_identical(found, expected)


@pytest.mark.fake
@pytest.mark.parametrize("budget", [None, "56MiB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_on_a_full_gpu_is_whole_or_can_be_taken_again(dtype, budget, panel, tmp_path):
    def run(free_sizes):
        gc.collect()
        panel.total_bytes = panel.allocated_bytes + 64 * MIB
        config = roomy(tmp_path, device_memory=budget)
        model = overspill.spill(mlp(width=256, depth=24).to(dtype), config)
        optimizer, failures = overspill.AdamW(model.parameters(), **ADAMW), 0
        for free_bytes in free_sizes:
            model(torch.ones(4, 256, dtype=dtype, device="cuda")).float().square().mean().backward()
            size_bytes = max(0, panel.total_bytes - panel.allocated_bytes - free_bytes)
            ballast = [torch.empty(size_bytes, dtype=torch.uint8, device="cuda")]
            try:
                optimizer.step()
            except torch.OutOfMemoryError:
                failures += 1
                ballast.clear()
                optimizer.step()
            ballast.clear()
            optimizer.zero_grad()
        return failures, [masters.read(each).cpu() for each in model.parameters()]

    free_sizes = [4 * MIB, 100_000, 400_000, MIB, 4 * MIB]
    (none, expected), (some, found) = run([64 * MIB] * 5), run(free_sizes)
    assert none == 0 < some <= 3
    assert_identical(found, expected)


@pytest.mark.fake
def test_a_step_waits_for_the_gpu_once(panel, tmp_path):
    model = overspill.spill(mlp(), roomy(tmp_path))
    optimizer, inputs = overspill.AdamW(model.parameters()), torch.ones(2, 64, device="cuda")
    train(model, optimizer, lambda m, _: m(inputs).sum())
    before = panel.host_waits
    model(inputs).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    assert panel.host_waits - before == 1


@pytest.mark.parametrize("budget", ["4MiB", None])
@pytest.mark.parametrize(
    ("value", "is_skipped"), [(torch.inf, True), (torch.nan, True), (1e30, False)]
)
def test_only_a_gradient_that_is_not_finite_skips_the_step(
    value, is_skipped, budget, tmp_path, recwarn
):
    _, model = twins(mlp(), tmp_path, device_memory=budget)
    optimizer, before = overspill.SGD(model.parameters(), lr=0.1), support.weights(model)
    mlp_loss(model, 0).backward()
    model[0].bias.grad[3] = value
    optimizer.step()
    assert torch.equal(model[2].weight, before["2.weight"].cuda()) == is_skipped
    assert any("not finite" in str(each.message) for each in recwarn) == is_skipped


def test_a_resident_linear_layer_runs_no_paged_operator(tmp_path, monkeypatch):
    plain, paged = twins(mlp(), tmp_path, device_memory=None)
    mlp_loss(paged, 0)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "dispatch", None)
        mlp_loss(paged, 0).backward()
    mlp_loss(plain, 0).backward()
    assert_close(paged[0].weight.grad.clone(), plain[0].weight.grad)


def test_resident_layers_keep_autograds_ways(tmp_path):
    found = []
    for model in twins(mlp(), tmp_path, device_memory=None):
        seen, inputs = [], torch.ones(2, 64, device="cuda", requires_grad=True)
        model[0].weight.register_hook(lambda gradient: 2 * gradient)
        model[2].register_forward_hook(lambda *each, seen=seen: seen.append(each[2].detach()))
        (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        slope.square().sum().backward()
        seen += torch.autograd.grad(model(inputs).sum(), list(model.parameters()))
        found.append([*seen, *(each.grad.clone() for each in model.parameters())])

        loss = model(inputs).sum()
        with torch.no_grad():
            model[4].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model[4].weight.data = model[4].weight.data.t()
        found[-1].append(model(inputs).detach())
    assert_close(*found)


def test_stats_counts_the_same_arithmetic_wherever_the_weights_are(tmp_path):
    figures = []
    for budget in ("4MiB", None):
        model = overspill.spill(wide(), roomy(tmp_path, device_memory=budget))
        train(model, overspill.AdamW(model.parameters()))
        figures.append([overspill.stats(model)[key] for key in ("flops", "tokens_per_step")])
    assert figures[0] == pytest.approx(figures[1])


def test_a_resident_weight_is_never_spilled_as_an_activation(tmp_path):
    model = overspill.spill(mlp(width=256), roomy(tmp_path, activations="disk"))
    inputs = torch.ones(1, 256, device="cuda", requires_grad=True)
    assert copied(model, lambda: model(inputs).sum().backward())[1] == 0


def test_two_threads_may_share_a_resident_model(tmp_path):
    plain, paged = twins(wide().eval(), tmp_path, device_memory=None)
    found = []
    work = torch.no_grad()(lambda: found.extend(language_loss(paged, 0) for _ in range(4)))
    threads = [threading.Thread(target=work) for _ in range(2)]
    for each in [*(x.start for x in threads), *(x.join for x in threads)]:
        each()
    assert_close(found, [language_loss(plain, 0).detach()] * 8)


@pytest.mark.fake
def test_stats_and_the_timeline_say_what_the_gpu_waited_for(panel, tmp_path):
    panel.link_bytes_per_second, timeline = 1e7, tmp_path / "timeline.json"
    model = overspill.spill(wide(), roomy(tmp_path, device_memory="4MiB", timeline=str(timeline)))
    train(model, overspill.AdamW(model.parameters()), steps=2)
    torch.cuda.synchronize()
    assert overspill.stats(model)["gpu_wait_for_copies_seconds"] > panel.copy_seconds / 4
    assert "copies" in {event["name"] for event in json.loads(timeline.read_text())["traceEvents"]}


@pytest.mark.parametrize("budget", BUDGETS)
def test_plan_counts_the_bytes_over_the_link(budget, tmp_path):
    config = roomy(tmp_path, device_memory=budget)
    parsed, batches = load_config(config), Batches(16, 8, 1)
    subject = Subject(wide(), parsed, torch.float32, recomputes=False, on_gpu=True)
    job = subject.job(batches, 1, 1, parsed.device_memory_bytes, on_disk=False)
    job.memory_bytes = parsed.memory_bytes
    subject.choose_order(job, batches)
    step = _native.plan_store(job).step
    model = overspill.spill(wide(), config)
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer)
    real = copied(model, lambda: train(model, optimizer, steps=1))
    assert [step.uploaded_bytes, step.downloaded_bytes] == pytest.approx(real, rel=0.1)
