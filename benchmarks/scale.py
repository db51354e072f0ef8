"""How time, memory and traffic grow with the model, its depth and the micro-steps."""

import dataclasses
import shutil

from measure import MIB
from results import BUDGETS, WARM_UP_STEPS, Findings, Options, Row, check_losses, take_turns
from trainer import Trainer
from training import FEW_TOKENS
from workloads import BF16_TOKENS, TIMED_DTYPE, Workload

_LARGE_DISK_BYTES = 56e9


def three_billion(options: Options) -> Findings:
    if shutil.disk_usage(options.folder).free < _LARGE_DISK_BYTES:
        raise RuntimeError(f"This needs {_LARGE_DISK_BYTES / 1e9:.0f} GB free in {options.folder}.")
    found = Findings()
    large = Workload("overspill", "3B", options.folder, "1GiB", TIMED_DTYPE, checkpointing=True)
    budget = BUDGETS["0.2B"] if TIMED_DTYPE == "float32" else "292MiB"
    with (
        Trainer(large) as big,
        Trainer(dataclasses.replace(large, model="0.2B", memory=budget)) as small,
    ):
        trainers = {"3B": big, "0.2B": small}
        take_turns(trainers, FEW_TOKENS, WARM_UP_STEPS)
        seconds = take_turns(trainers, FEW_TOKENS, min(options.rounds, 3))
        check_losses(big)
    big_ns, small_ns = (
        found.median(name, seconds[name]) / trainer.parameters * 1e9
        for name, trainer in trainers.items()
    )
    measured = f"{big_ns:.1f} ns; 0.2B {small_ns:.1f} ns"
    work = f"3B in {TIMED_DTYPE}: time a parameter over the 0.2B model's"
    found.rows = [Row(work, measured, big_ns / small_ns, at_most=1.2), _memory_row(big, FEW_TOKENS)]

    if TIMED_DTYPE != "bfloat16":
        with Trainer(dataclasses.replace(large, dtype="bfloat16")) as big:
            take_turns({"3B": big}, BF16_TOKENS, WARM_UP_STEPS)
            check_losses(big)
        found.rows.append(_memory_row(big, BF16_TOKENS))
    return found


def _memory_row(trainer: Trainer, tokens: int) -> Row:
    last = trainer.steps[-1]
    work = f"3B in {trainer.workload.dtype}, {tokens} tokens, `memory: 1GiB`: GiB above the imports"
    measured = (
        f"{last.peak_bytes / MIB:,.0f} MiB, with {last.stats['disk_bytes'] / 1e9:.0f} GB on disk"
    )
    return Row(work, measured, last.peak_bytes / MIB / 1024, at_most=2)


def activations(options: Options) -> Findings:
    found = Findings()
    runs = {}
    for place in ("memory", "disk"):
        for layers in (4, 40):
            workload = Workload(
                "overspill", "tiny", options.folder, "64MiB", activations=place, layers=layers
            )
            with Trainer(workload) as runs[place, layers]:
                take_turns({place: runs[place, layers]}, 2048, WARM_UP_STEPS + 1)
    for layers in (4, 40):
        kept, spilled = ([step.loss for step in runs[p, layers].steps] for p in ("memory", "disk"))
        if kept != spilled:
            raise RuntimeError(f"The losses differ: {kept} and {spilled}")
    for place, limit in (("memory", None), ("disk", 1.25)):
        shallow, deep = (runs[place, layers].steps[-1].peak_bytes / MIB for layers in (4, 40))
        work = f"`activations: {place}`: memory at 40 layers over that at 4"
        found.rows.append(
            Row(work, f"{deep:,.0f} MiB; {shallow:,.0f} MiB", deep / shallow, None, limit)
        )
    return found
