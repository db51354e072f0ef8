"""Optimizers with less state than AdamW's: their bytes, their speed, and a model of 7B."""

import contextlib
import shutil
from dataclasses import replace
from typing import Any

from measure import MIB
from results import BUDGETS, WARM_UP_STEPS, Findings, Options, Row, check_losses, take_turns
from trainer import Trainer
from training import FEW_TOKENS, traffic_of, warmed_up
from workloads import BF16_TOKENS, CPU_HAS_BF16, Workload

_EIGHT_BIT = {"optimizer_state": "8bit"}
_LEAST_MEMORY = "64MiB"  # for the 0.2B model in bf16, of which nothing then stays in RAM
_LARGE_DISK_BYTES = 56e9


def traffic(options: Options) -> Findings:
    found, usual = (
        Findings(),
        Workload("overspill", "0.2B", options.folder, _LEAST_MEMORY, "bfloat16"),
    )
    muon: dict[str, Any] = {"optimizer": "Muon"}
    if not CPU_HAS_BF16:  # its products are 5 TFLOP of bf16 a step, and move no bytes to the drive
        muon["group_settings"] = {"ns_steps": 0}
    for name, changes, limits in (
        ("AdamW", {}, (None, None)),
        ("8-bit AdamW", {"tuning": _EIGHT_BIT}, (17.5, 8)),
        ("Adafactor", {"optimizer": "Adafactor"}, (None, None)),
        ("Muon" if CPU_HAS_BF16 else "Muon without its products", muon, (None, None)),
    ):
        with Trainer(replace(usual, **changes)) as trainer:
            steps = take_turns({name: trainer}, BF16_TOKENS, WARM_UP_STEPS + 3)[name]
        seconds = found.median(name, steps[WARM_UP_STEPS:])
        read, written = (each / trainer.parameters for each in traffic_of(trainer))
        peak_mib = trainer.steps[-1].peak_bytes / MIB
        measured = f"{seconds:.2f} s at {BF16_TOKENS} tokens, in {peak_mib:.0f} MiB"
        found.rows += [
            Row(f"{name} in bf16: bytes a parameter", measured, read + written, at_most=limits[0]),
            Row(f"{name} in bf16: of those, written", "", written, at_most=limits[1]),
        ]
    return found


def beside_deepspeed(options: Options) -> Findings:
    found, own = Findings(), Workload("overspill", "0.2B", options.folder, BUDGETS["0.2B"])
    with contextlib.ExitStack() as stack:
        trainers = {
            "8-bit": warmed_up(stack, replace(own, tuning=_EIGHT_BIT)),
            "fp32": warmed_up(stack, own),
            "DeepSpeed": warmed_up(stack, Workload("deepspeed-fastest", "0.2B", options.folder)),
        }
        seconds = take_turns(trainers, FEW_TOKENS, options.rounds)
        check_losses(trainers["DeepSpeed"], trainers["fp32"])
        check_losses(trainers["DeepSpeed"], trainers["8-bit"], tolerance=0.02)
    coded, full, peer = (found.median(name, seconds[name]) for name in trainers)
    work = f"0.2B, {FEW_TOKENS} tokens: speed with 8-bit state over DeepSpeed's with fp32"
    measured = f"{coded:.2f} s; with fp32 state {full:.2f} s, DeepSpeed {peer:.2f} s"
    found.rows = [Row(work, measured, peer / coded, at_least=2.5)]
    return found


def seven_billion(options: Options) -> Findings:
    """Of 2 GiB, PyTorch and transformers take about 0.4."""
    if shutil.disk_usage(options.folder).free < _LARGE_DISK_BYTES:
        raise RuntimeError(f"This needs {_LARGE_DISK_BYTES / 1e9:.0f} GB free in {options.folder}.")
    workload = Workload("overspill", "7B", options.folder, "1GiB", "bfloat16", True)
    with Trainer(replace(workload, tuning=_EIGHT_BIT)) as trainer:
        take_turns({"7B": trainer}, BF16_TOKENS, WARM_UP_STEPS + 1)
        check_losses(trainer)
    last = trainer.steps[-1]
    work = f"{trainer.parameters / 1e9:.1f}B in bf16, 8-bit state: GiB above the imports"
    measured = (
        f"{last.peak_bytes / MIB:,.0f} MiB, {last.stats['disk_bytes'] / 1e9:.0f} GB on disk, "
        f"{last.seconds:.0f} s a step of {BF16_TOKENS} tokens, "
        f"losses {[round(each.loss, 2) for each in trainer.steps]}"
    )
    return Findings([Row(work, measured, last.peak_bytes / MIB / 1024, at_most=1.6)])
