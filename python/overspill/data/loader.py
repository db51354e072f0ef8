"""A data loader that a checkpoint can put back where it was."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from overspill import random_state
from overspill.ranks import job


class DataLoader(torch.utils.data.DataLoader[Any]):
    """PyTorch's, with the same arguments. After `load_state_dict`, it goes on with the pass that
    was under way, in that pass's order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        owners = (self, self.sampler, getattr(self.batch_sampler, "sampler", None))
        found = (getattr(owner, "generator", None) for owner in owners)
        self._position = _Position(
            [each for each in found if isinstance(each, torch.Generator)],
            next((each for each in owners if isinstance(each, DistributedSampler)), None),
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _Batches(self._batches(), self)

    def _batches(self) -> Iterator[Any]:
        position = self._position
        while True:
            batches = self._begin()
            turn, ended = position.turn, False
            try:
                for batch in batches:
                    position.batches += position.turn == turn
                    yield batch
                    if position.resuming:  # a checkpoint was loaded in the middle of this pass
                        break
                else:
                    ended = True
                    return
            finally:
                # A pass that was left early, as by `break`, can still be resumed.
                ended = ended or self._is_pass_through()
                if ended and position.turn == turn and not position.resuming:
                    self._end_pass()

    def _is_pass_through(self) -> bool:
        return not self._is_iterable() and self._position.batches == self._length()

    def _end_pass(self) -> None:
        self._position.start, self._position.batches = None, 0

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        start = position.start or {"random": None, "generators": position.generator_states()}
        counts = {"batches": position.batches, "sizes": self._sizes(), "used": position.used}
        return {**start, **counts, "ranks": job.world_size(), "sampler": self._sampler_settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = self._position
        position.start, position.batches, position.resuming = None, 0, True
        position.used = state["used"]
        sampler = self._sampler_settings()
        if state["sizes"] != self._sizes():
            sizes = "(samples, batch size, generators)"
            self._warn_of_new_pass(sizes, state["sizes"], self._sizes())
        elif state.get("ranks", 1) != job.world_size():
            self._warn_of_new_pass("ranks", state.get("ranks", 1), job.world_size())
        elif state.get("sampler", sampler) != sampler:
            settings = "DistributedSampler's (replicas, seed, shuffle, drop_last)"
            self._warn_of_new_pass(settings, state["sampler"], sampler)
        elif "course" in state:
            self._warn_of_new_pass("batches", "dealt out by initialize's loader", "its own")
        elif state["batches"] == 0:
            position.restore_generators(state["generators"])
        else:
            position.start = {key: state.get(key) for key in ("random", "generators", "epoch")}
            position.batches = state["batches"]

    def _warn_of_new_pass(self, what: str, before: object, now: object) -> None:
        warnings.warn(
            f"The data loader's {what} were {before} and are now {now}, so it starts a new pass.",
            stacklevel=3,
        )

    def _begin(self) -> Iterator[Any]:
        position = self._position
        if not position.resuming:
            position.start, position.batches = None, 0
        # Starting draws a seed for the workers, where the run that is resumed would draw none.
        seeded = position.start is not None or (position.used and self.persistent_workers)
        position.resuming, position.used = False, True
        position.turn += 1
        if self._is_iterable():
            return position.follow(super().__iter__)
        position.before_seed = position.capture() if seeded else None
        return super().__iter__()

    @property
    def _index_sampler(self) -> Any:
        """PyTorch asks for the indices here, so skipping them loads no data."""
        sampler = super()._index_sampler
        return sampler if self._is_iterable() else _Indices(sampler, self._position)

    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    def _sizes(self) -> tuple[int | None, int | None, int]:
        dataset: Any = self.dataset
        samples = len(dataset) if hasattr(dataset, "__len__") and not self._is_iterable() else None
        batch_size = getattr(self.batch_sampler, "batch_size", None)
        return samples, batch_size, len(self._position.generators)

    def _sampler_settings(self) -> tuple[int, int, bool, bool] | None:
        if (sampler := self._position.sampler) is None:
            return None
        return sampler.num_replicas, sampler.seed, sampler.shuffle, sampler.drop_last


class _Batches(Iterator[Any]):
    def __init__(self, batches: Iterator[Any], loader: DataLoader) -> None:
        self._batches = batches
        self._loader = loader

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


class _Position:
    def __init__(
        self, generators: list[torch.Generator], sampler: DistributedSampler[Any] | None
    ) -> None:
        self.generators = generators
        self.sampler = sampler
        self.start: dict[str, Any] | None = None  # the random state that this pass began with
        self.batches = 0  # that it has handed out
        self.turn = 0
        self.resuming = False
        self.used = False
        self.before_seed: dict[str, Any] | None = None

    def generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators]

    def restore_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)

    def capture(self) -> dict[str, Any]:
        return {"random": random_state.capture(), "generators": self.generator_states()}

    def restore(self, state: dict[str, Any]) -> None:
        random_state.restore(state["random"])
        self.restore_generators(state["generators"])

    def follow(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Notes how a new pass begins, or replays the beginning of one that is resumed."""
        if self.before_seed is not None:
            self.restore(self.before_seed)
            self.before_seed = None
        if self.start is None:
            self.start = {**self.capture(), "epoch": getattr(self.sampler, "epoch", None)}
            items = begin()
        else:
            with random_state.preserved(), self._at_epoch(self.start["epoch"]):
                self.restore(self.start)
                items = begin()
                deque(itertools.islice(items, self.batches), maxlen=0)
        yield from items

    @contextlib.contextmanager
    def _at_epoch(self, epoch: int | None) -> Iterator[None]:
        """The position is in that epoch's order, whichever the script has set since."""
        if self.sampler is None or epoch is None:
            yield
            return
        own = self.sampler.epoch
        self.sampler.set_epoch(epoch)
        try:
            yield
        finally:
            self.sampler.set_epoch(own)


class _Indices:
    def __init__(self, sampler: Any, position: _Position) -> None:
        self._sampler = sampler
        self._position = position

    def __iter__(self) -> Iterator[Any]:
        return self._position.follow(lambda: iter(self._sampler))

    def __len__(self) -> int:
        return len(self._sampler)
