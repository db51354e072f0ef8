"""Steps on the fake GPU of tests/fake_cuda: what they cost the host, and how busy they keep it.

The model has Llama 3 8B's 291 tensors, each at 1/1024 of its size. In the simulated cases the
tokens, the budgets and the rates below shrink to match, so a step takes as long as the large
model's would. The host's time is real, and includes the CPU's own arithmetic for the fake. Only
matrix products count as the GPU's work, and all else takes it no time.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from results import Findings, Options, Row

_SIDE, _SCALE = 32, 1024  # by which each dimension shrinks, and so each matrix
_FLOPS, _LINK, _DRIVE = 400e12, 50e9, 7e9
_UPDATES = 100e9  # what the memory of a 16-core host delivers; its cores could take more
_TOKENS, _DEVICE_BYTES = 4096, 60 << 30  # the default's share of an 80 GB GPU
# Each simulated case's micro-batches, `memory`, and the least share of time that the GPU works.
_SIMULATED = {"in RAM": (8, 1 << 40, 0.85), "from the drive": (64, 32 << 30, 0.6)}


def host_cost(options: Options) -> Findings:
    found = Findings()
    for name in ("full", "LoRA"):
        figures = _on_the_fake(options, name)
        own, plain = (found.median(f"{name}/{x}", figures[x]) for x in ("Overspill", "PyTorch"))
        work, times = f"Fake GPU, {name}, state fits", f"{own * 1e3:.0f} ms; {plain * 1e3:.0f} ms"
        waits, link_bytes = figures["waits"], figures["link_bytes"]
        found.rows += [
            Row(f"{work}: host time over PyTorch's", times, own / plain, at_most=2),
            Row(f"{work}: host waits a step", f"PyTorch {waits[1]}", waits[0], at_most=2),
            Row(f"{work}: bytes of state over the link", "", link_bytes, at_most=0),
        ]
    return found


def simulated(options: Options) -> Findings:
    found = Findings()
    for name, (count, _, least) in _SIMULATED.items():
        figures = _on_the_fake(options, name)
        work = (
            f"Simulated 8B {name}, {count} x {_TOKENS:,} tokens: share of time that the GPU works"
        )
        waits = ", ".join(f"{key} {value:.2f} s" for key, value in figures["waits"].items())
        seconds = found.median(name, figures["seconds"])
        measured = f"{figures['work']:.1f} s of {seconds:.1f} s, {figures['order']}; waits: {waits}"
        found.rows.append(Row(work, measured, figures["work"] / seconds, at_least=least))
    return found


def _on_the_fake(options: Options, case: str) -> dict[str, Any]:
    runner = Path(__file__).parents[1] / "tests" / "fake_cuda" / "run"
    command = [runner, sys.executable, __file__, case, options.folder]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def _llama() -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    config = transformers.LlamaConfig(
        **{name: size // _SIDE for name, size in sizes.items()},
        num_hidden_layers=32,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _config(folder: str, memory_bytes: int, device_bytes: int) -> dict[str, Any]:
    budgets = {"memory": memory_bytes, "device_memory": device_bytes}
    return {"overspill": {"device": "cuda", "paths": [folder], **budgets}}


def _measure_host(case: str, folder: str, panel: Any) -> dict[str, Any]:
    """With 2 tokens and a GPU of endless speed, nearly all of the time is the host's."""
    import peft
    import torch

    import overspill

    def make() -> Any:
        adapters = peft.LoraConfig(r=1, target_modules="all-linear")
        return peft.get_peft_model(_llama(), adapters) if case == "LoRA" else _llama()

    ids = torch.randint(100, (1, 2)).cuda()

    def step(model: Any, optimizer: Any) -> tuple[float, int]:
        start, waits = time.process_time(), panel.host_waits
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start, panel.host_waits - waits

    def link_bytes() -> int:
        return sum(map(overspill.stats(own).get, ("uploaded_bytes", "downloaded_bytes")))

    own, plain = overspill.spill(make(), _config(folder, 1 << 30, 2 << 30)), make().cuda()
    jobs = [
        (model, kind([each for each in model.parameters() if each.requires_grad], fused=True))
        for model, kind in ((own, overspill.AdamW), (plain, torch.optim.AdamW))
    ]
    for job in jobs * 2:
        step(*job)
    before = link_bytes()
    turns = [[step(*job) for job in jobs] for _ in range(15)]
    return {
        "Overspill": [each[0][0] for each in turns],
        "PyTorch": [each[1][0] for each in turns],
        "waits": [waits for _, waits in turns[-1]],
        "link_bytes": link_bytes() - before,
    }


def _simulate(case: str, folder: str, panel: Any) -> dict[str, Any]:
    """bf16 with AdamW, clipping and gradient checkpointing."""
    import torch

    import overspill
    from overspill import _native

    count, memory_bytes, _ = _SIMULATED[case]
    rates = _DRIVE / _SCALE, _UPDATES / _SCALE
    vars(_native)["Engine"] = functools.partial(_native.Engine, simulated_rates=rates)
    config = _config(folder, memory_bytes // _SCALE, _DEVICE_BYTES // _SCALE)
    model = overspill.spill(_llama().bfloat16().train(), config)
    model.gradient_checkpointing_enable()
    optimizer = overspill.AdamW(model.parameters(), lr=1e-4)
    batches = list(torch.randint(100, (count, 1, _TOKENS // _SIDE)).cuda())
    # With a mask of its own to build, transformers would wait for the GPU in each forward pass.
    mask = torch.full((1, 1, *[_TOKENS // _SIDE] * 2), -torch.inf).triu(1).bfloat16().cuda()

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids, attention_mask=mask).loss

    panel.link_bytes_per_second, panel.flops_per_second = _LINK / _SCALE, _FLOPS / _SIDE**3
    panel.follows_real_time, seconds = True, []
    for _ in range(5 if count < 32 else 4):
        start, before, panel.kernel_seconds = time.perf_counter(), overspill.stats(model), 0
        overspill.accumulate(loss_of, batches)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    stats = overspill.stats(model)
    waits = {key: stats[key] - before[key] for key in stats if key.startswith("gpu_wait_for")}
    return {
        "seconds": seconds[2:],  # the first step applies no update, and the second reads no state
        "work": panel.kernel_seconds,
        "order": stats["accumulation"],
        "waits": {key.split("_")[3]: value for key, value in waits.items()},
    }


def _main(case: str, parent: str) -> None:
    import torch
    from fake_cuda.native import panel

    torch.set_num_threads(1)
    panel.is_erratic, panel.launch_seconds = False, 0
    panel.checks_races = case not in _SIMULATED
    panel.kernel_bytes_per_second = panel.link_bytes_per_second = 1e18
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        print(json.dumps((_simulate if case in _SIMULATED else _measure_host)(case, folder, panel)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
