"""Adafactor and Muon beside the stock ones, and the state of torch.optim's other optimizers."""

import copy
import functools
import io
import json

import hf_support
import pytest
import ranks_support as ranks
import support
import torch
import transformers.optimization
from deepspeed_support import is_divided
from support import assert_identical, mlp, mlp_loss, roomy, tight, tiny, train

import overspill
from overspill.core.optim import masters, pieces
from overspill.core.optim.adoption import adopted
from overspill.core.paging import PagedTensor
from overspill.finetune import settings
from overspill.finetune.options import parse_options

THEIRS = transformers.optimization.Adafactor
ABSOLUTE = {"lr": 1e-2, "relative_step": False, "scale_parameter": False}
CASES = {
    "adafactor": (torch.optim.Adafactor, {}),
    "decayed": (
        torch.optim.Adafactor,
        {"weight_decay": 0.1, "maximize": True, "d": 1.5, "lr": 0.7},
    ),
    "floored": (torch.optim.Adafactor, {"eps": (0.5, 2.0), "beta2_decay": -0.5}),
    "relative": (THEIRS, {"warmup_init": True, "weight_decay": 0.1}),
    "trainer": (THEIRS, ABSOLUTE),
    "averaged": (THEIRS, {**ABSOLUTE, "beta1": 0.9, "clip_threshold": 0.5, "weight_decay": 0.1}),
    "muon": (torch.optim.Muon, {"lr": 0.02}),
    "matched": (torch.optim.Muon, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weights_for(kind, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(70, 33), (33, 70), (5, 1), (2, 700)]
    if kind is not torch.optim.Muon:
        shapes += [(1500,), (), (3, 20, 17), (6, 4, 3, 3), (1,)]
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return torch.nn.ParameterList([*values, torch.randn(40, 9, generator=generator).to(dtype).t()])


def step_on_noise(model, optimizer, dtype, steps=range(4)):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for each in model:
            gradient = (torch.randn(each.shape, generator=generator) * (1 + step % 2 * 5)).to(dtype)
            each.grad = gradient.to(each.device, each.dtype)
            each.grad.mul_(0.5)
        optimizer.step()


def masters_of(model):
    return [masters.read(each).cpu() for each in model.parameters()]


def start(case, dtype, config):
    kind, options = CASES[case]
    model = overspill.spill(weights_for(kind, dtype), config)
    return model, adopted(kind(model.parameters(), **options))


def assert_matches_stock(case, dtype, config):
    kind, options = CASES[case]
    plain, (model, optimizer) = weights_for(kind, dtype).float(), start(case, dtype, config)
    plain.to(model[0].device)
    first = masters_of(plain)
    step_on_noise(plain, kind(plain.parameters(), **options), dtype)
    step_on_noise(model, optimizer, dtype)
    for old, expected, found in zip(first, masters_of(plain), masters_of(model), strict=True):
        moved = float((expected - old).abs().max())
        # Muon's iteration is in bf16, where a transposed weight's products round otherwise.
        is_rough = kind is torch.optim.Muon and not old.is_contiguous()
        bound = moved * (0.05 if is_rough else 1e-4)
        torch.testing.assert_close(found, expected, rtol=3e-7, atol=bound)
    return model, optimizer


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_HOST_ELEMENTS", 512)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_the_masters_follow_the_stock_optimizers(case, dtype, tmp_path):
    assert_matches_stock(case, dtype, roomy(tmp_path))


def match_on_ranks(folder):
    pieces._HOST_ELEMENTS = 512
    for case in ("adafactor", "averaged", "muon"):
        model, optimizer = assert_matches_stock(case, torch.bfloat16, ranks.config(folder))
        overspill.save_checkpoint(folder / case, model, optimizer)
        other, second = start(case, torch.bfloat16, ranks.config(folder))
        overspill.load_checkpoint(folder / case, other, second)
        for pair in ((model, optimizer), (other, second)):
            step_on_noise(*pair, torch.bfloat16, range(4, 6))
        assert_identical(masters_of(other), masters_of(model))
        assert is_divided(torch.nn.ParameterList(list(model)[:-1]))


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match_and_resume(size, tmp_path):
    ranks.on_ranks(size, match_on_ranks, tmp_path)


@pytest.mark.parametrize("case", ["adafactor", "averaged", "relative", "muon"])
@pytest.mark.parametrize("way", ["checkpoint", "state_dict", "deepcopy"])
def test_a_resume_is_exact(way, case, tmp_path):
    (model, optimizer), (other, second) = (
        start(case, torch.bfloat16, roomy(tmp_path)) for _ in range(2)
    )
    step_on_noise(model, optimizer, torch.bfloat16)
    if way == "checkpoint":
        overspill.save_checkpoint(tmp_path / "run", model, optimizer)
        overspill.load_checkpoint(tmp_path / "run", other, second)
    elif way == "state_dict":
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")
        for each, state in zip((other, second), torch.load(tmp_path / "run.pt"), strict=True):
            each.load_state_dict(state)
    else:
        other, second = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), (other, second)):
        step_on_noise(*pair, torch.bfloat16, range(4, 6))
    assert_identical(masters_of(other), masters_of(model))


@pytest.mark.parametrize("case", ["adafactor", "averaged", "muon"])
def test_a_stock_optimizers_checkpoint_goes_on(case, tmp_path):
    kind, options = CASES[case]
    model = overspill.spill(weights_for(kind, torch.float32)[:4], roomy(tmp_path))
    step_on_noise(model, stock := kind(model.parameters(), **options), torch.float32)
    overspill.save_checkpoint(tmp_path / "run", model, stock)
    other = overspill.spill(weights_for(kind, torch.float32)[:4], roomy(tmp_path))
    overspill.load_checkpoint(tmp_path / "run", other, own := adopted(kind(other, **options)))
    for pair in ((model, stock), (other, own)):
        step_on_noise(*pair, torch.float32, range(4, 6))
    torch.testing.assert_close(masters_of(other), masters_of(model), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", [overspill.Adafactor, overspill.Muon])
def test_the_budget_changes_no_bit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_HOST_ELEMENTS", 100_000)
    settings = {"ns_steps": 1} if kind is overspill.Muon else {}  # bf16 is slow on most CPUs
    found = []
    for is_tight in (True, False):
        model = mlp(600, 6).bfloat16()
        model = overspill.spill(model, tight(model, tmp_path) if is_tight else roomy(tmp_path))
        losses = train(model, kind(model.parameters(), **settings), mlp_loss)
        assert (overspill.stats(model)["bytes_written"] > 0) == is_tight
        found.append((losses, masters_of(model)))
    assert_identical(*found)


def test_a_configs_muon_leaves_embeddings_the_head_and_vectors_to_adamw(tmp_path):
    params = {"muon_lr": 0.01, "adam_lr": 1e-3, "weight_decay": 0.1, "eps": 1e-4, "momentum": 0.9}
    config = {"optimizer": {"type": "Muon", "params": params}, **roomy(tmp_path)}
    plain, (engine, optimizer, *_) = (
        tiny("llama"),
        overspill.initialize(model=tiny("llama"), config=config),
    )
    hidden = [p for name, p in plain.named_parameters() if "_proj" in name]
    others = [p for name, p in plain.named_parameters() if "_proj" not in name]
    stock = [
        torch.optim.Muon(hidden, lr=0.01, momentum=0.9),
        torch.optim.AdamW(others, 1e-3, (0.9, 0.95), 1e-4, 0.1),
    ]
    for each in (optimizer, *stock):
        model = engine.module if each is optimizer else plain
        step_on_noise(list(model.parameters()), each, torch.float32)
    torch.testing.assert_close(masters_of(engine.module), masters_of(plain), rtol=1e-6, atol=1e-6)


def rates_of(model, folder, params, groups=None, **keys):
    """Each parameter's rule and rate, by its name."""
    config = {"optimizer": {"type": "Muon", "params": params}, **roomy(folder), **keys}
    engine, optimizer, *_ = overspill.initialize(
        model=model, model_parameters=groups, config=config
    )
    support.run_engine(engine, support.language_loss)
    found = {p: (g["use_muon"], g["lr"]) for g in optimizer.param_groups for p in g["params"]}
    return {name: found[p] for name, p in model.named_parameters() if p in found}


def test_a_schedule_keeps_muons_two_rates_and_gpt2s_tables_take_adamw(tmp_path):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_max_lr": 0.01}}
    found = rates_of(tiny("gpt2"), tmp_path, {"muon_lr": 0.01, "adam_lr": 1e-4}, scheduler=schedule)
    assert found["transformer.h.0.mlp.c_fc.weight"] == (True, 0.01)
    assert found["transformer.wte.weight"] == found["transformer.wpe.weight"]
    assert found["transformer.wte.weight"] == (False, pytest.approx(1e-4))


def test_a_group_that_chooses_its_rule_gets_that_rules_rate(tmp_path):
    model = tiny("llama")
    groups = [
        {"params": model.model.layers.parameters(), "use_muon": False},
        {"params": [model.lm_head.weight, model.model.norm.weight], "use_muon": True},
    ]
    found = rates_of(model, tmp_path, {}, groups)
    assert found.pop("lm_head.weight") == (True, 0.02)
    assert set(found.values()) == {(False, 3e-4)}


@pytest.mark.parametrize(
    ("flags", "block", "expected"),
    [
        ("--optimizer muon", {"type": "Adam", "params": {"lr": 1, "amsgrad": True}}, (1e-3, 5e-5)),
        ("--lr 2e-4", {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 1}}, (2e-4, 1e-5)),
        ("", {"type": "Muon", "params": {"muon_lr": 0.02, "adam_lr": 1e-3}}, (0.02, 1e-3)),
        ("--optimizer adamw", {"type": "Muon", "params": {"muon_lr": 0.02}}, (5e-5, 5e-5)),
        ("--optimizer adafactor", {"type": "AdamW", "params": {"betas": [0, 0]}}, (1e-3, 1e-3)),
        ("--optimizer adamw-8bit", {"type": "Adam", "params": {"lr": 0.5}}, (0.5, 0.5)),
    ],
)
def test_finetunes_flags_beat_the_config(flags, block, expected, tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps({"optimizer": block}))
    arguments = f"model --data text --output {tmp_path} --config {file} {flags}"
    found = settings.resolve_config(parse_options(arguments.split())).optimizer
    rates = [found.options.get(name, found.rule.lr) for name in ("muon_lr", "adam_lr")]
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize("cases", [("adafactor", "trainer"), ("trainer", "adafactor")])
def test_each_adafactor_refuses_the_others_state(cases, tmp_path):
    first, second = (start(each, torch.float32, roomy(tmp_path)) for each in cases)
    step_on_noise(*first, torch.float32)
    overspill.save_checkpoint(tmp_path / "run", *first)
    with pytest.raises(overspill.CheckpointError, match="the other Adafactor"):
        overspill.load_checkpoint(tmp_path / "run", *second)
    for optimizer in (second[1], overspill.AdamW(second[0].parameters())):
        with pytest.raises(ValueError, match="state dict is not one of"):
            optimizer.load_state_dict(first[1].state_dict())


def test_muon_takes_experts_one_by_one_and_filters_together(tmp_path):
    model = torch.nn.ParameterList([torch.zeros(3, 8, 5), torch.zeros(6, 2, 3, 3), torch.zeros(7)])
    plain = torch.nn.ParameterList([*(torch.zeros(8, 5) for _ in range(3)), torch.zeros(6, 18)])
    optimizer = overspill.Muon(overspill.spill(model, roomy(tmp_path)).parameters())
    step_on_noise(model, optimizer, torch.float32, [0])
    for each, gradient in zip(plain, [*model[0].grad, model[1].grad.view(6, -1)], strict=True):
        each.grad = gradient.clone()
    torch.optim.Muon(plain).step()
    found = [*model[0].clone(), model[1].clone().view(6, -1)]
    assert_identical([x.detach() for x in found], [x.detach() for x in plain])
    assert set(optimizer.state[model[2]]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (overspill.Adafactor, {"lr": -1}),
        (overspill.Adafactor, {"eps": 1e-8}),
        (overspill.Adafactor, {"d": 0.5}),
        (overspill.Adafactor, {"beta2_decay": 0.8}),
        (overspill.Muon, {"adjust_lr_fn": "none"}),
        (overspill.Muon, {"ns_steps": 100}),
    ],
)
def test_bad_settings_are_named(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(mlp().parameters(), **options)


def test_the_trainers_adafactor_trains_bf16_weights_with_masters(tmp_path):
    trainer = hf_support.our_trainer(tmp_path, tiny("llama"), bf16=True, optim="adafactor")
    hf_support.trained(trainer)
    weight = trainer.model.lm_head.weight
    assert "exp_avg_sq_row" in trainer.optimizer.state[weight]
    assert not torch.equal(masters.read(weight), weight.detach().float())


@pytest.mark.parametrize(
    "kind",
    [
        *(
            getattr(torch.optim, x)
            for x in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
        ),
        functools.partial(torch.optim.RMSprop, centered=True, momentum=0.5, foreach=True),
        functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
        functools.partial(torch.optim.AdamW, amsgrad=True, fused=True),
        functools.partial(torch.optim.SGD, momentum=0.9),
    ],
)
def test_torchs_own_optimizers_keep_their_state_in_the_store(kind, tmp_path):
    plain, model = mlp(1024, 4), mlp(1024, 4)
    model = overspill.spill(model, tight(model, tmp_path))
    train(plain, kind(plain.parameters(), lr=1e-3), mlp_loss, steps=4, clip=1e9)
    train(model, first := kind(model.parameters(), lr=1e-3), mlp_loss, steps=2, clip=1e9)
    overspill.save_checkpoint(tmp_path / "run", model, first)
    overspill.load_checkpoint(tmp_path / "run", model, second := kind(model.parameters(), lr=1e-3))
    train(model, second, mlp_loss, steps=2, start=2, clip=1e9)
    support.assert_same_weights(model, plain)
    torch.save(second.state_dict(), file := io.BytesIO())
    file.seek(0)
    (third := kind(model.parameters())).load_state_dict(torch.load(file))
    assert_identical(third.state_dict()["state"], second.state_dict()["state"])
    for optimizer in (first, second, third):
        large = [x for state in optimizer.state.values() for x in state.values() if x.dim()]
        assert large and all(isinstance(each, PagedTensor) for each in large)
    assert type(torch.zeros_like(model[0].weight)) is torch.Tensor
