"""One AdamW step on weights that are all in RAM."""

import os
import time
from typing import Any

from results import Findings, Options, Row
from workloads import ADAMW

_TENSORS, _ELEMENTS = 16, 8_000_000
_LEVEL = 0.98  # all three are bound by the speed of memory, and runs differ by this much


def beside_other_kernels(options: Options) -> Findings:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    import overspill

    def weights() -> Any:
        torch.manual_seed(0)
        model = torch.nn.ParameterList(torch.randn(_ELEMENTS) for _ in range(_TENSORS))
        for weight in model:
            weight.grad = torch.randn(_ELEMENTS)
        return model

    config = {"overspill": {"memory": "4GiB", "paths": [options.folder]}}
    models = [overspill.spill(weights(), config), weights(), weights()]
    settings = {**ADAMW, "lr": 1e-2}
    optimizers = {
        "Overspill": overspill.AdamW(models[0], **settings),
        "PyTorch": torch.optim.AdamW(models[1], **settings, fused=True),
        "DeepSpeed": DeepSpeedCPUAdam(list(models[2]), **settings),
    }
    seconds: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(1 + 5 * options.rounds):
        for name, optimizer in optimizers.items():
            time.sleep(0.05)  # until OpenMP's threads have stopped spinning
            start = time.perf_counter()
            optimizer.step()
            seconds[name].append(time.perf_counter() - start)
            # Nothing may be left for later.
            assert overspill.stats(models[0])["pending_tasks"] == 0
    assert overspill.stats(models[0])["bytes_written"] == 0
    for model in (models[0], models[2]):
        torch.testing.assert_close(model[0].clone(), models[1][0], rtol=0, atol=1e-4)

    found = Findings()
    count = _TENSORS * _ELEMENTS
    rates = {name: count / found.median(name, each[1:]) / 1e9 for name, each in seconds.items()}
    measured = ", ".join(f"{name} {rate:.2f}" for name, rate in rates.items())
    ratio = rates["Overspill"] / max(rates["PyTorch"], rates["DeepSpeed"])
    work = "AdamW in RAM: speed over the faster peer's"
    found.rows.append(Row(work, f"{measured} billion parameters a second", ratio, _LEVEL))
    return found
