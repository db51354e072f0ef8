"""The layers that keep less for the backward pass, against the stock ones with the same seed."""

import copy

import pytest
import torch
import transformers
from support import language_loss, tight, tiny
from torch.nn import functional

import overspill
from overspill.finetune.loss import lean_layers as module
from overspill.finetune.loss.lean_layers import lean_layers


@pytest.fixture(autouse=True)
def few_scores(monkeypatch):
    monkeypatch.setattr(module, "_SCORES_AT_ONCE", 1600)  # 3 of the 4 heads


def hiding_a_row():
    mask = torch.rand(2, 1, 16, 16) > 0.3
    mask[1, 0, 5] = False
    return mask


CALLS = {
    "plain": dict,
    "causal": lambda: {"is_causal": True, "scale": 0.3},
    "grouped": lambda: {"is_causal": True, "enable_gqa": True},
    "mask": lambda: {"attn_mask": hiding_a_row()},
    "trained bias": lambda: {"attn_mask": torch.randn(1, 4, 16, 16, requires_grad=True)},
}


def attention_outcome(name, dtype):
    torch.manual_seed(0)
    options = CALLS[name]()
    heads = (4, 2, 2) if name == "grouped" else (4, 4, 4)
    leaves = [torch.randn(2, 16, each, 8).to(dtype).requires_grad_() for each in heads]
    result = functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in leaves), dropout_p=0.25, **options
    )
    leaves += [options["attn_mask"]] if name == "trained bias" else []
    return result, torch.autograd.grad(result, leaves, torch.randn(result.shape).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_attention_drops_the_same_scores(name, dtype):
    expected = attention_outcome(name, dtype)
    with lean_layers(torch.nn.Identity()):
        actual = attention_outcome(name, dtype)
    tolerance = {"atol": 2e-2, "rtol": 2e-2} if dtype is torch.bfloat16 else {}
    torch.testing.assert_close(actual, expected, **tolerance)


def model_outcome(model):
    torch.manual_seed(0)
    loss = language_loss(model, 0)
    loss.backward()
    return loss, [each.grad.clone() for each in model.parameters()]


@pytest.mark.parametrize("way", ["memory", "disk", "recomputed"])
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_model_keeps_its_numbers(name, way, tmp_path):
    model = tiny(name)
    if way == "recomputed":
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    config = tight(model, tmp_path, 1 << 20, activations="disk" if way == "disk" else "memory")
    paged = overspill.spill(copy.deepcopy(model), config)
    with lean_layers(paged):
        actual = model_outcome(paged)
    torch.testing.assert_close(actual, model_outcome(model))


def kept_bytes(model):
    sizes = {}

    def count(tensor):
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        language_loss(model, 0)
    return sum(sizes.values())


def test_less_is_kept_until_the_block_ends():
    model = tiny("gpt2")
    model.config.use_cache = False
    stock = kept_bytes(model)
    with lean_layers(model):
        lean = kept_bytes(model)
    scores, hidden_values = 2 * 4 * 16 * 16, 2 * 16 * 256
    assert stock - lean >= model.config.n_layer * (11 * scores + 3 * 4 * hidden_values)
    assert kept_bytes(model) == stock


def test_a_change_of_mode_leaves_the_layers_lean(tmp_path):
    """transformers then picks a loaded model's kernels anew, and a resume would not be exact."""
    tiny("gpt2").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    inputs, mlp = torch.linspace(-3, 3, 999), model.transformer.h[0].mlp
    lean = functional.gelu(inputs, approximate="tanh")
    with lean_layers(model):
        model.eval().train()
        assert mlp.act(inputs).equal(lean)
    assert not mlp.act(inputs).equal(lean)
