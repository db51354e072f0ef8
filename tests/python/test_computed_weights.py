"""Weights that a parametrization computes wait for the backward pass in the store."""

import copy

import pytest
import support
import torch
from base_support import config, gradients
from torch.nn import utils
from torch.nn.utils import parametrizations, prune

import overspill

KINDS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "the older weight_norm": utils.weight_norm,
    "the older spectral_norm": utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


def build(apply):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(apply(torch.nn.Linear(256, 256)) for _ in range(4)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_graph_holds_no_weight_and_gives_pytorchs_gradients(apply, is_frozen, tmp_path):
    plain, paged = build(apply), overspill.spill(build(apply), config(tmp_path))
    inputs, results = torch.randn(3, 256), []
    for model in (paged, plain):
        own = copy.copy(inputs).requires_grad_()
        outputs = model.requires_grad_(not is_frozen)(own)
        results.append([type(outputs.grad_fn._saved_mat2), outputs])
        outputs.square().sum().backward()
        results[-1] += [own.grad, gradients(model)]
    assert (results[0].pop(0).__name__, results[1].pop(0)) == ("PagedTensor", torch.Tensor)
    support.assert_identical(*results)
