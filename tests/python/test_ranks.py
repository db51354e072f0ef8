"""Several ranks beside one plain PyTorch process, on the same global batch."""


import pytest
import ranks_support as ranks
import support
import torch
from ranks_support import language_loss, mean_history, on_ranks
from support import tiny, train

import overspill

MODELS = ["llama", "gpt2", "t5", "led", "mixtral", "mamba", "lora"]
ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
STEPS = 4


def train_each_model(folder):
    """Without dropout, whose masks depend on how a batch is split."""
    results = {}
    for name in MODELS:
        model = overspill.spill(tiny(name, seed=ranks.rank()).eval(), ranks.config(folder))
        history = train(model, overspill.AdamW(model.parameters(), **ADAMW), language_loss, STEPS)
        results[name] = history, support.settled_stats(model)
    return results


@pytest.fixture(scope="module")
def references():
    models = {name: tiny(name).eval() for name in MODELS}
    return {
        name: train(model, torch.optim.AdamW(model.parameters(), **ADAMW), language_loss, STEPS)
        for name, model in models.items()
    }


@pytest.mark.parametrize("count", [2, 3, 4])
def test_ranks_match_one_pytorch_process(count, references, tmp_path):
    results = on_ranks(count, train_each_model, tmp_path, seconds=280)
    for name, expected in references.items():
        actual = mean_history(result[name][0] for result in results)
        torch.testing.assert_close(actual, expected, rtol=2e-5, atol=0, msg=name)
        for _, stats in (result[name] for result in results):
            assert stats["bytes_written"] > 0 < stats["bytes_sent"]
            assert stats["peak_memory_bytes"] <= stats["memory_budget_bytes"] == 8 << 20
