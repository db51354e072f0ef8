"""What a run found, in few enough lines to survive in the tail of a remote command's output."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kit.results import BENCHMARK, MACHINE, TESTS, Record, Results
from kit.runner import Outcome

_COLUMNS = 200
_LISTED = 10
_RATE = "_bytes_per_second"


def summary(results: Results, outcomes: Mapping[str, Outcome], table: str) -> Iterator[str]:
    tests = results.records(TESTS)
    for part, outcome in outcomes.items():
        records = [record for record in tests if record["part"] == part]
        if records:
            yield from _section(part, _tests(records))
        if outcome.last_lines and not any(it.get("outcome") == "failed" for it in records):
            yield from _section(f"{part} {outcome.problem}. Its last lines", outcome.last_lines)
    # By name, so that only the disk's largest size shows.
    if machine := {record["name"]: record for record in results.records(MACHINE)}:
        yield from _section("machine", (line for it in machine.values() for line in _machine(it)))
    if table:
        yield from ("", f"{BENCHMARK}:", table)


def _section(title: str, lines: Iterable[str]) -> Iterator[str]:
    yield from ("", f"{title}:")
    yield from (f"  {line}"[:_COLUMNS] for line in lines)


def _machine(record: Record) -> Iterator[str]:
    name = record["name"].replace("_", " ")
    if name == "device":
        versions = [f"{it} {version}" for it, version in record["packages"].items() if version]
        yield f"{record['gpus']} x {record['device']}, {record['gpu_bytes'] / 2**30:.0f} GiB"
        yield f"Linux {record['kernel']}, Python {record['python']}, {', '.join(versions)}"
    for finding in record.get("findings", ()):
        if finding["verdict"] != "ok" or finding["topic"] in ("SIMD", "memory", "folder"):
            yield f"doctor, {finding['verdict']}: {finding['text']}"
    rates = [
        f"{key.removesuffix(_RATE).replace('_', ' ')} {value / 1e9:.2f}"
        for key, value in record.items()
        if key.endswith(_RATE)
    ]
    if rates:
        yield f"{name}, GB/s: {', '.join(rates)}"
    if "bf16_tflops" in record:
        yield f"{name}, bf16 TFLOP/s: {record['bf16_tflops']:.3g}"
    if "error" in record:
        yield f"{name} failed: {record['error']}".splitlines()[0]


def _tests(records: Sequence[Record]) -> Iterator[str]:
    # A test may pass and then fail in its teardown, or fail and then end its worker.
    ended: dict[str, Record] = {}
    for record in records:
        if "test" in record and ended.get(record["test"], {}).get("outcome") != "failed":
            ended[record["test"]] = record
    counts = collections.Counter(record["outcome"] for record in ended.values())
    collected = sum(record.get("collected", 0) for record in records)
    counts["did not end"] = collected - sum(
        record["when"] != "collect" for record in ended.values()
    )
    yield ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count > 0)
    failures = [
        f"failed {test.removeprefix('tests/gpu/')}: {record['reason']}".splitlines()[0]
        for test, record in ended.items()
        if record["outcome"] == "failed"
    ]
    yield from failures[:_LISTED]
    if failures[_LISTED:]:
        yield f"and {len(failures) - _LISTED} more: see {TESTS}"
    skips = collections.Counter(it["reason"] for it in ended.values() if it["outcome"] == "skipped")
    yield from (f"{count} skipped: {reason}" for reason, count in skips.most_common(_LISTED))
