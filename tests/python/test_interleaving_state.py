"""Forward passes that the order of the micro-batches could affect are right, or run in sequence."""

import collections
import contextvars
import dataclasses
import itertools
import operator
import os
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from interleaving_support import orders_of, paged_copy, plain_loop, run, traffic
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import overspill

WIDTH = 192
FEATURES = {}


class Net(nn.Module):
    """`middle(net, hidden, batch)` runs between its layers, and `end(net, loss)` after them."""

    def __init__(self, middle=None, end=None, **members):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.middle, self.end = middle, end
        for name, value in members.items():
            setattr(self, name, value)

    def forward(self, batch):
        hidden = batch["inputs"]
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden).tanh()
            if number == 2 and self.middle:
                hidden = self.middle(self, hidden, batch)
        loss = hidden.square().mean()
        return self.end(self, loss) if self.end else loss


def batches(step, count=4):
    generator = torch.Generator().manual_seed(step)
    return [
        {"inputs": torch.randn(3 + index, WIDTH, generator=generator), "step": step, "index": index}
        for index in range(count)
    ]


def orders(net, folder, make_batches=batches, **options):
    return orders_of(net, folder, lambda model: model, make_batches, **options)


def leave_on_module(net, hidden, batch):
    net.balance = hidden.mean()
    return hidden


def leave_in_list(net, hidden, batch):
    net.kept.append(hidden.mean())
    return hidden


def leave_in_global(net, hidden, batch):
    FEATURES["middle"] = hidden.mean()
    return hidden


def count_late(net, loss):
    net.calls += 1
    return loss


def average_through_data(net, hidden, batch):
    net.mean.data.lerp_(hidden.detach().mean(0), 0.5)
    return hidden - net.mean


def clamp_a_weight(net, hidden, batch):
    net.layers[0].bias.data.mul_(0.9)
    return hidden


def inner_backward(net, hidden, batch):
    net.layers[5](hidden.detach()).mean().backward()
    return hidden * (1 + net.layers[5].bias.grad.sum())


def with_buffer(net):
    net.register_buffer("mean", torch.zeros(WIDTH))
    return net


def with_hook(net):
    net.layers[1].register_full_backward_hook(lambda *_: None)
    return net


IN_SEQUENCE = {
    "loss_of.balance": lambda: Net(leave_on_module, lambda net, loss: loss + net.balance),
    "loss_of.kept": lambda: Net(leave_in_list, lambda net, loss: loss + net.kept.pop(), kept=[]),
    "FEATURES": lambda: Net(leave_in_global, lambda _, loss: loss + FEATURES.pop("middle")),
    "loss_of.calls": lambda: Net(lambda net, x, _: x * (1 + net.calls), count_late, calls=0),
    "loss_of.norm": lambda: Net(lambda net, x, _: net.norm(x), norm=nn.BatchNorm1d(WIDTH)),
    "loss_of.mean": lambda: with_buffer(Net(average_through_data)),
    "loss_of.generator": lambda: Net(
        lambda net, x, _: x + torch.rand(WIDTH, generator=net.generator),
        generator=torch.Generator().manual_seed(0),
    ),
    "a weight is written": lambda: Net(clamp_a_weight),
    "backward pass of its own": lambda: Net(inner_backward),
    "has a backward hook": lambda: with_hook(Net()),
}


@pytest.mark.parametrize("reason", IN_SEQUENCE)
def test_shared_state_keeps_the_plain_order(reason, tmp_path):
    assert all(reason in each for each in orders(IN_SEQUENCE[reason](), tmp_path))


@pytest.mark.parametrize("reason", ["loss_of.balance", "loss_of.kept", "FEATURES", "loss_of.norm"])
def test_asking_for_interleaving_does_not_mix_state(reason, tmp_path):
    found = orders(IN_SEQUENCE[reason](), tmp_path, settings={"accumulation": "interleaved"})
    assert all(reason in each for each in found)


@pytest.mark.parametrize("source", [random, np.random])
def test_other_random_generators_keep_the_plain_order(source, tmp_path):
    def make_batches(step):
        source.seed(step)
        return batches(step)

    draw = source.random
    found = orders(Net(lambda _, x, __: x * draw()), tmp_path, make_batches)
    assert all("random`" in each for each in found)


def test_a_lock_around_the_model_does_not_hang(tmp_path):
    def make_loss(model):
        lock = threading.Lock()

        def loss_of(batch):
            with lock:
                return model(batch)

        return loss_of

    assert all("lock" in each for each in orders_of(Net(), tmp_path, make_loss, batches))


def test_a_switch_of_the_process_is_put_back(tmp_path):
    def make_loss(model):
        return sdpa_kernel(SDPBackend.MATH)(lambda batch: model(batch))

    assert all("attention" in each for each in orders_of(Net(), tmp_path, make_loss, batches))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_step_in_a_gradient_hook_keeps_the_plain_order(tmp_path):
    def make_loss(model):
        def step(weight):
            weight.data.sub_(weight.grad.clone())

        model.layers[4].weight.register_post_accumulate_grad_hook(step)
        return model

    assert all("gradient hook" in each for each in orders_of(Net(), tmp_path, make_loss, batches))


def test_a_switch_that_is_set_once_does_no_harm(tmp_path):
    def make_loss(model):
        return lambda batch: model.train()(batch)

    def make_batches(step):
        for each in nets:
            each.eval()
        return batches(step)

    nets = []
    net = Net(lambda net, hidden, _: hidden * (1 + net.training))
    found = orders_of(
        net, tmp_path, lambda x: nets.append(x) or make_loss(x), make_batches, steps=4
    )
    assert found == ["interleaved"] * 4


def test_a_switch_that_keeps_turning_keeps_the_plain_order(tmp_path):
    def turn(net, hidden, _):
        net.is_odd = not net.is_odd
        return hidden * (1 + net.is_odd)

    assert all("is_odd" in each for each in orders(Net(turn, is_odd=False), tmp_path, steps=4))


class Notes:
    last = 0.0


@dataclasses.dataclass(slots=True)
class Slotted:
    last: float = 0.0


def note():
    pass


def attribute_of(owner):
    owner.last = 0.0
    return lambda: owner.last, lambda value: setattr(owner, "last", value)


def item_of(container, key=0):
    container[key] = 0.0
    return lambda: container[key], lambda value: operator.setitem(container, key, value)


def end_of(history):
    return lambda: history[-1], history.append


def data_of(tensor):
    return lambda: tensor[-1].item(), lambda value: tensor.data[-1:].fill_(value)


PLACES = {
    "list": lambda: end_of([0.0]),
    "class": lambda: attribute_of(Notes),
    "function": lambda: attribute_of(note),
    "tensor": lambda: attribute_of(torch.zeros(1)),
    "slots": lambda: attribute_of(Slotted()),
    "UserDict": lambda: item_of(collections.UserDict()),
    "weak": lambda: item_of(weakref.WeakKeyDictionary(), Notes),
    "array": lambda: item_of(np.zeros(3)),
    "long dict": lambda: item_of(dict.fromkeys(range(50_000))),
    "among many": lambda: attribute_of([types.SimpleNamespace() for _ in range(500)][-1]),
    "large tensor": lambda: data_of(torch.zeros(10 << 20)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_value_that_one_call_leaves_for_the_next_keeps_the_plain_order(place, tmp_path):
    def make_loss(model):
        read, write = PLACES[place]()

        def loss_of(batch):
            weight = 1 + 100 * float(read())
            loss = model(batch) * weight
            write(loss.item())
            return loss

        return loss_of

    assert all(
        "micro-batches share" in each for each in orders_of(Net(), tmp_path, make_loss, batches)
    )


def test_an_iterator_in_the_loss_function_keeps_the_plain_order(tmp_path):
    def make_loss(model):
        counter = itertools.count(1)
        return lambda batch: next(counter) * model(batch) / next(counter)

    assert all("the iterator" in each for each in orders_of(Net(), tmp_path, make_loss, batches))


def test_a_write_to_the_batch_keeps_the_plain_order(tmp_path):
    def make_batches(step):
        return [{"inputs": each} for each in batches(step)[1]["inputs"].chunk(4)]

    def make_loss(model):
        return lambda batch: model({"inputs": batch["inputs"].div_(2)})

    assert all("the batch" in each for each in orders_of(Net(), tmp_path, make_loss, make_batches))


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


def with_noisy_hook(net, hidden, batch):
    hidden.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
    return hidden


@pytest.mark.parametrize("middle", [with_noisy_hook, lambda _, x, __: NoisyBackward.apply(x)])
def test_draws_in_the_backward_pass_are_the_plain_loops(middle, tmp_path):
    assert "interleaved" not in orders(Net(middle), tmp_path)


def test_dropout_beside_draws_in_the_backward_pass_has_the_plain_loops_masks(tmp_path):
    net = Net(lambda _, x, __: NoisyBackward.apply(nn.functional.dropout(x, 0.2)))
    found = orders(net, tmp_path, lambda step: [batches(step)[0]] * 4)
    assert all("backward pass draws" in each for each in found)


class DelayedScaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, largest, records):
        ctx.largest, ctx.scale, ctx.records = largest, 1 + 1000 * largest.item(), records
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.records:
            ctx.largest.copy_(gradient.abs().max())
        return gradient * ctx.scale, None, None


@pytest.mark.parametrize(("records", "order"), [(True, "backward pass changes"), (False, "interl")])
def test_a_backward_pass_that_changes_state_keeps_the_plain_order(records, order, tmp_path):
    net = Net(lambda net, x, _: DelayedScaling.apply(x, net.largest, records))
    net.register_buffer("largest", torch.zeros(()))
    assert all(order in each for each in orders(net, tmp_path))


def assigning_data(net, hidden):
    first = net.layers[1](hidden)
    hidden.data = hidden.data.sign()
    return first + net.layers[2](hidden)


def writing_through_data(net, hidden):
    result = net.layers[2](net.layers[1](hidden).tanh())
    hidden.data.clamp_(-0.1, 0.1)
    return result


def writing_through_numpy(net, hidden):
    values = hidden.detach().numpy()
    hidden = net.layers[2](net.layers[1](hidden).tanh())
    values *= 2
    return hidden


@pytest.mark.parametrize("activations", ["memory", "disk"])
@pytest.mark.parametrize("edit", [assigning_data, writing_through_data, writing_through_numpy])
def test_a_write_to_a_saved_tensor_reaches_the_backward_pass(edit, activations, tmp_path):
    def make_batches(step):
        return [{"inputs": each["inputs"].repeat(8, 1)} for each in batches(step)]

    net = Net(lambda net, hidden, _: edit(net, hidden * 2))
    settings = {"accumulation": "interleaved", "activations": activations}
    assert orders(net, tmp_path, make_batches, settings=settings) == ["interleaved"] * 3


def scaled_by_the_gradient(net, loss):
    gradient = net.layers[-1].bias.grad
    return loss if gradient is None else loss / (1 + 100 * float(gradient.norm()))


SCALE = contextvars.ContextVar("scale", default=1.0)


def scaled_by_a_context_variable(_, loss):
    SCALE.set(SCALE.get() * 0.9)
    return loss * SCALE.get()


def leaving_a_variable(_, hidden, batch):
    os.environ["SCALE"] = str(batch["index"] + 1)
    return hidden


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (Net(end=scaled_by_the_gradient), "reads a weight's gradient"),
        (Net(end=scaled_by_a_context_variable), "scale"),
        (Net(leaving_a_variable, lambda _, x: x * int(os.environ["SCALE"])), "os.environ"),
    ],
    ids=["gradient", "context", "environment"],
)
def test_state_outside_the_model_keeps_the_plain_order(net, reason, tmp_path, monkeypatch):
    def make_batches(step):
        SCALE.set(1.0)
        return batches(step)

    monkeypatch.setenv("SCALE", "0")
    assert all(reason in each for each in orders(net, tmp_path, make_batches))


def test_forward_mode_differentiation_keeps_the_plain_order(tmp_path):
    def make_loss(model):
        def loss_of(batch):
            inputs = batch["inputs"]
            value, slope = torch.func.jvp(lambda x: model({"inputs": x}), (inputs,), (inputs,))
            return value + slope

        return loss_of

    assert all("forward-mode" in each for each in orders_of(Net(), tmp_path, make_loss, batches))


def test_state_that_the_loss_takes_away_again_is_each_micro_batchs_own(tmp_path):
    net = Net(leave_on_module, lambda net, loss: loss + vars(net).pop("balance"))
    assert orders(net, tmp_path) == ["interleaved"] * 3


def test_dropout_has_the_plain_loops_masks(tmp_path):
    net = Net(lambda _, x, __: nn.functional.dropout(x, 0.5))

    def make_loss(model):
        return lambda batch: model({"inputs": batch.pop("inputs")})

    found = orders_of(net, tmp_path, make_loss, lambda s: [batches(s)[0] for _ in range(4)])
    assert found == ["interleaved"] * 3
    assert all("shapes, which differ" in each for each in orders(net, tmp_path))


def test_an_iterator_gives_each_batch_after_the_last_ones_backward_pass(tmp_path):
    def refilled(step):
        buffer = torch.empty(3, WIDTH)
        return ({"inputs": buffer.normal_()} for _ in range(4))

    assert all("pass a list" in each for each in orders(Net(), tmp_path, refilled))


def test_asking_for_interleaving_gives_each_micro_batch_a_stream_of_its_own(tmp_path):
    net, same_batches = Net(lambda _, x, __: x * torch.rand_like(x)), lambda _: batches(0)[:1] * 4
    runs = [
        run(
            paged_copy(net, tmp_path, accumulation="interleaved"),
            overspill.accumulate,
            lambda m: m,
            same_batches,
        )
        for _ in range(2)
    ]
    assert runs[0][1] == ["interleaved"] * 3 and all(map(torch.equal, runs[0][0], runs[1][0]))
    assert len({loss.item() for loss in runs[0][0][:4]}) == 4


def act(net, hidden, batch):
    """Does what the batch says, so that any step can bring a surprise."""
    for action in batch.pop("actions"):
        if isinstance(action, int):
            hidden = hidden + net.experts[action](hidden).tanh()
        elif action == "draw":
            hidden = hidden + torch.rand_like(hidden)
        elif action == "count":
            net.calls += 1
        elif action == "collect":
            net.kept.append(hidden.detach().mean())
        elif action == "write":
            net.mean.add_(hidden.detach().mean(0))
        elif action == "write a weight":
            net.experts[0].bias.data.add_(0.1)
    return hidden * (1 + net.calls / 10) + net.mean + sum(net.kept)


EXPERTS = st.lists(st.integers(0, 3), max_size=3)
ANYTHING = st.lists(
    st.integers(0, 3) | st.sampled_from(["draw", "count", "collect", "write", "write a weight"]),
    max_size=2,
)


def steps_of(actions):
    return st.lists(st.lists(actions, min_size=2, max_size=4), min_size=2, max_size=3)


def test_an_earlier_micro_batch_is_still_checked_after_a_later_one_has_surprised(tmp_path):
    def make_batches(step):
        actions = [[], [], ["collect"] if step == 2 else [], []]
        return [{**batch, "actions": actions[batch["index"]]} for batch in batches(step)]

    def make_loss(model):
        def loss_of(batch):
            loss = model(batch)
            model.calls += batch["step"] == 2
            return loss

        return loss_of

    net = with_buffer(Net(act, calls=0, kept=[]))
    assert orders_of(net, tmp_path, make_loss, make_batches)[2] != "interleaved"


def test_micro_batches_that_choose_other_experts_stay_together(tmp_path):
    def make_batches(step):
        choices = [[0], [1, 3], [], [0, 2, 3]]
        return [
            {**batch, "actions": choices[(step + batch["index"]) % 4]} for batch in batches(step)
        ]

    experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
    net = with_buffer(Net(act, experts=experts, calls=0, kept=[]))
    assert orders(net, tmp_path, make_batches) == ["interleaved"] * 3
    paged = paged_copy(net, tmp_path)
    moved = [
        traffic(paged, lambda: run(paged, overspill.accumulate, lambda m: m, make_batches, 1))
        for _ in range(4)
    ]
    every_expert = lambda _: [{**batches(0)[0], "actions": [0, 1, 2, 3]}]  # noqa: E731
    assert moved[-1] <= 1.15 * traffic(
        paged, lambda: run(paged, plain_loop, lambda m: m, every_expert, 1)
    )


@settings(max_examples=20, deadline=None, derandomize=True, phases=[Phase.generate])
@given(steps_of(EXPERTS | EXPERTS | ANYTHING))
def test_any_mix_of_branches_and_surprises_gives_the_plain_loops_numbers(tmp_path_factory, steps):
    def make_batches(step):
        pairs = zip(batches(step), steps[step], strict=False)
        return [{**batch, "actions": actions} for batch, actions in pairs]

    experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
    net = with_buffer(Net(act, experts=experts, calls=0, kept=[]))
    orders(net, tmp_path_factory.getbasetemp(), make_batches, steps=len(steps))
