"""The drive's own speed, by fio and by `overspill bench io`."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import GIB, MIB
from results import Findings, Options, Row

_ENGINES = ("io_uring", "libaio")
_PATTERNS = ("read", "write", "rw")
_SHAPES = (("512k", 128, 1), ("2m", 32, 1), ("4m", 16, 1), ("2m", 8, 4))  # block, depth and jobs


def _job(
    file: Path, size_bytes: int, engine: str, shape: tuple[str, int, int], *flags: str
) -> list[str]:
    block, depth, jobs = shape
    part = size_bytes // jobs // MIB * MIB
    command = ["--name=job", "--new_group", f"--filename={file.name}", f"--size={part}"]
    command += [f"--offset_increment={part}", f"--numjobs={jobs}", "--thread", "--group_reporting"]
    command += ["--direct=1", f"--ioengine={engine}", f"--bs={block}", f"--iodepth={depth}"]
    return [*command, *flags]


def _run(folder: Path, jobs: list[str]) -> list[dict[str, Any]]:
    environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    command = ["fio", "--output-format=json", *jobs]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))["jobs"]


def _seconds(job: dict[str, Any]) -> float:
    return max(job["read"]["runtime"], job["write"]["runtime"]) / 1000


def _allocate_anew(path: Path, size_bytes: int) -> None:
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes)


class Copier:
    """fio reads one file while it writes and flushes a new one, as a short search found best."""

    def __init__(self, folder: str, size_bytes: int) -> None:
        self._source, self._target = Path(folder, "source"), Path(folder, "target")
        self._size_bytes = size_bytes
        _allocate_anew(self._source, size_bytes)
        _run(Path(folder), _job(self._source, size_bytes, _ENGINES[0], _SHAPES[0], "--rw=write"))
        self._best = min(itertools.product(_ENGINES, _SHAPES), key=self.seconds)

    def __enter__(self) -> "Copier":
        return self

    def __exit__(self, *_: object) -> None:
        self._source.unlink()

    def seconds(self, settings: tuple[str, tuple[str, int, int]] | None = None) -> float:
        engine, shape = settings or self._best
        size_bytes = self._size_bytes
        _allocate_anew(self._target, size_bytes)
        reading = _job(self._source, size_bytes, engine, shape, "--rw=read")
        writing = _job(self._target, size_bytes, engine, shape, "--rw=write", "--end_fsync=1")
        jobs = _run(self._source.parent, reading + writing)
        self._target.unlink()
        os.sync()
        return max(
            _seconds(job) * size_bytes / (job["read"]["io_bytes"] + job["write"]["io_bytes"])
            for job in jobs
        )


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
        shape = self._shapes[pattern, engine]
        flags = (f"--rw={pattern}", *flags)
        if total_bytes is not None:
            flags += (f"--io_size={total_bytes // shape[2]:.0f}",)
        (job,) = _run(self._file.parent, _job(self._file, self._size_bytes, engine, shape, *flags))
        return (job["read"]["io_bytes"] + job["write"]["io_bytes"]) / _seconds(job)

    def new_file_speed(self, engine: str) -> float:
        _allocate_anew(self._file, self._size_bytes)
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
