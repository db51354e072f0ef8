"""The results file: a line of JSON for each run, with its figures."""

import itertools
import json
import statistics
import sys
from pathlib import Path
from typing import Any

Record = dict[str, Any]

FAILURES = ("failed", "out of memory", "timed out")
_COUNTERS = (
    *("bytes_read", "bytes_written", "uploaded_bytes", "downloaded_bytes"),
    *("io_wait_seconds", "update_wait_seconds"),
    *(f"gpu_wait_for_{cause}_seconds" for cause in ("copies", "disk", "updates")),
)
_LEAST_DISK_BYTES_A_PARAMETER = 2  # each way; in the disk cases no engine can do with under 3.9


def figures(found: Record, tokens: int) -> Record:
    """Medians of the timed steps. A figure that was not measured is None."""
    timed = [step for step in found.get("steps", []) if step["purpose"] == "timed"]
    if not timed:
        return {}

    def median(name: str) -> float | None:
        return statistics.median(step[name] for step in timed) if name in timed[0] else None

    seconds = statistics.median(step["seconds"] for step in timed)
    steps = found["steps"]
    # Overspill's counters run from the start, and the warm-up comes before any timed step.
    counted = [(a["stats"], b["stats"]) for a, b in itertools.pairwise(steps) if b in timed]
    gpu_seconds = found.get("gpu_seconds")
    return {
        "seconds": seconds,
        "phases": {
            name: statistics.median(step["phases"][name] for step in timed)
            for name in timed[0]["phases"]
        },
        "tokens_per_second": tokens / seconds,
        "gpu_working_share": gpu_seconds["working"] / seconds if gpu_seconds else None,
        "read_bytes": median("read_bytes"),
        "written_bytes": median("written_bytes"),
        "stats": {
            name: statistics.median(after[name] - before[name] for before, after in counted)
            for name in _COUNTERS
            if name in timed[0]["stats"]
        },
    }


def check_disk_traffic(record: Record, parameters: int) -> None:
    """Fails a run whose state should be on disk, if a RAM disk or the page cache has served it."""
    if record["read_bytes"] is None:
        record["notes"].append("this kernel does not count disk traffic, so that is not checked")
        return
    # An update may start in its own step or in the next, so only the sum over the steps is sure.
    # The first update has no moments to read, and the last may still be owed.
    steps = record["steps"][1:]
    totals = (sum(step[name] for step in steps) for name in ("read_bytes", "written_bytes"))
    moved = min(totals) / (len(steps) - 1) / parameters
    if moved < _LEAST_DISK_BYTES_A_PARAMETER:
        record["status"] = "failed"
        record["reason"] = (
            f"only {moved:.1f} bytes a parameter went to a drive and back in a step. "
            "Give --path a folder on one, with direct I/O"
        )


def append(file: Path, record: Record) -> None:
    with file.open("a+b") as lines:
        if lines.tell() > 0:
            lines.seek(-1, 2)
            if lines.read(1) != b"\n":  # a kill has cut the last line short
                lines.write(b"\n")
        lines.write(json.dumps(record).encode() + b"\n")


def read(file: Path) -> list[Record]:
    records = []
    for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and {"case", "system", "status", "settings"} <= set(record):
            records.append(record)
        else:
            print(f"Line {number} of {file} is no record, and is left out.", file=sys.stderr)
    return records


def by_case(records: list[Record]) -> list[dict[str, Record]]:
    """The latest record of each system, for each case. Other sizes and GPUs are other cases."""
    cases: dict[str, dict[str, Record]] = {}
    for record in records:
        key = json.dumps([record["settings"], record["machine"]["gpu"]], sort_keys=True)
        systems = cases.setdefault(key, {})
        earlier = systems.get(record["system"])
        has_run = earlier is not None and earlier["status"] in ("measured", *FAILURES)
        if not has_run or record["status"] in ("measured", *FAILURES):
            systems[record["system"]] = record
    return list(cases.values())
