"""Decides which micro-batch runs next.

No micro-batch overtakes an earlier one where that could show. So each gradient gets its parts, and
the end of each forward pass its side effects, in the plain loop's order.
"""

from __future__ import annotations

import enum
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from overspill._native import MOST_INTERLEAVED

NO_UNIT = -1


class Phase(enum.Enum):
    NEW = enum.auto()
    FORWARD = enum.auto()
    BETWEEN = enum.auto()  # it has its loss, and has changed no gradient
    BACKWARD = enum.auto()
    ENDED = enum.auto()  # with a result, unless it was cancelled


@dataclass(eq=False)
class MicroBatch:
    index: int
    batch: Any
    phase: Phase = Phase.NEW
    is_cancelled: bool = False  # it must unwind, and may then run again from its start
    unit: int = NO_UNIT  # that it is in, or waits for
    visits: Counter[int] = field(default_factory=Counter)  # to each unit, in its forward pass
    last_unit: int = NO_UNIT  # of its forward pass
    passed: set[int] = field(default_factory=set)  # the units that its backward pass has reached
    held_bytes: int = 0  # allocated in its turns, and not freed
    growth_bytes: int = 0  # of `held_bytes` in its last turn
    most_held_bytes: int = 0
    result: Any = None
    place: Any = None  # in the random streams
    forward_end: Any = None  # the place at the end of its forward pass
    packer: Any = None  # of its activations

    @property
    def is_in_forward(self) -> bool:
        return self.phase in (Phase.NEW, Phase.FORWARD)

    @property
    def rank(self) -> int:
        """For the stashes of this turn. Backward passes take the turns in reverse, but within each
        the first micro-batch comes first."""
        return (self.visits.total() + 1) * MOST_INTERLEAVED - self.index


@dataclass
class Branches:
    """What earlier steps have shown of the ways through the units."""

    unit_count: int = 0
    skipped: set[int] = field(default_factory=set)  # by some forward pass
    last: set[int] = field(default_factory=set)  # of some forward pass

    def forget(self, unit_count: int) -> None:
        self.unit_count, self.skipped, self.last = unit_count, set(), set()

    def learn(self, done: list[MicroBatch]) -> None:
        for each in done:
            self.skipped |= set(range(self.unit_count)) - each.visits.keys()
            self.last.add(each.last_unit)

    def is_optional(self, unit: int) -> bool:
        """As an expert is: a forward pass may go there while an earlier one is elsewhere."""
        return unit in self.skipped and unit not in self.last


class Order:
    """A *round* gives a turn to each micro-batch of the cohort that waits for one unit. The cohort
    is as many of the first unfinished micro-batches as memory allows."""

    def __init__(
        self, micro_batches: list[MicroBatch], branches: Branches, begin_round: Callable[[], None]
    ) -> None:
        self.width = 1
        self.leader: MicroBatch | None = None  # of the round
        self._micro_batches, self._branches, self._begin_round = (
            micro_batches,
            branches,
            begin_round,
        )
        self._limit_bytes = 0  # for all that the waiting micro-batches hold
        self._expected_bytes = 0  # of that
        self._cohort: list[MicroBatch] = []
        self._round: deque[MicroBatch] = deque()

    def next(self, last: MicroBatch) -> MicroBatch | None:
        """None once all have ended."""
        live = [each for each in self._micro_batches if each.phase is not Phase.ENDED]
        if cancelled := [each for each in live if each.is_cancelled]:
            return cancelled[-1]
        self._round = deque(each for each in self._round if each in live)
        if self._round and self._would_overfill(last, live):
            self._cohort = [each for each in self._cohort if each.index < self._round[0].index]
            self._round.clear()
        if self._round:
            return self._round.popleft()
        self._cohort = [each for each in self._cohort if each in live] or live[: self.width]
        if new := [each for each in self._cohort if each.phase is Phase.NEW]:
            return new[0]
        if not self._cohort:
            return None
        self._plan_round()
        self._begin_round()
        self.leader = self._round.popleft()
        return self.leader

    def widen(self, limit_bytes: int, waiting_bytes: int) -> None:
        """Begins with equal cohorts, in which each is expected to hold `waiting_bytes`."""
        count, widest = len(self._micro_batches), max(1, limit_bytes // max(1, waiting_bytes))
        self.width = math.ceil(count / math.ceil(count / widest))
        self._limit_bytes, self._cohort = limit_bytes, []
        self._expected_bytes = self.width * waiting_bytes

    def narrow(self) -> None:
        self.width, self._cohort = 1, []
        self._round.clear()

    def is_round_roomy(self) -> bool:
        """Whether the round has more turns, in which the waiting can hardly outgrow the limit."""
        held_bytes = sum(each.held_bytes for each in self._cohort)
        return bool(self._round) and 2 * max(held_bytes, self._expected_bytes) <= self._limit_bytes

    def has_company(self) -> bool:
        return len(self._cohort or self._micro_batches[: self.width]) > 1

    def may_enter(self, own: MicroBatch, before: list[MicroBatch] | None = None) -> bool:
        """Whether it may go on in its unit now, or after the micro-batches `before` have."""
        others = [each for each in self._micro_batches[: own.index] if each not in (before or ())]
        others, unit = [each for each in others if each.phase is not Phase.ENDED], own.unit
        if own.is_in_forward:
            return self._branches.is_optional(unit) or all(
                each.visits[unit] > own.visits[unit] for each in others if each.is_in_forward
            )
        return not any(each.is_in_forward for each in self._micro_batches[: own.index]) and all(
            unit not in each.visits or unit in each.passed for each in others
        )

    def _would_overfill(self, last: MicroBatch, live: list[MicroBatch]) -> bool:
        """The next turn is expected to allocate what the last one did."""
        is_large = last.growth_bytes > self._limit_bytes // 16 and last.index < self._round[0].index
        held_bytes = sum(each.held_bytes for each in live)
        return is_large and held_bytes + last.growth_bytes > self._limit_bytes

    def _plan_round(self) -> None:
        """Micro-batches that lag behind the first, or have a branch of their own, go before it."""
        first, *others = self._cohort
        choices = [each for each in others if each.unit != first.unit and self.may_enter(each)]
        if not choices or self._branches.is_optional(first.unit):
            choices.append(first)
        unit = min(choices, key=_earliness).unit
        chosen: list[MicroBatch] = []
        for each in self._cohort:
            if each.unit == unit and self.may_enter(each, chosen):
                chosen.append(each)
        self._round = deque(chosen)


def _earliness(micro_batch: MicroBatch) -> tuple[int, int]:
    """Units are numbered much as a forward pass uses them."""
    return (0, micro_batch.unit) if micro_batch.is_in_forward else (1, -micro_batch.unit)
