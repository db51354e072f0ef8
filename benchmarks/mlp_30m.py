"""Trains a 30M-parameter MLP in fp32 with AdamW (480 MB of state) in 128 MB.

It fails if peak resident memory is more than that budget above that of the imports. It also saves
at step 3 and resumes in a new process, which must not peak higher than training.
"""

import argparse
import subprocess
import sys
import tempfile

import measure
import on_cpu  # noqa: F401
import torch
from measure import MIB

import overspill

BUDGET_BYTES = 128_000_000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", help="a folder on the drive to use")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--resume", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    width, paths = arguments.width, [arguments.path] if arguments.path else None
    imports_bytes = measure.resident_bytes()

    with overspill.zero.Init(
        config_dict_or_path={"overspill": {"memory": BUDGET_BYTES, "paths": paths}}
    ):
        model = torch.nn.Sequential()
        for _ in range(round(30e6 / width**2)):
            model.extend([torch.nn.Linear(width, width), torch.nn.GELU()])
    optimizer = overspill.AdamW(model.parameters())

    def peak_mib() -> float:
        return (measure.peak_resident_bytes() - imports_bytes) / MIB

    def train(steps: int) -> None:
        for _ in range(steps):
            model(torch.randn(8, width)).pow(2).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    if arguments.resume:
        overspill.load_checkpoint(arguments.resume, model, optimizer)
        print(peak_mib())
        train(17)
        print(peak_mib())
        return 0
    train(3)
    with tempfile.TemporaryDirectory(
        dir=arguments.path or overspill.config.default_path()
    ) as saved:
        pending = overspill.save_checkpoint(saved, model, optimizer, wait=False)
        train(17)
        pending.result()
        command = [sys.executable, *sys.argv, "--resume", saved]
        loading, resumed = map(float, subprocess.check_output(command).split())

    print(overspill.stats(model))
    met = [
        measure.report("peak memory above the imports", peak_mib(), BUDGET_BYTES / MIB, "MiB"),
        measure.report("of loading the checkpoint", loading, peak_mib(), "MiB"),
        measure.report("of the resumed training", resumed, BUDGET_BYTES / MIB, "MiB"),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
