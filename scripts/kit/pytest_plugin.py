"""Records each test as it ends. pytest explains failures only at its end, which may never come."""

import os
import sys
from pathlib import Path

import pytest

from kit.results import Record, append_record

_TEXT_CHARACTERS = 10_000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record-file", type=Path, help="Append a JSON line for each test to this.")
    parser.addoption("--record-part", help="The name of the kit's part, for those lines.")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_ContextGuard() if is_worker else _Recorder(config))


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._file, self._part = config.getoption("record_file"), config.getoption("record_part")
        self._counted = False

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._counted:
            self._append({"collected": len(ids)})
        self._counted = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def _record(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        record: Record = {"test": report.nodeid, "outcome": report.outcome, "when": report.when}
        record["seconds"] = round(getattr(report, "duration", 0), 2)
        if isinstance(report.longrepr, tuple):
            record["reason"] = report.longrepr[2].removeprefix("Skipped: ")
        elif not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
            record["reason"] = reason[:_TEXT_CHARACTERS]
            record["traceback"] = report.longreprtext[-_TEXT_CHARACTERS:]
        if not report.skipped:
            record["output"] = (report.capstdout + report.capstderr)[-_TEXT_CHARACTERS:]
        self._append(record)

    def _append(self, record: Record) -> None:
        append_record(self._file, {"part": self._part, **record})


class _ContextGuard:
    """After an illegal access, every CUDA call of a process fails. Such a worker ends itself, and
    xdist starts another, so that one fault does not fail all later tests."""

    def __init__(self) -> None:
        self._failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        failed, self._failed, torch = self._failed, False, sys.modules.get("torch")
        if failed and torch and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)
