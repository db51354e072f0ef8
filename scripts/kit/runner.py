"""Takes a run through its stages, inside its time, and judges each part."""

import os
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from kit.parts import CARRIED, ESSENTIAL, USES, Commands, Stage
from kit.processes import Process, Sweeper
from kit.results import (
    DEVICE_VARIABLE,
    FILE_LIMIT_BYTES,
    LOG,
    MACHINE,
    PARTS,
    TESTS,
    TRACE,
    append_record,
)

_POLL_SECONDS = 0.05
_LAST_LINES = 8


@dataclass
class Outcome:
    part: str
    problem: str | None  # None if it passed
    seconds: float = 0.0
    limit_seconds: float = 0.0
    last_lines: list[str] = field(default_factory=list)


class Runner:
    def __init__(self, commands: Commands, deadline: float) -> None:
        """`deadline` is by time.monotonic()."""
        self.outcomes: dict[str, Outcome] = {}
        self.stopped_by: signal.Signals | None = None
        self._commands, self._deadline = commands, deadline
        self._results, self._workspace = commands.results, commands.workspace
        self._sweeper = Sweeper()
        if not self._sweeper.adopts:
            self._results.say("This kernel cannot adopt orphans, so one may outlive its part.")
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def run(self, stages: Sequence[Stage]) -> None:
        for place, stage in enumerate(stages):
            left_seconds = self._deadline - time.monotonic()
            if obstacle := self._obstacle(left_seconds):
                for part in stage.parts:
                    self._finish(Outcome(part, f"not run: {obstacle}"))
                continue
            shares = sum(later.share for later in stages[place:])
            try:
                self._run_side_by_side(stage.parts, left_seconds * stage.share / shares)
            finally:
                if left := self._sweeper.sweep():
                    self._results.say(f"Processes {left} do not end, and may disturb what follows.")
                for part in stage.parts:
                    self._clear(part)

    def _clear(self, part: str) -> None:
        shutil.rmtree(self._workspace.scratch(part), ignore_errors=True)

    def _stop(self, number: int, _frame: object) -> None:
        self.stopped_by = signal.Signals(number)

    def _obstacle(self, left_seconds: float) -> str | None:
        if self.stopped_by:
            return f"the run got {self.stopped_by.name}"
        for part in ESSENTIAL:
            if part in self.outcomes and self.outcomes[part].problem:
                return f"it needs the part {part}"
        return "no time was left" if left_seconds <= 0 else None

    def _run_side_by_side(self, parts: Sequence[str], limit_seconds: float) -> None:
        running = {}
        for part in parts:
            try:
                running[part] = self._start(part, limit_seconds)
            except OSError as error:
                self._finish(Outcome(part, f"could not start: {error}"))
        while running:
            time.sleep(_POLL_SECONDS)
            self._sweeper.reap(running.values())
            for part, process in list(running.items()):
                status, seconds = process.exit_status(), process.seconds
                if status is None and seconds < limit_seconds and not self.stopped_by:
                    continue
                running.pop(part).end()
                problem = self._problem_of(status) or self._take_output_of(part)
                self._clear(part)  # first, as it may have filled the disk that the results are on
                last_lines = [line for line in list(process.last_lines) if line.strip()]
                last_lines = last_lines[-_LAST_LINES:] if problem else []
                self._finish(Outcome(part, problem, seconds, limit_seconds, last_lines))

    def _start(self, part: str, limit_seconds: float) -> Process:
        passed = {name for name, outcome in self.outcomes.items() if not outcome.problem}
        packages = [part] if part in CARRIED else [it for it in USES.get(part, ()) if it in passed]
        self._workspace.scratch(part).mkdir()
        variables = self._workspace.environment(part, packages) | self._commands.variables_of(part)
        command = self._commands.of(part, limit_seconds)
        return Process(part, command, self._workspace.tree, variables, self._results / LOG)

    def _problem_of(self, status: int | None) -> str | None:
        if status is None:
            return f"stopped by {self.stopped_by.name}" if self.stopped_by else "timed out"
        if status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        return f"failed with status {status}" if status else None

    def _take_output_of(self, part: str) -> str | None:
        """A status of 0 is not enough: pytest gives that too if it skips every test."""
        if part in ("tests", "nccl"):
            records = [record for record in self._results.records(TESTS) if record["part"] == part]
            if not any(record.get("outcome") == "passed" for record in records):
                return "failed: no test passed"
        elif part == "trace":
            trace = self._workspace.scratch(part) / TRACE
            if not trace.is_file():
                return "failed: it wrote no trace"
            if (size_bytes := trace.stat().st_size) > FILE_LIMIT_BYTES:
                return f"failed: its {size_bytes:,} bytes are over {FILE_LIMIT_BYTES:,}"
            shutil.copyfile(trace, self._results / TRACE)
        return None

    def _finish(self, outcome: Outcome) -> None:
        if outcome.part == "device":
            for record in self._results.records(MACHINE):
                os.environ[DEVICE_VARIABLE] = record["device"]
        self.outcomes[outcome.part] = outcome
        append_record(self._results / PARTS, asdict(outcome))
        times = f"{outcome.seconds:4.0f} s of {outcome.limit_seconds:3.0f}"
        self._results.say(f"{outcome.part:<10}{times}  {outcome.problem or 'passed'}")
