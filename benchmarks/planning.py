"""`overspill plan` beside real runs, and `overspill tune` beside the clock and the defaults."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from measure import MIB
from results import BUDGETS, WARM_UP_STEPS, Findings, Options, Row, check_losses, take_turns
from trainer import Trainer
from workloads import LONGEST_SEQUENCE, Workload

_RUNS: dict[str, tuple[int, dict[str, Any]]] = {
    "32 tokens": (32, {}),
    "512 tokens": (512, {}),
    "128 tokens, 2 GiB, accumulation 2": (128, {"memory": "2GiB", "micro_steps": 2}),
    "LoRA, 128 tokens": (128, {"lora": 16}),
    "LoRA, 256 tokens, checkpointing": (256, {"lora": 16, "checkpointing": True}),
    "2 ranks, 32 tokens": (32, {"memory": "512MiB", "ranks": 2}),
    "2 ranks, LoRA, 128 tokens": (128, {"memory": "512MiB", "ranks": 2, "lora": 16}),
}
_SAVE = """import sys, transformers, json
config = transformers.LlamaConfig(**json.loads(sys.argv[1]), use_cache=False)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[2])"""


def _overspill(*arguments: object) -> Any:
    command = [str(Path(sys.executable).with_name("overspill")), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _plan(workload: Workload, tokens: int) -> Any:
    flags = ["--memory", workload.memory, "--path", workload.folder, "--ranks", workload.ranks]
    flags += ["--seq-len", min(tokens, LONGEST_SEQUENCE), "--accumulate", workload.micro_steps]
    flags += ["--lora", workload.lora] if workload.lora else []
    flags += ["--gradient-checkpointing"] if workload.checkpointing else []
    return _overspill("plan", workload.saved, *flags)


def compare(found: Findings, name: str, workload: Workload, tokens: int, rounds: int) -> None:
    """The plan is made between the timed steps, so that both see the machine in one state."""
    with Trainer(workload) as trainer:
        for _ in range(WARM_UP_STEPS + rounds // 2):
            trainer.step(tokens)
        plan = _plan(workload, tokens)
        for _ in range(rounds - rounds // 2):
            trainer.step(tokens)
    steps, ranks = trainer.steps[WARM_UP_STEPS:], workload.ranks
    moved = (ranks * (step.read_bytes + step.written_bytes) for step in steps)
    traffic = plan["read_bytes_per_step"] + plan["written_bytes_per_step"]
    for what, planned, real, unit, error in (
        (
            "disk",
            plan["disk_bytes"] / MIB,
            ranks * steps[-1].stats["disk_bytes"] / MIB,
            "MiB",
            0.05,
        ),
        ("traffic", traffic / MIB, found.median(f"{name}, bytes", moved) / MIB, "MiB", 0.05),
        ("time", plan["step_seconds"], found.median(name, (s.seconds for s in steps)), "s", 0.25),
    ):
        measured = f"planned {planned:.4g} {unit}; real {real:.4g} {unit}"
        found.rows.append(Row(f"{name}: {what}", measured, planned / real, 1 - error, 1 + error))


def beside_real_runs(options: Options) -> Findings:
    found = Findings()
    with tempfile.TemporaryDirectory(dir=options.folder) as saved:
        usual = Workload("overspill", "0.2B", options.folder, BUDGETS["0.2B"], saved=saved)
        command = [sys.executable, "-c", _SAVE, json.dumps(usual.sizes), saved]
        subprocess.run(command, capture_output=True, check=True)
        for name, (tokens, changes) in _RUNS.items():
            compare(found, name, replace(usual, **changes), tokens, options.rounds)
    return found


def tuned_beside_defaults(options: Options) -> Findings:
    found, start = Findings(), time.perf_counter()
    section = _overspill("tune", "--path", options.folder)["config"]["overspill"]
    seconds = time.perf_counter() - start
    tuning = {key: value for key, value in section.items() if key.startswith("io")}
    found.rows.append(Row("`overspill tune`: seconds", json.dumps(tuning), seconds, at_most=60))

    usual = Workload("overspill", "0.2B", options.folder, BUDGETS["0.2B"])
    with Trainer(usual) as default, Trainer(replace(usual, tuning=tuning)) as tuned:
        trainers = {"default": default, "tuned": tuned}
        take_turns(trainers, 32, WARM_UP_STEPS)
        turns = take_turns(trainers, 32, options.rounds)
    check_losses(default, tuned)
    before, after = (found.median(name, turns[name]) for name in trainers)
    measured = f"{after:.2f} s; the defaults {before:.2f} s"
    found.rows.append(
        Row("0.2B, 32 tokens: tuned speed over the defaults'", measured, before / after)
    )
    return found
