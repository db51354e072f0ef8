"""The entry point: standard output, signals, errors and the exit status."""

import logging
import sys
import traceback
import warnings

from overspill._native import ConfigError, Error
from overspill.base.commands import BAD_INPUT, FAILED, json_output, with_flags
from overspill.base.messages import first_line
from overspill.core.ranks.job import current_job
from overspill.finetune import interrupts, team
from overspill.finetune.console import PROGRAM, note, note_in_handler
from overspill.finetune.job import finetune
from overspill.finetune.options import parse_options
from overspill.finetune.report import Report


def main() -> int:
    arguments = sys.argv[1:]
    report = Report()
    print_json = json_output(arguments)

    def announce_stop(signal_name: str) -> None:
        if not team.is_first():
            return
        # A launcher signals the other ranks when one has failed. Report that failure.
        outcome = current_job().group.failure or "Nothing new was saved."
        report.error = f"Stopped by {signal_name}. {outcome}"
        print_json(report.to_json())
        note_in_handler(report.error)

    warnings.formatwarning = lambda message, *_, **__: f"{PROGRAM}: warning: {message}\n"
    if not team.is_first_on_host():  # the host's first rank says the same
        warnings.simplefilter("ignore")
        logging.getLogger("overspill").setLevel(logging.ERROR)
    # On import it may warn that it lacks a kernel for inference, which no job uses.
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
    interrupts.stop_on_signals(announce_stop)
    status = _run(arguments, report)
    interrupts.ignore_signals()
    if report.error is not None:
        note(f"{PROGRAM}: {'' if status > 128 else 'error: '}{report.error}")
    if team.is_first():
        print_json(report.to_json())
    return status


def _run(arguments: list[str], report: Report) -> int:
    try:
        with team.agreed():
            options = parse_options(arguments)
        finetune(options, report)
    except interrupts.Stopped as stop:
        report.error = str(stop)
        return 128 + stop.number
    except Exception as error:
        report.error = _describe(error)
        current_job().group.give_up(error, report.error)
        return BAD_INPUT if isinstance(error, ConfigError) else FAILED
    return 0


def _describe(error: Exception) -> str:
    if not isinstance(error, Error | OSError):
        # An unexpected error is a bug, and a report of it needs the traceback.
        traceback.print_exception(error)
        return f"{type(error).__name__}: {first_line(error)}"
    return with_flags(str(error))
