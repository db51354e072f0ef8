"""Whole training steps, beside DeepSpeed, the bare drive and plain PyTorch."""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import drive
from measure import GIB, MIB
from results import BUDGETS, WARM_UP_STEPS, Findings, Options, Row, check_losses, take_turns
from trainer import Trainer
from workloads import Workload

FEW_TOKENS = 32
MANY_TOKENS = 512
CURVE_TOKENS = (FEW_TOKENS, 128, MANY_TOKENS, 1024)
_DRIVE_TEST_BYTES = 2 * GIB


def warmed_up(stack: contextlib.ExitStack, workload: Workload) -> Trainer:
    trainer = stack.enter_context(Trainer(workload))
    for _ in range(WARM_UP_STEPS):
        trainer.step(FEW_TOKENS)
    return trainer


def traffic_of(trainer: Trainer) -> tuple[float, float]:
    """Bytes read and written in a step."""
    steps = trainer.steps[WARM_UP_STEPS:]
    read = statistics.mean(step.read_bytes for step in steps)
    written = statistics.mean(step.written_bytes for step in steps)
    if min(read, written) < trainer.parameters:
        raise RuntimeError("The state did not reach a drive. Give --path a folder on one.")
    return read, written


def beside_deepspeed(options: Options, model: str) -> Findings:
    """DeepSpeed's two settings take turns with us one after the other: RAM cannot hold both."""
    found = Findings()
    speed_ups, peaks = [], []
    drive_seconds: dict[str, list[float]] = {"ours": [], "fio": [], "bare loop": []}
    with contextlib.ExitStack() as stack:
        fio = stack.enter_context(drive.Fio(options.folder, _DRIVE_TEST_BYTES))
        ours = warmed_up(stack, Workload("overspill", model, options.folder, BUDGETS[model]))
        for system in ("deepspeed-fastest", "deepspeed-leanest"):
            with contextlib.ExitStack() as inner:
                peer = warmed_up(inner, Workload(system, model, options.folder))
                seconds = take_turns({"ours": ours, "peer": peer}, FEW_TOKENS, options.rounds)
                check_losses(ours, peer)
            own = found.median(f"ours beside {system}", seconds["ours"])
            theirs = found.median(system, seconds["peer"])
            speed_ups.append((theirs / own, own, theirs, sum(traffic_of(peer))))
            peaks.append(peer.steps[-1].peak_bytes)
        traffic = traffic_of(ours)
        for _ in range(options.rounds):
            drive_seconds["ours"].append(ours.step(FEW_TOKENS).seconds)
            drive_seconds["fio"].append(fio.seconds_for(*traffic))
            drive_seconds["bare loop"].append(
                drive.own_seconds_for(options.folder, _DRIVE_TEST_BYTES, *traffic)
            )

    speed_up, own, theirs, peer_traffic = min(speed_ups)
    work, count, peak = f"{model}, {FEW_TOKENS} tokens", ours.parameters, ours.steps[-1].peak_bytes
    medians = {name: found.median(name, values) for name, values in drive_seconds.items()}
    found.rows = [
        Row(
            f"{work}: speed over DeepSpeed's",
            f"{own:.2f} s and {sum(traffic) / count:.1f} bytes a parameter; "
            f"DeepSpeed {theirs:.2f} s and {peer_traffic / count:.1f}",
            speed_up,
            at_least=2,
        ),
        Row(
            f"{work}: memory over DeepSpeed's",
            f"{peak / MIB:,.0f} MiB; DeepSpeed {min(peaks) / MIB:,.0f} MiB",
            peak / min(peaks),
            at_most=0.25,
        ),
        Row(
            f"{work}: speed over the bare drive's",
            f"{medians['ours']:.2f} s; fio {medians['fio']:.2f} s, "
            f"our bare loop {medians['bare loop']:.2f} s",
            min(medians["fio"], medians["bare loop"]) / medians["ours"],
            at_least=0.8,
        ),
    ]
    return found


def beside_pytorch(options: Options) -> Findings:
    """Also gathers the curve. The system that has room for everything leaves it early, for RAM."""
    found = Findings()
    medians: dict[tuple[str, int], float] = {}
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as early:
        trainers = {
            "PyTorch": warmed_up(stack, Workload("pytorch", "0.2B", options.folder)),
            "DeepSpeed": warmed_up(stack, Workload("deepspeed-fastest", "0.2B", options.folder)),
            "Overspill": warmed_up(
                stack, Workload("overspill", "0.2B", options.folder, BUDGETS["0.2B"])
            ),
            "in RAM": warmed_up(early, Workload("overspill", "0.2B", options.folder, "6GiB")),
        }
        everyone = list(trainers.values())
        for tokens in CURVE_TOKENS:
            rounds = 2 * options.rounds - 1 if tokens == MANY_TOKENS else min(options.rounds, 3)
            for name, seconds in take_turns(trainers, tokens, rounds).items():
                medians[name, tokens] = found.median(f"{name}/{tokens}", seconds)
            if tokens == MANY_TOKENS:
                stats = trainers.pop("in RAM").steps[-1].stats
                early.close()
        check_losses(*everyone)

    plain, disk, peer, in_ram = (
        medians[name, MANY_TOKENS] for name in ("PyTorch", "Overspill", "DeepSpeed", "in RAM")
    )
    work, moved = f"0.2B, {MANY_TOKENS} tokens", stats["bytes_read"] + stats["bytes_written"]
    found.rows = [
        Row(
            f"{work}: speed over PyTorch's in RAM",
            f"{disk:.2f} s; PyTorch {plain:.2f} s, DeepSpeed {peer:.2f} s",
            plain / disk,
            at_least=0.9,
        ),
        Row(f"{work}, room for everything: the same", f"{in_ram:.2f} s", plain / in_ram, 0.97),
        Row(f"{work}, room for everything: bytes of traffic", "", moved, at_most=0),
    ]
    return found


def cost_of_the_drive(options: Options) -> Findings:
    """What our traffic alone costs plain PyTorch. A virtual disk may run on the machine's cores."""
    found = Findings()
    alone, beside = [], []
    with contextlib.ExitStack() as stack:
        fio = stack.enter_context(drive.Fio(options.folder, _DRIVE_TEST_BYTES))
        with contextlib.ExitStack() as inner:
            ours = warmed_up(inner, Workload("overspill", "0.2B", options.folder, BUDGETS["0.2B"]))
            ours.step(FEW_TOKENS)
        read, written = traffic_of(ours)
        mix = f"--rwmixread={100 * read / (read + written):.0f}"
        plain = warmed_up(stack, Workload("pytorch", "0.2B", options.folder))
        plain.step(MANY_TOKENS)
        for _ in range(options.rounds):
            alone.append(plain.step(MANY_TOKENS).seconds)
            start = time.perf_counter()
            with ThreadPoolExecutor() as pool:
                moving = pool.submit(fio.speed, "rw", mix, total_bytes=read + written)
                plain.step(MANY_TOKENS)
            moving.result()
            beside.append(time.perf_counter() - start)
    quiet, busy = found.median("alone", alone), found.median("beside fio", beside)
    work = f"0.2B, {MANY_TOKENS} tokens: PyTorch's speed while fio moves our bytes"
    found.rows = [Row(work, f"{busy:.2f} s; alone {quiet:.2f} s", quiet / busy)]
    return found
