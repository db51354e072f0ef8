"""Measures Overspill beside DeepSpeed, fio and plain PyTorch, prints the table, and draws the plot.

Exit status: 0 if every target is met, 1 if one is missed or a part fails.
"""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import accumulation
import aio_handle
import bases
import compact
import drive
import fake_gpu
import gpu
import kernel
import on_cpu  # noqa: F401
import planning
import plot
import saving
import scale
import soak
import training
from results import Findings, Options

import dlio
import ranks


def _on_a_gpu(options: Options) -> Findings:
    """It prints a table of its own, and forks, which needs a process that has never trained."""
    command = [sys.executable, gpu.__file__, "--path", options.folder]
    status = subprocess.call([*command, "--results", options.output / "gpu.jsonl"])
    if status not in (0, gpu.NO_GPU):
        raise RuntimeError(f"benchmarks/gpu.py ended with status {status}.")
    return Findings()


PARTS: dict[str, Callable[[Options], Findings]] = {
    "deepspeed-0.2B": functools.partial(training.beside_deepspeed, model="0.2B"),
    "deepspeed-1B": functools.partial(training.beside_deepspeed, model="1B"),
    "pytorch": training.beside_pytorch,
    "drive-cost": training.cost_of_the_drive,
    "ranks": ranks.shares,
    "deepspeed-ranks": ranks.beside_deepspeed,
    "gpu": _on_a_gpu,
    "gpu-host": fake_gpu.host_cost,
    "gpu-simulated": fake_gpu.simulated,
    "io": drive.beside_fio,
    "mock-drives": drive.on_mock_drives,
    "3B": scale.three_billion,
    "activations": scale.activations,
    "accumulation-bytes": accumulation.traffic_and_memory,
    "accumulation": accumulation.beside_peers,
    "8bit-bytes": compact.traffic,
    "8bit-deepspeed": compact.beside_deepspeed,
    "7B": compact.seven_billion,
    "bases-bytes": bases.traffic,
    "soup": bases.beside_soup,
    "large-tensor": bases.large_tensor,
    "full-width": bases.full_width,
    "plan": planning.beside_real_runs,
    "tune": planning.tuned_beside_defaults,
    "soak": soak.stays_flat,
    "checkpoint-fio": dlio.beside_fio,
    "checkpoint-dlio": dlio.beside_dlio,
    # These come last, as they run in this process and take RAM.
    "aio-handle": aio_handle.beside_deepspeed,
    "saving": saving.beside_peers,
    "kernel": kernel.beside_other_kernels,
    "8bit-kernel": kernel.beside_other_8bit_kernels,
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--path", help="a folder on the drive, with 60 GB free (default: the output folder)")
    add("--rounds", type=int, default=5, help="the turns that each system takes (default: 5)")
    add(
        "--output",
        type=Path,
        default=Path(__file__).parents[1] / "build" / "benchmarks",
        help="for each part's samples, and the plots (default: build/benchmarks)",
    )
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.path is not None and not os.path.isdir(arguments.path):
        parser.error(f"--path {arguments.path!r} is not a folder")
    return arguments


def main() -> int:
    arguments = _parse()
    arguments.output.mkdir(parents=True, exist_ok=True)
    folder = os.path.abspath(arguments.path or arguments.output)
    options = Options(folder, arguments.rounds, arguments.output)
    all_met = True
    print("| work | measured | result | target |\n|---|---|---|---|", flush=True)
    for name in (part for part in PARTS if part in (arguments.parts or PARTS)):
        try:
            found = PARTS[name](options)
        except Exception:  # the other parts are still worth their time
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
            all_met = False
            continue
        print(*found.rows, sep="\n", flush=True)
        all_met &= all(row.met for row in found.rows)
        (arguments.output / f"{name}.json").write_text(json.dumps(dataclasses.asdict(found)))
        if name == "pytorch":
            plot.draw(found.samples, arguments.output / "speed.svg")
        elif name == "accumulation":
            plot.draw_accumulation(found.samples, arguments.output / "accumulation.svg")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
