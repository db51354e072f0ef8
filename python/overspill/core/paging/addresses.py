"""Raw pointers to paged values: into a file mapping on the host, or a device copy on a GPU."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch

from overspill import _native
from overspill.core.cache.buffers import tensor_over
from overspill.core.paging import links
from overspill.core.paging.storage import Storage, memory_of, takes_leases
from overspill.core.paging.tiles import TiledStorage
from overspill.core.paging.view import View

# How many device copies outlast an operator. Ending one holds up the host, to look for writes.
_SURE_COPIES = 16
_MOST_COPIES = 512
_MOST_COPIED_BYTES = 256 << 20
_PART_BYTES = 32 << 20  # of a tiled tensor, on its way to a mapping
# The storages that have a device copy, oldest first.
_copied: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
_unchecked: list[bool] = []  # an item for each device copy made since the last operator


class Addresses:
    """The memory whose address a storage has handed out. Methods are given the storage, since a
    reference to it would make a cycle."""

    def __init__(self) -> None:
        self._mapping: _native.Mirror | None = None
        self._memory: torch.UntypedStorage | None = None
        self._mapped: tuple[int, float] | None = None  # the mapped generation and factor
        self._is_writable = False
        self._device_copy: torch.Tensor | None = None
        self.is_compared = False  # code that looks for ties has compared the device copy's address

    @property
    def may_be_written(self) -> bool:
        return self._is_writable or self._device_copy is not None

    def map(self, storage: Storage, *, writable: bool) -> torch.UntypedStorage:
        engine, is_cached = storage.runtime.engine, storage.runtime.cache is not None
        is_cached |= storage.is_tiled
        if storage.refusal or (storage.factor != 1 and not is_cached):
            storage.for_writing()
        if self._mapping is None or self._device_copy is not None or storage.link is not None:
            storage.for_reading()
        if not is_cached:
            self._mapping = self._mapping or _native.Mirror(engine, storage.stored)
            self._mapping.fill()
        else:  # the factor is not folded in, because it must stay alike on every rank
            self._mapping = self._mapping or _native.Mirror(engine, storage.size_bytes)
            generation = (
                storage.changes if isinstance(storage, TiledStorage) else storage.stored.generation
            )
            if self._mapped != (generation, storage.factor):
                _fill(self._mapping, storage, storage.whole)
                self._mapped = (generation, storage.factor)
        self._is_writable |= writable
        # Sharing with another process moves a storage elsewhere.
        if self._memory is None or self._memory.data_ptr() != self._mapping.address:
            self._memory = memory_of(self._mapping)
        return self._memory

    def copy_to_device(self, storage: Storage) -> int:
        storage.runtime.device.check_usable()
        if self._device_copy is None:
            self._device_copy = _new_device_copy(storage)
            _unchecked.append(True)
        self.is_compared = False
        _copied.pop(id(storage), None)
        _copied[id(storage)] = storage
        return self._device_copy.data_ptr()

    def take_back(self, storage: Storage) -> None:
        """Stores what has been written through the addresses."""
        copy, self._device_copy = self._device_copy, None
        if copy is not None:
            del _copied[id(storage)]
            _store_changes(storage, copy.untyped_storage())
        if not self._is_writable or self._mapping is None:
            return
        self._is_writable = False
        try:
            if self._mapping.changed():
                _store_changes(storage, memory_of(self._mapping))
        except BaseException:
            self._is_writable = True
            raise


def file_mapping(storage: Storage, *, writable: bool) -> torch.UntypedStorage:
    """The current values, at a fixed address. Writes, if allowed, are taken at the next use."""
    return _addresses_of(storage).map(storage, writable=writable)


class Address(int):
    """An address on a GPU. A device copy is soon freed, and another weight's may take its place,
    which must not pass for a tie. So addresses are equal only for one byte of one storage."""

    _place: tuple[int, int]
    _is_real: bool

    def __new__(cls, storage: Storage, offset_bytes: int = 0, base: int | None = None) -> Address:
        """With no `base` the address is only a number, which equals any address of that byte."""
        self = super().__new__(cls, (id(storage) if base is None else base) + offset_bytes)
        self._place, self._is_real = (id(storage), offset_bytes), base is not None
        return self

    def __eq__(self, other: object) -> bool:
        self._note_comparison()
        # Code that keeps a pointer must also see that it has changed.
        return (
            isinstance(other, Address)
            and self._place == other._place
            and (int(self) == int(other) or not (self._is_real and other._is_real))
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        self._note_comparison()
        return hash(self._place)

    def _note_comparison(self) -> None:
        if self._is_real and (storage := _copied.get(self._place[0])) is not None:
            _addresses_of(storage).is_compared = True

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def address(storage: Storage, offset_bytes: int = 0) -> int:
    """The address of the current values, in the memory of the storage's device."""
    if storage.device.type == "cpu":
        return file_mapping(storage, writable=True).data_ptr() + offset_bytes
    return Address(storage, offset_bytes, _addresses_of(storage).copy_to_device(storage))


def read_to_disk(storage: Storage, view: View) -> torch.Tensor:
    """An ordinary tensor on the host, in memory that the kernel may page out."""
    mapping = _native.Mirror(storage.runtime.engine, view.numel * view.dtype.itemsize)
    _fill(mapping, storage, view)
    return view.packed().over(memory_of(mapping))


def _fill(mapping: _native.Mirror, storage: Storage, view: View) -> None:
    if not (storage.is_tiled and view.dense):
        mapping.fill(_bits(storage, view).cpu())
        return
    flat = view._replace(shape=(view.numel,), strides=(1,))
    step = _PART_BYTES // view.dtype.itemsize
    for begin in range(0, view.numel, step):
        part = flat.narrow(0, begin, min(step, view.numel - begin))
        mapping.fill(_bits(storage, part).cpu(), begin * view.dtype.itemsize)


def end_old_device_copies() -> None:
    """Call before an operator: until then, a kernel may be launched with all of the pointers."""
    if _unchecked:
        _unchecked.clear()
        while _is_too_much_copied():
            next(_copied.values()).take_back()


def _new_device_copy(storage: Storage) -> torch.Tensor:
    """Ends older copies if the GPU is full: code that looks for ties asks for every address."""
    device = storage.runtime.device
    # Ending a device copy takes room for two more of its size.
    if len(_unchecked) > _SURE_COPIES and device.available_bytes() < 3 * max(
        each.size_bytes for each in (storage, *_copied.values())
    ):
        newest = list(_copied.values())[-len(_unchecked) :]
        if not all(_addresses_of(each).is_compared for each in newest[:-_SURE_COPIES]):
            raise _native.Error(
                "The GPU cannot hold all the weights whose data_ptr() has been asked for. Give a "
                "kernel fewer weights at a time. To look for ties, compare "
                "tensor.untyped_storage().data_ptr(), which copies nothing."
            )
        warnings.warn(
            "The GPU cannot hold all the weights whose data_ptr() has been compared, so the older "
            "addresses are good only for comparing now.",
            stacklevel=2,
        )
        end_old_device_copies()
    return _bits(storage, storage.whole)


def _is_too_much_copied() -> bool:
    count = len(_copied)
    return count > _SURE_COPIES and (
        count > _MOST_COPIES
        or sum(each.size_bytes for each in _copied.values()) > _MOST_COPIED_BYTES
    )


def _addresses_of(storage: Storage) -> Addresses:
    if not isinstance(addresses := storage.addresses, Addresses):
        addresses = storage.addresses = Addresses()
    return addresses


def _bits(storage: Storage, view: View) -> torch.Tensor:
    return tensor_over(storage.read(view).untyped_storage())


@takes_leases
def _store_changes(storage: Storage, memory: torch.UntypedStorage) -> None:
    bits = View.flat(torch.uint8, storage.size_bytes)
    new = bits.over(memory).to(storage.device)
    old = _bits(storage, storage.whole)
    if not torch.equal(old, new):
        changed = (old != new).view(storage.count, storage.dtype.itemsize).any(dim=1)
        storage.clear_remainder(storage.whole, changed)
        storage.fill(bits, new)
        links.give_out(storage)


class StorageStandIn:
    """What `untyped_storage()` gives: enough for libraries to size tensors and to find ties."""

    def __init__(self, storage: Storage, element_bytes: int = 1) -> None:
        self.device = storage.device
        self._storage = storage
        self._element_bytes = element_bytes

    def data_ptr(self) -> int:
        """On a GPU the result is only for comparing, so looking for ties copies no weight."""
        storage = self._storage
        return address(storage) if storage.device.type == "cpu" else Address(storage)

    def nbytes(self) -> int:
        return self._storage.size_bytes

    def size(self) -> int:
        return self.nbytes() // self._element_bytes

    __len__ = size

    def is_shared(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A paged tensor has no storage in memory, so it has no storage attribute {name!r}. "
            "Use tensor.clone() for an ordinary copy."
        )
