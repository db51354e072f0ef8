"""Finds or starts the native engine that a config asks for."""

from __future__ import annotations

import atexit
import contextlib
import gc
import logging
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from overspill import _native
from overspill.base.files import nearest_existing
from overspill.core.cache import stalls
from overspill.core.cache.device_cache import DeviceCache
from overspill.core.cache.gpu_cache import GpuCache
from overspill.core.cache.host_side import HostSide
from overspill.core.cache.protocols import Lender, Store
from overspill.core.cache.shard_cache import ShardCache
from overspill.core.device import choose_device
from overspill.core.ranks import joining
from overspill.core.ranks.job import Job, current_job, local_ranks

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
    *("uploaded_bytes", "downloaded_bytes", "stage_hits", "stage_misses"),
    *(f"gpu_wait_for_{cause}_seconds" for cause in stalls.CAUSES),
    *("bytes_sent", "bytes_received", "bytes_fetched", "rank_wait_seconds", "rounds"),
)

_MOUNT_ROOTS = ("/", "/mnt", "/media")
_CACHE_SIZES = (
    "stage_peak_bytes",
    "stage_resident_bytes",
    "device_memory_budget_bytes",
    "unpinned_bytes",
)


@dataclass(frozen=True)
class Settings:
    """What a config says about the engine. None and () stand for the defaults."""

    memory_bytes: int | None = None
    paths: tuple[Path, ...] = ()
    io: _native.IoBackend | None = None
    device: str | None = None
    device_memory_bytes: int | None = None
    rank_timeout_seconds: float | None = field(default=None, compare=False)
    io_block_bytes: int | None = None
    io_depth: int | None = None
    io_threads: int | None = None

    def overridden_by(self, config: _native.Config) -> Settings:
        if config.written("overspill.paths") in (None, '"auto"'):
            _make_offload_folders(config.paths)
        return Settings(
            self.memory_bytes if config.memory_bytes is None else config.memory_bytes,
            tuple(Path(path).absolute() for path in config.paths) or self.paths,
            self.io if config.io is None else config.io,
            config.device or self.device,
            config.device_memory_bytes or self.device_memory_bytes,
            config.rank_timeout_seconds or self.rank_timeout_seconds,
            config.io_block_bytes or self.io_block_bytes,
            config.io_depth or self.io_depth,
            config.io_threads or self.io_threads,
        )

    def as_section(self) -> dict[str, Any]:
        """An `overspill` section that gives equal settings, and so the same engine."""
        return {
            "memory": self.memory_bytes,
            "paths": self.paths or None,
            "io": self.io and self.io.name,
            "device": self.device,
            "device_memory": self.device_memory_bytes,
            "io_block_size": self.io_block_bytes,
            "io_depth": self.io_depth,
            "io_threads": self.io_threads,
        }

    def io_tuning(self) -> _native.IoTuning:
        tuning = _native.IoTuning()
        tuning.block_bytes = self.io_block_bytes or tuning.block_bytes
        tuning.depth = self.io_depth or tuning.depth
        tuning.threads = self.io_threads or tuning.threads
        return tuning

    def folders(self) -> list[Path]:
        return list(self.paths) or [_default_folder()]

    def budget_bytes(self) -> int:
        return _native.default_memory_bytes() if self.memory_bytes is None else self.memory_bytes

    def join_ranks(self, job: Job) -> None:
        joining.join(job, choose_device(self.device), self.rank_timeout_seconds)

    def check_budgets(self, job: Job, budget_bytes: int, largest_tensor_bytes: int) -> None:
        """Raises ConfigError, naming the least budget that would do. The job must have joined."""
        device = choose_device(self.device)
        has_host_cache = job.group.size > 1 and device.is_host
        _native.check_budget(
            budget_bytes,
            largest_tensor_bytes,
            len(local_ranks()),
            _native.least_cache_bytes(largest_tensor_bytes) if has_host_cache else 0,
        )
        if self.device_memory_bytes is not None and not device.is_host:
            _native.divide_device_budget(self.device_memory_bytes, largest_tensor_bytes)


class Runtime:
    """One model's use of an engine. Models with equal settings share an engine and its budget.

    Operators get their operands from `store`: the engine, or a device cache in front of it.
    `group` and `sharding` are the job's as they were when the model was paged.
    """

    def __init__(self, settings: Settings, largest_tensor_bytes: int = 0, *, job: Job) -> None:
        settings.join_ranks(job)
        sibling = _sibling(job, settings)
        self.job, self.group, self.sharding = job, job.group, job.sharding
        self.settings, self.device = settings, choose_device(settings.device)
        self.budget_bytes: int = sibling.budget_bytes if sibling else settings.budget_bytes()
        settings.check_budgets(job, self.budget_bytes, largest_tensor_bytes)
        self.engine: _native.Engine = sibling.engine if sibling else self._start_engine()
        self.cache: DeviceCache | None = sibling.cache if sibling else None
        device_bytes = settings.device_memory_bytes
        if self.cache is None and self.group.size > 1:
            kind = DeviceCache if self.device.is_host else ShardCache
            self.cache = kind(self.engine, self.device, job.exchange, device_bytes)
        elif self.cache is None and not self.device.is_host:
            self.cache = GpuCache(self.engine, self.device, device_bytes)
        self.gpu_cache = self.cache if isinstance(self.cache, GpuCache) else None
        self.store: Store[Any] = self.cache or self.engine
        self._host_side: HostSide | None = None
        self.meter: _native.Meter = self.engine.meter
        self.has_8bit_state = False  # the config's `optimizer_state`
        self.interleaves: bool | None = None  # the config's `accumulation`; None for `auto`
        self._order: dict[str, Any] = {}
        self.note_order(None, None, 1)
        self._counters_at_start = self._figures()
        job.runtimes.add(self)

    def store_for(self, device: torch.device) -> Lender[Any]:
        """Where operators on that device get their operands: the runtime's own, or the CPU."""
        if device == self.device.torch_device:
            return self.store
        assert self.cache is not None and device.type == "cpu"
        self._host_side = self._host_side or HostSide(self.cache)
        return self._host_side

    def kept_count(self, count: int) -> int:
        """How many of a tensor's elements this rank stores, at most."""
        return count if self.cache is None else min(count, self.cache.shard_length(count))

    def expect(
        self,
        largest_tensor_bytes: int,
        new_bytes: int,
        new_state_bytes: int,
        new_borrowed_bytes: int = 0,
    ) -> None:
        """See `Engine::expect` in engine.h. The new bytes are this rank's alone."""
        self.settings.check_budgets(self.job, self.budget_bytes, largest_tensor_bytes)
        if self.cache is not None:
            self.cache.provide_for(largest_tensor_bytes)
        self.engine.expect(largest_tensor_bytes, new_bytes, new_state_bytes, new_borrowed_bytes)

    def window_bytes(self) -> int:
        """The room for the operands that pass through."""
        if self.cache is None:
            return self.engine.capacity().window_bytes
        return self.cache.memory.window.size_bytes

    def widen_window(self, window_bytes: int) -> None:
        if self.cache is None:
            self.engine.widen_window(window_bytes)

    def working_budget_bytes(self) -> int:
        """This rank's budget on the device that computes."""
        if self.cache is None or self.device.is_host:
            return self.budget_bytes // len(local_ranks())
        return self.cache.budget.device_bytes

    def allocated_bytes(self) -> int:
        """A count that rises and falls with the device's memory outside the budget."""
        cached_bytes = 0 if self.cache is None else self.cache.memory.used_bytes
        cached_bytes += 0 if self.cache is None else self.cache.stashes.kept_bytes
        return self.device.allocated_bytes() - (0 if self.device.is_host else cached_bytes)

    def note_order(self, order: str | None, reason: str | None, together: int) -> None:
        """How the last step's micro-batches ran."""
        self.micro_batches_together = together
        self._order = {"accumulation": order, "accumulation_reason": reason}

    def flush_timeline(self) -> None:
        if problem := self.engine.meter.flush_timeline():
            logging.getLogger("overspill").warning("%s", problem)

    def stats(self) -> dict[str, Any]:
        stats = self._figures()
        self.flush_timeline()
        for name in _COUNTERS:
            stats[name] -= self._counters_at_start[name]
        uses = stats["prefetch_hits"] + stats["prefetch_misses"]
        return {
            **stats,
            **self._order,
            "interleaved_micro_batches": self.micro_batches_together,
            "prefetch_hit_rate": stats["prefetch_hits"] / uses if uses else 1.0,
            "memory_budget_bytes": self.budget_bytes // len(local_ranks()),
            "simd": _native.simd_target(),
            "device": str(self.device.torch_device),
            "rank": self.group.rank,
            "ranks": self.group.size,
        }

    def _figures(self) -> dict[str, Any]:
        figures = {**dict.fromkeys((*_COUNTERS, *_CACHE_SIZES), 0), **self.engine.stats()}
        figures.update(self.cache.stats() if self.cache else {})
        figures.update(self.sharding.stats())
        if self.device.is_host:
            figures["peak_memory_bytes"] += figures["stage_peak_bytes"]
        return figures

    def _start_engine(self) -> _native.Engine:
        _warn_if_unavailable(self.budget_bytes)
        if self.device.is_host:  # interleaved micro-batches allocate on threads of their own
            _native.share_heaps()
        engine = _native.Engine(
            self.budget_bytes,
            self.settings.folders(),
            self.settings.io or _native.IoBackend.AUTO,
            len(local_ranks()),
            None if self.device.is_host else self.job.end_a_copy,
            self.settings.io_tuning(),
        )
        for note in engine.notes():
            if note not in _notes_logged:
                _notes_logged.add(note)
                logging.getLogger("overspill").warning("%s", note)
        return engine


_notes_logged: set[str] = set()


@atexit.register
def _flush_timelines() -> None:
    """Python need not destroy an engine before it exits."""
    for runtime in current_job().runtimes:
        runtime.flush_timeline()


def default_runtime(job: Job) -> Runtime:
    """Where a parameter is paged that belongs to no paged model, such as an adapter that was added
    after `spill`: beside the model that was paged last, or else under the default settings."""
    return job.runtimes.newest() or Runtime(Settings(), job=job)


def _sibling(job: Job, settings: Settings) -> Runtime | None:
    """A live runtime with equal settings, whose engine and budget a new model shares."""

    def find() -> Runtime | None:
        return next((runtime for runtime in job.runtimes if runtime.settings == settings), None)

    if find() is not None:
        gc.collect()  # a dead model in a reference cycle would keep its share of the budget
    sibling = find()
    try:
        if sibling is not None:
            sibling.engine.read_ahead()
    except _native.StorageError:
        return None  # a failed engine stays failed, but a new one may work
    return sibling


def _warn_if_unavailable(budget_bytes: int) -> None:
    available_bytes = 2 * _native.default_memory_bytes()
    if budget_bytes > available_bytes:
        warnings.warn(
            f"`memory` is {_native.format_size(budget_bytes)}, but only "
            f"{_native.format_size(available_bytes)} are available. A model that fills the budget "
            "will be killed for want of RAM: lower it.",
            stacklevel=2,
        )


def _make_offload_folders(paths: list[str]) -> None:
    """Makes each `nvme_path`, as DeepSpeed does, unless it looks like an unmounted drive.
    The engine reports any folder that is still missing."""
    for folder in (Path(os.path.abspath(path)) for path in paths if not os.path.lexists(path)):
        with contextlib.suppress(OSError):
            if str(nearest_existing(folder)) not in _MOUNT_ROOTS:
                folder.mkdir(parents=True, exist_ok=True)


def _default_folder() -> Path:
    folder = Path(_native.default_path())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _native.StorageError(
            f"Cannot create the default scratch folder {folder}: {error.strerror}. "
            "Name a folder on a fast drive in `paths`."
        ) from error
    return folder
