"""The machine's own rates, against which the benchmark's figures are read."""

import argparse
import contextlib
import json
import mmap
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kit.results import Record, append_record

MIB = 1 << 20
_REGION_BYTES = 64 * MIB  # what Overspill pins in one call
_DISK_SECONDS = 12  # no size is begun that would take longer


@dataclass(frozen=True)
class Settings:
    folder: Path
    tiny: bool

    @property
    def buffer_bytes(self) -> int:
        return 4 * MIB if self.tiny else 1024 * MIB


def _seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def _rate(amount: int, work: Callable[[], object], rounds: int = 3) -> float:
    """A second, by the median of the rounds after one to warm up."""
    work()
    return amount / statistics.median(_seconds(work) for _ in range(rounds))


def _untouched(size_bytes: int) -> torch.Tensor:
    """Anonymous memory that asks for huge pages, as Overspill's arena does."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # doctor reports on huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


@contextlib.contextmanager
def _pinned(host: torch.Tensor) -> Iterator[float]:
    """Gives the seconds that pinning took."""
    runtime: Any = torch.cuda.cudart()
    torch.cuda.synchronize()  # makes the context, which is no part of that time
    with contextlib.ExitStack() as stack:
        started = time.perf_counter()
        for region in host.split(_REGION_BYTES):
            if status := int(runtime.cudaHostRegister(region.data_ptr(), region.numel(), 0)):
                raise RuntimeError(f"cudaHostRegister failed with error {status}.")
            stack.callback(runtime.cudaHostUnregister, region.data_ptr())
        yield time.perf_counter() - started


def ram(settings: Settings) -> Record:
    size = settings.buffer_bytes
    source, target = (_untouched(size).view(torch.float32) for _ in range(2))
    # A virtual machine may get each page from its host only now.
    first_touch = size / _seconds(lambda: source.fill_(1))
    return {
        "threads": torch.get_num_threads(),
        "first_touch_bytes_per_second": first_touch,
        "read_and_write_bytes_per_second": _rate(2 * size, lambda: target.copy_(source)),
    }


def gpu(settings: Settings) -> Record:
    side = 64 if settings.tiny else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    return {"bf16_tflops": _rate(2 * side**3, lambda: matrix @ matrix, rounds=9) / 1e12}


def _copy(target: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    """In regions, since one copy cannot span two that were pinned apart."""
    with torch.cuda.stream(stream):
        for to, of in zip(target.split(_REGION_BYTES), source.split(_REGION_BYTES), strict=True):
            to.copy_(of, non_blocking=True)


def _link_rates(first: torch.Tensor, second: torch.Tensor) -> Record:
    size, up, down = first.numel(), torch.cuda.Stream(), torch.cuda.Stream()
    target, source = (torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(2))
    torch.cuda.synchronize()

    def both() -> None:
        _copy(target, first, up)
        _copy(second, source, down)

    return {
        "up_bytes_per_second": _rate(size, lambda: _copy(target, first, up)),
        "down_bytes_per_second": _rate(size, lambda: _copy(second, source, down)),
        "both_bytes_per_second": _rate(2 * size, both),
    }


def pageable_link(settings: Settings) -> Record:
    return _link_rates(*(_untouched(settings.buffer_bytes // 4).fill_(1) for _ in range(2)))


def pinned_link(settings: Settings) -> Record:
    first, second = (_untouched(settings.buffer_bytes // 2).fill_(1) for _ in range(2))
    with _pinned(first), _pinned(second):
        return _link_rates(first, second)


def pinning(settings: Settings) -> Record:
    size = settings.buffer_bytes
    host = _untouched(size)
    with _pinned(host) as untouched_seconds:
        host.fill_(1)
    with _pinned(host) as touched_seconds:
        return {
            "untouched_bytes_per_second": size / untouched_seconds,
            "touched_bytes_per_second": size / touched_seconds,
        }


def _overspill(settings: Settings, *arguments: str) -> Record:
    command = ["overspill", *arguments, "--path", str(settings.folder), "--json"]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    report: Record = json.loads(finished.stdout)
    if finished.returncode:
        report.setdefault("error", f"It exited with status {finished.returncode}.")
    return report


def doctor(settings: Settings) -> Record:
    return _overspill(settings, "doctor", "--no-timing")


def disk(settings: Settings) -> Iterator[Record]:
    """At growing sizes: the disk may be slow, and a cache below it flatters a small test."""
    largest_bytes = min(8 * settings.buffer_bytes, shutil.disk_usage(settings.folder).free // 4)
    size_bytes = 2 * settings.buffer_bytes if settings.tiny else 128 * MIB
    while True:
        started = time.monotonic()
        yield _overspill(settings, "bench", "io", "--size", f"{size_bytes // MIB}MiB")
        size_bytes *= 4
        if size_bytes > largest_bytes or 4 * (time.monotonic() - started) > _DISK_SECONDS:
            return


def _records(
    measure: Callable[[Settings], Record | Iterator[Record]], settings: Settings
) -> Iterator[Record]:
    try:
        found = measure(settings)
        yield from [found] if isinstance(found, dict) else found
    except Exception as error:
        traceback.print_exc()
        yield {"error": f"{type(error).__name__}: {error}"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    settings, failed = Settings(arguments.folder, arguments.tiny), False
    # A pinning that fails spoils the next CUDA call, so those that pin come after the others.
    for measure in (doctor, ram, gpu, pageable_link, pinned_link, pinning, disk):
        for record in _records(measure, settings):
            failed |= "error" in record
            append_record(arguments.file, {"name": measure.__name__, **record})
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
