"""Trains a 30M-parameter MLP in fp32 with AdamW (480 MB of state) in 128 MB.

It fails if peak resident memory is more than that budget above that of the imports.
"""

import argparse
import sys

import measure
import torch
from measure import MIB

import overspill

BUDGET_BYTES = 128_000_000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", help="a folder on the drive to use")
    parser.add_argument("--width", type=int, default=1024)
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
    for _ in range(20):
        model(torch.randn(8, width)).pow(2).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    print(overspill.stats(model))
    peak_mib = (measure.peak_resident_bytes() - imports_bytes) / MIB
    met = measure.report("peak memory above the imports", peak_mib, BUDGET_BYTES / MIB, "MiB")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
