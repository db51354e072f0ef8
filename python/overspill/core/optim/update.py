"""One parameter's part of a step: its operands, the ranks' checks on them, and the recording."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from overspill.core.optim import coded, master_holders, reserving
from overspill.core.optim.state import plain_moment
from overspill.core.paging import PagedTensor, Role, Storage, page_gradient, storage_of
from overspill.core.paging.storage import moment_dtype
from overspill.core.paging.tensor import matches
from overspill.core.ranks.resharding import Check


class Update:
    """`prepare` does all that can fail for want of room, and changes no value. Then `record`."""

    def __init__(self, parameter: PagedTensor, rule: Any) -> None:
        """`rule` may be shared by the parameters of a group."""
        self.parameter, self._rule = parameter, rule
        self.gradient = _gradient_storage(parameter)

    def prepare(self, optimizer: Any, earlier: Update | None) -> None:
        """`earlier` is the parameter's last update in this step: as in torch.optim, a parameter
        that is listed twice takes two steps."""
        parameter = self.parameter
        master_holders.adopt_loaded_master(optimizer, parameter)
        stored = optimizer.state.get(parameter, {})
        state = stored if earlier is None else {**stored, **earlier._entries}
        self._entries: dict[str, Any] = {}  # of the optimizer's state, once recorded
        if optimizer.counts_steps:
            self.step = int(state.get("step", 0)) + 1
            self._entries["step"] = torch.tensor(self.step, dtype=torch.float64, device="cpu")
        else:  # as in torch.optim.SGD, a new buffer is new for each listing
            is_new = all(stored.get(name) is None for name in optimizer.state_names[:1])
            self.step = 1 if is_new else 2

        self.moments: dict[str, PagedTensor] = {}
        is_coded = optimizer.codes_state_of(parameter)
        for name, first_value in self._rule.state:
            if is_coded and name in coded.KEYS:
                key, moment = coded.KEYS[name], coded.codes_from(parameter, name, state)
            else:
                key, moment = name, plain_moment(parameter, name, state, first_value)
            self.moments[key] = self._entries[key] = moment

        self.target = master_holders.target_of(optimizer, parameter)
        self._is_first_listing = earlier is None
        self._weight = storage_of(self.target)
        self._state = [storage_of(moment) for moment in self.moments.values()]
        for storage in (storage_of(parameter), self._weight, *self._state):
            storage.for_writing()
        self._weight.ensure_remainder(is_short=is_coded)
        self._make_room()
        self._gradient_scale = self.gradient.factor

    def gradient_check(self) -> Check:
        terms = f"clipped or scaled by {self.gradient.factor}"
        return Check(f"the gradient of {self._name()}", self.gradient.for_reading(), terms)

    def operand_checks(self) -> Iterator[Check]:
        if not self._is_first_listing or self.target is not self.parameter:
            return  # checked already, or each rank updates all of its own packed copy
        name, weight = self._name(), self._weight
        terms = ", ".join(f"{key} {value}" for key, value in self._rule.settings.items())
        yield Check(name, weight.for_reading(), f"step {self.step}, {terms}")
        if weight.remainder is not None:  # a write that was undone leaves zeros here
            yield Check(f"the master of {name}", weight.remainder.for_reading(), may_differ=True)
        for key, storage in zip(self.moments, self._state, strict=True):
            yield Check(f"the {key} of {name}", storage.for_reading())

    def record(self, optimizer: torch.optim.Optimizer) -> None:
        self._apply()
        if self._entries:
            state = optimizer.state[self.parameter]
            state.update(self._entries)
            for key in self.moments:  # the same moment in the other format
                state.pop(coded.KEYS.get(key) or coded.NAMES.get(key), None)
        if self.target is not self.parameter:
            self.parameter.copy_(self.target)

    def _make_room(self) -> None:
        operands = (each.tiles for each in (self._weight, *self._state, self.gradient))
        for weight, *others in zip(*operands, strict=True):
            reserving.make_room_for_update(weight, others)

    def _follow_edits(self) -> None:
        master_holders.follow_edits(self.target, self.parameter)

    def _apply(self) -> None:
        """Makes the update pending in the store."""
        rule, weight = self._rule, self._weight
        rule.step, rule.gradient_scale = self.step, self._gradient_scale
        self._follow_edits()
        operands = (each.tiles for each in (weight, self.gradient, *self._state))
        for tile, gradient, *state in zip(*operands, strict=True):
            weight.runtime.store.defer_update(
                rule,
                tile.stored,
                tile.remainder.stored if tile.remainder else None,
                gradient.stored,
                [each.stored for each in state],
            )

    def _name(self) -> str:
        member = self.gradient.runtime.job.members.paged(self.parameter)
        return "a parameter" if member is None else member.name


def _gradient_storage(parameter: PagedTensor) -> Storage:
    gradient: Any = parameter.grad
    dtypes = (parameter.dtype, moment_dtype(parameter.dtype))
    if not (matches(gradient, parameter, *dtypes) and storage_of(gradient).role is Role.GRADIENT):
        dtype = gradient.dtype if gradient.dtype in dtypes else dtypes[1]
        gradient = page_gradient(parameter, gradient, dtype)
    return storage_of(gradient)
