"""Several ranks on this machine: what each one stores and moves, and their speed."""

import contextlib
import statistics
from typing import NamedTuple

import measure
from measure import MIB
from results import WARM_UP_STEPS, Findings, Options, Row, check_losses, take_turns
from training import FEW_TOKENS, traffic_of, warmed_up
from workloads import Workload

_COUNTS = (1, 2, 4)
_ON_DISK = "800MiB"
_ON_DISK_FOR_TWO = "512MiB"
_IN_RAM = "8GiB"


class _Share(NamedTuple):
    """In bytes, for one rank."""

    traffic: float
    disk: int
    memory: int
    network: float
    weights: int  # of the whole model


def _share(options: Options, count: int, memory: str) -> _Share:
    with contextlib.ExitStack() as stack:
        workload = Workload("overspill", "0.2B", options.folder, memory, ranks=count)
        trainer = warmed_up(stack, workload)
        before = measure.loopback_bytes()
        for _ in range(options.rounds):
            trainer.step(FEW_TOKENS)
        network = (measure.loopback_bytes() - before) / options.rounds / count
    steps = trainer.steps[WARM_UP_STEPS:]
    traffic = statistics.mean(step.read_bytes + step.written_bytes for step in steps)
    last = steps[-1]
    return _Share(
        traffic, last.stats["disk_bytes"], last.peak_bytes, network, 4 * trainer.parameters
    )


def shares(options: Options) -> Findings:
    """A result of 1 means exactly 1/N of what one rank needs. Each rank also has a fixed part."""
    found = Findings()
    on_disk = {count: _share(options, count, _ON_DISK) for count in _COUNTS}
    in_ram = {count: _share(options, count, _IN_RAM) for count in _COUNTS}
    for work, runs, field in [
        (f"disk traffic in a step, in {_ON_DISK}", on_disk, "traffic"),
        ("disk space", on_disk, "disk"),
        ("memory", on_disk, "memory"),
        ("memory with all of the state in RAM", in_ram, "memory"),
    ]:
        values = [getattr(run, field) for run in runs.values()]
        measured = ", ".join(f"{value / MIB:,.0f}" for value in values)
        found.samples[work] = values
        ratio = values[-1] * _COUNTS[-1] / values[0]
        label = f"A rank's {work}: at 1, 2 and 4 ranks, and the last over a quarter of the first"
        found.rows.append(Row(label, f"{measured} MiB", ratio))
    for count in _COUNTS[1:]:
        run = on_disk[count]
        work = f"{count} ranks: bytes that each sends in a step, over the size of the weights"
        found.rows.append(
            Row(work, f"{run.network / MIB:,.0f} MiB", run.network / run.weights, at_most=3.15)
        )
    return found


def beside_deepspeed(options: Options) -> Findings:
    found = Findings()
    results = []
    with contextlib.ExitStack() as stack:
        workload = Workload("overspill", "0.2B", options.folder, _ON_DISK_FOR_TWO, ranks=2)
        ours = warmed_up(stack, workload)
        for system in ("deepspeed-fastest", "deepspeed-leanest"):
            with contextlib.ExitStack() as inner:
                peer = warmed_up(inner, Workload(system, "0.2B", options.folder, ranks=2))
                seconds = take_turns({"ours": ours, "peer": peer}, FEW_TOKENS, options.rounds)
                check_losses(ours, peer)
                traffic_of(peer)
            own = found.median(f"ours beside {system}", seconds["ours"])
            theirs = found.median(system, seconds["peer"])
            results.append((theirs / own, own, theirs, peer.steps[-1].peak_bytes))
        traffic_of(ours)
    speed_up, own, theirs, peak = min(results)
    measured = (
        f"{own:.2f} s and {ours.steps[-1].peak_bytes / MIB:,.0f} MiB a rank; "
        f"DeepSpeed {theirs:.2f} s and {peak / MIB:,.0f} MiB"
    )
    work = f"0.2B, 2 ranks of {FEW_TOKENS} tokens: speed over DeepSpeed's"
    found.rows = [Row(work, measured, speed_up, at_least=2)]
    return found
