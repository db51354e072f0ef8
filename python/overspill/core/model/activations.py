"""Sends what autograd saves through the store: with `activations: disk`, or while a micro-batch
waits for its turn."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from overspill import _native
from overspill.core import torch_internals
from overspill.core.model.recipes import Recipes, operands_memory, remake
from overspill.core.model.saved import Place, Saved, Stored
from overspill.core.paging import View
from overspill.core.paging.residents import is_weights_memory
from overspill.core.store import Runtime
from overspill.core.torch_internals import version_of

LEAST_BYTES = 16 * 1024  # a smaller tensor stays in RAM
# PyTorch aligns memory to this, and a product's rounding can depend on the alignment.
_ALIGNMENT = 64
_numbers = itertools.count()

_runtimes = WeakIdKeyDictionary()  # of the modules whose activations go to the store
# What a call's caller still held, such as its input. The next call stores it.
_left_waiting = weakref.WeakKeyDictionary[Runtime, list["_Waiting"]]()


def place(model: torch.nn.Module, runtime: Runtime, on_disk: bool | None) -> bool:
    """Returns whether the model's activations now go to disk. None keeps the present choice.

    Every module counts, since wrappers often call a model's `forward` or its parts directly.
    """
    if on_disk is None:
        on_disk = is_spilled(model)
    for module in model.modules():
        if on_disk:
            _runtimes[module] = runtime
        else:
            _runtimes.pop(module, None)
    return on_disk


def is_spilled(model: torch.nn.Module) -> bool:
    return any(module in _runtimes for module in model.modules())


def giving_way(refuse_hooks: Callable[..., None]) -> Callable[..., None]:
    """torch.func refuses to run under saved-tensor hooks, so a micro-batch's hooks end there."""

    def refuse(message: str, fail_if_non_empty: bool = True) -> None:
        packer = getattr(torch_internals.top_pack_hook(), "__self__", None)
        if fail_if_non_empty and isinstance(packer, Packer):
            packer.stop()
        refuse_hooks(message, fail_if_non_empty)

    return refuse


def spilling(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the call of every module. Forward hooks would be pickled with the model, and would miss
    the end of a call that Ctrl-C has cut short."""

    @functools.wraps(call)
    def call_and_spill(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _may_spill() or module not in _runtimes:
            return call(module, *args, **kwargs)
        packer = Packer(runtime := _runtimes[module], waiting=_left_waiting.pop(runtime, ()))
        try:
            with torch.autograd.graph.saved_tensors_hooks(packer.pack, Saved.unpack):
                result = call(module, *args, **kwargs)
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise _native.ConfigError(
                "`activations: disk` needs saved-tensor hooks, which torch.func refuses inside the "
                "model's forward pass. Use torch.autograd.grad there, or `activations: memory`."
            ) from error
        packer.store_waiting()
        _left_waiting[runtime] = packer.waiting
        return result

    return call_and_spill


def _may_spill() -> bool:
    """Saved-tensor hooks in force are Overspill's, the user's, or gradient checkpointing's. What
    a backward pass computes again is needed at once."""
    return (
        torch.is_grad_enabled()
        and torch_internals.can_add_saved_tensor_hooks()
        and not torch_internals.is_in_backward()
    )


class _Waiting(NamedTuple):
    saved: weakref.ref[Saved]
    rank: int
    number: int  # in the order of saving


class Packer:
    """Stores each saved tensor once the model has let go of it. With `defers`, the tensors stay in
    memory until `store_waiting`."""

    def __init__(
        self, runtime: Runtime, *, defers: bool = False, waiting: Sequence[_Waiting] = ()
    ) -> None:
        self.rank = 0  # of the stashes for what is saved from now on; see stash.h
        self.saved_bytes = self.waiting_bytes = 0
        self.spilled_bytes = 0  # of the saved, if all were stored and every recipe worked
        self._runtime, self._defers = runtime, defers
        self._hooks: Any = None
        self._counted = weakref.WeakSet[torch.UntypedStorage]()
        self.waiting = list(waiting)
        self._held_count = 0  # of the waiting, at the last look
        self._recipes = Recipes() if defers and runtime.device.is_host else None

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Until `stop`, or the end of the block."""
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, Saved.unpack)
        self._hooks.__enter__()
        try:
            yield
        finally:
            self.stop()

    def stop(self) -> None:
        """Does nothing under other hooks, which must end first."""
        if self._hooks is not None and torch_internals.top_pack_hook() == self.pack:
            hooks, self._hooks = self._hooks, None
            hooks.__exit__()

    @torch_internals.hidden_from_compiler
    def pack(self, tensor: torch.Tensor) -> Saved:
        if not self._defers and len(self.waiting) > self._held_count * 9 // 8:
            self.store_waiting()
        may_leave = _is_worth_storing(tensor, self._runtime.device.torch_device)
        saved = Saved(tensor, may_leave=may_leave)
        if self._recipes is not None:
            self._recipes.note(saved, tensor)
        if may_leave:
            self.waiting.append(_Waiting(weakref.ref(saved), self.rank, next(_numbers)))
            if (memory := tensor.untyped_storage()) not in self._counted:
                self._counted.add(memory)
                size_bytes = min(memory.nbytes(), 4 * tensor.nbytes)  # it may view a whole data set
                self.saved_bytes += size_bytes
                self.waiting_bytes += size_bytes
                self.spilled_bytes += 0 if saved.recipe else size_bytes
        return saved

    def store_waiting(self) -> None:
        """Stores those that nothing but the graph holds. The others could still be written, and
        their memory would not be freed."""
        by_memory = defaultdict[torch.UntypedStorage, list[_Waiting]](list)
        for item in self.waiting:
            saved = item.saved()
            value = saved and saved.value
            if saved and type(value) is torch.Tensor and version_of(value) == saved.version:
                by_memory[value.untyped_storage()].append(item)
        # These may be the operands of a result that has yet to be saved.
        newest = sorted(self.waiting, key=attrgetter("number"))[-2:] if self._recipes else []
        self.waiting, self.waiting_bytes = [], 0
        for memory in list(by_memory):
            items = by_memory[memory]
            if torch_internals.tensor_count(memory) > len(items) or any(x in newest for x in items):
                self.waiting += by_memory.pop(memory)
        for item in self.waiting:  # which grows: a recipe will need its operands for its trial
            for memory in operands_memory(item.saved()):
                self.waiting += by_memory.pop(memory, ())
        self._held_count = len(self.waiting)
        leaving = sorted(itertools.chain(*by_memory.values()), key=attrgetter("number"))
        del by_memory
        self._store(leaving)

    def _store(self, items: list[_Waiting]) -> None:
        ranks = {saved: item.rank for item in items if (saved := item.saved()) is not None}
        # Recipes are tried first, while all of their operands are in memory.
        leaving = set(ranks)
        remade = {saved: remake(saved, leaving, LEAST_BYTES) for saved in ranks}
        made = weakref.WeakKeyDictionary[torch.UntypedStorage, Stored]()
        for saved, rank in ranks.items():
            tensor = saved.unpack()
            memory, view = tensor.untyped_storage(), View.of(tensor)
            begin, end = view.byte_range
            stored = remade[saved] or made.get(memory)
            if stored is None or not stored.begin <= begin <= end <= stored.end:
                # The parts of a fused projection each span nearly all of it.
                if 2 * (end - begin) > memory.nbytes():
                    begin, end = 0, memory.nbytes()
                begin -= begin % _ALIGNMENT
                stored = made[memory] = Stored(self._runtime, memory, begin, end, rank)
            offset = view.offset - stored.begin // tensor.itemsize
            saved.value = Place(stored, view._replace(offset=offset))


def _is_worth_storing(tensor: torch.Tensor, device: torch.device) -> bool:
    """Paged tensors are in the store already, and a subclass may be more than its bytes."""
    if not (
        type(tensor) is torch.Tensor
        and (tensor.is_cpu or tensor.device == device)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and torch_internals.has_storage(tensor)
        and not torch_internals.is_zero_tensor(tensor)
    ):
        return False
    if is_weights_memory(tensor.untyped_storage()):
        return False
    begin, end = View.of(tensor).byte_range
    return end - begin >= LEAST_BYTES and tensor.untyped_storage().data_ptr() % _ALIGNMENT == 0
