"""Notes for the person at the terminal. They go to standard error, as the progress bar does."""

import sys

from overspill.finetune import team

PROGRAM = "overspill finetune"


def note(message: str) -> None:
    if team.is_first():
        print(message, file=sys.stderr)


def warn(message: str) -> None:
    note(f"{PROGRAM}: warning: {message}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
