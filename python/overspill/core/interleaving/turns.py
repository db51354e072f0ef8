"""A step whose micro-batches take turns at each unit of the weights.

Unless the last step was interleaved, the first micro-batch runs its forward pass alone, which shows
whether the others may follow. After that, every turn of a forward pass is checked. A *surprise*
cancels the micro-batches that it could affect, and those run again in sequence.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from overspill.base.signals import uninterrupted
from overspill.core.interleaving.checks import Checks, has_foreign_backward, script_collectives
from overspill.core.interleaving.contents import Contents
from overspill.core.interleaving.draws import Draws, Pace
from overspill.core.interleaving.gauge import Gauge
from overspill.core.interleaving.order import NO_UNIT, Branches, MicroBatch, Order, Phase
from overspill.core.interleaving.sequence import Sequence, Task
from overspill.core.interleaving.setting import Setting
from overspill.core.interleaving.shared_state import Flag, SharedState
from overspill.core.interleaving.streams import same
from overspill.core.interleaving.threads import Threads
from overspill.core.model.activations import Packer
from overspill.core.paging import Role, Storage, held_gradients
from overspill.core.paging.rank_gradients import averaging
from overspill.core.torch_internals import is_in_backward

_CHANGES = "the loss function changes `{}`, which all micro-batches share"
_DRAWS_LATE = "the backward pass draws random numbers"
_MOST_SURPRISES = 2
_LEAST_SLACK_BYTES = 2 << 20
_LEAST_HOST_SLACK_BYTES = 16 << 20  # the count there includes the graphs' own nodes
_THREADS_BYTES = 32 << 20  # about what their stacks and heaps take in any case


class _Cancelled(BaseException):
    """Unwinds a micro-batch."""


@dataclass
class Habit:
    """What a loss function did in earlier steps. A habit changes the order, but never a bit."""

    was_interleaved: bool = False
    has_spared_large_tensors: bool = False  # when they were compared
    surprises: list[str] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    pace: Pace = field(default_factory=Pace)
    branches: Branches = field(default_factory=Branches)
    peak_bytes: int = 0  # of one micro-batch between two units, if it spilled nothing
    waiting_bytes: int = 0  # the most that one held while it waited


class Turns(Sequence):
    def __init__(self, task: Task, batches: Iterable[Any], setting: Setting, habit: Habit) -> None:
        super().__init__(task, batches, setting.obstacle)
        self._setting, self._habit, self._runtime = setting, habit, setting.runtime
        self._job, self._takes_turns = setting.runtime.job, setting.obstacle is None
        self._listed = batches if isinstance(batches, list) else []
        self._rest = iter(batches)
        self._all = [MicroBatch(0, next(self._rest))]
        self._running = self._all[0]
        self._order = Order(self._all, habit.branches, setting.begin_round)
        self._threads = Threads(self._job.group, self._fail)
        self._failure: BaseException | None = None
        contents = Contents(setting.reach, thoroughly=not habit.has_spared_large_tensors)
        self._checks = Checks(
            SharedState(setting.reach), contents, allows_late_changes=setting.is_forced
        )
        device = self._runtime.device.torch_device
        self._draws = Draws(device, habit.pace, self._listed, forks=setting.is_forced)
        self._items: dict[int, dict[Any, Any]] = {}  # of the batches, which functions pop from
        self._is_checking, self._averages_once, self._has_drawn_late = True, False, False
        self._watches_backward = False
        self._collectives = script_collectives(self._job.group)
        self._exit_stack = contextlib.ExitStack()
        self._saved_bytes, self._gauge = 0, Gauge(self._runtime)

    def run(self) -> list[Any]:
        with self._exit_stack:
            self._run_threads()
            if self._failure is not None:
                try:
                    raise self._failure
                finally:
                    self._failure = None  # the traceback holds this object
            done = [each for each in self._all if not each.is_cancelled]
            self._draws.settle([each.place for each in done])
            self._remember(done)
            for each in self._all[len(done) :]:
                if each.index in self._items:
                    each.batch.update(self._items[each.index])
            rest = itertools.chain([each.batch for each in self._all[len(done) :]], self._rest)
            results = [each.result for each in done] + self._run_from(len(done), rest)
            self.sums.complete_all()
        return results

    def outcome(self) -> tuple[str, str | None, int]:
        width = self._order.width
        if self._reason is not None:
            return super().outcome()
        if width == len(self._all):
            return "interleaved", None, width
        reason = f"only {width} at a time can wait within the memory that one micro-batch takes"
        return "interleaved" if width > 1 else "sequential", reason, width

    @property
    def is_leading(self) -> bool:
        return not self._takes_turns or self._order.leader in (self._running, None)

    @property
    def defers_averaging(self) -> bool:
        return self._averages_once and not self._is_last

    @property
    def averages_at_its_end(self) -> bool:
        return self._averages_once

    @property
    def joins_passes(self) -> bool:
        return self._takes_turns or self._averages_once

    def before_use(self, storages: Iterable[Storage]) -> None:
        torch.clear_autocast_cache()
        if not (self._takes_turns and self._threads.is_running_here):
            return
        own = self._running
        if own.is_cancelled:
            raise _Cancelled
        if own.index == 0 and own.phase is Phase.FORWARD:
            self._saved_bytes = own.packer.spilled_bytes  # what comes later is never spilled
        for storage in storages:
            source = storage
            while (inner := getattr(source.origin, "source", None)) is not None:
                source = inner
            if (unit := self._setting.unit_of.get(source)) is not None:
                if unit != own.unit:
                    own.unit = unit
                    self._hand_over(own)
                    if own.phase is Phase.FORWARD:
                        own.visits[unit] += 1
                        own.packer.rank = own.rank
                if own.phase is Phase.BACKWARD and not torch.is_grad_enabled():  # no recomputation
                    own.passed.add(unit)
                return
            if source.role is Role.WEIGHT and own.phase is Phase.FORWARD and self._is_checking:
                self._surprise("a paged weight is used that the loss function does not lead to")
                return

    def before_hook(self) -> None:
        if not self._is_in_backward:
            self._object("the loss function puts a gradient hook on a tensor")

    def before_side_effect(self, what: str) -> None:
        self._object(what)
        super().before_side_effect(what)

    def _object(self, reason: str) -> None:
        if self._takes_turns and self._is_checking and self._threads.is_running_here:
            self._surprise(reason)

    def end_forward(self, loss: torch.Tensor) -> None:
        own = self._running
        if self._is_in_backward:
            return
        if self._takes_turns:
            if own.is_cancelled:
                raise _Cancelled
            own.packer.stop()
            own.forward_end = self._draws.streams.place()
            if self._is_checking:
                self._check_forward(own)
        is_alone = len(self._all) == 1
        if self._index == 0:
            self._decide(own, loss)
        if self._takes_turns:
            own.phase, own.last_unit = Phase.BETWEEN, own.unit
            if (is_alone and self._order.has_company()) or not self._order.may_enter(own):
                self._hand_over(own)
            own.phase = Phase.BACKWARD
            own.passed.add(own.unit)
        self._is_in_backward = True

    def _run_threads(self) -> None:
        first, habit = self._all[0], self._habit
        try:
            if self._takes_turns:
                if (count := self._setting.cut_units()) != habit.branches.unit_count:
                    habit.branches.forget(count)
                if habit.was_interleaved and not self._draws.objection():
                    self._add_followers(habit.flags, habit.waiting_bytes)
            self._run_in_turns(first)
        except BaseException as error:
            self._fail(error)
        with uninterrupted:
            self._threads.switch(self._leave(first))
            self._threads.join()
            self._end_turns()

    def _follow(self, own: MicroBatch) -> int:
        try:
            with self._threads.callers_settings():
                self._run_in_turns(own)
        except BaseException as error:
            self._fail(error)
        return self._leave(own)

    def _run_in_turns(self, own: MicroBatch) -> None:
        if own.is_cancelled:
            return
        own.phase = Phase.FORWARD
        own.packer = Packer(self._runtime, defers=not self._setting.spills_activations)
        own.packer.rank = own.rank
        if isinstance(own.batch, MutableMapping):
            self._items[own.index] = dict(own.batch)
        try:
            self._enter(own)
            with own.packer.packing() if self._takes_turns else contextlib.nullcontext():
                own.result = self._task.run(own.batch)
        except BaseException as error:
            if not (own.is_cancelled and isinstance(error, Exception | _Cancelled)):
                raise
        finally:
            self._checks.put_flags_back()
        own.place = self._draws.streams.place()
        if own.index == 0 and self._watches_backward and self._failure is None:
            self._check_first_backward(own)
        self._check_backward_draws(own)
        if self._has_drawn_late and own.index + 1 < len(self._all) and not own.is_cancelled:
            following = self._all[own.index + 1]
            following.place = following.forward_end = own.place
        self._runtime.device.free_thread_buffers()

    def _leave(self, own: MicroBatch) -> int:
        """Ends the micro-batch, and returns the thread to run next."""
        own.phase, own.packer = Phase.ENDED, None
        self._gauge.skip()
        self._checks.skip()
        return self._successor(own)

    def _successor(self, last: MicroBatch) -> int:
        """The caller's thread has the last turn."""
        try:
            successor = self._order.next(last)
        except BaseException as error:  # the store has failed
            self._fail(error)
            successor = self._order.next(last)
        return 0 if successor is None else successor.index

    def _hand_over(self, own: MicroBatch) -> None:
        flag_values = self._checks.put_flags_back()
        is_first = own.index == 0 and not own.visits
        try:
            if own.phase is not Phase.FORWARD:
                self._checks.skip()
            elif self._is_checking and (label := self._checks.after_turn(is_before_all=is_first)):
                self._surprise(_CHANGES.format(label), has_happened=True)
            elif len(self._all) == 1 and script_collectives(self._job.group) != self._collectives:
                # A rank may start a micro-batch again, or order the turns otherwise, by itself.
                self._object("the loss function calls a collective before the model has run")
            if not self._takes_turns:
                return
            if self._order.has_company():
                own.packer.store_waiting()
            self._runtime.device.free_thread_buffers()
            self._gauge.end_turn(own, may_wait=self._order.is_round_roomy())
            own.place = self._draws.streams.place()
            self._check_backward_draws(own)
            with uninterrupted:
                self._threads.switch(self._successor(own))
                self._enter(own)
        finally:
            self._checks.set_flags(flag_values)
        if own.is_cancelled:
            raise _Cancelled

    def _enter(self, own: MicroBatch) -> None:
        self._running, self._index = own, own.index
        self._is_in_backward = own.phase is Phase.BACKWARD
        self._task.resume(self._task.first_index + own.index)
        if own.place is not None:
            self._draws.streams.go_to(own.place)
        if own.phase is Phase.FORWARD and self._is_checking:
            self._checks.before_turn()
        self._gauge.begin_turn()

    def _end_turns(self) -> None:
        if self._takes_turns:
            self._takes_turns = False
            if self._running.packer is not None:
                self._running.packer.stop()
            try:
                self._setting.end_rounds()
            except Exception as error:
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if self._failure is None:
            self._failure = error
            if self._job.backward is not None:  # or the other ranks would hear of `_Cancelled`
                self._job.group.fail_with(error)
        for each in self._all:
            each.is_cancelled = True

    def _check_forward(self, own: MicroBatch) -> None:
        is_early = any(each.is_in_forward for each in self._all[: own.index])
        if label := self._checks.after_forward(is_in_order=not is_early):
            self._surprise(_CHANGES.format(label), has_happened=True)
        elif own.index == 0:
            label = self._checks.after_first_forward()
            self._habit.has_spared_large_tensors = label is None
            if label:  # any followers have written there too, which spoils the first as well
                self._surprise(_CHANGES.format(label), is_spoilt=len(self._all) > 1)
        if reason := self._draws.end_forward(own.index, own.forward_end):
            self._surprise(reason)

    def _check_first_backward(self, first: MicroBatch) -> None:
        """A backward pass cannot be undone, so the first has run before any other began."""
        reason = None if same(first.place, first.forward_end) else _DRAWS_LATE
        if label := self._checks.after_first_backward():
            reason = f"the backward pass changes `{label}`, which all micro-batches share"
        if reason is None:
            self._add_followers(self._checks.flags, first.most_held_bytes)
        else:
            self._reason = reason
            self._habit.surprises += [reason] * _MOST_SURPRISES

    def _check_backward_draws(self, own: MicroBatch) -> None:
        """From then on, each micro-batch goes on in the streams where the one before has ended."""
        is_due = own.phase is Phase.BACKWARD and len(self._all) > 1 and not self._setting.is_forced
        # Inside a recomputation, the streams are back where its forward pass found them.
        is_due = is_due and not (
            self._has_drawn_late or (is_in_backward() and torch.is_grad_enabled())
        )
        if is_due and not same(own.place, own.forward_end):
            self._has_drawn_late, self._reason = True, _DRAWS_LATE
            self._habit.surprises += [self._reason] * _MOST_SURPRISES
            self._order.narrow()

    def _surprise(
        self, reason: str, *, has_happened: bool = False, is_spoilt: bool = False
    ) -> None:
        """The running micro-batch goes on, unless an earlier one is still in its forward pass."""
        own = self._running
        if len(self._all) > 1 and self._reason is None:
            self._habit.surprises.append(reason)
        self._reason = self._reason or reason
        is_early = any(each.is_in_forward for each in self._all[: own.index])
        for each in reversed(self._all[own.index + (not (is_early or is_spoilt)) :]):
            if not (each.is_cancelled or each.is_in_forward or each.phase is Phase.BETWEEN):
                break  # it has added to the gradients
            each.is_cancelled = True
        self._order.narrow()
        if own.is_cancelled:
            if has_happened or is_spoilt:
                self._checks.roll_back()
            raise _Cancelled
        self._is_checking = False
        if len(self._all) == 1:
            self._end_turns()

    def _decide(self, first: MicroBatch, loss: torch.Tensor) -> None:
        """The way in which the ranks sum rests on this step alone, so a resumed run sums alike."""
        habit, is_alone = self._habit, len(self._all) == 1
        reason = self._reason or self._draws.objection()
        reason = reason or self._setting.objection(self._saved_bytes, len(self._listed))
        if (group := self._job.group).size > 1:
            group.barrier("accumulate")
            reason = next(filter(None, [reason, *group.all_gather(reason)]), None)
            self._averages_once = reason is None
        if self._averages_once:
            self._exit_stack.enter_context(held_gradients.keeping_aliases())
            self._exit_stack.enter_context(averaging(self._job, always=True))
        if len(habit.surprises) >= _MOST_SURPRISES:
            reason = reason or habit.surprises[-1]
        habit.was_interleaved = reason is None
        if reason is None and is_alone:
            habit.peak_bytes = self._gauge.peak_bytes
            self._setting.widen_windows()
            self._watches_backward = not self._setting.is_forced and has_foreign_backward(loss)
            if self._watches_backward:
                self._checks.state.accept()
            else:
                first.packer.store_waiting()
                self._add_followers(self._checks.flags, first.most_held_bytes)
        elif is_alone:
            self._reason = reason
            self._end_turns()
        elif reason is not None and group.size > 1:  # one rank has spilled already, and goes on
            self._reason = reason
            self._order.narrow()

    def _add_followers(self, flags: list[Flag], waiting_bytes: int) -> None:
        for batch in self._listed[1:]:
            each = MicroBatch(len(self._all), batch, place=self._draws.next_start())
            try:
                with uninterrupted:
                    self._threads.add(each.index, functools.partial(self._follow, each))
                    self._all.append(each)
                    next(self._rest)
            except RuntimeError as error:
                self._reason = f"the system refuses a thread: {error}"
                break
        self._checks.use_flags(flags)
        peak_bytes = self._habit.peak_bytes
        slack_bytes = (peak_bytes + self._runtime.working_budget_bytes()) // 10
        least_bytes = (
            _LEAST_HOST_SLACK_BYTES if self._runtime.device.is_host else _LEAST_SLACK_BYTES
        )
        self._order.widen(peak_bytes + max(slack_bytes, least_bytes), waiting_bytes)
        spilled_bytes = peak_bytes - self._order.width * waiting_bytes
        self._setting.lend_to_heap(max(0, spilled_bytes - _THREADS_BYTES))

    def _remember(self, done: list[MicroBatch]) -> None:
        habit = self._habit
        habit.branches.learn([each for each in done if each.last_unit != NO_UNIT])
        habit.flags, habit.peak_bytes = self._checks.flags, self._gauge.peak_bytes
        habit.waiting_bytes = max((each.most_held_bytes for each in done[1:]), default=0)
        habit.was_interleaved &= self._order.width > 1 and len(habit.surprises) < _MOST_SURPRISES
