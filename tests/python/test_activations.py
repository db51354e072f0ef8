"""`activations: disk` changes where saved tensors wait, and no bit of any result."""

import copy
import gc
import io
import weakref

import pytest
import support
import torch
from support import assert_identical, mlp, mlp_loss, tight, tiny, train

import overspill
from overspill.core.model import activations


@pytest.fixture(autouse=True)
def _small_tensors_too(monkeypatch):
    monkeypatch.setattr(activations, "LEAST_BYTES", 64)


def on_disk(model, folder):
    return overspill.spill(model, tight(model, folder, activations="disk"))


def written_by(model, action):
    before = support.settled_stats(model)["bytes_written"]
    result = action()
    return support.settled_stats(model)["bytes_written"] - before, result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "led", "mixtral", "mamba", "lora"])
def test_training_is_bit_identical(name, dtype, tmp_path):
    runs = []
    for place in ("memory", "disk"):
        model = tiny(name).to(dtype).train()
        overspill.spill(model, tight(model, tmp_path, activations=place))
        written, _ = written_by(model, lambda model=model: support.language_loss(model, 0))
        optimizer = overspill.AdamW([p for p in model.parameters() if p.requires_grad])
        runs.append((written, train(model, optimizer, micro_steps=2), support.weights(model)))
    assert runs[0][0] == 0 and runs[1][0] > 50_000
    assert_identical(runs[1][1:], runs[0][1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_stores_only_the_layers_inputs(reentrant, tmp_path):
    plain, paged = tiny("llama").train(), on_disk(tiny("llama").train(), tmp_path)
    everything, _ = written_by(paged, lambda: support.language_loss(paged, 0))
    for model in (plain, paged):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs_only, loss = written_by(paged, lambda: support.language_loss(paged, 0))
    assert 2 * 32 * 64 * 4 <= inputs_only < everything / 3
    loss.backward()
    support.language_loss(plain, 0).backward()
    assert_identical(gradients(paged), gradients(plain))


def gradients(model):
    return [parameter.grad.clone() for parameter in model.parameters()]


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(32, 96)
        self.function = function

    def forward(self, x):
        return self.function(self.linear(x))


def product_of_parts(y):
    q, k, v = y.chunk(3, dim=1)
    return (q * k).sin() * v


def changed_behind_autograds_back(y):
    unused = y.sin()  # noqa: F841
    other = (y * 2).cos()
    y.data.mul_(3)
    return other + y.cos()


def changed_then_saved_again(y):
    first = (y * 1).relu_()
    y = y * 2
    unused = y.sin()  # noqa: F841
    return first.exp() + y.add_(1).cos()


@pytest.mark.parametrize(
    "function",
    [
        product_of_parts,
        changed_then_saved_again,
        changed_behind_autograds_back,
        lambda y: y.t()[3:40:2, 5:].sin(),
        lambda y: y[-9:].sin() + y[1:10].cos(),
        lambda y: y[:1].expand(64, 96) * y,
        lambda y: torch.nn.functional.rrelu(y, training=True),
        lambda y: torch.fft.rfft(y).conj().exp().abs(),
        lambda y: torch.sparse.mm(torch.eye(64).to_sparse(), y).sin(),
        lambda y: y.double().max(dim=1).values + y.half().sin().sum(),
        lambda y: torch.func.vmap(torch.sin)(y),
    ],
)
def test_any_saved_tensor(function, tmp_path):
    plain, paged = Layer(function), on_disk(Layer(function), tmp_path)
    for model in (plain, paged):
        torch.manual_seed(1)
        loss = model(torch.randn(64, 32)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_identical(gradients(paged), gradients(plain))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.nn.LSTMCell, {}),
        (torch.nn.GRUCell, {}),
        (torch.nn.LSTM, {}),
        (torch.nn.LSTM, {"proj_size": 8}),
        (torch.nn.GRU, {"num_layers": 2}),
    ],
)
def test_gates_that_change_one_storage_in_turn(kind, options, tmp_path):
    results = []
    for place in ("memory", "disk"):
        torch.manual_seed(0)
        model = kind(32, 32, **options)
        overspill.spill(model, support.roomy(tmp_path, activations=place))
        x = torch.randn((16, 32) if "Cell" in kind.__name__ else (3, 16, 32))
        model(x)[0].sin().sum().backward()
        results.append(gradients(model))
    assert_identical(*results)


def test_second_derivatives(tmp_path):
    plain, paged = mlp(), on_disk(mlp(), tmp_path)
    for model in (plain, paged):
        x = torch.ones(8, 64, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.pow(2).sum().backward()
    assert_identical(gradients(paged), gradients(plain))


def test_memory_is_freed_and_shared_tensors_are_stored_once(tmp_path):
    seen = []

    def thrice(y):
        seen.append(weakref.ref(y.untyped_storage()))
        return y.sin() + y.cos() + y.t().tan().t()

    model = on_disk(Layer(thrice), tmp_path)
    gc.disable()
    try:
        written, output = written_by(model, lambda: model(torch.ones(1024, 32)))
        assert seen[0]() is None
        # y and the tangent. The caller holds the input.
        assert written == 1024 * (96 + 96) * 4
        stored = overspill.stats(model)["drives"][0]["stored_bytes"]
        del output
        assert stored - support.settled_stats(model)["drives"][0]["stored_bytes"] == written
    finally:
        gc.enable()


def test_what_passes_between_calls_is_stored_by_the_next(tmp_path):
    hidden, seen = torch.ones(256, 64), []
    for layer in on_disk(mlp(depth=6), tmp_path):
        hidden = layer(hidden)
        seen.append(weakref.ref(hidden.untyped_storage()))
    assert all(each() is None for each in seen[:-2])


def test_a_tensor_larger_than_the_budget(tmp_path):
    plain, paged = Layer(torch.sin), on_disk(Layer(torch.sin), tmp_path)
    overspill.spill(paged, {"overspill": {"memory": "6MiB"}})
    written, output = written_by(paged, lambda: paged(torch.ones(20_000, 32)))
    assert written > 6 << 20 > overspill.stats(paged)["peak_memory_bytes"]
    output.sum().backward()
    plain(torch.ones(20_000, 32)).sum().backward()
    assert_identical(gradients(paged), gradients(plain))


def test_changes_in_place_are_still_refused(tmp_path):
    model = on_disk(mlp(), tmp_path)
    loss = mlp_loss(model, 0)
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    model = on_disk(Layer(lambda y: y.exp().add_(1)), tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.ones(8, 32)).sum().backward()


def test_other_models_and_the_users_hooks_are_left_alone(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    model = on_disk(mlp(), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        on_disk(Layer(interrupt), tmp_path)(torch.ones(8, 32))
    assert written_by(model, lambda: mlp_loss(mlp(), 0))[0] == 0
    with torch.autograd.graph.save_on_cpu():
        assert written_by(model, lambda: mlp_loss(model, 0))[0] == 0
    slope = torch.func.grad(lambda x: model(x).sum())(torch.ones(64))
    assert_identical(slope, torch.func.grad(lambda x: mlp()(x).sum())(torch.ones(64)))
    torch.save(model, file := io.BytesIO())
    assert b"overspill" not in file.getvalue()


def test_torch_func_inside_the_model_names_the_setting(tmp_path):
    model = on_disk(Layer(torch.func.grad(lambda y: y.sin().sum())), tmp_path)
    with pytest.raises(overspill.ConfigError, match="activations: memory"):
        model(torch.ones(32))


def test_every_way_in_takes_the_setting(tmp_path):
    config = tight(tiny("llama"), tmp_path, activations="disk")
    tiny("llama").save_pretrained(tmp_path / "model")
    with overspill.zero.Init(config_dict_or_path=config):
        built = tiny("llama")
    loaded = overspill.from_pretrained(tmp_path / "model", config=config)
    engine, *_ = overspill.initialize(model=tiny("llama"), config=config)
    spilled = on_disk(tiny("llama"), tmp_path)
    written = [
        written_by(model, lambda model=model: support.language_loss(model, 0))[0]
        for model in (built, loaded, engine, spilled)
    ]
    assert min(written) == max(written) > 0

    overspill.spill(built)  # a config that is silent changes nothing
    assert written_by(built, lambda: support.language_loss(built, 0))[0] > 0
    overspill.spill(built, {"overspill": {"activations": "memory"}})
    assert written_by(built, lambda: support.language_loss(built, 0))[0] == 0


def test_compiled_and_copied_models(tmp_path):
    plain, paged = mlp(), on_disk(mlp(), tmp_path)
    twin = copy.deepcopy(paged)
    mlp_loss(plain, 0).backward()
    for model in (torch.compile(paged, backend="eager"), twin):
        mlp_loss(model, 0).backward()
        assert_identical(gradients(model), gradients(plain))


def test_a_full_disk_costs_only_that_forward_pass(tmp_path):
    source = """
        import resource, signal, sys, torch, overspill
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, 16 << 20))
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Tanh())
        before = model[0].weight.detach().clone()
        section = {"memory": "5MiB", "paths": [sys.argv[1]], "activations": "disk"}
        overspill.spill(model, {"overspill": section})
        try:
            model(torch.ones(20_000, 256))
        except overspill.StorageError as error:
            print(error)
        model(torch.ones(100, 256)).sum().backward()
        assert torch.equal(model[0].weight, before)
    """
    assert str(tmp_path) in support.run_python(source, tmp_path).stdout
