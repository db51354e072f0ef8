"""Checks that a forward pass leaves nothing behind that another micro-batch could pick up."""

from __future__ import annotations

import contextvars
from typing import Any

import torch

from overspill.core import torch_internals
from overspill.core.interleaving.contents import Contents
from overspill.core.interleaving.reach import SCALARS
from overspill.core.interleaving.shared_state import Flag, SharedState
from overspill.core.ranks.interface import Group
from overspill.core.ranks.joining import GROUP_NAME

# The beginnings of the modules whose autograd functions only compute.
_KNOWN_LIBRARIES = (
    *("torch.", "overspill.", "transformers.", "peft.", "trl.", "bitsandbytes."),
    *("causal_conv1d", "fla.", "flash_attn", "liger_kernel", "mamba_ssm"),
)


def has_foreign_backward(loss: torch.Tensor) -> bool:
    """Whether the backward pass will run code that might draw numbers or change shared state."""
    seen = {loss.grad_fn} - {None}
    unvisited: list[Any] = list(seen)
    while unvisited:
        node = unvisited.pop()
        function = torch_internals.function_of(node)
        if function is not None and not function.__module__.startswith(_KNOWN_LIBRARIES):
            return True
        new = {target for target, _ in node.next_functions if target and target not in seen}
        seen |= new
        unvisited += new
    return False


def script_collectives(group: Group) -> int:
    """A count that rises with each collective of the script's own."""
    return torch_internals.collectives_besides(GROUP_NAME) if group.size > 1 else 0


class Checks:
    """Each check returns what has changed, if that rules interleaving out."""

    def __init__(
        self, state: SharedState, contents: Contents, *, allows_late_changes: bool
    ) -> None:
        """A *late* change comes after a forward pass has entered its last unit. It does harm only
        if the next forward pass reads it early, which cannot be seen."""
        self.state, self._allows_late_changes = state, allows_late_changes
        self._contents = contents
        self.flags: list[Flag] = []
        self._usual: list[Any] | None = None  # the flags' values; None while they are being learned
        self._is_current = True
        self._context = dict(contextvars.copy_context())  # of which each micro-batch has a copy

    def use_flags(self, flags: list[Flag]) -> None:
        """From now on, each micro-batch has values of its own for these, and for no others."""
        self.flags, self._usual = flags, [flag.get() for flag in flags]
        self.state.accept()

    def put_flags_back(self) -> list[Any]:
        """Returns the values for `set_flags`."""
        if self._usual is None:
            return []
        own = [flag.get() for flag in self.flags]
        self.set_flags(self._usual)
        return own

    def set_flags(self, values: list[Any]) -> None:
        for flag, value in zip(self.flags, values, strict=False):
            flag.set(value)

    def skip(self) -> None:
        """What has run since the last check may change the state, as a backward pass may."""
        self._is_current = False

    def before_turn(self) -> None:
        if not self._is_current:
            self.state.accept()
            self._is_current = True

    def after_turn(self, *, is_before_all: bool) -> str | None:
        """In the middle of a forward pass, with the flags put back. A switch may be set before any
        other micro-batch has begun: if that is no single event, it shows again at the next one."""
        changes = self.state.changes()
        if self._usual is None:
            seen = (change.flag for change in changes if change.flag is not None)
            self.flags = list(dict.fromkeys([*self.flags, *seen]))
            changes = [each for each in changes if each.flag is None and not each.is_switch]
        elif changes and is_before_all and all(each.is_switch for each in changes):
            self.use_flags(self.flags)
            return None
        return changes[0].label if changes else None

    def after_forward(self, *, is_in_order: bool) -> str | None:
        self._is_current = False
        changes, flags = self.state.changes(), set(self.flags)
        if self._usual is None:  # no other micro-batch has begun
            switched = {each.flag for each in changes if each.is_switch}
            self.flags = [flag for flag in self.flags if flag not in switched]
            changes = [each for each in changes if not each.is_switch]
        for change in changes:
            is_allowed = is_in_order and self._allows_late_changes
            if change.flag in flags or not is_allowed:
                return change.label
        for variable, value in contextvars.copy_context().items():
            if not self._allows_late_changes and _is_set_anew(variable, value, self._context):
                return variable.name
        return None

    def after_first_backward(self) -> str | None:
        changes = self.state.changes()
        return changes[0].label if changes else self.after_first_forward()

    def after_first_forward(self) -> str | None:
        """For what takes too long to compare after every turn."""
        if self._allows_late_changes:
            return None
        return self.state.change_in_long_containers() or self._contents.change()

    def roll_back(self) -> None:
        self.state.roll_back()
        self._contents.roll_back()


def _is_set_anew(variable: contextvars.ContextVar[Any], value: Any, old: dict[Any, Any]) -> bool:
    """Some libraries, such as `decimal`, make a variable's object at its first use."""
    if variable in old:
        return value is not old[variable]
    try:
        return value is not contextvars.Context().run(variable.get)
    except LookupError:
        return value is not None and isinstance(value, (*SCALARS, torch.Tensor))
