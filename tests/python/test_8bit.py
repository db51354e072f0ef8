"""8-bit optimizer state: its codes, its hazards, its bytes, and its ways into other formats."""

import copy
import json
from pathlib import Path

import hf_support
import pytest
import ranks_support as ranks
import safetensors.torch
import support
import torch
from interleaving_support import traffic
from support import assert_identical, mlp, mlp_loss, roomy, tight, tiny, train

import overspill
from overspill import _native, utils
from overspill.core.cache import codes
from overspill.core.optim import masters

WIDTH = 300  # so that the last block of a weight is not full
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def start(folder, dtype=torch.bfloat16, kind=overspill.AdamW8bit, config=None, **options):
    model = mlp(WIDTH, 3).to(dtype)
    model = overspill.spill(model, config or tight(model, folder))
    return model, kind(model.parameters(), **{"lr": 1e-3, **options})


def masters_of(model):
    return [masters.read(each).cpu() for each in model.parameters()]


def moment(optimizer, weight, name):
    blocks = optimizer.state[weight][f"{name}_codes"].clone().view(-1)
    format = codes.FIRST if name == "exp_avg" else codes.SECOND
    return codes.decoded(blocks, format, weight.numel()).view(weight.shape)


def on_gradients(folder, gradients, dtype=torch.float32, first=0.0, **options):
    """One weight under the same gradients: the 8-bit optimizer, its weight, and PyTorch's two."""
    layer = torch.nn.Linear(256, 128, bias=False)
    torch.nn.init.constant_(layer.weight, first)
    plain = copy.deepcopy(layer).to(dtype).float().weight
    weight = overspill.spill(layer.to(dtype), roomy(folder)).weight
    options = {"lr": 1e-3, "weight_decay": 0, **options}
    own, stock = overspill.AdamW8bit([weight], **options), torch.optim.AdamW([plain], **options)
    for gradient in gradients:
        weight.grad, plain.grad = gradient.to(weight.device, dtype), gradient.to(dtype).float()
        own.step()
        stock.step()
    return own, weight, stock, plain


def noise(steps, sizes=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(128, 256, generator=generator) * sizes for _ in range(steps))


def error(found, expected):
    return float((found.cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("size", [1e-15, 1e-7, 1.0, 1e12])
def test_gradients_of_any_size_give_adams_updates(size, tmp_path):
    _, weight, _, plain = on_gradients(tmp_path, noise(50, size), eps=1e-20)
    assert error(masters.read(weight), plain.detach()) < 0.03


def test_a_block_of_very_different_sizes_gets_no_wild_update(tmp_path):
    sizes = torch.randn(128, 256, generator=torch.Generator().manual_seed(1)).mul(3).exp()
    own, weight, _, _ = on_gradients(tmp_path, noise(30, sizes))
    first, second = (moment(own, weight, name) for name in ("exp_avg", "exp_avg_sq"))
    assert second.min() > 0
    assert (first / (second / (1 - 0.999**30)).sqrt()).abs().max() < 5


def test_a_second_moment_decays_beside_one_that_does_not(tmp_path):
    sizes = torch.tensor([1.0, 0.1]).repeat(128)
    gradients = [*noise(200), *noise(1000, sizes, seed=1)]
    own, weight, stock, plain = on_gradients(tmp_path, gradients)
    found, expected = moment(own, weight, "exp_avg_sq").cpu(), stock.state[plain]["exp_avg_sq"]
    assert float(found[:, 1::2].mean()) == pytest.approx(float(expected[:, 1::2].mean()), rel=0.05)


def test_a_first_moment_dies_out_without_gradients(tmp_path):
    sizes = torch.tensor([1.0, 0.0]).repeat(128)
    own, weight, _, _ = on_gradients(tmp_path, [*noise(10), *noise(800, sizes)])
    assert moment(own, weight, "exp_avg")[:, 1::2].abs().max() == 0


def test_steps_far_below_a_masters_last_bit_add_up(tmp_path):
    gradients = (each + 1 for each in noise(200))
    _, weight, _, plain = on_gradients(tmp_path, gradients, torch.bfloat16, first=0.05, lr=1e-7)
    start_value = float(torch.tensor(0.05).bfloat16())
    moved = [float((each.double() - start_value).mean()) for each in (masters.read(weight), plain)]
    assert moved[0] == pytest.approx(moved[1], rel=0.1)


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
def test_the_two_encoders_agree(name, tmp_path):
    own, weight, stock, plain = on_gradients(tmp_path, noise(1))
    found = own.state[weight][f"{name}_codes"].clone().cpu().view(-1)
    expected, format = torch.empty_like(found), codes.FIRST if name == "exp_avg" else codes.SECOND
    codes.encode_into(stock.state[plain][name].view(-1), expected, format, step=1)
    values = [codes.decoded(each, format, weight.numel()) for each in (found, expected)]
    assert (~torch.isclose(*values, rtol=1e-5, atol=0)).float().mean() < 0.001


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_trains_as_fp32_state_does(dtype, tmp_path):
    found, expected = (
        train(*start(tmp_path, dtype, kind), mlp_loss, steps=20)[:, 0]
        for kind in (overspill.AdamW8bit, overspill.AdamW)
    )
    gain = float(expected[0] - expected[-1])
    assert gain > 0.03
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * gain)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_budget_and_the_instructions_change_no_bit(dtype, tmp_path):
    def run(config):
        model, optimizer = start(tmp_path, dtype, config=config)
        train(model, optimizer, mlp_loss)
        return masters_of(model), [
            each["exp_avg_sq_codes"].clone()
            for each in optimizer.state.values()
            if "exp_avg_sq_codes" in each
        ]

    expected = run(None)
    assert_identical(run(roomy(tmp_path)), expected)
    try:
        for target in (each for each in _native.simd_targets() if "AVX" in each):
            _native.use_simd_target(target)
            assert_identical(run(None), expected)
    finally:
        _native.use_simd_target("")


def test_small_tensors_and_embeddings_keep_fp32_state(tmp_path):
    model = tiny("llama", hidden_size=256, intermediate_size=256)
    model = overspill.spill(model, roomy(tmp_path, optimizer_state="8bit"))
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer)
    coded = {name for name, p in model.named_parameters() if "exp_avg_codes" in optimizer.state[p]}
    assert "lm_head.weight" in coded and not any("embed" in x or "norm" in x for x in coded)


def test_a_step_moves_under_17_bytes_a_parameter(tmp_path):
    model = mlp(1024, 12).bfloat16()
    model = overspill.spill(model, tight(model, tmp_path))
    optimizer = overspill.AdamW8bit(model.parameters())
    train(model, optimizer, mlp_loss, steps=2)
    moved = traffic(model, lambda: train(model, optimizer, mlp_loss, steps=10))
    assert moved / 10 < 17 * sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("way", ["checkpoint", "background", "state_dict", "deepcopy"])
def test_a_resume_is_exact(way, dtype, tmp_path):
    (model, optimizer), (other, second) = start(tmp_path, dtype), start(tmp_path, dtype)
    train(model, optimizer, mlp_loss)
    if way == "state_dict":
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "run.pt")
        for each, state in zip((other, second), torch.load(tmp_path / "run.pt"), strict=True):
            each.load_state_dict(state)
    elif way == "deepcopy":
        other, second = copy.deepcopy((model, optimizer))
    else:
        saving = overspill.save_checkpoint(
            tmp_path / "run", model, optimizer, wait=way != "background"
        )
    train(model, optimizer, mlp_loss, start=3)
    if way in ("checkpoint", "background"):
        assert way == "checkpoint" or saving.result()
        overspill.load_checkpoint(tmp_path / "run", other, second)
    train(other, second, mlp_loss, start=3)
    assert_identical(masters_of(other), masters_of(model))


@pytest.mark.parametrize(
    ("before", "after", "dtype"),
    [
        (overspill.AdamW8bit, overspill.AdamW, torch.bfloat16),
        (overspill.AdamW, overspill.AdamW8bit, torch.bfloat16),
        (overspill.AdamW8bit, torch.optim.AdamW, torch.float32),
    ],
)
def test_a_run_goes_on_in_the_other_format(before, after, dtype, tmp_path):
    (model, optimizer), (other, second) = (start(tmp_path, dtype, x) for x in (before, after))
    train(model, optimizer, mlp_loss, steps=5)
    overspill.save_checkpoint(tmp_path / "run", model, optimizer, tag="last")
    manifest = json.loads((tmp_path / "run/last/manifest.json").read_text())
    assert manifest["version"] == (2 if before is overspill.AdamW8bit else 1)
    overspill.load_checkpoint(tmp_path / "run", other, second)
    assert_identical(masters_of(other), saved := masters_of(model))
    for pair in ((model, optimizer), (other, second)):
        train(*pair, mlp_loss, steps=1, start=5)
    for old, expected, found in zip(saved, masters_of(model), masters_of(other), strict=True):
        assert error(found - old, expected - old) < 0.05
    assert ("exp_avg" in second.state[other[2].weight]) == (after is not overspill.AdamW8bit)


def test_a_stored_checkpoint_of_version_2_loads_as_the_manual_says(tmp_path):
    folder, stored = Path(__file__).parents[1] / "data" / "checkpoint-v2", {}
    for file in folder.glob("last/*.safetensors"):
        stored |= safetensors.torch.load_file(file)
    model = overspill.spill(torch.nn.Linear(130, 127, dtype=torch.bfloat16), roomy(tmp_path))
    overspill.load_checkpoint(folder, model, overspill.AdamW(model.parameters()))
    high, low = stored["model/weight"].view(torch.int16).int(), stored["remainder/weight"].int()
    expected = ((high << 16) + 256 * low).view(torch.float32)
    assert low.any()
    assert_identical(masters.read(model.weight).view(-1), expected.view(-1))

    plain = torch.nn.Linear(130, 127, dtype=torch.bfloat16)
    overspill.load_checkpoint(folder, plain, optimizer := torch.optim.AdamW(plain.parameters()))
    for name, kind in {"exp_avg": torch.int8, "exp_avg_sq": torch.uint8}.items():
        rows = stored[f"optimizer/{name}_codes/weight"].view(-1, 68)
        roots = rows[:, 4:].view(kind) * rows[:, :4].contiguous().view(torch.float32)
        values = (roots**4 * roots.sign()).view(-1)[: 130 * 127].view(127, 130)
        torch.testing.assert_close(optimizer.state[plain.weight][name], values.bfloat16())


def test_an_edit_clears_a_short_remainder(tmp_path):
    model, optimizer = start(tmp_path)
    train(model, optimizer, mlp_loss)
    weight, before = model[2].weight, masters.read(model[2].weight)
    weight.data[:5] = 0.25
    before[:5] = 0.25
    assert_identical(masters.read(weight), before)


def test_deepspeeds_accessors_give_and_take_fp32(tmp_path):
    config = {"optimizer": {"type": "AdamW"}, **roomy(tmp_path, optimizer_state="8bit")}
    engine, optimizer, *_ = overspill.initialize(model=mlp(WIDTH, 3), config=config)
    support.run_engine(engine, mlp_loss)
    weight = engine.module[2].weight
    found = utils.safe_get_full_optimizer_state(weight, "exp_avg")
    assert_identical(found, moment(optimizer, weight, "exp_avg"))
    utils.safe_set_full_optimizer_state(weight, torch.full_like(found, 100), "exp_avg")
    support.run_engine(engine, mlp_loss, steps=1)
    assert moment(optimizer, weight, "exp_avg").mean().item() == pytest.approx(90, rel=0.01)


def on_fixed_gradients(folder, source, target):
    """Every rank has the same gradients, whose mean is then exact."""
    model = overspill.spill(mlp(WIDTH, 3).bfloat16(), ranks.config(folder))
    optimizer = overspill.AdamW8bit(model.parameters(), lr=1e-3)
    if source:
        overspill.load_checkpoint(folder / source, model, optimizer)
    train(model, optimizer, mlp_loss, clip=1e9, start=3 * bool(source))
    overspill.save_checkpoint(folder / target, model, optimizer)
    return masters_of(model)


def test_the_number_of_ranks_changes_no_bit(tmp_path):
    on_fixed_gradients(tmp_path, None, "one")
    expected = on_fixed_gradients(tmp_path, "one", "unused")
    ranks.on_ranks(2, on_fixed_gradients, tmp_path, None, "two")
    assert_identical(ranks.on_ranks(4, on_fixed_gradients, tmp_path, "two", "four")[0], expected)


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_32bit"])
def test_the_trainers_names_need_no_other_package(name, tmp_path):
    model = tiny("llama", hidden_size=256, intermediate_size=256)
    trainer = hf_support.our_trainer(tmp_path, model, optim=name)
    hf_support.trained(trainer)
    state = trainer.optimizer.state[trainer.model.lm_head.weight]
    assert ("exp_avg_codes" in state) == ("8bit" in name)


def test_the_trainers_other_low_bit_names_are_refused(tmp_path):
    with pytest.raises(overspill.ConfigError, match=r"lion_8bit.*adamw_8bit"):
        hf_support.our_trainer(tmp_path, tiny("llama"), optim="lion_8bit").train()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("bitsandbytes.optim", "AdamW8bit"),
        ("bitsandbytes.optim", "PagedAdamW8bit"),
        ("bitsandbytes.optim", "AdamW32bit"),
        ("torchao.optim", "AdamW8bit"),
    ],
)
def test_other_packages_optimizers_are_taken_over(module, name, tmp_path):
    kind = getattr(pytest.importorskip(module, reason="it is no dependency of the tests"), name)
    found = []
    for each in (kind, overspill.AdamW8bit if "8bit" in name else overspill.AdamW):
        model = mlp(WIDTH, 3)
        optimizer = each(model.parameters(), lr=2**-10, weight_decay=0.1)
        engine, *_ = overspill.initialize(model=model, optimizer=optimizer, config=roomy(tmp_path))
        support.run_engine(engine, mlp_loss)
        found.append(masters_of(model))
    assert_identical(*found)
