"""The entry point: standard output, signals, errors and the exit status."""

import os
import sys
import traceback
import warnings

from overspill import ConfigError, Error
from overspill.commands import BAD_INPUT, FAILED, json_output
from overspill.finetune import interrupts
from overspill.finetune.console import PROGRAM, note
from overspill.finetune.job import finetune
from overspill.finetune.options import parse_options
from overspill.finetune.report import Report
from overspill.messages import first_line


def main() -> int:
    arguments = sys.argv[1:]
    report = Report()
    print_json = json_output(arguments)

    def announce_stop(signal_name: str) -> None:
        report.error = f"Stopped by {signal_name}. Nothing new was saved."
        print_json(report.to_json())
        # The signal may have come in the middle of a write to sys.stderr.
        os.write(2, f"\n{PROGRAM}: {report.error}\n".encode())

    warnings.formatwarning = lambda message, *_, **__: f"{PROGRAM}: warning: {message}\n"
    interrupts.stop_on_signals(announce_stop)
    status = _run(arguments, report)
    interrupts.ignore_signals()
    if report.error is not None:
        note(f"{PROGRAM}: {'' if status > 128 else 'error: '}{report.error}")
    print_json(report.to_json())
    return status


def _run(arguments: list[str], report: Report) -> int:
    try:
        finetune(parse_options(arguments), report)
    except interrupts.Stopped as stop:
        report.error = str(stop)
        return 128 + stop.number
    except (Error, OSError) as error:
        # The library names its settings; here they are flags.
        report.error = str(error).replace("`memory`", "--memory").replace("`paths`", "--path")
        return BAD_INPUT if isinstance(error, ConfigError) else FAILED
    except Exception as error:
        # Nobody foresaw this one, so whoever mends it will need the traceback.
        traceback.print_exc()
        report.error = f"{type(error).__name__}: {first_line(error)}"
        return FAILED
    return 0
