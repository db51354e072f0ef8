"""The bytes behind a paged tensor and all of its views."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from overspill import _native
from overspill.core.cache import codes
from overspill.core.cache.cached_tensor import Role
from overspill.core.cache.copies import bytes_of
from overspill.core.cache.device_cache import TORCH_TYPES, CacheLease
from overspill.core.cache.file_runs import FileRun
from overspill.core.cache.host_side import HostLease
from overspill.core.cache.protocols import Lease, Lender
from overspill.core.paging.view import Index, View
from overspill.core.store import Runtime

_NATIVE_TYPES = {dtype: native for native, dtype in TORCH_TYPES.items()}

_PIECE_ELEMENTS = 1 << 20
Mode = _native.AccessMode
Create = Callable[[_native.DType, int], Any]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def native_type(dtype: torch.dtype) -> _native.DType:
    """Complex numbers are pairs of reals, as in torch.optim; other types are opaque bytes."""
    return _NATIVE_TYPES.get(dtype.to_real(), _native.DType.BYTE)


def remainder_dtype(dtype: torch.dtype) -> torch.dtype | None:
    native = _native.remainder_type(native_type(dtype))
    return None if native is None else TORCH_TYPES[native]


def moment_dtype(dtype: torch.dtype) -> torch.dtype:
    real = TORCH_TYPES[_native.moment_type(native_type(dtype))]
    return real.to_complex() if dtype.is_complex else real


def memory_of(holder: Lease | _native.Mirror) -> torch.UntypedStorage:
    """The holder's bytes. Any tensor over them keeps the holder alive."""
    if isinstance(holder, CacheLease | HostLease):
        return holder.memory
    return bytes_of(holder).untyped_storage()


def takes_leases(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keeps a traceback from holding the function's leases, and with them part of the budget."""

    @functools.wraps(function)
    def releasing(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise

    return releasing


class Origin(Protocol):
    """Where the values of a storage come from while it stores none."""

    def evaluate(self, view: View) -> torch.Tensor:
        """Makes all of the values in memory, and gives this view of them."""


class Decoded(NamedTuple):
    """The origin of a quantized tile, which stays packed until it is written or trained."""

    source: Storage  # of bytes: the scales and the codes
    decode: Callable[[torch.Tensor], torch.Tensor]  # gives a new, dense tensor

    @takes_leases
    def evaluate(self, view: View) -> torch.Tensor:
        source = self.source
        packed = source.whole.over(memory_of(source.lease(Mode.READ)))
        with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
            return view.over(self.decode(packed).untyped_storage())


class Block(NamedTuple):
    """The part of a view that lies in one tile."""

    index: Index  # type: ignore[assignment]
    tile: Storage
    view: View  # of the tile


class Link(Protocol):
    """Ordinary memory that is kept equal to a storage. See links.py."""

    may_be_behind: bool  # the storage has been readied for a change

    def take_back(self, storage: Storage) -> None: ...


class Addresses(Protocol):
    """Memory that raw pointers to a storage lead to. See addresses.py."""

    @property
    def may_be_written(self) -> bool: ...

    def take_back(self, storage: Storage) -> None: ...


class _Copy(NamedTuple):
    """What a lazy copy holds: a view of another storage, in a layout of its own."""

    source: Storage
    source_view: View
    layout: View
    device: torch.device

    def evaluate(self, view: View) -> torch.Tensor:
        # A write through an alias that the source has yet to take back came after the copy.
        values = self.layout.allocate(self.source.device)
        self.source.read_into(values, self.source_view)
        return view.over(values.to(self.device).untyped_storage())


class Storage:
    """A tensor in the store, and the work that is pending on its values.

    The values may still be at their `origin`, be due to be multiplied by `factor`, or have been
    written through a `link` or `addresses`. `lease`, `for_reading` and `for_writing` see to that.
    """

    stored: Any  # a tensor of `runtime.store`, which is current only while `is_settled`
    is_tiled = False  # see tiles.py
    is_unforeseen = False  # read-ahead is not to learn from its uses
    fingerprint: str | None = None  # of the values in the model's files, while it has those

    def __init__(
        self, runtime: Runtime, dtype: torch.dtype, count: int, device: torch.device | None = None
    ) -> None:
        self.runtime = runtime
        self.device = device or runtime.device.torch_device  # where its operators run
        self.store: Lender[Any] = runtime.store_for(self.device)
        self.dtype = dtype
        self.count = count
        self.size_bytes = count * dtype.itemsize
        self.format: _native.Format | None = None  # of 8-bit state, whose bytes these are
        self.is_table = False  # an embedding looks rows up in it
        self.role = Role.STATE  # only weights and gradients set the least budget
        # A gradient's true values are the stored ones times this.
        self.factor = 1.0
        # A 16-bit weight's fp32 master is the weight and this remainder. None stands for zeros.
        self.remainder: Storage | None = None
        # The fp32 sum of a 16-bit gradient's parts is the gradient and this carry.
        self.carry: Storage | None = None
        self.parts = 1  # how many gradients of micro-batches a 16-bit gradient is the sum of
        # An empty tensor that a weight shares with its gradients. Read-ahead knows their carries as
        # the gradients of that tensor, and so follows them from one step to the next.
        self._carry_anchor: list[Any] = []
        # While the storage has an origin, it stores nothing.
        self.origin: Origin | None = None
        # Why the values may not be used, if a checkpoint was loaded only in part.
        self.refusal: str | None = None
        self._copies: weakref.WeakSet[Storage] | None = None
        self.addresses: Addresses | None = None
        self.link: Link | None = None

    @staticmethod
    def weight(
        runtime: Runtime,
        dtype: torch.dtype,
        count: int,
        device: torch.device | None = None,
        runs: Sequence[FileRun] = (),
    ) -> Storage:
        """Zeros, or else the bytes of the runs, which are read in place until they are written."""
        create = functools.partial(runtime.store.create_weight, runs=runs)
        weight = Storage(runtime, dtype, count, device)._create(create)
        weight.role = Role.WEIGHT
        return weight

    @staticmethod
    def state(
        runtime: Runtime, dtype: torch.dtype, count: int, device: torch.device | None = None
    ) -> Storage:
        return Storage(runtime, dtype, count, device)._create(runtime.store.create_state)

    @property
    def tiles(self) -> list[Storage]:
        return [self]

    def holders(self) -> list[Storage]:
        """The storages that have the values: its tiles, or the codes of those that are decoded."""
        return [x.origin.source if isinstance(x.origin, Decoded) else x for x in self.tiles]

    def has_tiles_of(self, other: Storage) -> bool:
        return [each.count for each in self.tiles] == [each.count for each in other.tiles]

    def split(self, view: View) -> Iterator[Block]:
        """The parts of the view, in the order of the tiles."""
        yield Block(tuple(slice(0, size) for size in view.shape), self, view)

    def check(self) -> None:
        """For a tiled storage."""

    def begin_write(self) -> None:
        """For a tiled storage."""

    def expect_writes(self) -> None:
        """Has the disk space that is reserved from now on cover a weight that is read in place."""
        for tile in (each for each in self.tiles if each.origin is None):
            if stored := tile.stored if self.runtime.cache is None else tile.stored.stored:
                self.runtime.engine.expect_writes(stored)

    def new_state(self, dtype: torch.dtype, count: int) -> Storage:
        return Storage.state(self.runtime, dtype, count, self.device)

    def let_stay_on_gpu(self) -> None:
        """For state that operators update. It takes only the room that nothing else needs."""
        if (
            self.role is Role.STATE
            and self.runtime.gpu_cache is not None
            and self.device.type != "cpu"
        ):
            self.stored.kind = _native.Kind.STATE

    def new_coded(self, format: _native.Format) -> Storage:
        """Zeros in that format, one for each element of this weight."""
        dtype = torch.int8 if format is codes.SHORT_MASTER else torch.uint8
        coded = Storage(self.runtime, dtype, format.size_bytes(self.count), self.device)
        coded.stored, coded.format = self.runtime.store.create_coded(format, self.count), format
        return coded

    def ensure_remainder(self, is_short: bool | None = None) -> None:
        """Gives a 16-bit weight a remainder of zeros, unless it has one. `is_short` converts that
        of a bf16 weight, and None leaves it as it is."""
        old, dtype = self.remainder, remainder_dtype(self.dtype)
        was_short = old is not None and old.dtype is torch.int8
        is_short = self.dtype is torch.bfloat16 and (was_short if is_short is None else is_short)
        if dtype is None or (old is not None and is_short == was_short):
            return
        new = self.new_coded(codes.SHORT_MASTER) if is_short else self.new_state(dtype, self.count)
        if old is not None:
            convert = codes.shortened if is_short else codes.widened
            for begin in range(0, self.count, _PIECE_ELEMENTS):
                span = min(_PIECE_ELEMENTS, self.count - begin), begin
                low = old.read(View.flat(torch.int16 if is_short else torch.int8, *span))
                new.fill(View.flat(torch.int8 if is_short else torch.int16, *span), convert(low))
        self.remainder = new

    def new_gradient(self, dtype: torch.dtype, count: int) -> Storage:
        """A gradient of this weight, or a successor to this gradient."""
        if self.origin is not None or self.refusal:
            self.for_reading()
        gradient = Storage(self.runtime, dtype, count, self.device)._create(self._create_gradient)
        gradient.role, gradient._carry_anchor = Role.GRADIENT, self._carry_anchor
        return gradient

    def ensure_carry(self) -> Storage:
        """The carry of a 16-bit gradient that is about to be added to. A new one holds zeros."""
        if self.carry is None:
            store = self.runtime.store
            if not self._carry_anchor:
                self._carry_anchor.append(store.create_state(_native.DType.BYTE, 0))
            create = functools.partial(store.create_gradient, self._carry_anchor[0])
            self.carry = Storage(self.runtime, torch.int16, self.count, self.device)._create(create)
        return self.carry

    def copy(
        self, runtime: Runtime, dtype: torch.dtype, device: torch.device | None = None
    ) -> Storage:
        """A weight that keeps its type keeps its master too."""
        create = Storage.weight if self.role is Role.WEIGHT else Storage.state
        copy = create(runtime, dtype, self.count, device)
        copy.fill(copy.whole, self.read(self.whole))
        if self.remainder is not None and dtype == self.dtype:
            old = self.remainder
            copy.ensure_remainder(is_short=old.dtype is torch.int8)
            assert copy.remainder is not None
            copy.remainder.fill(old.whole, old.read(old.whole))
        return copy

    def lazy_copy(self, view: View, layout: View) -> Storage:
        """A copy that takes no room until it, or this storage, is changed."""
        self.take_back()
        return Storage(self.runtime, layout.dtype, layout.numel, self.device)._follow(
            self, view, layout
        )

    def moved(self, device: torch.device) -> Storage:
        """Hands the stored values and the master to a new storage on another device, with no I/O.
        `self` becomes a lazy copy: as in PyTorch, views from before a move keep their values."""
        moved = Storage(self.runtime, self.dtype, self.count, device)
        moved.fingerprint = self.fingerprint
        if isinstance(origin := self.origin, Decoded):
            moved.origin, moved.role = (
                origin._replace(source=origin.source.moved(device)),
                self.role,
            )
            self.origin, self.role = None, Role.STATE
            self._follow(moved, self.whole, self.whole)
            return moved
        self.for_reading()
        moved.stored, moved.factor, moved.role = self.stored, self.factor, self.role
        moved.format, moved.is_table, self.format = self.format, self.is_table, None
        moved.remainder = self.remainder and self.remainder.moved(device)
        self.stored, self.factor, self.remainder, self.addresses = None, 1.0, None, None
        self.role, self.link = Role.STATE, None
        self._follow(moved, self.whole, self.whole)
        return moved

    @property
    def whole(self) -> View:
        return View.flat(self.dtype, self.count)

    @property
    def shard_id(self) -> int | None:
        """The number by which all ranks know a sharded storage. None for a local one."""
        is_stored_on_ranks = self.runtime.group.size > 1 and self.origin is None
        return self.stored.shard_id if is_stored_on_ranks else None

    def is_filled_by(self, view: View) -> bool:
        is_all = view.dtype == self.dtype and view.numel == self.count
        return is_all and view.dense and not view.is_signed

    def stamp(self) -> tuple[int, int]:
        """A pair that changes with every write. Only a device cache keeps one."""
        stored = self.for_reading()
        return stored.key, stored.generation

    def read(self, view: View) -> torch.Tensor:
        """An ordinary tensor with the view's values."""
        if self.origin is None:
            self.for_reading()
        return self.read_into(view.packed().allocate(self.device), view)

    @takes_leases
    def read_into(self, result: torch.Tensor, view: View) -> torch.Tensor:
        """Leaves out writes through aliases, unless `for_reading` has taken them back."""
        if self.origin is not None:
            return result.copy_(self.origin.evaluate(view))
        if self.refusal:
            raise _native.CheckpointError(self.refusal)
        if self.factor != 1 and (view.is_signed or view.dtype != self.dtype):
            # The factor applies to the numbers that are stored, and not to another reading of them.
            scaled = self.read_into(self.whole.allocate(self.device), self.whole)
            return result.copy_(view.over(scaled.untyped_storage()))
        values = view.over(memory_of(self._acquire(Mode.READ, view)))
        return result.copy_(values if self.factor == 1 else values * self.factor)

    def lease(self, mode: Mode, view: View | None = None) -> Lease:
        """Pages in the view, by default the whole storage, with its current values. `memory_of`
        gives the bytes. A write counts once the lease is committed."""
        if mode is Mode.READ and self.factor == 1:
            self.for_reading()
        elif self._copies or self.carry or not self.is_settled:  # a new gradient skips the call
            self.for_writing()
        return self._acquire(mode, view or self.whole)

    def fill(self, view: View, values: torch.Tensor) -> Storage:
        """Overwrites a dense view. The remainder and linked memory are the caller's concern."""
        return self.fill_with(view, lambda out: out.copy_(values.detach()))

    @takes_leases
    def fill_with(self, view: View, compute: Callable[..., Any]) -> Storage:
        """`fill` for values that `compute(out=tensor)` makes, straight in the store's memory."""
        lease = self.lease(Mode.OVERWRITE, view)
        compute(out=view.over(memory_of(lease)))
        lease.commit()
        return self

    @property
    def is_settled(self) -> bool:
        """Whether `stored` alone has the current values."""
        has_alias = self.link or (self.addresses is not None and self.addresses.may_be_written)
        return self.origin is None and self.factor == 1 and not (has_alias or self.refusal)

    def for_reading(self) -> Any:
        """The store's tensor, whose values times `factor` are the current values."""
        if self.refusal:
            raise _native.CheckpointError(self.refusal)
        if self.origin is not None:
            values = self.origin.evaluate(self.whole)
            create = Storage.weight if self.role is Role.WEIGHT else Storage.state
            stored = create(self.runtime, self.dtype, self.count, self.device)
            self.stored = stored.fill(self.whole, values).stored
            self.origin = None
        self.take_back()
        return self.stored

    def before_change(self) -> None:
        """Call before the values change in any way."""
        if self.role is Role.WEIGHT and (step := self.runtime.job.step) is not None:
            step.before_side_effect("a weight is written during the step")
        self.for_reading()
        for copy in list(self._copies or ()):
            copy.for_reading()
        self._copies = self.fingerprint = None
        if self.link is not None:
            self.link.may_be_behind = True

    @takes_leases
    def for_writing(self) -> Any:
        """The store's tensor, which alone has the current values and may be written."""
        self.before_change()
        self.carry = None
        if self.factor != 1:
            lease = self._acquire(Mode.MODIFY, self.whole)
            values = self.whole.over(memory_of(lease))
            # In this order: a Ctrl-C during the product is raised only once it is complete.
            factor, self.factor = self.factor, 1.0
            values.mul_(factor)
            lease.commit()
        return self.stored

    def scale(self, factor: float) -> None:
        self.before_change()
        self.factor *= factor

    def zero_gradient(self) -> None:
        """Costs no I/O, and leaves the old values to the update that may still need them."""
        self.before_change()
        self._create(self._create_gradient)
        self.factor, self.carry, self.parts = 1.0, None, 0
        self.addresses = None

    def sum_of_squares(self) -> float:
        return self.runtime.store.sum_of_squares(self.for_reading()) * self.factor * self.factor

    @takes_leases
    def clear_remainder(self, view: View, where: torch.Tensor | None = None) -> None:
        """Makes the master equal to the weight, for elements that the user has written."""
        if self.remainder is None:
            return
        if where is None and self.is_filled_by(view):
            self.remainder = None
            return
        view = view._replace(dtype=self.remainder.dtype)
        lease = self.remainder.lease(Mode.MODIFY, view)
        values = view.over(memory_of(lease))
        if where is None:
            values.zero_()
        else:
            values.masked_fill_(where, 0)
        lease.commit()

    def take_back(self) -> None:
        """Stores what has been written through aliases. Raw pointers are then no longer good."""
        if self.link is not None:
            self.link.take_back(self)
        if self.addresses is not None:
            self.addresses.take_back(self)

    def in_engine(self) -> _native.Tensor:
        """The engine's own tensor, up to date. For a sharded storage it is this rank's shard."""
        cache = self.runtime.cache
        return self.stored if cache is None else cache.stored(self.stored)

    def _follow(self, source: Storage, view: View, layout: View) -> Storage:
        self.origin = _Copy(source, view, layout, self.device)
        if source._copies is None:
            source._copies = weakref.WeakSet()
        source._copies.add(self)
        return self

    def _create(self, create: Create) -> Storage:
        native = native_type(self.dtype)
        self.stored = create(native, self.size_bytes // TORCH_TYPES[native].itemsize)
        return self

    def _create_gradient(self, native: _native.DType, count: int) -> Any:
        return self.runtime.store.create_gradient(self.stored, native, count)

    def _acquire(self, mode: Mode, view: View) -> Lease:
        accesses = [(self.stored, mode, [view.byte_range])]
        if self.is_unforeseen:
            return self.runtime.engine.acquire(accesses, in_order=False)[0]
        return self.store.acquire(accesses)[0]
