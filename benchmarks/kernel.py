"""One AdamW step on weights that are all in RAM."""

import os
import time
from typing import Any

from results import WARM_UP_STEPS, Findings, Options, Row
from workloads import ADAMW

_TENSORS, _ELEMENTS = 16, 8_000_000
_SETTINGS = {**ADAMW, "lr": 1e-2}
_LEVEL = 0.98  # all three are bound by the speed of memory, and runs differ by this much


def _random_weights() -> Any:
    """With gradients, and the same each time."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(_ELEMENTS) for _ in range(_TENSORS))
    for weight in model:
        weight.grad = torch.randn(_ELEMENTS)
    return model


def _race(work: str, optimizers: dict[str, Any], model: Any, turns: int, least: float) -> Findings:
    """The first optimizer is Overspill's, of that model."""
    import overspill

    seconds: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(WARM_UP_STEPS + turns):
        for name, optimizer in optimizers.items():
            time.sleep(0.05)  # until OpenMP's threads have stopped spinning
            start = time.perf_counter()
            optimizer.step()
            seconds[name].append(time.perf_counter() - start)
            # Nothing may be left for later.
            assert overspill.stats(model)["pending_tasks"] == 0
    assert overspill.stats(model)["bytes_written"] == 0
    found, count = Findings(), _TENSORS * _ELEMENTS
    rates = {x: count / found.median(x, y[WARM_UP_STEPS:]) / 1e9 for x, y in seconds.items()}
    measured = ", ".join(f"{name} {rate:.2f}" for name, rate in rates.items())
    own, *others = rates.values()
    work += " in RAM: speed over the faster peer's"
    found.rows.append(
        Row(work, f"{measured} billion parameters a second", own / max(others), least)
    )
    return found


def _models(options: Options) -> list[Any]:
    import overspill

    config = {"overspill": {"memory": "4GiB", "paths": [options.folder]}}
    return [overspill.spill(_random_weights(), config), _random_weights(), _random_weights()]


def beside_other_kernels(options: Options) -> Findings:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    import overspill

    models = _models(options)
    optimizers = {
        "Overspill": overspill.AdamW(models[0], **_SETTINGS),
        "PyTorch": torch.optim.AdamW(models[1], **_SETTINGS, fused=True),
        "DeepSpeed": DeepSpeedCPUAdam(list(models[2]), **_SETTINGS),
    }
    found = _race("AdamW", optimizers, models[0], 5 * options.rounds, _LEVEL)
    for model in (models[0], models[2]):
        torch.testing.assert_close(model[0].clone(), models[1][0], rtol=0, atol=1e-4)
    return found


def beside_other_8bit_kernels(options: Options) -> Findings:
    import bitsandbytes
    import torch
    import torchao.optim

    import overspill

    models = _models(options)
    optimizers = {
        "Overspill": overspill.AdamW8bit(models[0], **_SETTINGS),
        "bitsandbytes": bitsandbytes.optim.AdamW8bit(list(models[1]), **_SETTINGS),
        "torchao": torchao.optim.AdamW8bit(list(models[2]), **_SETTINGS),
    }
    found = _race("8-bit AdamW", optimizers, models[0], 2 * options.rounds, 1)
    first = _random_weights()[0]
    for model in models[1:]:
        assert torch.cosine_similarity(model[0] - first, models[0][0] - first, 0) > 0.98
    return found
