"""A tensor with its true shape and no memory of its own."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, TypeGuard

import torch

from overspill import _native
from overspill.base.signals import uninterrupted
from overspill.core import torch_internals
from overspill.core.paging import links, other_processes, patching
from overspill.core.paging.addresses import StorageStandIn, address, file_mapping
from overspill.core.paging.storage import Storage
from overspill.core.paging.view import View
from overspill.core.paging.zero_attributes import ZeroAttributes
from overspill.core.ranks.members import Paged
from overspill.core.torch_internals import (
    hidden_from_compiler,
    make_wrapper_subclass,
    refuse_data_ptr,
)

_OWN_ATTRIBUTES = ("_paged_storage", "_paged_is_parameter", "_paged_has_sink", "_paged_export")


class _Absent:
    """Hides an attribute of a base class."""

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise AttributeError("A paged tensor lacks this attribute.")


class PagedTensor(ZeroAttributes, Paged):
    """A view of a `Storage`. Operators page the values in; these methods cover what bypasses them.

    The package's `__init__` adds `__torch_dispatch__`, `grad` and `_paged_sink`.
    """

    _paged_storage: Storage
    _paged_is_parameter = False
    _paged_has_sink = False
    _paged_sink: ClassVar[Callable[[Any], None]]  # pages a gradient that has just arrived

    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> Any:
        """Libraries rebuild a parameter as `type(old)(data)`."""
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def over(storage: Storage, view: View) -> PagedTensor:
        self = make_wrapper_subclass(
            PagedTensor,
            view.shape,
            strides=view.strides,
            storage_offset=view.offset,
            dtype=view.dtype,
            device=storage.device,
            storage_size=storage.size_bytes,
        )
        # Native code that asks for the address must get an error, and not a null pointer.
        refuse_data_ptr(self)
        self._paged_storage = storage
        if view.conj or view.neg:
            view.sign(self)
        return self

    def rebind(self, storage: Storage, view: View) -> None:
        with torch.inference_mode(self.is_inference()):
            layout = PagedTensor.over(storage, view)
            # Nothing between the two assignments lets a Ctrl-C in.
            old, self._paged_storage = self._paged_storage, storage
            try:
                torch_internals.PLAIN_DATA.__set__(self, layout)
            except RuntimeError:
                self._paged_storage = old
                raise
        self._attach_gradient_sink()

    def move_to(self, device: torch.device) -> None:
        """Moves the tensor and its master in place. Other views stay behind, as copies."""
        with uninterrupted:
            self.rebind(self._paged_storage.moved(device), View.of(self))

    @hidden_from_compiler
    def to_plain(self) -> torch.Tensor:
        return self._paged_storage.read(View.of(self))

    # A lost patch of `Tensor.data` is mended before an assignment to or from a paged `.data`.
    @property
    @hidden_from_compiler
    def data(self) -> Any:
        patching.mend()
        return super().data

    @data.setter
    @hidden_from_compiler
    def data(self, value: Any) -> None:
        patching.mend()
        inherited: Any = super(PagedTensor, type(self))
        inherited.data.__set__(self, value)

    def _mark_as_parameter(self, value: bool) -> None:
        self._paged_is_parameter = value
        self._attach_gradient_sink()

    def _attach_gradient_sink(self) -> None:
        """Frozen weights get the hook too, because they may be thawed."""
        differentiable = self.is_floating_point() or self.is_complex()
        is_wanted = self._paged_is_parameter and differentiable
        if self._paged_has_sink or not is_wanted or self.is_inference():
            return
        requires_grad = self.requires_grad
        self.requires_grad_(True).register_post_accumulate_grad_hook(PagedTensor._paged_sink)
        self.requires_grad_(requires_grad)
        # The sink goes first, so that the script's hooks see the gradient that `.grad` keeps.
        hooks = torch_internals.accumulation_hooks_of(self)
        for key in list(hooks)[:-1]:
            hooks[key] = hooks.pop(key)
        self._paged_has_sink = True

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        # The copy is lazy, because saving splits all fused weights this way before it writes any.
        if memory_format is torch.contiguous_format and not (
            self.is_contiguous() or (self.requires_grad and torch.is_grad_enabled())
        ):
            view = View.of(self)
            layout = view.row_major()
            return PagedTensor.over(self._paged_storage.lazy_copy(view, layout), layout)
        return super().contiguous(memory_format=memory_format)

    def numpy(self, *, force: bool = False) -> Any:
        return (self._exported() if self.is_cpu else self.to_plain()).numpy(force=force)

    @hidden_from_compiler
    def _exported(self) -> torch.Tensor:
        """An ordinary tensor that shares this one's values."""
        plain = links.exported(self._paged_storage, View.of(self))
        return plain.requires_grad_(self.requires_grad)

    def apply_(self, callable: Any) -> torch.Tensor:
        return self.copy_(self.to_plain().apply_(callable))

    def tolist(self) -> Any:
        return self.to_plain().tolist()

    # torch.tensor([...]) calls these with dispatch switched off.
    def __float__(self) -> float:
        return float(self.to_plain())

    def __int__(self) -> int:
        return int(self.to_plain())

    def __index__(self) -> int:
        return self.to_plain().__index__()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("copy"):
            return self.to_plain().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)
        return self._exported().__dlpack__(*args, **kwargs)

    # DLPack's C interface would bypass the method above. Without it, consumers call the method.
    __dlpack_c_exchange_api__ = __c_dlpack_exchange_api__ = _Absent()

    @property
    def __cuda_array_interface__(self) -> Any:
        if not self.is_cuda:
            raise AttributeError("Only a tensor on a GPU has __cuda_array_interface__.")
        # The consumer holds this object, and so the memory that the interface points to.
        plain = self._exported()
        interface, self._paged_export = plain.__cuda_array_interface__, plain
        return interface

    def data_ptr(self) -> int:
        """Good for reading and writing until the tensor is next used; then ask again."""
        return address(self._paged_storage, View.of(self).byte_range[0]) if self.numel() else 0

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        return StorageStandIn(self._paged_storage)

    def storage(self) -> Any:
        return StorageStandIn(self._paged_storage, self.itemsize)

    def _no_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _native.Error(
            "A paged tensor has no storage in memory to hand out or share. "
            "Use tensor.clone() for an ordinary copy."
        )

    share_memory_ = _no_memory

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as an ordinary tensor, so the file opens without Overspill."""
        plain = View.of(self).over(file_mapping(self._paged_storage, writable=False))
        attributes = self._user_attributes()
        if not self._paged_is_parameter:
            plain.__dict__.update(attributes)
            return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        arguments = (plain, self.requires_grad, OrderedDict[Any, Any](), attributes)
        return torch_internals.rebuild_parameter, arguments

    def __copy__(self) -> PagedTensor:
        return self._twin(self._paged_storage, self._user_attributes())

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedTensor:
        if not self.is_leaf:
            raise RuntimeError("Only tensors that are graph leaves support deepcopy.")
        source = self._paged_storage
        if id(source) not in memo:  # views of one storage stay views of one copy
            memo[id(source)] = source.copy(source.runtime, source.dtype, source.device)
            memo.setdefault(id(memo), []).append(source)
        result = memo[id(self)] = self._twin(memo[id(source)], {})
        result.__dict__.update(copy.deepcopy(self._user_attributes(), memo))
        return result

    def _twin(self, storage: Storage, attributes: dict[str, Any]) -> PagedTensor:
        twin = PagedTensor.over(storage, View.of(self))
        twin.__class__ = type(self)
        twin.requires_grad_(self.requires_grad)
        twin.__dict__.update(attributes)
        twin._mark_as_parameter(self._paged_is_parameter)
        return twin

    def _user_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        prefix = "Parameter containing:\n" if self._paged_is_parameter else ""
        return prefix + repr(self.to_plain().requires_grad_(self.requires_grad))

    def __format__(self, format_spec: str) -> str:
        return (
            format(self.item(), format_spec) if self.dim() == 0 else super().__format__(format_spec)
        )


setattr(
    PagedTensor,
    torch_internals.PARAMETER_FLAG,
    property(lambda self: self._paged_is_parameter, PagedTensor._mark_as_parameter),
)
setattr(PagedTensor, torch_internals.TYPED_STORAGE, PagedTensor._no_memory)
other_processes.send_without_values(PagedTensor)

storage_of: Callable[[PagedTensor], Storage] = attrgetter("_paged_storage")


@functools.cache
def _paged_class(original: type) -> type[PagedTensor]:
    """A user's own subclass of Parameter keeps its methods and its isinstance checks."""
    if issubclass(original, PagedTensor):
        return original
    if original in (torch.Tensor, torch.nn.Parameter):
        return PagedTensor
    kind = type(f"Paged{original.__name__}", (PagedTensor, original), {})
    other_processes.send_without_values(kind)
    return kind


def become_paged(
    tensor: torch.Tensor,
    storage: Storage,
    view: View,
    *,
    has_its_values: bool = True,
    kind: type | None = None,
) -> None:
    """Makes the tensor object itself a view of the storage, so its ties, hooks and references hold.
    `has_its_values` says that the storage was filled from the tensor, whose aliases then hold too.
    """
    if isinstance(tensor, PagedTensor):
        tensor.rebind(storage, view)
        return
    if not tensor.is_leaf:
        raise _native.Error(
            "A tensor that autograd computed cannot share its memory with a paged weight. "
            "Compute it where it is used, or detach and clone it."
        )
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    gradient = tensor.grad
    with torch.inference_mode(tensor.is_inference()):
        replacement = PagedTensor.over(storage, view)
        if has_its_values and _link_aliases(tensor, storage, view) and not tensor.is_inference():
            replacement = _VersionLender.lend(tensor, replacement)
        replacement.requires_grad_(tensor.requires_grad)
    swap_contents(tensor, replacement, kind or _paged_class(type(tensor)))
    del replacement
    assert isinstance(tensor, PagedTensor)
    tensor._paged_storage = storage
    tensor._mark_as_parameter(is_parameter)
    if gradient is not None and gradient.shape == tensor.shape:
        tensor.grad = gradient.to(tensor.device, tensor.dtype)
        del gradient
        PagedTensor._paged_sink(tensor)
    links.end_recent()


def _link_aliases(tensor: torch.Tensor, storage: Storage, view: View) -> bool:
    """Returns whether the tensor has aliases. As in PyTorch, a cast or a move leaves them."""
    if (tensor.dtype, tensor.device) != (view.dtype, storage.device) or not links.can_link(tensor):
        return False
    memory, outside = tensor.untyped_storage(), View.of(tensor)
    if not links.is_held(memory, besides=1) and not links.partners_of(memory, outside):
        return False
    if not storage.is_filled_by(view):  # one of several weights that overlap
        view, outside = storage.whole, storage.whole._replace(offset=outside.offset - view.offset)
    if storage.link is None and outside.offset >= 0 and outside.byte_range[1] <= memory.nbytes():
        links.link(storage, view, memory, outside)
    return True


class _VersionLender(torch.Tensor):
    """Autograd gives the result of `detach` its operand's version counter, whatever the result."""

    borrower: PagedTensor
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @staticmethod
    def lend(tensor: torch.Tensor, borrower: PagedTensor) -> Any:
        """A view of `borrower` that counts its writes together with the aliases of `tensor`."""
        lender = torch_internals.make_subclass(_VersionLender, tensor)
        lender.borrower = borrower
        return lender.detach()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return op(args[0].borrower)


def swap_contents(tensor: torch.Tensor, replacement: torch.Tensor, new_class: type) -> None:
    """A graph that still uses the tensor's old contents will refuse to run."""
    torch_internals.swap_contents(tensor, replacement, new_class)
    if replacement.requires_grad:  # the old contents, which native code may still hold
        replacement.register_hook(_refuse_old_weight)


def _refuse_old_weight(gradient: Any) -> NoReturn:
    raise _native.Error(
        "This graph uses a weight as it was before it was paged, so its gradient would be lost. "
        "Run the forward pass again; a TorchScript module must go through overspill.spill first."
    )


def page_gradient(
    parameter: PagedTensor, gradient: torch.Tensor, dtype: torch.dtype
) -> PagedTensor:
    """A copy of the gradient in the store, with its elements in the parameter's order."""
    view = View.of(parameter).packed(dtype)
    if not isinstance(values := gradient, PagedTensor):
        values = gradient.to_dense()
    elif not parameter._paged_storage.is_tiled:
        values = values.to_plain()
    storage = parameter._paged_storage.new_gradient(dtype, view.numel)
    return PagedTensor.over(storage.fill(view, values), view)


def take_gradient(parameter: PagedTensor, gradient: torch.Tensor) -> PagedTensor:
    """As `page_gradient`, for what autograd has made `.grad`. A GPU may keep that very memory."""
    weight, view = parameter._paged_storage, View.of(parameter).packed(gradient.dtype)
    memory, cache = gradient.untyped_storage(), weight.runtime.gpu_cache
    is_whole = View.of(gradient) == view and memory.nbytes() == gradient.nbytes > 0
    if cache is None or weight.store is not cache or not is_whole or weight.is_tiled:
        return page_gradient(parameter, gradient, gradient.dtype)
    storage = weight.new_gradient(view.dtype, view.numel)
    if not cache.adopt(storage.stored, memory):
        storage.fill(view, gradient)
    return PagedTensor.over(storage, view)


def is_pageable_gradient(gradient: Any) -> TypeGuard[torch.Tensor]:
    """A gradient that is sparse, or part of a graph, must stay as it is."""
    return type(gradient) is torch.Tensor and not gradient.requires_grad and not gradient.is_sparse


def matches(tensor: Any, parameter: PagedTensor, *dtypes: torch.dtype) -> bool:
    """Whether the native update can take the tensor as it is."""
    if not isinstance(tensor, PagedTensor):
        return False
    storage, view, weight = tensor._paged_storage, View.of(tensor), parameter._paged_storage
    return (
        view.dtype in dtypes
        and storage.runtime.engine is weight.runtime.engine
        and storage.is_filled_by(view)
        and (storage.has_tiles_of(weight) or not (storage.is_tiled or weight.is_tiled))
        and (
            (view.shape == parameter.shape and view.strides == parameter.stride())
            or view.same_order(View.of(parameter).packed())
        )
    )


def require_pageable(tensor: torch.Tensor, name: str) -> None:
    if tensor.is_meta:
        raise _native.Error(
            f"{name} is on the meta device, so it has no values. Build the model under "
            "overspill.zero.Init, or load it with overspill.from_pretrained, which needs no "
            "`device_map`."
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise _native.Error(
            f"{name} is on {tensor.device}. Overspill computes on the CPU or with CUDA: put it on "
            "one of them."
        )
