"""One backward pass on many ranks: it ends with the same mean gradients on all, as under DDP.

Autograd makes this rank's own gradient, its *part*, as usual. The part stays in `.grad` until every
rank has one or has finished without. Then it is averaged into the sharded gradient, the *total*,
which takes its place when the pass ends. A local gradient from before counts toward the part.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from overspill import _native
from overspill.core.cache.device_cache import CachedTensor
from overspill.core.paging import rank_optimizers
from overspill.core.paging.accumulation import CARRIED_DTYPES, PLAIN_PARTS, add_with_carry
from overspill.core.paging.leasing import new_gradient
from overspill.core.paging.storage import Role, Storage
from overspill.core.paging.tensor import PagedTensor, matches, page_gradient, storage_of
from overspill.core.paging.view import View
from overspill.core.ranks import resharding, whole
from overspill.core.ranks.exchange import IN_FLIGHT, Exchange
from overspill.core.ranks.group import digest
from overspill.core.ranks.job import Job
from overspill.core.ranks.ledger import Entries
from overspill.core.ranks.members import Member
from overspill.core.ranks.reduction import Carry, Summand
from overspill.core.torch_internals import accumulation_hooks_of, gradient_hooks_of, version_of

_HOOK_CURE = (
    "In a backward hook each rank has a gradient of its own. Change the weight in an optimizer's "
    "step(), which averages the gradient first, or after backward()."
)


class _Total(NamedTuple):
    """A sharded gradient that is out of `.grad` during the pass, with the stored tensors and the
    factor that it had when it was taken out."""

    gradient: PagedTensor
    stored: list[CachedTensor]
    factor: float


class _Shown(NamedTuple):
    """The sum of the total and the part, which a parameter's hooks see in `.grad`."""

    gradient: PagedTensor
    part: PagedTensor
    stamp: Any  # what `_stamp` gives for the sum, unless a hook writes to the sum


class Pass:
    def __init__(self, job: Job) -> None:
        self.fresh_bytes = 0
        self._job, self._ranks, self._members = job, job.exchange, job.members
        self._ready: dict[int, PagedTensor] = {}
        self._totals: dict[int, _Total] = {}
        self._guarded: set[CachedTensor] = set()
        self._shown: dict[int, _Shown] = {}
        self._with_graphs: dict[int, torch.Tensor] = {}  # the parts that `create_graph` has made
        self._reduced: set[int] = set()
        self._replicas: set[int] = set()  # the replicas that have got a gradient on this rank
        self._untold: dict[int, str | None] = {}
        self._is_new = True
        self._ending: set[int] | None = None  # the weights to average, if not all
        self._stamps: dict[int, Any] = {}

    def expect(self, member: Member) -> None:
        """Notes a member of a graph that is about to run, and takes its total out of `.grad`."""
        parameter = member.parameter()
        if member.number not in self._stamps:
            self._stamps[member.number] = _stamp(parameter)
        if isinstance(parameter, PagedTensor):
            self._set_aside(member, parameter)

    def withdraw(self, member: Member, incoming: tuple[Any, ...]) -> None:
        """The hook before autograd adds to a gradient: no round may take the gradient meanwhile."""
        parameter = member.parameter()
        if not isinstance(parameter, PagedTensor) or incoming[0] is None:
            return
        self._ready.pop(member.number, None)
        self._set_aside(member, parameter)
        has_hooks = len(accumulation_hooks_of(parameter) or ()) > 1  # one is the sink
        if has_hooks and member.number in self._totals and member.number not in self._reduced:
            self._show_sum(member.number, parameter, incoming[0])

    def after_part(self, member: Member, *_: Any) -> None:
        """The hook after autograd has added to a gradient."""
        if (step := self._job.step) is not None and step.defers_averaging:
            member.is_unsynced = True
        else:
            self.offer(member)

    def offer(self, member: Member) -> None:
        parameter = member.parameter()
        if parameter is None:
            return
        member.is_unsynced = False
        if not isinstance(parameter, PagedTensor):
            if parameter.grad is not None:
                self._replicas.add(member.number)
            return
        was_ready = self._ready.pop(member.number, None) is not None
        if member.number in self._shown:
            self._take_sum_back(member.number, parameter)
        self._set_aside(member, parameter)
        if parameter.grad is not None:
            self.fresh_bytes += 0 if was_ready else parameter.numel() * parameter.grad.itemsize
            self._ready[member.number] = parameter

    def ready(self) -> list[int]:
        return [number for number, weight in self._ready.items() if not _is_in_use(weight.grad)]

    def remaining(self) -> list[int]:
        return [each for each in self._ready if self._ending is None or each in self._ending]

    def entries(self) -> Entries:
        entries = Entries(self._is_new, list(self._untold.items()))
        self._is_new, self._untold = False, {}
        return entries

    def guards(self, tensor: CachedTensor) -> bool:
        return tensor in self._guarded

    def hand_over(self, weight: int, is_disputed: bool) -> list[Summand]:
        member = self._members.by_number[weight]
        parameter = _live_parameter(member)
        self._ready.pop(weight, None)
        self._reduced.add(weight)
        if parameter.grad is not None and parameter.grad.requires_grad:
            self._with_graphs[weight] = parameter.grad
        gradient, parameter.grad = _own_part(parameter), None
        if is_disputed and weight in self._totals:
            with torch.no_grad():  # the ranks' totals differ, so each is a part of its rank's
                parameter.grad = self._release(weight).add_(gradient)
            gradient, parameter.grad = _own_part(parameter), None
        parts = _stored_of(storage_of(gradient))
        if weight in self._totals:
            gradient = self._release(weight)
            storage = storage_of(gradient)
            factor, storage.factor = storage.factor, 1.0
        else:
            storage, factor = storage_of(gradient), 0.0
            storage.zero_gradient()
            for each in _stored_of(storage):
                self._ranks.shards.register(each)
        storage.parts += 1
        self._hold(weight, gradient)
        wire_dtype = torch.promote_types(parts[0].dtype, member.wire_dtype or torch.float32)
        return [
            Summand(part, tile.stored, factor, wire_dtype, _carry_for(self._ranks, tile))
            for part, tile in zip(parts, storage.tiles, strict=True)
        ]

    def finish(self, strangers: Iterable[torch.Tensor]) -> None:
        """`strangers` have got a gradient in this pass, and are no members."""
        for member in self._members.by_number:
            if member.is_unsynced and not member.is_local:
                self.offer(member)
        for member, parameter in self._members.all_paged():
            if member.number not in self._ready and not member.is_local:
                self._set_aside(member, parameter)
        self._average("backward()", strangers)
        for number in self._stamps:
            self._members.by_number[number].syncing.is_awaited = False

    def average_for_step(self, barrier: str, parameters: list[torch.Tensor]) -> None:
        """Ends the pass for these parameters only, since a hook is about to step them."""
        ranks, found = self._ranks, list(filter(None, map(self._members.averaged, parameters)))
        names = [member.name for member in found]
        if not ranks.group.barrier(barrier, names):
            resharding.require_alike(ranks.group, barrier, names)
        for member in found:
            self.expect(member)
            self.offer(member)
        self._ending = {member.number for member in found}
        self._average(barrier, parameters)
        self._ending = None

    def after_step(self, barrier: str, parameters: list[torch.Tensor]) -> None:
        """Reshards the stepped weights at once, so that no rank stores a whole model."""
        found = filter(None, map(self._members.averaged, parameters))
        self._reshard_weights(barrier, [member.number for member in found])

    def _average(self, barrier: str, strangers: Iterable[torch.Tensor]) -> None:
        ranks, optimizers = self._ranks, rank_optimizers.holders(self._job, strangers)
        replicas = sorted(filter(self._is_ending, self._replicas))
        written = self._written() if self._ending is None else []
        # The ranks nearly always agree on these lists, and then only a digest travels.
        news = [replicas, written, [0] * bool(optimizers)]
        if not ranks.end_backward(barrier, digest(news)):
            news = ranks.group.decide(news, _united)
        self._restore_totals()
        replicas, written, has_optimizers = news
        if has_optimizers:
            enrolled = rank_optimizers.enrol(self._job, optimizers, has_run=True)
            own = [each.number for each in enrolled if _has_plain_gradient(each.parameter())]
            replicas = ranks.group.decide([[*replicas, *own]], _united)[0]
        self._replicas.difference_update(replicas)
        _average_replicas(ranks, [self._members.by_number[number] for number in replicas])
        if written:
            self._reshard_weights("the end of a backward pass that wrote weights", written)

    def _is_ending(self, number: int) -> bool:
        return self._ending is None or number in self._ending

    def _restore_totals(self) -> None:
        ranks, reduced = self._ranks, sorted(filter(self._is_ending, self._reduced))
        totals = [each for number in reduced for each in self._totals[number].stored]
        own = [each.cache.shard_sum_of_squares(each) for each in totals]
        carries = (storage_of(self._totals[number].gradient).carry for number in reduced)
        for each in (*totals, *(x for carry in filter(None, carries) for x in _stored_of(carry))):
            each.cache.end_shard_writes(each)
        # No rank gets past this before every shard is stored.
        sums = torch.tensor([*own, 0], dtype=torch.float64, device="cpu")
        ranks.group.wait_for([ranks.group.gloo.allreduce([sums])])
        for total, value in zip(totals, sums.tolist(), strict=False):
            total.sum_of_squares = value
        self._reduced.difference_update(reduced)
        for number in list(filter(self._is_ending, self._totals)):
            gradient, self._untold[number] = self._release(number), None
            with_graph = self._with_graphs.pop(number, None)
            if with_graph is not None:  # the mean's values, and this rank's way back from them
                with ranks.group.alone():
                    with_graph.data = gradient.to_plain()
            if (parameter := self._members.by_number[number].parameter()) is not None:
                parameter.grad = gradient if with_graph is None else with_graph

    def _set_aside(self, member: Member, parameter: PagedTensor) -> None:
        gradient: Any = parameter.grad
        if member.number in self._totals or not _fits(gradient, parameter):
            return
        storage = storage_of(gradient)
        if storage.shard_id is not None and storage.tiles[0].stored not in self._guarded:
            storage.before_change()  # a write through a raw pointer makes it local only now
            if storage.shard_id is not None:
                self._untold[member.number] = _terms_of(storage)
                self._hold(member.number, gradient)
                parameter.grad = None

    def _hold(self, number: int, gradient: PagedTensor) -> None:
        storage = storage_of(gradient)
        self._totals[number] = _Total(gradient, _stored_of(storage), storage.factor)
        self._guarded.update(_stored_of(storage))

    def _release(self, number: int) -> PagedTensor:
        gradient, stored, factor = self._totals.pop(number)
        self._guarded.difference_update(stored)
        storage = storage_of(gradient)
        # Scaling and zeroing take no lease, and so get past the guard.
        if _stored_of(storage) != stored or repr(storage.factor) != repr(factor):
            raise _native.Error(IN_FLIGHT)
        return gradient

    @contextlib.contextmanager
    def _borrowing(self, number: int) -> Iterator[PagedTensor]:
        """Lifts the guard from a total that no rank has begun to add to."""
        total = self._release(number)
        with torch.no_grad():
            yield total
        self._hold(number, total)

    def _show_sum(self, number: int, parameter: PagedTensor, incoming: torch.Tensor) -> None:
        """As under DDP, the hooks see what all the micro-batches have added up to."""
        with self._borrowing(number) as total:
            shown = page_gradient(parameter, total, total.dtype)
            part = page_gradient(parameter, incoming.detach(), total.dtype)
            if parameter.grad is not None:
                shown.add_(parameter.grad)
                part.add_(parameter.grad)
        key, generation = _stamp(shown)
        generation += len(storage_of(shown).tiles)  # autograd adds once to each
        self._shown[number] = _Shown(shown, part, (key, generation))
        parameter.grad = shown

    def _take_sum_back(self, number: int, parameter: PagedTensor) -> None:
        shown, part, stamp = self._shown.pop(number)
        if parameter.grad is shown and (_stamp(shown), storage_of(shown).factor) == (stamp, 1):
            total = self._totals[number].gradient
            shown.rebind(storage_of(total), View.of(total))  # a hook may have kept it
            parameter.grad = part
            return
        # A hook has changed the sum, so `.grad` now replaces both the total and the part.
        total, self._untold[number] = self._release(number), None
        if parameter.grad is shown:
            total.rebind(storage_of(shown), View.of(shown))

    def _written(self) -> list[int]:
        found = []
        for number, stamp in sorted(self._stamps.items()):
            parameter = self._members.by_number[number].parameter()
            if parameter is not None and _stamp(parameter) != stamp:
                found.append(number)
        return found

    def _reshard_weights(self, barrier: str, numbers: list[int]) -> None:
        checks, replicas = [], []
        for member in (self._members.by_number[number] for number in numbers):
            parameter = member.parameter()
            if isinstance(parameter, PagedTensor):
                checks.append(resharding.Check(member.name, storage_of(parameter).for_reading()))
            elif parameter is not None:
                replicas.append((member, parameter))
        resharding.reshard(self._ranks.shards, barrier, checks, cure=_HOOK_CURE)
        if replicas:
            rank_optimizers.require_equal(self._job.group, barrier, replicas, _HOOK_CURE)
        for number in numbers:
            if (parameter := self._members.by_number[number].parameter()) is not None:
                self._stamps[number] = _stamp(parameter)


def _stored_of(storage: Storage) -> list[CachedTensor]:
    return [tile.stored for tile in storage.tiles]


def _terms_of(total: Storage) -> str:
    """What the ranks must agree on before each adds to its shard of the total."""
    carry = (
        min(total.parts, PLAIN_PARTS) if total.carry is None else f"carry {total.carry.shard_id}"
    )
    return f"{total.shard_id} times {total.factor}, {carry}"


def _carry_for(ranks: Exchange, total: Storage) -> Carry | None:
    """The sharded carry of a total that is about to be added to. Every rank must call this."""
    old = total.carry
    if total.dtype not in CARRIED_DTYPES or (old is None and total.parts <= PLAIN_PARTS):
        return None
    if old is not None and old.shard_id is not None and old.stored.count == total.count:
        return Carry(old.stored, add_with_carry)
    # The carry is stored as 16-bit elements, so that its shards line up with the total's.
    carry = total.carry = Storage(total.runtime, torch.int16, total.count, total.device)
    carry.stored = total.runtime.store.create_state(_native.DType.BFLOAT16, total.count)
    if old is None:
        ranks.shards.register(carry.stored)
    else:
        carry.fill(carry.whole, old.read(old.whole))
        resharding.keep_shard(ranks.shards, carry.stored, None)
    return Carry(carry.stored, add_with_carry, is_zero=old is None)


def _stamp(tensor: Any) -> Any:
    """A value that changes whenever the tensor is written."""
    if not isinstance(tensor, PagedTensor):  # a write through `.data` leaves the version as it is
        has_hooks = gradient_hooks_of(tensor) or accumulation_hooks_of(tensor)
        return whole.checksums([tensor]) if has_hooks else version_of(tensor)
    return storage_of(tensor).stamp()


def _has_plain_gradient(parameter: Any) -> bool:
    return not isinstance(parameter, PagedTensor) and parameter.grad is not None


def _united(answers: list[list[list[int]]]) -> list[list[int]]:
    return [sorted(set().union(*lists)) for lists in zip(*answers, strict=True)]


def _live_parameter(member: Member) -> Any:
    if (parameter := member.parameter()) is None:
        raise _native.Error(f"Another rank has a gradient for {member.name}, which is gone here")
    return parameter


def _average_replicas(ranks: Exchange, members: list[Member]) -> None:
    parameters = list(map(_live_parameter, members))
    dense = [
        torch.zeros_like(each, dtype=each.grad_dtype) if each.grad is None else each.grad.to_dense()
        for each in parameters
    ]
    # A rank that has no gradient cannot tell whether the others' are sparse.
    own = [i for i, each in enumerate(parameters) if each.grad is not None and each.grad.is_sparse]
    sparse = ranks.group.decide([own], _united)[0] if parameters else []
    whole.average(ranks, dense)
    for index, (parameter, mean) in enumerate(zip(parameters, dense, strict=True)):
        parameter.grad = mean.to_sparse(1) if index in sparse else mean


def _is_in_use(gradient: Any) -> bool:
    """Whether an operator holds the gradient. An operator can start a round while it waits for
    its other operands, and the round must not take the gradient away."""
    if not isinstance(gradient, PagedTensor) or storage_of(gradient).origin is not None:
        return False
    tiles = (each for each in storage_of(gradient).tiles if each.origin is None)
    return any(x.stored.buffer is not None and x.stored.buffer.is_held for x in tiles)


def _fits(gradient: Any, parameter: PagedTensor) -> bool:
    dtype = parameter.grad_dtype or parameter.dtype
    return matches(gradient, parameter, dtype) and storage_of(gradient).role is Role.GRADIENT


def _own_part(parameter: PagedTensor) -> PagedTensor:
    """The parameter's gradient, local and with no factor."""
    gradient: Any = parameter.grad
    dtype = parameter.grad_dtype or parameter.dtype
    if gradient is None:
        return new_gradient(parameter, View.of(parameter).packed(dtype))
    if not _fits(gradient, parameter) or any(x.shard_id for x in storage_of(gradient).tiles):
        return page_gradient(parameter, gradient, dtype)
    storage_of(gradient).for_writing()
    return gradient
