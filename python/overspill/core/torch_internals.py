"""Every private part of PyTorch that Overspill uses. None has a public form in PyTorch 2.10.

Importing this module checks the names and tries the behaviours, before any weight depends on them.
A release that changed one could otherwise reuse a live buffer, or leave the budget, in silence.
Plain names are bound to PyTorch's own objects, so the hot path pays for no extra Python call.
"""

from __future__ import annotations

import ctypes
import functools
import re
import weakref
from collections.abc import Callable
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

Function = TypeVar("Function", bound=Callable[..., Any])


def _unsupported(problem: str) -> ImportError:
    return ImportError(
        f"Overspill cannot work with PyTorch {torch.__version__}: {problem}. Install an earlier "
        "PyTorch, or a later Overspill."
    )


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        raise _unsupported(f"it has no torch.{path}") from None


def _attribute(owner: str, name: str) -> str:
    """The name of an attribute of a class, checked."""
    _find(f"{owner}.{name}")
    return name


def _used_in(module: str, name: str) -> str:
    """The name of an attribute that only instances have, checked against PyTorch's source."""
    source = Path(torch.__file__).parent / f"{module.replace('.', '/')}.py"
    if not (source.exists() and re.search(rb"%b\b" % name.encode(), source.read_bytes())):
        raise _unsupported(f"torch.{module} does not use {name}")
    return name


# Tensors and their memory

PLAIN_DATA = _find("_C.TensorBase.data")  # the descriptors that Tensor inherits from C++
PLAIN_GRAD = _find("_C.TensorBase.grad")
NO_TORCH_FUNCTION = _find("_C._disabled_torch_function_impl")
without_torch_function = _find("_C.DisableTorchFunctionSubclass")
make_subclass = _find("Tensor._make_subclass")
make_wrapper_subclass = _find("Tensor._make_wrapper_subclass")
refuse_data_ptr = _find("_C._set_throw_on_mutable_data_ptr")
set_conj, set_neg = _find("_C._set_conj"), _find("_C._set_neg")
has_storage: Callable[[torch.Tensor], bool] = _find("_C._has_storage")
is_zero_tensor: Callable[[torch.Tensor], bool] = _find("Tensor._is_zerotensor")
are_aliases: Callable[[torch.Tensor, torch.Tensor], bool] = _find("_C._is_alias_of")
version_of: Callable[[torch.Tensor], int] = attrgetter(_attribute("Tensor", "_version"))
base_of = attrgetter(_attribute("Tensor", "_base"))  # None unless the tensor is a view
# torch.from_dlpack ends in this call, after tests in Python.
tensor_from_capsule: Callable[[Any], torch.Tensor] = _find("_C._from_dlpack")
rebuild_parameter = _find("_utils._rebuild_parameter_with_state")
map_instances = _find("utils._pytree.tree_map_only")
storage_at = _find("_C._construct_storage_from_data_pointer")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter(
    _attribute("UntypedStorage", "_cdata")
)
swap_memory: Any = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)  # older releases lack it

# What a tensor subclass overrides. nn.Parameter(subclass) sets the flag, and keeps the class.
PARAMETER_FLAG = _used_in("nn.parameter", "_is_param")
GRAD_ALIAS = _attribute("Tensor", "_grad")
TYPED_STORAGE = _attribute("Tensor", "_typed_storage")

_use_count, _swap_tensor_impl = _find("_C._storage_Use_Count"), _find("_C._swap_tensor_impl")
_HOOKS = [_attribute("Tensor", name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
gradient_hooks_of, accumulation_hooks_of = (attrgetter(name) for name in _HOOKS)


def tensor_count(memory: torch.UntypedStorage) -> int:
    """How many tensors view the memory."""
    return _use_count(memory._cdata) - 1  # less the Python object


def swap_contents(tensor: torch.Tensor, replacement: torch.Tensor, new_class: type) -> None:
    """torch.utils.swap_tensors, which refuses tensors with weak references or a live graph.
    `tensor` keeps its hooks and attributes, and `replacement` becomes an ordinary tensor."""
    hooks = {name: getattr(tensor, name) for name in _HOOKS}
    _swap_tensor_impl(tensor, replacement)
    replacement.__dict__.clear()
    replacement.__class__, tensor.__class__ = torch.Tensor, new_class
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


# Operators

schema_of = attrgetter(_used_in("_ops", "_schema"))
kernel_of = attrgetter(_used_in("_ops", "_op"))  # calling the operator itself adds a Python frame
_kernel_by_key = attrgetter(_used_in("_ops", "_op_dk"))
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_COMPOSITE = _find("_C.DispatchKey.CompositeImplicitAutograd")
_VERSION_COUNTING = _find("_C.DispatchKey.ADInplaceOrView")

TO_COPY, UNSAFE_VIEW = _find("ops.aten._to_copy"), _find("ops.aten._unsafe_view")
grouped_mm = _find("_grouped_mm")
CUDNN_RNN, GROUPED_MM = _find("ops.aten._cudnn_rnn"), _find("ops.aten._grouped_mm")
EMBEDDING_BAGS = [_find(f"ops.aten._embedding_bag{form}") for form in ("", "_forward_only")]
FOREACH_NORM, FOREACH_ZERO = _find("ops.aten._foreach_norm"), _find("ops.aten._foreach_zero_")
FOREACH_MUL, FOREACH_DIV = _find("ops.aten._foreach_mul_"), _find("ops.aten._foreach_div_")
safe_softmax = _find("ops.aten._safe_softmax")
# How the names of operators on lists of tensors begin.
LIST_PREFIXES = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


def is_composite(op: Any) -> bool:
    return _has_kernel(op.name(), _COMPOSITE)


def run_composite(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`op.decompose` would prefer a Python kernel, which importing the compiler registers."""
    return _kernel_by_key(op)(_COMPOSITE, *args, **kwargs)


@functools.cache
def counts_writes(op: Any) -> bool:
    """Whether the operator itself moves on the versions of the tensors that it writes."""
    return _has_kernel(op.name(), _VERSION_COUNTING)


fused_adam, fused_adamw = _find("_fused_adam_"), _find("_fused_adamw_")
fused_sgd, list_norm, list_product = (
    _find("_fused_sgd_"),
    _find("_foreach_norm"),
    _find("_foreach_mul"),
)


def raw_stream_getter() -> Callable[[int], int]:
    """Gives a GPU's current stream as its `cuda_stream`, at a tenth of the public call's cost."""
    return _find("_C._cuda_getCurrentRawStream")


@functools.cache
def blas_buffer_freer() -> Callable[[], object]:
    """MKL keeps some 16 MB for each thread that has multiplied matrices. Other builds keep none."""
    if not torch.backends.mkl.is_available():
        return lambda: None
    return getattr(ctypes.CDLL(torch._C.__file__), "mkl_serv_free_buffers", lambda: None)


# Autograd

backward_pass_id: Callable[[], int] = _find("_C._current_graph_task_id")  # -1 outside a pass
next_node_number: Callable[[], int] = _find("autograd._get_sequence_nr")
number_of_node = methodcaller(_attribute("_C._FunctionBase", "_sequence_nr"))
_top_saved_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_allows_saved_hooks = _find("_C._autograd._saved_tensors_hooks_is_enabled")
_function_mode_count = _find("_C._len_torch_function_stack")
_function_mode_at = _find("_C._get_function_stack_at")
_dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
is_in_func_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active")
_AutogradEngine = _find("_C._ImperativeEngine")

_FUNCTION_OF_NODE = _used_in("autograd.function", "_forward_cls")
_FORWARD_AD_LEVEL = _attribute("autograd.forward_ad", "_current_level")

# The classes of graph nodes.
LeafNode = _find("_C._functions.AccumulateGrad")
CastNode, TransposeNode = _find("_C._functions.ToCopyBackward0"), _find("_C._functions.TBackward0")
MmNode, AddmmNode = _find("_C._functions.MmBackward0"), _find("_C._functions.AddmmBackward0")
GroupedMmNode, SwapNode = (
    _find("_C._functions.GroupedMmBackward0"),
    _find("_C._functions.TransposeBackward0"),
)
swapped_dims = attrgetter(
    *(_attribute("_C._functions.TransposeBackward0", f"_saved_dim{i}") for i in (0, 1))
)
EmbeddingNode = _find("_C._functions.EmbeddingBackward0")
MulNode, SiluNode = _find("_C._functions.MulBackward0"), _find("_C._functions.SiluBackward0")
GeluNode = _find("_C._functions.GeluBackward0")


def function_of(node: Any) -> type | None:
    """The autograd.Function whose backward pass the node runs, if any."""
    return getattr(node, _FUNCTION_OF_NODE, None)


def forward_ad_level() -> int:
    """One for the whole process; -1 outside `dual_level`."""
    return getattr(torch.autograd.forward_ad, _FORWARD_AD_LEVEL)


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: calls back when the running backward pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def can_add_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are allowed here, and none is in force."""
    return _top_saved_hooks(True) is None and _allows_saved_hooks()


def top_pack_hook() -> Any:
    hooks = _top_saved_hooks(True)
    return hooks and hooks[0]


def has_modes_besides_device() -> bool:
    """Whether this thread is in a dispatch mode, or a function mode that sets no default device."""
    if (count := _function_mode_count()) and not all(
        type(_function_mode_at(index)).__name__ == "DeviceContext" for index in range(count)
    ):
        return True
    return _dispatch_mode_count() > 0


def bare_apply(kind: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its steps in Python, which serve only torch.func."""
    inherited: Any = super(torch.autograd.Function, kind)
    return inherited.apply


def wrap_autograd_engine(inner: Any, wrap: Callable[[Any], Any]) -> Any:
    """The compiler recognises the autograd engine by its class, so the result is of a subclass."""
    outer = type("WrappedAutogradEngine", (_AutogradEngine,), {})()
    outer.run_backward, outer.__wrapped__ = wrap(inner.run_backward), inner
    outer.queue_callback = inner.queue_callback
    return outer


# The compiler

_frames = _find("_C._dynamo.eval_frame")
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
_SKIP_ALL = _find("_C._dynamo.eval_frame._FrameExecStrategy")(_SKIP, _SKIP)
_COMPILED_MODULE = _used_in("_dynamo.eval_frame", "_orig_mod")
# torch.compiler.disable, but the compiler is imported at the first call and not at once.
outside_compiler = _find("_disable_dynamo")


def hidden_from_compiler(function: Function) -> Function:
    """For a function that native code calls back: the compiler skips its frame, and those below.
    This imports nothing, and adds no wrapper."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP_ALL)
    return function


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside torch.compile's wrapper, or else the model itself."""
    return getattr(model, _COMPILED_MODULE, model)


# Modules. These are the live dicts: the public iterators skip None, and cannot assign.

own_parameters = attrgetter(_used_in("nn.modules.module", "_parameters"))
own_buffers = attrgetter(_used_in("nn.modules.module", "_buffers"))
forward_pre_hooks_of = attrgetter(_used_in("nn.modules.module", "_forward_pre_hooks"))
members_of = attrgetter("_parameters", "_buffers", _used_in("nn.modules.module", "_modules"))
forward_hooks_of = attrgetter("_forward_pre_hooks", _used_in("nn.modules.module", "_forward_hooks"))
_backward_hooks_of = attrgetter(
    *(_used_in("nn.modules.module", name) for name in ("_backward_hooks", "_backward_pre_hooks"))
)
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
flat_weights_of = attrgetter(_used_in("nn.modules.rnn", "_flat_weights"))
NormBase = _find("nn.modules.batchnorm._NormBase")
_STATE_METADATA = _used_in("nn.modules.module", "_metadata")


_has_global_hooks: Callable[[], Any] = _find("nn.modules.module._has_any_global_hook")


def call_as_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What a `Linear` would call without the patch of `LINEAR_CALL`."""
    inherited: Any = super(torch.nn.Linear, module)
    return inherited._call_impl(*args, **kwargs)


def has_any_hooks(module: torch.nn.Module) -> bool:
    return any(forward_hooks_of(module)) or any(_backward_hooks_of(module)) or _has_global_hooks()


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return any(_backward_hooks_of(module))


def copy_state_metadata(source: Any, target: Any) -> None:
    """A state dict carries each module's version, by which the module reads its entries."""
    setattr(target, _STATE_METADATA, getattr(source, _STATE_METADATA, None))


# Optimizers

_STEP_HOOKS = _used_in("optim.optimizer", "_optimizer_step_pre_hooks")
_UNSCALES = _used_in("amp.grad_scaler", "_step_supports_amp_scaling")
_HAS_STEPPED = _used_in("optim.lr_scheduler", "_opt_called")
_IS_WRAPPER = _used_in("optim.lr_scheduler", "_wrapped_by_lr_sched")


def is_constructed(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that has not run torch.optim.Optimizer's constructor."""
    return _STEP_HOOKS in vars(optimizer)


def disable_fused_unscaling(optimizer: torch.optim.Optimizer) -> None:
    """GradScaler leaves the unscaling to an optimizer that was made with `fused`."""
    vars(optimizer).pop(_UNSCALES, None)


def renew_scheduler_wrapper(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler wraps `step` to note calls. After a change of class it must wrap the new one."""
    if "step" not in vars(optimizer):
        return
    reference, kind = weakref.ref(optimizer), type(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        self: Any = reference()
        setattr(self, _HAS_STEPPED, True)
        return kind.step(self, *args, **kwargs)

    vars(step)[_IS_WRAPPER] = True
    vars(optimizer)["step"] = step


# Loaders

_find("utils.data.DataLoader._index_sampler")
_WORKERS = _used_in("utils.data.dataloader", "_iterator")


class DataLoaderBase(torch.utils.data.DataLoader[Any]):
    """Lets a subclass choose the indices that a pass loads, so that skipping loads no data."""

    def _wrap_indices(self, sampler: Any) -> Any:
        return sampler

    def _stock_indices(self) -> Any:
        return super()._index_sampler

    def _has_workers(self) -> bool:
        """Whether persistent workers are left from an earlier pass."""
        return getattr(self, _WORKERS) is not None

    def _drop_workers(self) -> None:
        """The next pass starts new persistent workers."""
        setattr(self, _WORKERS, None)

    @property
    def _index_sampler(self) -> Any:
        return self._wrap_indices(self._stock_indices())


# Process groups, and DistributedDataParallel

_DDP = "nn.parallel.DistributedDataParallel"
default_store: Callable[[], dist.Store] = _find("distributed.distributed_c10d._get_default_store")
_remove_reducer_hooks = _find(f"{_DDP}._remove_autograd_hooks")
_logging_data_of = _find(f"{_DDP}._get_ddp_logging_data")
_to_kwargs = _find("distributed.utils._to_kwargs")
_IGNORED_NAMES = _used_in("nn.parallel.distributed", "_ddp_params_and_buffers_to_ignore")
_UNMANAGED_MARKS = (
    _used_in("nn.parallel.distributed", "_ddp_ignored"),
    _used_in("distributed.fsdp._common_utils", "_fsdp_flattened"),
    _used_in("distributed.fsdp._flat_param", "_is_flat_param"),
)
for _path in (
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "distributed.distributed_c10d._coalescing_manager",
    "distributed.distributed_c10d._world.pg_map",
    "distributed.ProcessGroup._device_types",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._get_sequence_number_for_group",
    f"{_DDP}._register_builtin_comm_hook",
    f"{_DDP}._register_fused_optim",
    f"{_DDP}._set_static_graph",
):
    _find(_path)


def coalescing(group: Any) -> Any:
    """A block whose collectives go out as one. The value of the block has `wait()`."""
    return dist.distributed_c10d._coalescing_manager(group, async_ops=True)


def collective_count(group: Any) -> int:
    """How many collectives the group has started on a GPU."""
    return group._get_backend(torch.device("cuda"))._get_sequence_number_for_group()


def collectives_besides(description: str) -> int:
    """How many collectives this rank has started in all other groups, through gloo or NCCL."""
    groups = (
        each for each in dist.distributed_c10d._world.pg_map if each.group_desc != description
    )
    backends = (group._get_backend(kind) for group in groups for kind in group._device_types)
    counts = (getattr(each, "_get_sequence_number_for_group", int)() for each in backends)
    return sum(counts)


def is_open(group: Any) -> bool:
    """False after destroy_process_group()."""
    try:
        dist.get_backend(group)
    except ValueError:
        return False
    return True


def ddp_ignored_names(module: torch.nn.Module) -> Any:
    return getattr(module, _IGNORED_NAMES, ())


def is_marked_unmanaged(parameter: torch.Tensor) -> bool:
    """Whether DDP has been told to ignore the parameter, or FSDP has taken it."""
    return any(getattr(parameter, mark, False) for mark in _UNMANAGED_MARKS)


def inputs_on(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Moves the arguments of a forward pass as DDP does."""
    (args,), (kwargs,) = _to_kwargs(args, kwargs, device, False)
    return args, kwargs


def has_comm_hook(wrapper: Any) -> bool:
    return bool(_logging_data_of(wrapper).get("comm_hook"))


def remove_reducer(wrapper: Any) -> None:
    _remove_reducer_hooks(wrapper)
    del wrapper.reducer
    wrapper.logger = None


class DataParallelBase(torch.nn.parallel.DistributedDataParallel):
    """The base of a DDP wrapper with no reducer. DDP's own forms of these methods call one."""

    def _register_builtin_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        self.register_comm_hook(*args, **kwargs)

    _register_fused_optim = _register_builtin_comm_hook

    def _set_static_graph(self) -> None:
        self.static_graph = True


# The attributes that are patched, each as its owner and its name

_foreach_utils = _find("utils._foreach_utils")
RUN_BACKWARD = torch.autograd, _attribute("autograd", "_engine_run_backward")
AUTOGRAD_ENGINE = torch.autograd.Variable, _attribute("autograd.Variable", "_execution_engine")
REFUSE_SAVED_HOOKS = (
    _find("_C._autograd"),
    _attribute("_C._autograd", "_saved_tensors_hooks_disable"),
)
MODULE_CALL = torch.nn.Module, _attribute("nn.Module", "_call_impl")
LINEAR_CALL = torch.nn.Linear, MODULE_CALL[1]
SGD_GROUP = torch.optim.SGD, _attribute("optim.SGD", "_init_group")
FOREACH_TYPES = _foreach_utils, _attribute("utils._foreach_utils", "_foreach_supported_types")
SCRIPT_SAVES = [  # with PYTORCH_JIT=0 there are none
    (kind, name)
    for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule)
    for name in vars(kind)
    if re.fullmatch("_?save(_to_buffer)?(_for_lite_interpreter)?", name)
]


# The lender of a storage. `from_numpy`, `frombuffer` and `from_dlpack` keep the array in the
# storage's deleter, and PyTorch has no way to ask for it. So this reads c10::StorageImpl, and
# follows a pointer only where the deleter is the one that a trial tensor got.

UNTRACEABLE = object()  # another library's lender


class _Route(NamedTuple):
    """The word of a DLPack tensor that points to the array, if NumPy's deleter follows it."""

    word: int
    numpy_deleter: int


def lender_of(memory: torch.UntypedStorage) -> Any:
    """The object that owns the memory. None for memory that PyTorch allocated or mapped."""
    blob_deleter, routes = _deleters()
    if _words(memory._cdata, 5)[3] != blob_deleter:
        return None
    captured, invoker = _closure_of(memory)
    if invoker not in routes:
        return UNTRACEABLE
    if (route := routes[invoker]) is not None:
        captured, deleter = _words(captured, route.word + 2)[route.word :]
        if deleter != route.numpy_deleter:
            return UNTRACEABLE
    return ctypes.cast(captured, ctypes.py_object).value


@functools.cache
def _deleters() -> tuple[int, dict[int, _Route | None]]:
    """The deleter of all lent memory, and the closures that it may call, by their invokers."""
    array = np.zeros(1, np.uint8)
    direct = [torch.from_numpy(array), torch.frombuffer(array, dtype=torch.uint8)]
    routes: dict[int, _Route | None] = {}
    for tensor in direct:
        captured, invoker = _closure_of(tensor.untyped_storage())
        if captured == id(array):
            routes[invoker] = None
    for tensor in _dlpack_trials(array):
        captured, invoker = _closure_of(tensor.untyped_storage())
        if id(array) in (managed := _words(captured, 8))[:-1]:
            index = managed.index(id(array))
            routes[invoker] = _Route(index, managed[index + 1])
    return _words(direct[0].untyped_storage()._cdata, 5)[3], routes


def _dlpack_trials(array: np.ndarray) -> list[torch.Tensor]:
    """DLPack's managed tensor has a form with a version, and an older one."""
    return [torch.from_dlpack(array), torch.from_dlpack(array.__dlpack__())]


def _closure_of(memory: torch.UntypedStorage) -> tuple[int, int]:
    """The deleter's context is a data pointer and a std::function, which captures one pointer."""
    _, captured, _, _, invoker = _words(_words(memory._cdata, 5)[4], 5)
    return captured, invoker


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


# Trials of behaviour


def _counts_tensors() -> bool:
    memory = torch.UntypedStorage(1, device="cpu")
    counts = [tensor_count(memory)]
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)
    counts.append(tensor_count(tensor.untyped_storage()))
    alias = tensor.detach()
    counts.append(tensor_count(memory))
    del tensor, alias
    return [*counts, tensor_count(memory)] == [0, 1, 2, 0]


def _traces_lenders() -> bool:
    array, buffer = np.zeros(1, np.uint8), bytearray(1)
    # The layout of c10::StorageImpl is checked before any pointer in it is followed.
    one, other = torch.from_numpy(array), torch.from_numpy(array)
    first, second = (_words(each.untyped_storage()._cdata, 5) for each in (one, other))
    if not (first[2] == one.data_ptr() and first[3] == second[3] and first[4] != second[4]):
        return False
    if _words(first[4], 2) != [one.data_ptr(), id(array)]:
        return False
    lent = [(each, array) for each in _dlpack_trials(array)]
    lent += [(one, array), (torch.frombuffer(buffer, dtype=torch.uint8), buffer)]
    return all(lender_of(tensor.untyped_storage()) is lender for tensor, lender in lent)


def _runs_backward_through_its_engine() -> bool:
    """Autograd's threads must not start here: a process that has started them cannot fork."""
    calls: list[dict[str, Any]] = []
    engine = getattr(*AUTOGRAD_ENGINE)
    trial = wrap_autograd_engine(engine, lambda _: lambda *_, **options: calls.append(options))
    setattr(*AUTOGRAD_ENGINE, trial)
    try:
        torch.zeros((), device="cpu", requires_grad=True).backward()
    finally:
        setattr(*AUTOGRAD_ENGINE, engine)
    return [each.get("accumulate_grad") for each in calls] == [True]


def _calls_modules_through_call_impl() -> bool:
    class Trial(torch.nn.Module):
        def forward(self) -> bool:
            return False

        def _call_impl(self, *args: Any, **kwargs: Any) -> bool:
            return True

    return bool(Trial()())


def _takes_norms_by_foreach() -> bool:
    class Trial(torch.Tensor):
        called: ClassVar[list[Any]] = []

        @classmethod
        def __torch_function__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:
            cls.called.append(func)
            return super().__torch_function__(func, *args, **kwargs)

    getattr(*FOREACH_TYPES).append(Trial)
    try:
        torch.nn.utils.get_total_norm([torch.zeros(1, device="cpu").as_subclass(Trial)])
    finally:
        getattr(*FOREACH_TYPES).remove(Trial)
    return torch._foreach_norm in Trial.called


with torch.inference_mode(False), torch.enable_grad():
    for _problem, _holds in {
        "_storage_Use_Count counts in another way": _counts_tensors,
        "a storage keeps the array that lent its memory in another way": _traces_lenders,
        "backward() does not call _execution_engine": _runs_backward_through_its_engine,
        "modules are not called through _call_impl": _calls_modules_through_call_impl,
        "clipping does not consult _foreach_supported_types": _takes_norms_by_foreach,
    }.items():
        if not _holds():
            raise _unsupported(_problem)
