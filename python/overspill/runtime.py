"""Finds or starts the native engine that a config asks for."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overspill import _core

_COUNTERS = (
    "bytes_read",
    "bytes_written",
    "io_wait_seconds",
    "update_wait_seconds",
    "io_busy_seconds",
    "flops",
    "steps",
    "prefetch_hits",
    "prefetch_misses",
    "wasted_read_bytes",
)


@dataclass(frozen=True)
class Settings:
    """What a config says about the engine. None and () stand for the defaults."""

    memory_bytes: int | None = None
    paths: tuple[Path, ...] = ()
    io: _core.IoBackend | None = None

    def overridden_by(self, config: _core.Config) -> Settings:
        return Settings(
            self.memory_bytes if config.memory_bytes is None else config.memory_bytes,
            tuple(Path(path).absolute() for path in config.paths) or self.paths,
            self.io if config.io is None else config.io,
        )

    def folders(self) -> list[Path]:
        return list(self.paths) or [_default_folder()]

    def budget_bytes(self) -> int:
        return _core.default_memory_bytes() if self.memory_bytes is None else self.memory_bytes


class Runtime:
    """One model's use of an engine. Models with equal settings share an engine and its budget."""

    def __init__(self, settings: Settings, largest_tensor_bytes: int = 0) -> None:
        sibling = _sibling(settings)
        self.settings = settings
        self.budget_bytes: int = sibling.budget_bytes if sibling else settings.budget_bytes()
        _core.check_budget(self.budget_bytes, largest_tensor_bytes)
        self.engine: _core.Engine = (
            sibling.engine if sibling else _start_engine(settings, self.budget_bytes)
        )
        self.meter: _core.Meter = self.engine.meter
        self._counters_at_start = self.engine.stats()
        _live[:] = [*(ref for ref in _live if ref() is not None), weakref.ref(self)]

    def flush_timeline(self) -> None:
        if problem := self.engine.meter.flush_timeline():
            logging.getLogger("overspill").warning("%s", problem)

    def stats(self) -> dict[str, Any]:
        self.flush_timeline()
        stats = dict(self.engine.stats())
        for name in _COUNTERS:
            stats[name] -= self._counters_at_start[name]
        uses = stats["prefetch_hits"] + stats["prefetch_misses"]
        return {
            **stats,
            "prefetch_hit_rate": stats["prefetch_hits"] / uses if uses else 1.0,
            "memory_budget_bytes": self.budget_bytes,
            "simd": _core.simd_target(),
        }


_live: list[weakref.ref[Runtime]] = []
_notes_logged: set[str] = set()
os.register_at_fork(after_in_child=_live.clear)


def _newest_first() -> Iterator[Runtime]:
    return filter(None, (ref() for ref in reversed(_live)))


@atexit.register
def _flush_timelines() -> None:
    """Python need not destroy an engine before it exits."""
    for runtime in _newest_first():
        runtime.flush_timeline()


def any_runtime() -> bool:
    return any(_newest_first())


def newest_runtime() -> Runtime:
    """For parameters that reach an optimizer unpaged, such as adapters added after `spill`."""
    return next(_newest_first(), None) or Runtime(Settings())


def _sibling(settings: Settings) -> Runtime | None:
    def find() -> Runtime | None:
        return next((runtime for runtime in _newest_first() if runtime.settings == settings), None)

    if find() is not None:
        gc.collect()  # a dead model in a reference cycle would keep its share of the budget
    sibling = find()
    try:
        if sibling is not None:
            sibling.engine.read_ahead()
    except _core.StorageError:
        return None  # its failure sticks, but need not be the new model's
    return sibling


def _start_engine(settings: Settings, budget_bytes: int) -> _core.Engine:
    available_bytes = 2 * _core.default_memory_bytes()
    if budget_bytes > available_bytes:
        warnings.warn(
            f"`memory` is {_core.format_size(budget_bytes)}, but only "
            f"{_core.format_size(available_bytes)} are available. A model that fills the budget "
            "will be killed for want of RAM: lower it.",
            stacklevel=2,
        )
    engine = _core.Engine(budget_bytes, settings.folders(), settings.io or _core.IoBackend.AUTO)
    for note in engine.notes():
        if note not in _notes_logged:
            _notes_logged.add(note)
            logging.getLogger("overspill").warning(note)
    return engine


def _default_folder() -> Path:
    folder = Path(_core.default_path())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _core.StorageError(
            f"Cannot create the default scratch folder {folder}: {error.strerror}. "
            "Name a folder on a fast drive in `paths`."
        ) from error
    return folder
