"""A write reaches, and a read sees, whatever it would in plain PyTorch."""

import copy
import ctypes
import gc
import mmap
import pickle
import time
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import assert_identical, mlp, mlp_loss, tight, weights
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import overspill
from overspill.core.optim import adoption
from overspill.core.paging import PagedTensor, Storage

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with dup")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """All of these tests share one engine."""
    config = tight(mlp(), tmp_path_factory.mktemp("aliases"))
    keeper = overspill.spill(mlp(depth=1), config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "collect", lambda: 0)  # or each model would cost a full collection
        yield lambda model: overspill.spill(model, config)
    del keeper


def small():
    return mlp(width=8, depth=2)


def both(script, page, **tolerance):
    """`script(page, optimizers)` must see the same with and without paging."""
    expected = plain_copy(script(lambda model: model, torch.optim))
    torch.testing.assert_close(plain_copy(script(page, overspill)), expected, **tolerance)


def plain_copy(value):
    if isinstance(value, list | tuple):
        return [plain_copy(each) for each in value]
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return value.detach().clone() if torch.is_tensor(value) else value


def assigned(weight, value):
    weight.data = value
    return value


def by_set(weight):
    with torch.no_grad():
        weight.set_(value := torch.eye(8))
    return value


ALIASES = {
    "numpy": lambda w: w.detach().numpy(),
    "numpy of a row": lambda w: w.data[3].numpy(),
    "numpy of a column": lambda w: w.data[:, 3].numpy(force=True),
    "asarray": lambda w: np.asarray(w.data),
    "torch.from_dlpack": lambda w: torch.from_dlpack(w.data.t()),
    "numpy.from_dlpack": lambda w: np.from_dlpack(w.data),
    "a capsule": lambda w: torch.from_dlpack(w.data[1:].__dlpack__()),
    "a negative view": lambda w: torch._neg_view(w.data),
    "data =": lambda w: assigned(w, torch.eye(8)),
    "data = its data": lambda w: assigned(w, (whole := torch.eye(8)).data) is None or whole,
    "data = a part": lambda w: assigned(w, torch.eye(16)[2:10, ::2])._base,
    "data = a transpose": lambda w: assigned(w, torch.rand(8, 8).t()).numpy(),
    "set_": by_set,
}


def use_an_alias(model, optimizer, alias):
    weight, seen = model[0].weight, []
    for step in range(2):
        alias[...] = alias * 0.5 + 1
        mlp_loss(model, step).backward()
        optimizer.step()
        seen.append(plain_copy(alias))
        weight.data[3].mul_(2)
        seen.append(plain_copy(alias))
    alias[...] = alias + 1
    return seen


@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
def test_an_alias_of_a_weight_writes_and_reads_it(page, alias_of):
    def script(page, optimizers):
        model = page(small())
        optimizer = optimizers.SGD(model.parameters(), lr=0.1, momentum=0.5)
        return use_an_alias(model, optimizer, alias_of(model[0].weight)), weights(model)

    both(script, page)


@pytest.mark.parametrize("alias_of", [lambda w: w.detach(), lambda w: w.data[2:].numpy()])
@pytest.mark.parametrize("overlaps", [False, True])
def test_an_alias_from_before_the_paging(page, alias_of, overlaps):
    def script(page, optimizers):
        model = small()
        if overlaps:
            model[2].bias.data = model[0].weight.data[5]
        alias = alias_of(model[0].weight)
        optimizer = optimizers.SGD(page(model).parameters(), lr=0.1)
        return use_an_alias(model, optimizer, alias), weights(model)

    both(script, page)


def test_exports_of_one_weight_are_aliases_of_each_other(page):
    def script(page, _):
        weight = page(small())[0].weight.data
        row = weight[1].numpy()
        row += 1
        column, bits = weight[:, 2].numpy(), weight.view(torch.int16).numpy()
        column += 2
        copied = torch.from_dlpack(weight, copy=True).zero_()
        return row, column, bits, copied, weight

    both(script, page)


def test_a_flat_vector_holds_the_parameters(page):
    def script(page, optimizers):
        model = page(small())
        vector = parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(vector, model.parameters())
        return use_an_alias(model, optimizers.AdamW(model.parameters()), vector), weights(model)

    both(script, page)


def test_weights_that_are_given_one_tensor_stay_tied(page):
    def script(page, optimizers):
        model, value = page(small()), torch.eye(8)
        model[0].weight.data = model[2].weight.data = value
        model[0].bias.data = value[1]
        del value
        mlp_loss(model, 0).backward()
        optimizers.SGD(model.parameters(), lr=0.1).step()
        return weights(model)

    both(script, page)


def test_a_partial_overlap_is_refused(page):
    model, vector = page(small()), torch.arange(16.0)
    model[0].bias.data, model[2].bias.data = vector[::2], vector[1::2]
    with pytest.raises(overspill.Error, match="clone"):
        model[0].bias.data = vector[:8]
    assert_identical(model[0].bias.data.clone(), vector[::2])


def test_a_write_through_an_alias_keeps_the_other_masters(page):
    model = page(small().bfloat16())
    twin = copy.deepcopy(model)
    for each in (model, twin):
        mlp_loss(each, 0).backward()
        overspill.SGD(each.parameters(), lr=0.1).step()
    torch.from_dlpack(model[0].weight.data)[1] = twin[0].weight.data[1] = 3
    assert_identical(*(overspill.core.optim.masters.read(each[0].weight) for each in (model, twin)))


def test_a_cast_keeps_its_values_through_a_write_to_an_alias(page):
    def script(page, _):
        weight = page(small())[0].weight
        array, cast = weight.data.numpy(), weight.double()
        array += 1
        return cast, weight

    both(script, page)


def test_a_raw_pointer_and_an_alias_agree(page):
    bias = page(small())[0].bias
    bias.data = alias = torch.zeros(8)
    alias[0] = 1
    values = (ctypes.c_float * 8).from_address(bias.data_ptr())
    values[1] = values[0] + 1
    assert bias[:2].tolist() == alias[:2].tolist() == [1, 2]


def test_a_load_reaches_aliases(page, tmp_path):
    model = page(small())
    array = model[0].weight.data.numpy()
    array += 1
    saved = array.copy()
    overspill.save_checkpoint(tmp_path, model)
    array += 1
    overspill.load_checkpoint(tmp_path, model)
    assert (array == saved).all()


def test_views_of_complex_weights(page):
    def script(page, optimizers):
        torch.manual_seed(0)
        model = page(torch.nn.Linear(4, 4, dtype=torch.cfloat))
        weight = model.weight.data
        conjugate, pairs = weight.conj(), torch.view_as_real(weight)
        conjugate[0] = 1 + 2j
        conjugate.t()[1].mul_(1j)
        conjugate.imag[2].add_(1)
        pairs[3, :, 0] = 7
        model.bias.data = model.bias.data.conj()
        (model(torch.ones(4, 4) * 1j) @ model.weight.mH).abs().sum().backward()
        gradient = model.weight.grad.mul_(0.5)
        seen = plain_copy([gradient.conj(), gradient.conj().imag, gradient.conj() @ weight.mH])
        optimizers.SGD(model.parameters(), lr=0.1).step()
        copies = [pickle.loads(pickle.dumps(conjugate)), copy.deepcopy(conjugate)]
        return seen, copies, conjugate, conjugate.resolve_conj(), pairs, model.bias

    both(script, page)


def test_the_bits_of_a_scaled_gradient(page):
    def script(page, _):
        model = page(small())
        model[0].bias.sum().backward()
        return model[0].bias.grad.mul_(0.5).view(torch.int32)

    both(script, page)


def given(parameter, gradient):
    parameter.grad = gradient
    return gradient


def kept_by_a_hook(parameter, page, model):
    kept = []
    parameter.register_post_accumulate_grad_hook(lambda each: kept.append(each.grad.view(-1)))
    mlp_loss(page(model), 7).backward()
    return kept[0]


def from_before_the_paging(parameter, page, model):
    mlp_loss(model, 7).backward()
    gradient = parameter.grad
    page(model)
    return gradient


def after_a_pass(alias_of):
    return lambda p, page, model: mlp_loss(page(model), 7).backward() or alias_of(p)


GRADIENTS = {
    "grad =": after_a_pass(lambda p: given(p, torch.ones(8, 8))),
    "grad = a part": after_a_pass(lambda p: given(p, torch.ones(99)[:64].view(8, 8))._base),
    "grad = its array": after_a_pass(lambda p: given(p, torch.ones(8, 8)).numpy()),
    "grad.data =": after_a_pass(lambda p: assigned(p.grad, torch.ones(8, 8))),
    "numpy": after_a_pass(lambda p: p.grad.numpy()),
    "kept by a hook": kept_by_a_hook,
    "from before the paging": from_before_the_paging,
}


@pytest.mark.parametrize("alias_of", GRADIENTS.values(), ids=GRADIENTS)
def test_an_alias_of_a_gradient_writes_and_reads_it(page, alias_of):
    def script(page, optimizers):
        model, seen = small(), []
        alias = alias_of(model[0].weight, page, model)
        optimizer = optimizers.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            mlp_loss(model, step).backward()
            seen.append(plain_copy(alias))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            seen.append(plain_copy(alias))
            alias[...] = alias + 1
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            seen.append(plain_copy(alias))
        return seen, weights(model)

    both(script, page)


def test_values_that_the_script_drops_leave_ram(page):
    model, memories = page(mlp(width=8, depth=6)), []

    def noted(value):
        memories.append(weakref.ref(value.untyped_storage()))
        assert sum(each() is not None for each in memories) <= 4
        return value

    for parameter in model.parameters():
        parameter.data = value = noted(parameter.data.double())
        parameter.grad = noted(torch.ones_like(value).view_as(value))
    del value
    mlp_loss(model, 0).backward()
    assert not any(each() is not None for each in memories)
    assert all(isinstance(each.grad, PagedTensor) for each in model.parameters())


library = torch.library.Library("overspill_aliases", "DEF")
library.define("double(Tensor(a!) self) -> ()")
library.impl("double", lambda tensor: tensor.mul_(2).sum().item() and None, "CPU")

WRITES = {
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "foreach of a view": lambda w: torch._foreach_lerp_([w[0]], [w[1]], 0.5),
    "foreach copy": lambda w: torch._foreach_copy_([w], [torch.eye(8)]),
    "foreach zero": lambda w: torch._foreach_zero_([w]),
    "out=": lambda w: torch.mul(w, 2, out=w),
    "foreach SGD": lambda w: torch.optim.SGD([w], foreach=True).step(),
    "fused AdamW": lambda w: torch.optim.AdamW([w], fused=True).step(),
    "our AdamW": lambda w: overspill.AdamW([w]).step(),
    "a custom operator": torch.ops.overspill_aliases.double,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_graph_refuses_a_weight_that_has_changed(page, write):
    model = page(small())
    loss = mlp_loss(model, 0)
    loss.backward(retain_graph=True)
    with torch.no_grad():
        write(model[2].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_writes_that_a_graph_must_notice(page):
    model, average = small(), torch.ones(8)
    state = model.state_dict()
    page(model)
    losses = [mlp_loss(model, 0), (model[0].bias * average).sum()]
    state["2.weight"].add_(1)
    torch._foreach_lerp_([average], [model[0].bias.data], 0.5)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"amsgrad": True}),
        ("Adagrad", {"lr_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_a_parameter_that_is_listed_twice_takes_two_steps(page, name, options):
    def script(page, optimizers):
        model = page(small())
        listed = [*model.parameters(), model[0].weight]
        optimizer = getattr(optimizers, name)(listed, lr=0.05, weight_decay=0.1, **options)
        for step in range(3):
            mlp_loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model), int(optimizer.state[model[0].weight].get("step", 0))

    both(script, page)


def test_a_fused_optimizer_that_is_taken_over_gets_unscaled_gradients(page):
    def script(page, optimizers):
        model, scaler = page(small()), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        if optimizers is overspill:
            adoption.adopted(optimizer)
        scaler.scale(mlp_loss(model, 0)).backward()
        scaler.step(optimizer)
        return weights(model)

    both(script, page)


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
def test_a_run_that_skips_every_step_ends(page):
    bias = page(small())[0].bias
    before, optimizer = bias.detach().clone(), overspill.SGD([bias])
    (bias * torch.nan).sum().backward()
    for _ in range(99):
        optimizer.step()
    with pytest.raises(overspill.Error, match="no longer training"):
        optimizer.step()
    assert_identical(bias.detach().clone(), before)


def test_a_spawned_worker_gets_a_model_without_its_values(page):
    class Tagged(torch.nn.Parameter):
        pass

    model = mlp()
    model[0].bias = Tagged(torch.zeros(64))
    page(model)
    while (stats := overspill.stats(model))["pending_tasks"]:
        time.sleep(0.001)
    written = stats["bytes_written"]
    received = pickle.loads(ForkingPickler.dumps(model))
    assert [(p.shape, p.dtype) for p in received.state_dict().values()] == [
        (p.shape, p.dtype) for p in model.parameters()
    ]
    assert overspill.stats(model)["bytes_written"] == written
    for parameter in received.parameters():
        with pytest.raises(overspill.Error, match="no values here"):
            parameter.data.zero_()


def test_dlpack_has_no_way_round_the_method(page):
    assert not hasattr(type(page(small())[0].weight), "__dlpack_c_exchange_api__")


def flat_masters(model):
    flat = torch.nn.Parameter(parameters_to_vector(model.parameters()).detach())
    vector_to_parameters(flat.data, model.parameters())
    return [flat], lambda gradients: [parameters_to_vector(gradients)]


def separate_masters(model):
    masters = [torch.nn.Parameter(each.detach().clone()) for each in model.parameters()]
    for weight, master in zip(model.parameters(), masters, strict=True):
        weight.data = master.data
    return masters, lambda gradients: [each.clone() for each in gradients]


@pytest.mark.parametrize("make_masters", [flat_masters, separate_masters])
def test_an_optimizer_that_pages_an_alias_still_trains_the_model(make_masters, page):
    def script(page, optimizers):
        model = page(small())
        masters, gather = make_masters(model)
        optimizer = optimizers.SGD(masters, lr=0.1, momentum=0.5)
        for step in range(3):
            mlp_loss(model, step).backward()
            gradients = gather([each.grad for each in model.parameters()])
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad = gradient
            optimizer.step()
            model.zero_grad()
            model[0].bias.data.mul_(0.5)
        return [*model.parameters(), *masters]

    both(script, page)


def test_a_step_of_both_a_flat_parameter_and_its_part_is_refused(page):
    model = page(small())
    listed = [*flat_masters(model)[0], model[0].bias]
    for each in listed:
        each.grad = torch.rand(each.shape)
    before = weights(model)
    with pytest.raises(overspill.Error, match="Step only one of them"):
        overspill.SGD(listed, lr=0.1).step()
    assert_identical(weights(model), before)


@pytest.mark.parametrize("budgets", [1, 2])
def test_models_that_share_weights_and_are_paged_in_turn(budgets, page, tmp_path):
    def script(page, optimizers):
        first, second = small(), small()
        second.load_state_dict(first.state_dict(), assign=True)
        page(first)
        if budgets == 2 and optimizers is overspill:
            overspill.spill(second, tight(second, tmp_path))
        else:
            page(second)
        for step, model in enumerate([first, second, first]):
            mlp_loss(model, step).backward()
            optimizers.SGD(model.parameters(), lr=0.1).step()
        return [*first.parameters(), *second.parameters()]

    both(script, page)


def test_weights_that_were_shared_in_ram_keep_none_of_it(page):
    first, second = small(), small()
    second.load_state_dict(first.state_dict(), assign=True)
    memory = weakref.ref(first[0].weight.untyped_storage())
    page(first)
    assert memory() is not None
    page(second)
    assert memory() is None


def array_of(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def over(buffer):
    return np.frombuffer(buffer, np.float32)


def floats(buffer):
    return torch.frombuffer(buffer, dtype=torch.float32).view(8, 8)


def mapped():
    memory = mmap.mmap(-1, 256)
    memory.write(array_of(8, 8).tobytes())
    return memory


# What the script keeps, the tensor that it makes of that, and how it gets at the values later.
LENDERS = {
    "from_numpy": (lambda: array_of(8, 8), torch.from_numpy, np.asarray),
    "as_tensor": (lambda: array_of(8, 8), torch.as_tensor, np.asarray),
    "of a view": (lambda: array_of(3, 8, 8), lambda a: torch.from_numpy(a[1].T), np.asarray),
    "of a sibling": (lambda: array_of(64)[8:], lambda a: floats(a.base[:]), np.asarray),
    "from_dlpack": (lambda: array_of(8, 8), torch.from_dlpack, np.asarray),
    "a capsule": (lambda: array_of(8, 8), lambda a: torch.from_dlpack(a.__dlpack__()), np.asarray),
    "frombuffer": (lambda: bytearray(array_of(8, 8)), floats, over),
    "a memoryview": (lambda: memoryview(bytearray(array_of(8, 8))), lambda m: floats(m[:]), over),
    "a mapping": (mapped, lambda m: torch.from_numpy(over(m)).view(8, 8), over),
    "a tensor's array": (lambda: torch.eye(8), lambda t: torch.from_numpy(t.numpy()), np.asarray),
    "a tensor's DLPack": (lambda: torch.eye(8), torch.from_dlpack, np.asarray),
}


@pytest.mark.parametrize(("make", "lend", "reach"), LENDERS.values(), ids=LENDERS)
@pytest.mark.parametrize("before_paging", [False, True])
def test_a_lender_writes_and_reads_its_weight(page, make, lend, reach, before_paging):
    def script(page, optimizers):
        model, kept = small(), make()
        if before_paging:
            model[0].weight = torch.nn.Parameter(lend(kept))
        page(model)
        if not before_paging:
            model[0].weight.data = lend(kept)
        mlp_loss(model, 0).backward()
        optimizer = optimizers.SGD(model.parameters(), lr=0.1)
        return use_an_alias(model, optimizer, reach(kept)), weights(model)

    both(script, page)


def test_an_array_behind_a_gradient(page):
    def script(page, optimizers):
        model, array = page(small()), array_of(8, 8)
        model[0].weight.grad = torch.from_numpy(array)
        mlp_loss(model, 0).backward()
        array *= 3
        optimizers.SGD(model.parameters(), lr=0.1).step()
        return array, weights(model)

    both(script, page)


def test_the_last_write_before_an_array_is_dropped_counts(page):
    model, array = page(small()), array_of(8, 8)
    model[0].weight.data = torch.from_numpy(array)
    mlp_loss(model, 0)
    array += 1
    reference = weakref.ref(array)
    del array
    assert_identical(model[0].weight.data.clone(), torch.from_numpy(array_of(8, 8) + 1))
    assert reference() is None


@pytest.mark.parametrize("lend", [torch.from_numpy, torch.from_dlpack, floats])
def test_arrays_that_only_pass_through_are_freed(page, lend):
    model, flat, gradient = page(small()), array_of(2, 8, 8), array_of(8, 8)
    references = [weakref.ref(flat), weakref.ref(gradient)]
    model[0].weight.data, model[2].weight.data = lend(flat[0]), lend(flat[1])
    model[0].weight.grad = lend(gradient)
    del flat, gradient
    mlp_loss(model, 0).backward()
    assert [reference() for reference in references] == [None, None]
    assert isinstance(model[0].weight.grad, PagedTensor)


def test_two_weights_that_are_paged_from_one_array_stay_tied(page):
    def script(page, optimizers):
        model, array = small(), array_of(8, 8)
        for layer in (model[0], model[2]):
            layer.weight = torch.nn.Parameter(torch.from_numpy(array))
        del array
        mlp_loss(page(model), 0).backward()
        optimizers.SGD(model.parameters(), lr=0.1).step()
        return weights(model)

    both(script, page)


def test_two_weights_that_are_given_one_array_stay_alike(page):
    model, array = page(small()), array_of(8, 8)
    for layer in (model[0], model[2]):
        layer.weight.data = torch.from_numpy(array)
    del array
    mlp_loss(model, 0).backward()
    model[0].weight.data.add_(1)
    assert_identical(model[2].weight.data.clone(), torch.from_numpy(array_of(8, 8) + 1))
    with pytest.raises(overspill.Error, match="share memory"):
        overspill.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_file_is_never_written(page, tmp_path):
    np.save(tmp_path / "weight.npy", array_of(8, 8))
    model, array = page(small()), np.load(tmp_path / "weight.npy", mmap_mode="r")
    model[0].weight.data = torch.from_numpy(array)
    model[0].weight.data.add_(1)
    assert_identical(model[0].weight.data.clone(), torch.from_numpy(array + 1))


def test_a_dropped_alias_keeps_its_write_if_storing_it_is_interrupted(page, monkeypatch):
    weight = page(small())[0].weight
    weight.detach().numpy()[:] = 3

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "_acquire", interrupt)
        with pytest.raises(KeyboardInterrupt):
            weight.sum()
    assert torch.equal(weight, torch.full_like(weight, 3))
