"""Installs Overspill into a scratch folder, tests it on this machine's GPU, and measures it."""

import argparse
import datetime
import os
import subprocess
import sys
import time
from pathlib import Path

from kit.parts import USES, Commands, is_carried, packages_for, stages_for
from kit.results import BENCHMARK, DEVICE_VARIABLE, PARTS, Results, append_record
from kit.runner import Runner
from kit.summary import summary
from kit.workspace import KIT, Workspace, is_usable, roomiest_folder

_SECONDS = 530
_KEPT_BACK = 0.05  # of the time, to end the last part, report and tidy up
_TABLE_SECONDS = 8
_CONTENTS = ("origin.txt", "wheel", "python", "benchmarks", "tests", "pyproject.toml", "README.md")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog="It exits with 0 if every part passed, 1 if one did not, and 2 for bad usage.",
    )
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS", help="a folder; its earlier results are kept")
    add(
        "parts",
        nargs="*",
        default=[],
        metavar="PART",
        help=f"any of {', '.join(USES)} (default: all)",
    )
    add(
        "--case",
        action="append",
        default=[],
        help="a case, a system or CASE/SYSTEM; may be repeated",
    )
    add("--scratch", type=Path, metavar="DIR", help="a folder on the disk to measure and work on")
    add("--seconds", type=int, default=_SECONDS, help=f"the time in all (default: {_SECONDS})")
    add("--tiny", action="store_true", help="rehearse, at sizes whose figures mean nothing")
    return parser


def _arguments() -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    arguments.parts = list(dict.fromkeys(arguments.parts or USES))
    if str(arguments.results) in USES:
        parser.error(f"The folder for results comes first, and {arguments.results} is a part.")
    for part in arguments.parts:
        if part not in USES:
            parser.error(f'"{part}" is not a part. The parts are {", ".join(USES)}.')
    if arguments.case and not {"benchmark", "trace"} & set(arguments.parts):
        parser.error("--case needs the part benchmark or trace.")
    if arguments.seconds < 10:
        parser.error("--seconds must be at least 10.")
    if arguments.scratch and not is_usable(arguments.scratch):
        parser.error(f"--scratch {arguments.scratch} is not a folder to write and run programs in.")
    if missing := [name for name in _CONTENTS if not (KIT / name).exists()]:
        parser.error(f"{KIT} lacks {', '.join(missing)}. `scripts/gpu-kit DIR` writes a whole kit.")
    try:
        arguments.packages = packages_for(arguments.parts, arguments.case)
    except ValueError as error:
        parser.error(f"--case: {error}.")
    return arguments


def _benchmark_table(workspace: Workspace, results: Results) -> str:
    """From its file, since a benchmark that was killed has printed none."""
    if not results.records(BENCHMARK):
        return ""
    command = [sys.executable, "benchmarks/gpu.py", "--report", str(results / BENCHMARK)]
    try:
        finished = subprocess.run(
            command,
            cwd=workspace.tree,
            env=workspace.environment("", []),
            capture_output=True,
            text=True,
            timeout=_TABLE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"No table came in {_TABLE_SECONDS} s. benchmarks/gpu.py --report prints it."
    return (finished.stdout + finished.stderr).rstrip()


def _introduce(arguments: argparse.Namespace, workspace: Workspace, results: Results) -> None:
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    origin = (KIT / "origin.txt").read_text().strip()
    append_record(results / PARTS, {"started": now, "kit": origin, "tiny": arguments.tiny})
    results.say(f"Kit of {origin}, started {now}, working in {workspace.root}.")
    if absent := [package for package in arguments.packages if not is_carried(package)]:
        results.say(f"This kit was written without {', '.join(absent)}.")


def main() -> int:
    started, arguments = time.monotonic(), _arguments()
    os.environ.pop(DEVICE_VARIABLE, None)
    try:
        results = Results(arguments.results)
        workspace = Workspace(arguments.scratch or roomiest_folder())
    except OSError as error:
        _parser().error(str(error))
    try:
        _introduce(arguments, workspace, results)
        commands = Commands(workspace, results, arguments.tiny, arguments.case)
        runner = Runner(commands, started + arguments.seconds * (1 - _KEPT_BACK))
        runner.run(stages_for([*arguments.parts, *filter(is_carried, arguments.packages)]))
        table = _benchmark_table(workspace, results)
        results.say("\n".join(summary(results, runner.outcomes, table)))
        failed = [part for part, outcome in runner.outcomes.items() if outcome.problem]
        kind = "A tiny rehearsal, and no measurement," if arguments.tiny else "A full-size run"
        device = os.environ.get(DEVICE_VARIABLE, "no GPU")
        verdict = f"Not passed: {', '.join(failed)}." if failed else "Every part passed."
        results.say(f"{kind} on {device}, in {time.monotonic() - started:.0f} s. {verdict}\n")
    finally:
        workspace.remove()
    return 128 + runner.stopped_by if runner.stopped_by else int(bool(failed))
