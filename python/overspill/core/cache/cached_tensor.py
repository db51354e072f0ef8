"""A cached tensor's role and state, and the transitions between its states."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod

from overspill import _native
from overspill.core.cache.buffers import Buffer

Role = _native.Role


class State(enum.Enum):
    """Where a tensor's values are. Values count as present once their copy has been queued.

    transition      from                     to
    attach          ABSENT                   INCOMPLETE
    filled          INCOMPLETE               CLEAN
    written         CLEAN, DIRTY             DIRTY; also from INCOMPLETE if all was written
    written_back    DIRTY                    CLEAN
    write_failed    CLEAN                    INCOMPLETE
    invalidate      CLEAN, DIRTY             INCOMPLETE
    detach          any                      ABSENT
    """

    ABSENT = enum.auto()  # no buffer
    INCOMPLETE = enum.auto()  # the buffer lacks some of the values
    CLEAN = enum.auto()  # the buffer has all values, and so has the store
    DIRTY = enum.auto()  # only the buffer has them


class Values(enum.Enum):
    """ZERO becomes WRITTEN at any change. A step makes a written gradient CONSUMED."""

    ZERO = enum.auto()  # as it was made, so there is nothing to fetch
    WRITTEN = enum.auto()
    CONSUMED = enum.auto()  # not worth fetching ahead


_CONTENTS = {
    State.ABSENT: _native.Contents.INCOMPLETE,
    State.INCOMPLETE: _native.Contents.INCOMPLETE,
    State.CLEAN: _native.Contents.CLEAN,
    State.DIRTY: _native.Contents.DIRTY,
}


class Entry(ABC):
    """The state of a `CachedTensor`. Only these methods change it, with the cache's lock held."""

    # A default of the class, because `__del__` also meets objects that Ctrl-C left half made.
    buffer: Buffer | None = None
    kind: _native.Kind | None = None  # None for a tensor that never stays

    def __init__(self, slot: _native.Slot) -> None:
        self.slot = slot  # the tensor as the residency policy knows it
        self.generation = 0  # counts changes of the values
        self._state, self._values = State.ABSENT, Values.ZERO

    @abstractmethod
    def write_back(self) -> None:
        """Queues the copy of a dirty buffer to the store, and calls `written_back`."""

    @property
    def is_current(self) -> bool:
        return self._state is State.CLEAN or self._state is State.DIRTY

    @property
    def is_dirty(self) -> bool:
        return self._state is State.DIRTY

    @property
    def values(self) -> Values:
        return self._values

    def attach(self, buffer: Buffer) -> None:
        self._move(State.INCOMPLETE, State.ABSENT)
        self.buffer = buffer

    def filled(self) -> None:
        self._move(State.CLEAN, State.INCOMPLETE)

    def written(self, *, whole: bool) -> None:
        """An operator has written the buffer. A part of an incomplete one must be written back."""
        state = State.DIRTY if whole or self.is_current else State.INCOMPLETE
        self._move(state, State.INCOMPLETE, State.CLEAN, State.DIRTY)
        self.generation += 1
        self._values = Values.WRITTEN

    def written_back(self) -> None:
        self._move(State.CLEAN, State.DIRTY)

    def write_failed(self) -> None:
        """The store still has the old values. A dirty buffer has the only ones, and is kept."""
        if self._state is State.CLEAN:
            self.invalidate()

    def invalidate(self) -> None:
        if self.is_current:
            self._move(State.INCOMPLETE, State.CLEAN, State.DIRTY)

    def changed_in_store(self) -> None:
        self.invalidate()
        self.generation += 1
        self._values = Values.WRITTEN

    def consume(self) -> None:
        if self._values is Values.WRITTEN:
            self._values = Values.CONSUMED

    def detach(self) -> Buffer | None:
        buffer, self.buffer = self.buffer, None
        self._move(State.ABSENT, self._state)
        return buffer

    def _move(self, state: State, *sources: State) -> None:
        assert self._state in sources, f"a cached tensor cannot go from {self._state} to {state}"
        self._state, self.slot.contents = state, _CONTENTS[state]
