"""A system in a process of its own. It takes one step when asked, so that several take turns."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any, TextIO

import measure
from workloads import LONGEST_SEQUENCE, Workload


@dataclasses.dataclass
class Step:
    seconds: float
    loss: float
    read_bytes: int
    written_bytes: int
    peak_bytes: int  # above the imports
    stats: dict[str, Any]


class Trainer:
    def __init__(self, workload: Workload) -> None:
        self._folder = tempfile.TemporaryDirectory(dir=workload.folder)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.workload = dataclasses.replace(workload, folder=self._folder.name)
        self.steps: list[Step] = []
        # DeepSpeed gains, as we do, if OpenMP's threads do not spin while it waits for the drive.
        tuning = {"DS_ACCELERATOR": "cpu", "GOMP_SPINCOUNT": "100"}
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(dataclasses.asdict(self.workload))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | (tuning if workload.system.startswith("deepspeed") else {}),
        )
        self.parameters: int = self._answer()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()
        self._folder.cleanup()

    def step(self, tokens: int) -> Step:
        print(tokens, file=self._process.stdin, flush=True)
        self.steps.append(Step(**self._answer()))
        return self.steps[-1]

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(
            f"{self.workload.system} ended with status {self._process.wait()}:\n"
            + self._log.read()[-4000:]
        )


def _serve(workload: Workload, answers: TextIO) -> None:
    import systems
    import torch

    systems.import_for(workload.system)
    imports_bytes = measure.resident_bytes()
    system = systems.BUILDERS[workload.system](workload)
    if workload.system.startswith("deepspeed"):  # under its zero.Init it would not have held that
        measure.forget_peak()
    print(system.parameters, file=answers, flush=True)

    for tokens in map(int, sys.stdin):
        length = min(tokens, LONGEST_SEQUENCE)
        shape = (workload.micro_steps, tokens // length, length)
        # The same batches at each step, so that the loss falls and a wrong update would show.
        generator = torch.Generator().manual_seed(tokens)
        batches = torch.randint(workload.sizes["vocab_size"], shape, generator=generator)
        read, written = measure.read_bytes(), measure.written_bytes()
        start = time.perf_counter()
        for batch in batches:
            loss = system.forward(input_ids=batch, labels=batch).loss
            system.backward(loss)
            system.step()
        # What Overspill leaves running is its own time, and not that of the next system.
        while (stats := system.stats()).get("pending_tasks"):
            time.sleep(0.001)
        step = Step(
            time.perf_counter() - start,
            loss.item(),
            measure.read_bytes() - read,
            measure.written_bytes() - written,
            measure.peak_resident_bytes() - imports_bytes,
            stats,
        )
        print(json.dumps(dataclasses.asdict(step)), file=answers, flush=True)


if __name__ == "__main__":
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    _serve(Workload(**json.loads(sys.argv[1])), pipe)
