"""Weight gradients are made in the store or in one buffer, and accumulate at the least cost."""

import traceback

import pytest
import support
import torch
from support import assert_identical, mlp, mlp_loss, tight, train, twins
from transformers.pytorch_utils import Conv1D

import overspill
from overspill.core.paging import PagedTensor, Storage


class Table(torch.nn.Embedding):
    def forward(self, x):
        return super().forward((x[..., :3].float().abs() * 4).int())


class Twice(torch.nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Transposed(torch.nn.Linear):
    """Column-major inputs make autograd take its products the other way round."""

    def forward(self, x):
        columns = x.reshape(-1, 32).t().contiguous().t()
        return super().forward(columns) + (columns * 2) @ self.weight


LAYERS = {
    "linear": lambda: torch.nn.Linear(32, 48),
    "square": lambda: torch.nn.Linear(32, 32, bias=False),
    "one output": lambda: torch.nn.Linear(32, 1),
    "conv1d": lambda: Conv1D(32, 32),
    "twice": lambda: Twice(32, 32),
    "transposed": lambda: Transposed(32, 32),
    "embedding": lambda: Table(500, 32),
    "padded embedding": lambda: Table(500, 32, padding_idx=2, scale_grad_by_freq=True),
    "unused padding": lambda: Table(500, 32, padding_idx=499),
}


@pytest.fixture
def copied(monkeypatch):
    """The shapes of the dense tensors that are copied into the store."""
    shapes = []
    fill = Storage.fill

    def recording(self, view, values):
        shapes.append(tuple(view.shape))
        return fill(self, view, values)

    monkeypatch.setattr(Storage, "fill", recording)
    return shapes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 32), (2, 5, 32), (32,), (0, 32)])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_equal_pytorchs_bit_for_bit(name, shape, dtype, tmp_path, copied):
    if name == "conv1d" and 0 in shape:
        pytest.skip("Conv1D cannot reshape an empty input")
    torch.manual_seed(0)
    plain, paged = twins(LAYERS[name]().to(dtype), tmp_path)
    copied.clear()
    for micro_step in range(3):
        results = []
        for model in (plain, paged):
            torch.manual_seed(micro_step)
            x = torch.randn(shape).to(dtype).requires_grad_()
            model(x).float().sin().sum().backward()
            results.append([x.grad, *(p.grad.clone() for p in model.parameters())])
        assert_identical(*results)
    assert isinstance(paged.weight.grad, PagedTensor)
    if name not in ("twice", "transposed"):
        assert tuple(paged.weight.shape) not in copied


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_16_bit_gradient_needs_no_whole_copy_in_fp32(dtype, tmp_path):
    torch.manual_seed(0)
    plain, paged = twins(torch.nn.Linear(2048, 4100, bias=False, dtype=dtype), tmp_path)
    # Sums of small integers are exact in any order.
    x, upstream = (torch.randint(-4, 5, (3, width)).to(dtype) for width in (2048, 4100))
    for _ in range(2):
        plain(x).backward(upstream)
        with torch.profiler.profile(record_shapes=True) as profile:
            paged(x).backward(upstream)
        assert_identical([plain.weight.grad], [paged.weight.grad.clone()])
        calls = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
        rows = [shapes[2][0] for shapes in calls if len(shapes) == 3]  # of `out`
        assert sum(rows) == 4100
        assert max(rows) <= 4100 // 4


@pytest.mark.parametrize("name", ["linear", "conv1d", "twice", "transposed"])
def test_gradients_under_autocast_equal_pytorchs_bit_for_bit(name, tmp_path, copied):
    torch.manual_seed(0)
    plain, paged = twins(LAYERS[name](), tmp_path)
    copied.clear()
    for micro_step in range(3):
        for model in (plain, paged):
            torch.manual_seed(micro_step)
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.randn(5, 32)).float().sin().sum()
            loss.backward()
        assert_identical(*([p.grad.clone() for p in each.parameters()] for each in (plain, paged)))
    # Of a cast that is used twice, the first gradient is paged until the second has come.
    copies = copied.count(paged.weight.shape)
    assert copies >= 3 if name in ("twice", "transposed") else copies == 0


def test_gradients_that_the_user_keeps_are_never_reused(tmp_path):
    kept = []
    for model in twins(mlp(), tmp_path):
        seen = []
        model[0].weight.register_hook(seen.append)
        model[2].weight.register_hook(lambda gradient: gradient * 2)
        for step in range(2):
            loss = mlp_loss(model, step)
            node = model[4].weight.t().grad_fn.next_functions[0][0]
            seen += torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            with node.register_prehook(seen.extend):
                loss.backward()
        kept.append([gradient.clone() for gradient in (*seen, model[2].weight.grad)])
    assert_identical(*kept)


def test_a_gradient_that_passes_through_addmm_stays_the_callers(tmp_path):
    layer = twins(torch.nn.Linear(8, 8, bias=False), tmp_path)[1]
    addend, given, seen = torch.zeros(4, 8, requires_grad=True), torch.ones(4, 8), []
    addend.register_hook(lambda gradient: seen.append(type(gradient)))
    for _ in range(3):
        output = torch.addmm(addend, torch.ones(4, 8), layer.weight.t())
        output.grad_fn.register_hook(lambda _, outputs: seen.append(outputs[0].numpy().sum()))
        output.backward(given)
    assert seen == [32, torch.Tensor] * 3
    assert given.eq(1).all() and addend.grad.eq(3).all() and layer.weight.grad.eq(12).all()


def test_a_product_of_two_weights_takes_one_lease_at_a_time(tmp_path, monkeypatch):
    torch.manual_seed(0)
    weights = torch.nn.ParameterList([torch.randn(32, 32), torch.randn(32, 64)])
    plain, paged = twins(weights, tmp_path)
    callers = []
    fill_with = Storage.fill_with

    def recording(*args):
        callers.extend(frame.name for frame in traceback.extract_stack())
        return fill_with(*args)

    monkeypatch.setattr(Storage, "fill_with", recording)
    for model in (plain, paged):
        (model[0] @ model[1]).sin().sum().backward()
    assert callers and "execute_reading" not in callers
    assert_identical([p.grad.clone() for p in paged], [p.grad for p in plain])


def traffic_per_step(model, optimizer, micro_steps):
    def moved(steps):
        train(model, optimizer, mlp_loss, steps=steps, micro_steps=micro_steps)
        stats = support.settled_stats(model)
        return stats["bytes_read"], stats["bytes_written"]

    before, after = moved(2), moved(4)
    count = sum(parameter.numel() for parameter in model.parameters())
    return torch.tensor([(b - a) / 4 / count for a, b in zip(before, after, strict=True)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("room", [0, 1, 2], ids=["none", "weights", "weights and gradients"])
def test_the_cost_of_a_further_micro_step(dtype, room, tmp_path):
    layers = [torch.nn.Linear(256, 256, bias=False) for _ in range(30)]
    model = torch.nn.Sequential(*layers).to(dtype)
    # The rule in docs/tuning.md.
    spare = (24 << 20) + 30 * 256 * 256 * dtype.itemsize * room * 5 // 4
    config = tight(model, tmp_path, spare=spare if room else 0)
    optimizer = overspill.AdamW(overspill.spill(model, config).parameters())
    further = 2 if dtype is torch.float32 else 1  # a third 16-bit part would need a carry
    one, more = (traffic_per_step(model, optimizer, count) for count in (1, 1 + further))
    read, written = ((more - one) / further / dtype.itemsize).tolist()
    if room == 2:  # now and then a gradient comes before the last step's has left its frame
        assert (read, written) == pytest.approx((0, 0), abs=0.1) and one.min() > 4
    elif room == 1:
        assert 0.5 < read <= 1.02 and 0.5 < written <= 1.02
    else:  # the weight twice and the gradient once, but for the few that stay in the window
        assert 2.7 < read <= 3.05 and written == pytest.approx(1, abs=0.02)
