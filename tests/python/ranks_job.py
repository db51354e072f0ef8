"""A user's script: it trains on whatever ranks it is started on, saves every second step, and
resumes. Rank 0 appends each step's loss and gradient norm to a file."""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
from ranks_support import mlp_loss
from support import mlp, run_engine

import overspill


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("scratch")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--die-at", type=int)
    options = parser.parse_args()

    config = {
        "overspill": {"memory": "16MiB", "paths": [options.scratch]},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.01}},
    }
    engine, *_ = overspill.initialize(model=mlp(), config=config)
    resumed, _ = engine.load_checkpoint(options.folder / "run")
    for step in range(engine.global_steps, options.steps):
        if step == options.die_at and engine.global_rank == 1 and not resumed:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        elif step == options.die_at and not resumed:
            torch.distributed.barrier()
        figures = run_engine(engine, mlp_loss, steps=1, start=step)[0]
        torch.distributed.all_reduce(figures)
        if engine.global_rank == 0:
            with (options.folder / "history").open("a") as file:
                print(json.dumps([step, (figures / engine.world_size).tolist()]), file=file)
        if engine.global_steps % 2 == 0:
            engine.save_checkpoint(options.folder / "run")


if __name__ == "__main__":
    main()
