"""Sends what autograd saves through the store: with `activations: disk`, or while a micro-batch
waits for its turn."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from overspill import _native
from overspill.core import torch_internals
from overspill.core.model.recipes import Recipes, remake
from overspill.core.model.saved import Place, Saved, Stored
from overspill.core.paging import View
from overspill.core.store import Runtime
from overspill.core.torch_internals import version_of

LEAST_BYTES = 16 * 1024  # a smaller tensor stays in RAM
# PyTorch aligns memory to this, and a product's rounding can depend on the alignment.
_ALIGNMENT = 64

_runtimes = WeakIdKeyDictionary()  # of the modules whose activations go to the store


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
        packer = Packer(_runtimes[module])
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


class Packer:
    """Stores each saved tensor once its operator has ended. With `defers`, the tensors stay in
    memory until `store_waiting`."""

    def __init__(self, runtime: Runtime, *, defers: bool = False) -> None:
        self.rank = 0  # of the stashes for what is saved from now on; see stash.h
        self.saved_bytes = self.waiting_bytes = 0
        self.spilled_bytes = 0  # of the saved, if all were stored and every recipe worked
        self._runtime, self._defers = runtime, defers
        self._hooks: Any = None
        self._counted = weakref.WeakSet[torch.UntypedStorage]()
        self._waiting: list[tuple[weakref.ref[Saved], int]] = []
        self._node_number = -1
        self._recipes = Recipes() if defers and runtime.device.is_host else None
        # For each storage that is still alive, what the store took of it last.
        self._stored = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Stored]]()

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
        # An operator saves its inputs before it runs, and some fill them in then (rrelu's noise).
        if not self._defers and (number := torch_internals.next_node_number()) != self._node_number:
            self._node_number = number
            self.store_waiting()
        saved = Saved(tensor)
        if self._recipes is not None:
            self._recipes.note(saved, tensor)
        if _is_worth_storing(tensor, self._runtime.device.torch_device):
            self._waiting.append((weakref.ref(saved), self.rank))
            if (memory := tensor.untyped_storage()) not in self._counted:
                self._counted.add(memory)
                size_bytes = min(memory.nbytes(), 4 * tensor.nbytes)  # it may view a whole data set
                self.saved_bytes += size_bytes
                self.waiting_bytes += size_bytes
                self.spilled_bytes += 0 if saved.recipe else size_bytes
        return saved

    def store_waiting(self) -> None:
        waiting, self._waiting, self.waiting_bytes = self._waiting, [], 0
        tensors: dict[Saved, tuple[torch.Tensor, int]] = {}
        for reference, rank in waiting:
            saved = reference()
            value = saved and saved.value
            if saved and isinstance(value, torch.Tensor) and version_of(value) == saved.version:
                tensors[saved] = value, rank
        if self._recipes is not None:
            self._recipes.forget()
        # Recipes are tried first, while all of their operands are in memory.
        spilled, places = set(tensors), {}
        for saved in tensors:
            if (remade := remake(saved, spilled, LEAST_BYTES)) is not None:
                places[saved] = Place(remade, View.of(tensors[saved][0]))
        for saved in list(tensors):
            tensor, rank = tensors.pop(saved)
            saved.value = places.get(saved) or self._store(tensor, rank)

    def _store(self, tensor: torch.Tensor, rank: int) -> Place:
        memory, view = tensor.untyped_storage(), View.of(tensor)
        begin, end = view.byte_range
        stored = self._stored[memory]() if memory in self._stored else None
        if stored is None or not stored.covers(memory, begin, end):
            # The parts of a fused projection each span nearly all of it.
            if 2 * (end - begin) > memory.nbytes():
                begin, end = 0, memory.nbytes()
            stored = Stored(self._runtime, memory, begin - begin % _ALIGNMENT, end, rank)
            self._stored[memory] = weakref.ref(stored)
        return Place(stored, view._replace(offset=view.offset - stored.begin // tensor.itemsize))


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
    begin, end = View.of(tensor).byte_range
    return end - begin >= LEAST_BYTES and tensor.untyped_storage().data_ptr() % _ALIGNMENT == 0
