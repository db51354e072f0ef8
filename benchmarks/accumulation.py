"""Steps of several micro-batches: their bytes and memory, and their speed beside the peers'."""

import contextlib
import statistics
from dataclasses import replace
from typing import NamedTuple

from measure import MIB
from results import BUDGETS, WARM_UP_STEPS, Findings, Options, Row, check_losses, take_turns
from trainer import Trainer
from training import FEW_TOKENS, traffic_of, warmed_up
from workloads import Workload

MANY = 8
CURVE_MICRO_STEPS = (1, 2, 4, MANY)
_LONGER_TOKENS = 256


class _Cost(NamedTuple):
    """Of a step on one rank, in bytes."""

    disk: float
    network: float
    memory: int


def _cost(workload: Workload) -> _Cost:
    with contextlib.ExitStack() as stack:
        trainer = warmed_up(stack, workload)
        for _ in range(2):
            trainer.step(FEW_TOKENS)
    before, *steps = trainer.steps[WARM_UP_STEPS - 1 :]
    sent = (steps[-1].stats["bytes_sent"] - before.stats["bytes_sent"]) / len(steps)
    return _Cost(sum(traffic_of(trainer)), sent, steps[-1].peak_bytes)


def traffic_and_memory(options: Options) -> Findings:
    found = Findings()
    usual = Workload("overspill", "0.2B", options.folder, BUDGETS["0.2B"])
    for name, workload, limits in (
        ("0.2B", usual, {"disk": 1.15, "memory": 1.1}),
        ("2 ranks", replace(usual, memory="512MiB", ranks=2), {"disk": 1.15, "network": 1.15}),
        ("DPO with a reference model", replace(usual, dpo=True), {"disk": 1.3}),
    ):
        one, many = (_cost(replace(workload, micro_steps=count)) for count in (1, MANY))
        for kind, limit in limits.items():
            pair = found.samples[f"{name}, {kind}"] = [getattr(one, kind), getattr(many, kind)]
            work = (
                f"{name}: {kind} bytes of {MANY} micro-batches of {FEW_TOKENS} tokens, over one's"
            )
            measured = f"{pair[1] / MIB:,.0f} MiB; one {pair[0] / MIB:,.0f} MiB"
            found.rows.append(Row(work, measured, pair[1] / pair[0], at_most=limit))
    return found


def beside_peers(options: Options) -> Findings:
    """Also gathers the curve."""
    found, rounds = Findings(), min(options.rounds, 3)
    systems = {"PyTorch": "pytorch", "DeepSpeed": "deepspeed-fastest", "Overspill": "overspill"}
    with contextlib.ExitStack() as stack:
        trainers = {
            name: warmed_up(stack, Workload(system, "0.2B", options.folder, BUDGETS["0.2B"]))
            for name, system in systems.items()
        }
        everyone: list[Trainer] = list(trainers.values())
        take_turns(
            trainers, FEW_TOKENS, 1, CURVE_MICRO_STEPS[1]
        )  # finds out that it may interleave
        for count in CURVE_MICRO_STEPS:
            turns = options.rounds if count in (1, MANY) else rounds
            for name, seconds in take_turns(trainers, FEW_TOKENS, turns, count).items():
                found.median(f"{name}/{count}", seconds)
        del trainers["DeepSpeed"]
        take_turns(trainers, _LONGER_TOKENS, 1, MANY)
        longer = take_turns(trainers, _LONGER_TOKENS, rounds, MANY)
        check_losses(*everyone)

    own, peer, plain = (statistics.median(found.samples[f"{x}/{MANY}"]) for x in reversed(systems))
    long_own, long_plain = (
        found.median(f"{x}/longer", longer[x]) for x in ("Overspill", "PyTorch")
    )
    found.rows = [
        Row(
            f"0.2B, {MANY} x {FEW_TOKENS} tokens: speed over DeepSpeed's",
            f"{own:.2f} s; DeepSpeed {peer:.2f} s, PyTorch in RAM {plain:.2f} s",
            peer / own,
            at_least=2.5,
        ),
        Row(
            f"0.2B, {MANY} x {_LONGER_TOKENS} tokens: speed over PyTorch's in RAM",
            f"{long_own:.2f} s; PyTorch {long_plain:.2f} s",
            long_plain / long_own,
            at_least=0.9,
        ),
    ]
    return found
