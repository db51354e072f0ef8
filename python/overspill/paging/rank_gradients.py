"""A backward pass on many ranks: it ends with the same mean gradients on all, as under DDP.

Autograd makes this rank's own gradient as usual. It stays in `.grad` until every rank has one or
has finished without, and then it is averaged into the shared gradient, which takes its place.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from overspill import _core
from overspill.paging.tensor import PagedTensor, matches, page_gradient
from overspill.paging.view import View
from overspill.ranks import settling
from overspill.ranks.collectives import GlooTransfer
from overspill.ranks.exchange import Exchange
from overspill.ranks.group import digest
from overspill.ranks.reduction import Summand


@dataclass
class Member:
    """A parameter that all ranks know by one number."""

    number: int
    name: str
    parameter: weakref.ref[PagedTensor]
    wire_dtype: torch.dtype | None = None


_members: list[Member] = []
_by_parameter = WeakIdKeyDictionary()
_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def member_of(parameter: torch.Tensor) -> Member | None:
    return _by_parameter.get(parameter)


def enrolled() -> dict[int, PagedTensor]:
    """The members that are still there, by their numbers."""
    found = ((member.number, member.parameter()) for member in _members)
    return {number: parameter for number, parameter in found if parameter is not None}


def enrol(parameter: PagedTensor, name: str) -> Member:
    """Every rank must enrol the same parameters in the same order."""
    member = member_of(parameter)
    if member is None:
        member = _by_parameter[parameter] = Member(len(_members), name, weakref.ref(parameter))
        _members.append(member)
    member.name = name
    return member


def watch(model: torch.nn.Module) -> None:
    _models.add(model)


def names_in_models() -> dict[int, str]:
    """The first name of each parameter, by its id."""
    named = [pair for model in _models for pair in model.named_parameters()]
    return {id(parameter): name for name, parameter in reversed(named)}


class _Pass:
    def __init__(self, ranks: Exchange) -> None:
        self._ready: dict[int, PagedTensor] = {}
        self.fresh_bytes = 0
        self._ranks = ranks
        self._totals: dict[int, PagedTensor] = {}
        self._reduced: dict[int, PagedTensor] = {}
        self._terms = []
        for member in _members:
            parameter = member.parameter()
            gradient: Any = None if parameter is None else parameter.grad
            if parameter is not None and _fits(gradient, parameter):
                storage = gradient._paged_storage
                if storage.share is not None:  # a private one counts as this rank's part
                    storage.before_change()
                    self._terms.append(
                        f"gradient {storage.share} of {member.name}, times {storage.factor}"
                    )
                    self._totals[member.number], parameter.grad = gradient, None

    def withdraw(self, member: Member, *_: Any) -> None:
        """Before autograd adds to a gradient, and the user's hooks see it."""
        self._ready.pop(member.number, None)

    def offer(self, member: Member, *_: Any) -> None:
        parameter = member.parameter()
        if parameter is not None and parameter.grad is not None:
            if member.number not in self._ready:
                self.fresh_bytes += parameter.numel() * parameter.grad.itemsize
            self._ready[member.number] = parameter

    def ready(self) -> list[int]:
        return [number for number, weight in self._ready.items() if not _is_in_use(weight.grad)]

    def remaining(self) -> list[int]:
        return list(self._ready)

    def hand_over(self, weight: int) -> Summand:
        member = _members[weight]
        parameter = member.parameter()
        if parameter is None:
            raise _core.Error(f"another rank has a gradient for {member.name}, which is gone here")
        self._ready.pop(weight, None)
        gradient, parameter.grad = _own_part(parameter), None
        storage = gradient._paged_storage
        part = storage.stored
        if weight in self._totals:
            storage = self._totals[weight]._paged_storage
            factor, storage.factor = storage.factor, 1.0
        else:
            factor, self._totals[weight] = 0.0, gradient
            storage.zero_gradient()
            self._ranks.slices.share(storage.stored)
        self._reduced[weight] = self._totals[weight]
        wire_dtype = torch.promote_types(part.dtype, member.wire_dtype or torch.float32)
        return Summand(part, storage.stored, factor, wire_dtype)

    def finish(self) -> None:
        ranks = self._ranks
        if not ranks.end_backward(digest(self._terms)):
            settling.require_alike(ranks, "backward()", self._terms)
        totals = [gradient._paged_storage.stored for gradient in self._reduced.values()]
        own = [each.stage.engine.sum_of_squares(each.stage.stored(each)) for each in totals]
        # No rank gets past this before every slice is stored.
        sums = torch.tensor([*own, 0], dtype=torch.float64, device="cpu")
        GlooTransfer(ranks.group, [ranks.group.gloo.allreduce([sums])]).wait()
        for total, value in zip(totals, sums.tolist(), strict=False):
            total.sum_of_squares = value
        for number, gradient in self._totals.items():
            if (parameter := _members[number].parameter()) is not None:
                parameter.grad = gradient


def _is_in_use(gradient: Any) -> bool:
    """By the very operator for whose other operands this rank has come to a round."""
    if not isinstance(gradient, PagedTensor) or gradient._paged_storage.origin is not None:
        return False
    buffer = gradient._paged_storage.stored.buffer
    return buffer is not None and buffer.is_held


def _fits(gradient: Any, parameter: PagedTensor) -> bool:
    dtype = parameter.grad_dtype or parameter.dtype
    return matches(gradient, parameter, dtype) and gradient._paged_storage.is_gradient


def _own_part(parameter: PagedTensor) -> PagedTensor:
    gradient: Any = parameter.grad
    dtype = parameter.grad_dtype or parameter.dtype
    if gradient is None:
        view = View.of(parameter).packed(dtype)
        return PagedTensor.over(parameter._paged_storage.new_gradient(dtype, view.numel), view)
    if not _fits(gradient, parameter) or gradient._paged_storage.share is not None:
        return page_gradient(parameter, gradient, dtype)
    gradient._paged_storage.before_write()
    return gradient


_depth = 0  # gradient checkpointing runs passes inside a pass


@contextlib.contextmanager
def averaging(ranks: Exchange) -> Iterator[None]:
    """Around a backward pass. It involves the other ranks only if `begin` is called."""
    global _depth
    _depth += 1
    try:
        yield
        if _depth == 1 and isinstance(ranks.gradients, _Pass):
            with torch.no_grad():
                ranks.gradients.finish()
    except BaseException as error:
        if ranks.gradients is not None:
            ranks.group.fail_with(error)
        raise
    finally:
        _depth -= 1
        if _depth == 0:
            ranks.gradients = None


def begin(ranks: Exchange) -> None:
    if ranks.gradients is None:
        ranks.group.check()
        ranks.gradients = _Pass(ranks)


def begin_if_needed(ranks: Exchange, leaves: Iterable[torch.Tensor]) -> None:
    """`leaves` are the tensors that will get a gradient."""
    strangers = []
    names = cache(names_in_models)  # most passes need none
    for leaf in leaves:
        if member_of(leaf) is not None:
            begin(ranks)
        elif not isinstance(leaf, torch.nn.Parameter):
            continue
        elif name := names().get(id(leaf)):
            raise _core.Error(
                f"{name} was added to the model after it was paged, so each rank would train a "
                "copy of its own. Call overspill.spill(model) again, on every rank."
            )
        elif isinstance(leaf, PagedTensor):
            raise _core.Error(
                "A copy of a paged model is about to get gradients, which would not be averaged "
                "over the ranks. Call overspill.spill(copy) on every rank, or freeze it."
            )
        else:
            strangers.append(leaf)
    if strangers and ranks.gradients is not None:
        warnings.warn(
            f"A parameter of shape {tuple(strangers[0].shape)} is in no paged model, so Overspill "
            "does not average its gradient over the ranks. Page its module too, or give it to one "
            "of Overspill's optimizers.",
            stacklevel=2,
        )


def follow(ranks: Exchange, accumulators: Iterable[Any], stack: contextlib.ExitStack) -> None:
    """Hooks the nodes of the graph that set `.grad`, until the stack is closed."""
    if isinstance(current := ranks.gradients, _Pass):
        for node in accumulators:
            if (member := member_of(node.variable)) is not None:
                stack.enter_context(node.register_prehook(partial(current.withdraw, member)))
                stack.enter_context(node.register_hook(partial(current.offer, member)))
