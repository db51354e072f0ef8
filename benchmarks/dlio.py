"""`overspill bench checkpoint` beside fio on the same files, and beside DLIO on the same workload.

DLIO is `dlio_benchmark` on the PATH, or the program that the variable DLIO_BENCHMARK names.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import GIB, MIB
from results import Findings, Options, Row

_RANKS = 4
# A Llama of 0.15B parameters: 2 GiB a checkpoint, in a file of weights and one of state a rank.
_WORKLOAD = {
    "model": {
        "name": "small_llama",
        "type": "transformer",
        "num_layers": 6,
        "parallelism": {"zero_stage": 3},
        "transformer": {"hidden_size": 1024, "ffn_hidden_size": 4096},
    },
    "framework": "pytorch",
    "workflow": {"generate_data": False, "train": False, "checkpoint": True},
    "checkpoint": {
        "time_between_checkpoints": 0,
        "num_checkpoints_write": 1,
        "num_checkpoints_read": 1,
        "fsync": True,
    },
}
_ENGINES = ("io_uring", "libaio")
_SHAPES = (("512k", 32), ("2m", 8), ("4m", 4), ("4m", 16))  # block, and depth for each rank
_LARGEST_BLOCK_BYTES = 4 * MIB

# In a small process of its own, because a child's peak starts from its parent's size.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""

_Figures = dict[str, float]
_Settings = tuple[str, tuple[str, int]]


def _run(command: list[str], folder: Path) -> tuple[str, int]:
    """The output, and the peak resident bytes of the largest process."""
    result = subprocess.run(
        [sys.executable, "-S", "-c", _PEAK, *command], cwd=folder, capture_output=True, text=True
    )
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
    output, _, peak = result.stdout.rstrip().rpartition("\n")
    return output, int(peak)


def _speed(metric: dict[str, float], kind: str) -> float:
    return metric[f"{kind}_checkpoint_io_mean_GB_per_second"] * GIB


def _write_workload(folder: Path) -> None:
    (folder / "workload").mkdir()
    (folder / "workload" / "small_llama.yaml").write_text(json.dumps(_WORKLOAD))


def _report(folder: Path, *flags: str) -> tuple[dict[str, Any], int]:
    program = Path(sys.executable).with_name("overspill")
    command = [str(program), "bench", "checkpoint", "workload/small_llama.yaml", "--json"]
    output, peak_bytes = _run([*command, "--ranks", str(_RANKS), *flags], folder)
    return json.loads(output), peak_bytes


def _ours(folder: Path) -> _Figures:
    report, peak_bytes = _report(folder)
    if report["reads_may_be_cached"]:
        raise RuntimeError(f"{folder} has no direct I/O. Give --path a folder on a local drive.")
    return {kind: _speed(report["metric"], kind) for kind in ("save", "load")} | {
        "peak": peak_bytes
    }


def _fio(folder: Path, sizes: list[list[int]], write: _Settings, read: _Settings) -> _Figures:
    """A job for each rank. The files are allocated before its clock starts, and each is synced."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        jobs = []
        for rank, rank_sizes in enumerate(sizes):
            names = [f"{rank}-{i}" for i in range(len(rank_sizes))]
            for name, size_bytes in zip(names, rank_sizes, strict=True):
                with Path(scratch, name).open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, size_bytes)
            jobs += [f"--name=rank{rank}", f"--filename={':'.join(names)}"]

        def speed(direction: str, settings: _Settings, *flags: str) -> float:
            engine, (block, depth) = settings
            command = ["fio", "--output-format=json", "--thread", "--group_reporting", "--direct=1"]
            command += [f"--rw={direction}", f"--ioengine={engine}", f"--bs={block}"]
            command += [f"--iodepth={depth}", "--file_service_type=sequential", *flags, *jobs]
            environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
            (job,) = json.loads(subprocess.check_output(command, cwd=scratch, env=environment))[
                "jobs"
            ]
            moved_bytes = job[direction]["io_bytes"]
            if moved_bytes != sum(map(sum, sizes)):
                raise RuntimeError(f"fio moved {moved_bytes} bytes of files of {sizes}")
            return moved_bytes / (job[direction]["runtime"] / 1000)

        return {
            "save": speed("write", write, "--fsync_on_close=1", "--end_fsync=1"),
            "load": speed("read", read),
        }


def _file_sizes(folder: Path) -> list[list[int]]:
    """For each rank. fio moves only whole blocks, so each file loses its last few MiB."""
    return [
        [
            run["size_bytes"] // _LARGEST_BLOCK_BYTES * _LARGEST_BLOCK_BYTES
            for run in group["first_rank_files"]
            for _ in range(run["count"])
        ]
        for group in _report(folder, "--dry-run")[0]["groups"]
        for _ in range(group["first_rank"], group["last_rank"] + 1)
    ]


def _dlio(folder: Path, program: str) -> _Figures:
    """Its save, as reported and with the sync that it omits, and its load from the drive."""
    command = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-np", str(_RANKS), program]
    command += [f"--config-dir={folder}", "workload=small_llama", "++workload.output.folder=out"]

    def metric_without(kind: str) -> tuple[dict[str, float], int]:
        _, peak_bytes = _run([*command, f"++workload.checkpoint.num_checkpoints_{kind}=0"], folder)
        return json.loads((folder / "out" / "summary.json").read_text())["metric"], peak_bytes

    saved, saving_peak = metric_without("read")
    start = time.perf_counter()
    for path in (folder / "checkpoints").rglob("*.pt"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds = saved["save_checkpoint_duration_mean_seconds"] + time.perf_counter() - start
    loaded, loading_peak = metric_without("write")
    shutil.rmtree(folder / "checkpoints")
    return {
        "unsynced save": _speed(saved, "save"),
        "save": saved["checkpoint_size_GB"] * GIB / seconds,
        "load": _speed(loaded, "load"),
        "peak": max(saving_peak, loading_peak),
    }


def _take_turns(
    found: Findings, systems: dict[str, Callable[[], _Figures]], rounds: int
) -> _Figures:
    """The medians, as "SYSTEM FIGURE". Who goes first alternates."""
    samples = defaultdict(list)
    for turn in range(rounds):
        for name in list(systems)[:: -1 if turn % 2 else 1]:
            os.sync()
            for figure, value in systems[name]().items():
                samples[f"{name} {figure}"].append(value)
    return {name: found.median(name, values) for name, values in samples.items()}


def beside_fio(options: Options) -> Findings:
    found = Findings()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        _write_workload(folder)
        sizes = _file_sizes(folder)
        tried = {
            each: _fio(folder, sizes, each, each) for each in itertools.product(_ENGINES, _SHAPES)
        }
        best = {kind: max(tried, key=lambda each: tried[each][kind]) for kind in ("save", "load")}
        systems = {
            "ours": lambda: _ours(folder),
            "fio": lambda: _fio(folder, sizes, best["save"], best["load"]),
        }
        medians = _take_turns(found, systems, options.rounds)
    for kind, (engine, (block, depth)) in best.items():
        own, peer = medians[f"ours {kind}"], medians[f"fio {kind}"]
        measured = f"{own / 1e9:.2f} GB/s; fio {peer / 1e9:.2f} GB/s ({engine}, {block} x {depth})"
        work = f"`bench checkpoint`, {kind}: speed over fio's"
        found.rows.append(Row(work, measured, own / peer, at_least=0.9))
    return found


def beside_dlio(options: Options) -> Findings:
    found = Findings()
    program = shutil.which(os.environ.get("DLIO_BENCHMARK", "dlio_benchmark"))
    if program is None:
        if "DLIO_BENCHMARK" in os.environ:
            raise RuntimeError(f"DLIO_BENCHMARK is no program: {os.environ['DLIO_BENCHMARK']!r}")
        print(
            "DLIO is not compared: put dlio_benchmark on the PATH, or set DLIO_BENCHMARK to it.",
            file=sys.stderr,
        )
        return found
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = Path(scratch)
        _write_workload(folder)
        systems = {
            "ours": lambda: _ours(folder),
            "DLIO": lambda: _dlio(folder, os.path.abspath(program)),
        }
        medians = _take_turns(found, systems, options.rounds)
    for kind, theirs, work in (
        ("save", "save", "save: speed over DLIO's and a sync"),
        ("save", "unsynced save", "save: speed over DLIO's into the page cache"),
        ("load", "load", "load: speed over DLIO's from the drive"),
    ):
        own, peer = medians[f"ours {kind}"], medians[f"DLIO {theirs}"]
        measured = f"{own / 1e9:.2f} GB/s; DLIO {peer / 1e9:.2f} GB/s"
        found.rows.append(Row(f"`bench checkpoint`, {work}", measured, own / peer))
    own, peer = medians["ours peak"], medians["DLIO peak"]
    measured = f"{own / MIB:.0f} MiB; DLIO {peer / MIB:.0f} MiB"
    found.rows.append(
        Row("`bench checkpoint`: a rank's peak memory over DLIO's", measured, own / peer)
    )
    return found
