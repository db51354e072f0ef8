"""The drive's own speed, by fio and by `overspill bench io`."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from results import Findings, Options, Row

GIB = 1 << 30
_ENGINES = ("io_uring", "libaio")
_PATTERNS = ("read", "write", "rw")
_SHAPES = (("512k", 128, 1), ("2m", 32, 1), ("4m", 16, 1), ("2m", 8, 4))  # block, depth and jobs


class Fio:
    """fio on huge pages, with the settings that a short search found best for each pattern."""

    def __init__(self, folder: str, size_bytes: int) -> None:
        self._folder = tempfile.TemporaryDirectory(dir=folder)
        self._file = Path(self._folder.name, "data")
        self._size_bytes = size_bytes
        self._shapes = dict.fromkeys(itertools.product(_PATTERNS, _ENGINES), _SHAPES[0])
        self._engines = dict.fromkeys(_PATTERNS, _ENGINES[0])
        self.speed("write")
        for pattern in _PATTERNS:
            speeds = {}
            for engine, shape in itertools.product(_ENGINES, _SHAPES):
                self._shapes[pattern, engine] = shape
                speeds[engine, shape] = self.speed(pattern, "--runtime=1", engine=engine)
            for engine, shape in sorted(speeds, key=speeds.__getitem__):  # the best come last
                self._shapes[pattern, engine], self._engines[pattern] = shape, engine

    def __enter__(self) -> "Fio":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def speed(
        self, pattern: str, *flags: str, engine: str | None = None, total_bytes: float | None = None
    ) -> float:
        """Bytes a second, read plus written."""
        engine = engine or self._engines[pattern]
        block, depth, jobs = self._shapes[pattern, engine]
        part = self._size_bytes // jobs
        command = ["fio", "--name=job", f"--filename={self._file.name}", "--output-format=json"]
        command += [f"--size={part}", f"--offset_increment={part}", f"--numjobs={jobs}", "--thread"]
        command += ["--group_reporting", "--direct=1", f"--ioengine={engine}", f"--bs={block}"]
        command += [f"--iodepth={depth}", f"--rw={pattern}", *flags]
        if total_bytes is not None:
            command.append(f"--io_size={total_bytes // jobs:.0f}")
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        output = subprocess.check_output(command, cwd=self._file.parent, env=environment)
        job = json.loads(output)["jobs"][0]
        milliseconds = max(job["read"]["runtime"], job["write"]["runtime"])
        return (job["read"]["io_bytes"] + job["write"]["io_bytes"]) / milliseconds * 1000

    def new_file_speed(self, engine: str) -> float:
        self._file.unlink()
        with self._file.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, self._size_bytes)
        return self.speed("write", "--end_fsync=1", engine=engine)

    def seconds_for(self, read_bytes: float, written_bytes: float) -> float:
        """Reads and overwrites, together or one after the other, with no flush."""
        total = read_bytes + written_bytes
        together = total / self.speed("rw", f"--rwmixread={100 * read_bytes / total:.0f}")
        return min(together, read_bytes / self.speed("read") + written_bytes / self.speed("write"))


def bench_io(folder: str, size_bytes: int) -> dict[str, Any]:
    program = Path(sys.executable).with_name("overspill")
    command = [str(program), "bench", "io", "--path", folder, "--size", str(size_bytes), "--json"]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if not result["direct_io"]:
        raise RuntimeError(f"{folder} has no direct I/O. Give --path a folder on a local drive.")
    return result


def own_seconds_for(folder: str, size_bytes: int, read_bytes: float, written_bytes: float) -> float:
    """By a bare loop on our own I/O layer. More is read than written."""
    speeds = bench_io(folder, size_bytes)
    mixed = 2 * written_bytes / speeds["mixed_bytes_per_second"]
    return mixed + (read_bytes - written_bytes) / speeds["read_bytes_per_second"]


def beside_fio(options: Options) -> Findings:
    size_bytes = 4 * GIB
    speeds: dict[str, list[float]] = {}
    with Fio(options.folder, size_bytes) as fio:
        for _ in range(options.rounds):
            ours = bench_io(options.folder, size_bytes)
            for kind in ("write", "read"):
                speeds.setdefault(f"{kind} ours", []).append(ours[f"{kind}_bytes_per_second"])
            for engine in _ENGINES:
                speeds.setdefault(f"write {engine}", []).append(fio.new_file_speed(engine))
                speeds.setdefault(f"read {engine}", []).append(fio.speed("read", engine=engine))

    found = Findings()
    medians = {name: found.median(name, values) for name, values in speeds.items()}
    for kind in ("read", "write"):
        own = medians[f"{kind} ours"]
        best = max(_ENGINES, key=lambda engine: medians[f"{kind} {engine}"])
        peer = medians[f"{kind} {best}"]
        measured = f"{own / 1e9:.2f} GB/s; fio with {best} {peer / 1e9:.2f} GB/s"
        found.rows.append(Row(f"`bench io`, {kind}: speed over fio's", measured, own / peer, 0.95))
    return found


def on_mock_drives(_: Options) -> Findings:
    build = Path(__file__).parents[1] / "build" / "release"
    subprocess.check_call(
        ["cmake", "--build", build, "-t", "mock_drives", "--", "--quiet"], stdout=2
    )
    result = json.loads(subprocess.check_output([build / "mock_drives"]))
    milliseconds, one, three = (
        1000 * result["pass_seconds"],
        result["one_folder"],
        result["three_folders"],
    )
    rows = [
        Row(
            "8 layers, each 20 ms of mock reads and 20 of compute: ms a pass",
            f"{1000 * result['wait_seconds']:.0f} ms of waiting reported",
            milliseconds,
            at_most=190,
        ),
        Row(
            "3 mock drives of 100 MB/s: speed over one's",
            f"{three / 1e6:.0f} MB/s; one {one / 1e6:.0f} MB/s",
            three / one,
            at_least=2.7,
        ),
    ]
    return Findings(rows)
