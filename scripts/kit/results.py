"""The folder of results. Its few files only grow, so a run that is killed loses nothing."""

import json
import os
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# A GPU machine may give back only eight files, of 16 MiB each. One is left for the caller.
SUMMARY = "summary.txt"
LOG = "log.txt"
PARTS = "parts.jsonl"
MACHINE = "machine.jsonl"
TESTS = "tests.jsonl"
BENCHMARK = "benchmark.jsonl"
TRACE = "trace.json.gz"
FILE_LIMIT_BYTES = 16 << 20

# How the runner tells the parts the GPU's name.
DEVICE_VARIABLE = "GPU_KIT_DEVICE"


def append_text(file: Path, text: str) -> None:
    """In one write, since parts that run side by side share files."""
    with file.open("ab", buffering=0) as opened:
        opened.write(text.encode(errors="replace"))


def append_record(file: Path, record: Record) -> None:
    """Each names the device, so that a rehearsal cannot pass for a measurement."""
    append_text(file, json.dumps({**record, "device": os.environ.get(DEVICE_VARIABLE)}) + "\n")


class Results:
    """A folder that may hold earlier runs, which are kept."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.resolve()
        append_text(self.folder / LOG, "")
        self._earlier_bytes = {file.name: file.stat().st_size for file in folder.glob("*.jsonl")}

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def records(self, name: str) -> list[Record]:
        """Those of this run. A last line that a kill cut short is left out."""
        if not (self / name).exists():
            return []
        lines = (self / name).read_bytes()[self._earlier_bytes.get(name, 0) :].split(b"\n")
        return [json.loads(line) for line in lines[:-1]]

    def say(self, text: str) -> None:
        print(text, flush=True)
        append_text(self / SUMMARY, text + "\n")
