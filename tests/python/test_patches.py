"""Importing changes nothing in PyTorch. The first paged model does, and a lost patch is mended."""

import copy
import functools
import gc
import inspect
import types

import pytest
import ranks_support as ranks
import torch
from support import assert_identical, mlp, mlp_loss, run_python, tight
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _foreach_utils

import overspill
from overspill.core import torch_internals
from overspill.core.model import activations, torch_patches
from overspill.core.paging import PagedTensor, backward

ENGINE = torch.autograd.Variable, "_execution_engine"
RUN_BACKWARD = torch.autograd, "_engine_run_backward"

IMPORTING = """
    import importlib, pkgutil, sys
    import torch.distributed.tensor

    libraries, skipped = sys.argv[1].split(), tuple(sys.argv[2].split())
    for library in libraries:  # some change PyTorch themselves
        name, _, member = library.partition(":")
        getattr(importlib.import_module(name), member or "__name__")

    def items_of(value):
        if issubclass(type(value), dict):
            return dict.values(value)
        return value if type(value) is list else ()

    def state():
        found = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in ("sys", "torch", "transformers"):
                kinds = [each for each in vars(module).values() if issubclass(type(each), type)]
                for owner in (each for each in (module, *kinds) if id(each) not in found):
                    found[id(owner)] = owner, {
                        key: [value, *items_of(value)]
                        for key, value in vars(owner).items()
                        if key != "path_importer_cache"  # each package's own path has an entry
                    }
        return found

    def is_ours(value):
        parts = [value.fget, value.fset] if type(value) is property else [value]
        codes = [each.__code__ for each in parts if type(each) is type(state)]
        kind = value if issubclass(type(value), type) else type(value)
        return type.__repr__(kind).startswith("<class 'overspill.") or any(
            each.co_filename.startswith(tuple(overspill.__path__)) for each in codes
        )

    def import_all(package):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if not found.name.startswith(skipped):
                module = importlib.import_module(found.name)
                if found.ispkg:
                    import_all(module)

    def changes():
        for key, (owner, new) in state().items():
            old = before.get(key, (None, {}))[1]
            for name, values in new.items():
                known = set(map(id, old.get(name, ())))
                if name in old and values[0] is not old[name][0] and callable(old[name][0]):
                    yield f"{owner.__name__}.{name}"
                elif any(is_ours(each) for each in values if id(each) not in known):
                    yield f"{owner.__name__}.{name}"
            yield from (f"{owner.__name__}.{name}" for name in old.keys() - new.keys())

    before = state()
    import overspill
    import_all(overspill)
    print(sorted(changes()))
    overspill.spill(torch.nn.Linear(2, 2), {"overspill": {"paths": [sys.argv[3]]}})
    print(sorted(changes()))
"""
HEAVY = "overspill.hf overspill.finetune overspill.tools overspill.core.model.pretrained "
HEAVY += "overspill.core.monitors.files overspill.utils.zero_to_fp32 "
HEAVY += "overspill.core.model.bitsandbytes_weights overspill.core.model.block_formats"


@pytest.mark.parametrize(
    ("libraries", "skipped"),
    [
        pytest.param("", HEAVY, id="core"),
        pytest.param(
            "transformers:Trainer peft trl:SFTTrainer bitsandbytes",
            "",
            marks=pytest.mark.slow,
            id="all",
        ),
    ],
)
def test_importing_patches_nothing(libraries, skipped, tmp_path):
    imported, paged = run_python(IMPORTING, libraries, skipped, tmp_path).stdout.splitlines()
    assert imported == "[]"
    for name in ("Tensor.data", "Variable._execution_engine", "_foreach_supported_types"):
        assert name in paged


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """All of these tests share one engine."""
    config = tight(mlp(), tmp_path_factory.mktemp("patches"))
    keeper = overspill.spill(mlp(depth=1), config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "collect", lambda: 0)  # or each model would cost a full collection
        yield lambda model, **more: overspill.spill(
            model, {"overspill": {**config["overspill"], **more}}
        )
    del keeper


def lose(owner, name, assign=setattr):
    """As a library does that puts back what it saw before the first model was paged."""
    patches = torch_patches._PATCHES + torch_patches._ACTIVATION_PATCHES
    (patch,) = (each for each in patches if (each.owner, each.name) == (owner, name))
    is_data = name == "data"
    assign(owner, name, torch._C.TensorBase.data if is_data else patch._ours[0].__wrapped__)


@pytest.fixture
def hooked(monkeypatch):
    """An item for each time that a backward pass has been hooked."""
    calls, hook = [], backward._hook_graph
    monkeypatch.setattr(backward, "_hook_graph", lambda *a, **k: calls.append(hook(*a, **k)))
    return calls


@pytest.mark.parametrize("site", [ENGINE, RUN_BACKWARD], ids=["engine", "function"])
def test_a_backward_patch_that_is_lost_after_the_forward_pass(site, page, hooked, monkeypatch):
    loss = mlp_loss(page(mlp()), 0)
    lose(*site, monkeypatch.setattr)
    stock = getattr(*site)
    loss.backward()
    assert len(hooked) == 1 and getattr(*site).__wrapped__ is stock


@pytest.mark.skipif(not hasattr(torch.compiler, "_patch_engine_backward"), reason="older PyTorch")
def test_the_compilers_own_patch_of_backward(page, hooked):
    model = page(mlp())
    with torch.compiler._patch_engine_backward():
        pass
    assert getattr(*RUN_BACKWARD) is torch.autograd.graph._engine_run_backward
    mlp_loss(model, 0).backward()
    assert (
        len(hooked) == 1 and getattr(*RUN_BACKWARD) is not torch.autograd.graph._engine_run_backward
    )


def test_both_backward_patches_lost_on_one_rank(page, hooked, monkeypatch):
    plain = mlp()
    model = page(copy.deepcopy(plain))
    for site in (ENGINE, RUN_BACKWARD):
        lose(*site, monkeypatch.setattr)
    for each in (model, plain, model, plain):
        mlp_loss(each, 0).backward()
    assert len(hooked) == 3
    assert_identical(model[0].weight.grad.clone(), plain[0].weight.grad)


@pytest.mark.parametrize("calls_ours", [True, False])
def test_a_foreign_autograd_engine_stays(calls_ours, page, hooked, monkeypatch):
    model, calls = page(mlp()), []
    if not calls_ours:
        lose(*ENGINE, monkeypatch.setattr)
    inner = getattr(*ENGINE)
    foreign = types.SimpleNamespace(
        run_backward=lambda *a, **k: calls.append(inner.run_backward(*a, **k)),
        queue_callback=inner.queue_callback,
    )
    monkeypatch.setattr(*ENGINE, foreign)
    for step in range(2):
        mlp_loss(model, step).backward()
    assert len(calls) == len(hooked) == 2 and getattr(*ENGINE).__wrapped__ is foreign


def test_a_pass_that_starts_when_another_ends_is_hooked(page, hooked):
    first, second = (mlp_loss(page(mlp()), step) for step in range(2))
    first.register_hook(lambda _: getattr(*ENGINE).queue_callback(second.backward))
    first.backward()
    assert len(hooked) == 2


def test_a_wrapper_that_names_ours_is_left_as_it_is(page, monkeypatch):
    model, ours = page(mlp()), getattr(*RUN_BACKWARD)
    foreign = functools.wraps(ours)(lambda *args, **kwargs: ours(*args, **kwargs))
    for value in (foreign, ours):
        monkeypatch.setattr(*RUN_BACKWARD, value)
        mlp_loss(model, 0).backward()
        assert getattr(*RUN_BACKWARD) is value


@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_lost_setter_of_data(is_deleted, page, monkeypatch):
    def lose_data():
        if is_deleted:
            monkeypatch.delattr(torch.Tensor, "data")
        else:
            lose(torch.Tensor, "data", monkeypatch.setattr)

    weight, other = page(mlp())[0].weight, torch.nn.Parameter(torch.zeros(64, 64))
    lose_data()
    weight.data = torch.ones(64, 64)
    lose_data()
    other.data = weight.data
    assert weight.sum() == other.sum() == 64 * 64


def test_a_foreign_setter_of_data_stays(page, monkeypatch):
    weight, plain, stock, seen = page(mlp())[0].bias, torch.zeros(1), torch._C.TensorBase.data, []
    foreign = property(stock.__get__, lambda *args: seen.append(stock.__set__(*args)))
    monkeypatch.setattr(torch.Tensor, "data", foreign)
    weight.data = torch.ones(64)
    plain.data = torch.ones(2)
    assert (weight.sum(), plain.sum(), len(seen)) == (64, 2, 1)


def test_a_lost_entry_for_clipping(page, monkeypatch):
    model, kinds = page(mlp().bfloat16()), [torch.Tensor]
    monkeypatch.setattr(_foreach_utils, "_foreach_supported_types", kinds)
    for step in range(2):
        mlp_loss(model, step).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).dtype == torch.float32
    assert kinds == [torch.Tensor, PagedTensor]


def test_a_lost_wrapper_of_module_calls(page, monkeypatch):
    model, stored = page(mlp(), activations="disk"), []
    monkeypatch.setattr(activations, "_is_worth_storing", lambda *_: stored.append(True))
    loss = mlp_loss(model, 0)
    count = len(stored)
    lose(torch.nn.Module, "_call_impl", monkeypatch.setattr)
    loss.backward()
    mlp_loss(model, 0)
    assert len(stored) == 2 * count > 0


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_lost_refusal_of_torchscript(page, monkeypatch, tmp_path):
    for site in torch_internals.SCRIPT_SAVES:
        lose(*site, monkeypatch.setattr)
    scripted, file = page(torch.jit.script(torch.nn.Linear(4, 4))), str(tmp_path / "model.pt")
    assert len(torch_internals.SCRIPT_SAVES) == 8
    for kind, name in torch_internals.SCRIPT_SAVES:
        with pytest.raises(overspill.Error, match="TorchScript cannot save"):
            getattr(kind, name)(scripted, *(() if "buffer" in name else (file,)))


def test_a_lost_guard_of_recurrent_layers(page, monkeypatch):
    lose(torch.nn.RNNBase, "flatten_parameters", monkeypatch.setattr)
    stock, calls = torch.nn.RNNBase.flatten_parameters, []
    assert stock is inspect.unwrap(stock)
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda rnn: calls.append(rnn))
    paged, plain = page(torch.nn.GRU(4, 4)), torch.nn.GRU(4, 4)
    calls.clear()
    paged.flatten_parameters()
    plain.flatten_parameters()
    assert calls == [plain]


def train_through_losses(folder):
    """Gives the gradients and a temperature after each loss, and the error for a double loss."""
    model, results = mlp(width=16, depth=2), []
    if folder is not None:
        overspill.spill(model, ranks.config(folder))

    def lose_if_paged(*site):
        if folder is not None:
            lose(*site)

    lose_if_paged(torch.optim.Optimizer, "add_param_group")
    temperature = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([temperature], lr=0.1)
    for step, site in enumerate((ENGINE, RUN_BACKWARD)):
        loss = ranks.mlp_loss(model, step) * temperature.sum()
        lose_if_paged(*site)
        loss.backward()
        optimizer.step()
        results += [model[0].weight.grad.clone(), temperature.detach().clone()]
    lose_if_paged(DistributedDataParallel, "__init__")
    wrapper = model if folder is None else DistributedDataParallel(model)
    ranks.mlp_loss(wrapper, 2).backward()
    results.append(model[0].weight.grad.clone())
    if folder is not None:
        lose(DistributedDataParallel, "__init__")
        other = mlp(width=16, depth=1)
        wrapper = DistributedDataParallel(other)
        overspill.spill(other, ranks.config(folder))
        assert not hasattr(wrapper, "reducer")
        lose(*ENGINE)
        lose(*RUN_BACKWARD)
        with pytest.raises(overspill.Error, match="would not average"):
            ranks.mlp_loss(model, 0).backward()
    return results


def test_ranks_average_through_every_loss(tmp_path):
    for results in ranks.on_ranks(2, train_through_losses, tmp_path):
        torch.testing.assert_close(results, train_through_losses(None))
