"""Ctrl-C and SIGTERM end the process from inside the handler.

An exception would not do: libraries swallow it, turn it into another, or wait for their threads
before they let it through. Scratch files have no names, so they vanish with the process.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_handled: list[signal.Signals] = []
_actions: list[Callable[[], None]] = []


def stop_on_signals(announce: Callable[[str], None]) -> None:
    """From now on, a signal is announced by name and the exit status is 128 plus its number."""

    def stop(number: int, _frame: FrameType | None) -> None:
        try:
            ignore_signals()
            for action in reversed(_actions):
                action()
            announce(signal.Signals(number).name)
        finally:
            os._exit(128 + number)

    _handled[:] = [signal.SIGINT, signal.SIGTERM]
    for number in _handled:
        signal.signal(number, stop)


def ignore_signals() -> None:
    """Ends `stop_on_signals`, for when it is quicker and safer to finish than to stop."""
    for number in _handled:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def afterwards(action: Callable[[], None]) -> Iterator[None]:
    """Like `finally`, but `action` also runs if a signal stops the process."""
    _actions.append(action)
    try:
        yield
    finally:
        action()
        _actions.remove(action)
