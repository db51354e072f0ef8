"""Our `aio_handle` beside DeepSpeed's. Each runs this same script, in a process of its own."""

import contextlib
import functools
import importlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import measure
from measure import MIB
from results import Findings, Options, Row

# block_size, queue_depth, single_submit, overlap_events and intra_op_parallelism
Settings = tuple[int, int, bool, bool, int]
_DEFAULTS: Settings = (MIB, 128, False, False, 1)
# What its ds_nvme_tune sweeps, thinned out. Ours runs with the defaults.
_CANDIDATES: list[Settings] = [
    _DEFAULTS,
    (MIB, 32, False, True, 1),
    (MIB, 32, False, True, 2),
    (MIB, 32, True, True, 4),
    (MIB, 32, False, True, 8),
    (8 * MIB, 32, False, True, 2),
]
# The number of tensors, which have a file each, the size of one, and whether they move together.
_SHAPES = {
    "1 of 512 MiB": (1, 512 * MIB, True),
    "512 of 256 KiB together": (512, MIB // 4, True),
    "256 of 64 KiB one by one": (256, MIB // 16, False),
}
_WORKS = ("write", "overwrite", "read")


class Case(NamedTuple):
    count: int
    size_bytes: int
    together: bool
    locked: bool


class _Peer:
    def __init__(self, system: str, folder: str, log: TextIO) -> None:
        self._system, self._log = system, log
        self.process = subprocess.Popen(
            [sys.executable, __file__, system, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"DS_ACCELERATOR": "cpu"},
        )

    def turn(self, case: Case, settings: Settings, works: tuple[str, ...]) -> dict[str, float]:
        """Bytes a second, for each kind of work."""
        assert self.process.stdout is not None
        print(json.dumps([case, settings, works]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self._system} ended:\n{self._log.read()[-4000:]}")
        return json.loads(line)


@contextlib.contextmanager
def _peer(system: str, parent: str) -> Iterator[_Peer]:
    with tempfile.TemporaryDirectory(dir=parent) as folder, tempfile.TemporaryFile("w+") as log:
        peer = _Peer(system, folder, log)
        try:
            yield peer
        finally:
            peer.process.kill()
            peer.process.communicate()


def beside_deepspeed(options: Options) -> Findings:
    found = Findings()
    with _peer("overspill", options.folder) as ours, _peer("deepspeed", options.folder) as theirs:
        for (shape, sizes), locked in itertools.product(_SHAPES.items(), (True, False)):
            case = Case(*sizes, locked)
            ours.turn(case, _DEFAULTS, _WORKS)
            theirs.turn(case, _DEFAULTS, _WORKS)
            tried = {settings: theirs.turn(case, settings, _WORKS) for settings in _CANDIDATES}
            for work in _WORKS:
                best = max(tried, key=lambda settings: tried[settings][work])
                turns = [(ours, _DEFAULTS), (theirs, best)]
                speeds: dict[_Peer, list[float]] = {ours: [], theirs: []}
                for _ in range(options.rounds):
                    turns.reverse()
                    for peer, settings in turns:
                        speeds[peer].append(peer.turn(case, settings, (work,))[work])
                name = f"{work}, {shape}, {'locked' if locked else 'ordinary'}"
                own = found.median(f"{name}: Overspill", speeds[ours])
                other = found.median(f"{name}: DeepSpeed", speeds[theirs])
                measured = f"{own / 1e9:.2f} GB/s; DeepSpeed {other / 1e9:.2f} GB/s with {best}"
                title = f"`aio_handle`, {name}: speed over DeepSpeed's"
                found.rows.append(Row(title, measured, own / other, at_least=1))
    return found


class _Script:
    """What a user of either library would write."""

    def __init__(self, module: Any, folder: Path, case: Case) -> None:
        import torch

        self.case = case
        self._handle = functools.cache(module.aio_handle)
        self._allocator = module.aio_handle()
        self._values = torch.empty(case.count, case.size_bytes // 8, dtype=torch.int64).random_()
        self._tensors = [
            self._allocator.new_cpu_locked_tensor(len(row), row).copy_(row)
            if case.locked
            else row.clone()
            for row in self._values
        ]
        self._files = [str(folder / str(number)) for number in range(case.count)]

    def close(self) -> None:
        for tensor in self._tensors:
            self._allocator.free_cpu_locked_tensor(tensor)
        for file in self._files:
            os.unlink(file)

    def speed(self, settings: Settings, work: str) -> float:
        handle = self._handle(*settings)
        reads = work == "read"
        for tensor, file in zip(self._tensors, self._files, strict=True):
            if reads:
                tensor.zero_()
            elif work == "write":
                Path(file).unlink(missing_ok=True)
        os.sync()
        counter = measure.read_bytes if reads else measure.written_bytes
        together = self.case.together
        move = getattr(handle, f"{'async' if together else 'sync'}_p{'read' if reads else 'write'}")
        before, start = counter(), time.perf_counter()
        finished = sum(map(move, self._tensors, self._files))
        finished += handle.wait() if together else 0
        seconds, moved_bytes = time.perf_counter() - start, counter() - before

        if finished != self.case.count or moved_bytes < self._values.nbytes:
            raise RuntimeError(f"{finished} operations moved {moved_bytes} bytes on the drive.")
        if reads and not all(a.equal(b) for a, b in zip(self._tensors, self._values, strict=True)):
            raise RuntimeError("What was read differs from what was written.")
        return self._values.nbytes / seconds


def _serve(system: str, folder: Path, answers: TextIO) -> None:
    module = importlib.import_module(f"{system}.ops.op_builder").AsyncIOBuilder().load()
    script = None
    for case, settings, works in map(json.loads, sys.stdin):
        if script is None or script.case != Case(*case):
            if script is not None:
                script.close()
            script = _Script(module, folder, Case(*case))
        speeds = {work: script.speed(settings, work) for work in works}
        print(json.dumps(speeds), file=answers, flush=True)


if __name__ == "__main__":
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    _serve(sys.argv[1], Path(sys.argv[2]), pipe)
