"""Makes the batches of a resumed Trainer those of the unbroken run.

Left alone, the Trainer skips batches of whatever order its sampler now gives, and restores the
random state only after it has collated the first step's.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from accelerate import skip_first_batches

from overspill import random_state
from overspill.data.own_state import OwnState
from overspill.hf.attributes import replaced


class DataProgress:
    """Follows one call of `train`. A *moment* is the state of all that a batch may draw from."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.saved: dict[str, Any] | None = None  # from the checkpoint, until it is replayed
        self._own: OwnState | None = None
        self._epoch_start: dict[str, Any] | None = None
        self._last_fetch: dict[str, Any] | None = None  # the moment before it
        self._batches = 0  # that this epoch has given
        self._step_start: dict[str, Any] | None = None  # what was to be saved before its batches
        self._replayed: Iterator[Any] | None = None  # stands in for the Trainer's iterator
        self._random_to_keep: dict[str, Any] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        events = {
            "on_train_begin": functools.partial(self._on_train_begin, handler.on_train_begin),
            "on_epoch_begin": functools.partial(self._on_epoch_begin, handler.on_epoch_begin),
            "on_step_begin": functools.partial(self._on_step_begin, handler.on_step_begin),
        }
        fetch = functools.partial(self._fetch, trainer.get_batch_samples)
        with replaced(handler, **events), replaced(trainer, get_batch_samples=fetch):
            yield

    def state_dict(self) -> dict[str, Any] | None:
        if self.saved is not None or self._own is None:
            return self.saved
        # A step that has its batches but has not ended is taken again from its start.
        start = self._step_start
        is_under_way = start is not None and start["step"] == self._trainer.state.global_step
        state = start if start and is_under_way else self._progress(self._moment(with_values=True))
        return {**state, "epoch_start": self._epoch_start, "layout": self._layout()}

    def _on_train_begin(self, event: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        control = event(*args, **kwargs)
        self._step_start = None
        self._own = None if self._loader is None else OwnState.of_loader(self._loader)
        saved, self.saved = self.saved, None
        if self._own and saved and saved["layout"] == self._layout():
            epoch, done = self._place()
            if saved["batches"] == done > 0 and not self._skips_by_itself():
                self.saved = saved
            if epoch > 0 and getattr(self._base_loader, "persistent_workers", False):
                with random_state.preserved():  # only the first epoch draws a seed for them
                    iter(self._base_loader)
            if not self._has_workers:
                first = saved["epoch_start" if self.saved else "now"]["own"]
                # Accelerate's loader would wait for the other ranks, which may not need this.
                self._own.prime(first, lambda: next(iter(self._base_loader), None))
            self._own.restore(saved["now"]["own"])
        return control

    def _on_epoch_begin(self, event: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        control = event(*args, **kwargs)
        self._replayed, self._last_fetch, self._step_start, self._batches = None, None, None, 0
        self._epoch_start = self._moment(with_values=True) if self._own else None
        return control

    def _on_step_begin(self, event: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._random_to_keep is not None:  # the Trainer has just gone back to the saved one
            random_state.restore(self._random_to_keep)
            self._random_to_keep = None
        return event(*args, **kwargs)

    def _fetch(self, fetch: Any, /, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._own is None:
            return fetch(epoch_iterator, *args, **kwargs)
        saved, self.saved = self.saved, None
        if saved is not None:
            self._replay(saved)
        self._step_start = self._progress(self._moment())
        batches = epoch_iterator if self._replayed is None else self._replayed
        fetched = fetch(self._noted(batches), *args, **kwargs)
        if saved is not None:
            self._random_to_keep = random_state.capture()
        return fetched

    def _noted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            moment = self._moment()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._last_fetch, self._batches = moment, self._batches + 1
            yield batch

    def _replay(self, saved: dict[str, Any]) -> None:
        """Accelerate's loaders collate one batch ahead, so the last fetch is made again."""
        epoch, done = self._place()
        # A worker's random state depends on all that it has loaded, so workers skip nothing.
        skipped = 0 if self._has_workers else max(done - 2, 0)
        loader = skip_first_batches(self._loader, skipped) if skipped else self._loader
        self._go_to(saved["epoch_start"], undo=saved["now"]["own"])
        sharded = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, sharded):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        self._replayed = iter(loader)
        for _ in range(max(done - 1 - skipped, 1)):
            next(self._replayed, None)
        if done > 1:
            self._go_to(saved["last_fetch"])
            next(self._replayed, None)
        self._go_to(saved["now"])
        self._epoch_start, self._last_fetch = saved["epoch_start"], saved["last_fetch"]
        self._batches = done

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def _base_loader(self) -> Any:
        return getattr(self._loader, "base_dataloader", self._loader)

    @property
    def _has_workers(self) -> bool:
        return bool(getattr(self._base_loader, "num_workers", 0))

    def _skips_by_itself(self) -> bool:
        """Whether a subclass finds its place in the data in a way of its own."""
        name = "get_resumed_dataloader"
        method = getattr(self._trainer, name, None)
        return getattr(method, "__func__", method) is not getattr(transformers.Trainer, name, None)

    def _length(self) -> int | None:
        try:
            return len(self._loader)
        except TypeError:
            return None

    def _layout(self) -> tuple[Any, ...]:
        args, batch_size = self._trainer.args, self._trainer.state.train_batch_size
        sizes = (args.world_size, args.gradient_accumulation_steps, batch_size, self._length())
        return *sizes, args.ignore_data_skip

    def _place(self) -> tuple[int, int]:
        """The epoch, and the batches of it that the Trainer takes to be done."""
        args, step = self._trainer.args, self._trainer.state.global_step
        accumulation, length = args.gradient_accumulation_steps, self._length()
        epoch, steps = divmod(step, math.ceil(length / accumulation)) if length else (0, step)
        return epoch, 0 if args.ignore_data_skip else steps * accumulation

    def _progress(self, now: dict[str, Any]) -> dict[str, Any]:
        step = self._trainer.state.global_step
        return {"step": step, "batches": self._batches, "last_fetch": self._last_fetch, "now": now}

    def _moment(self, *, with_values: bool = False) -> dict[str, Any]:
        assert self._own is not None
        return {"random": random_state.capture(), "own": self._own.capture(with_values=with_values)}

    def _go_to(self, moment: dict[str, Any], undo: dict[str, Any] | None = None) -> None:
        assert self._own is not None
        random_state.restore(moment["random"])
        self._own.restore(moment["own"], undo)
