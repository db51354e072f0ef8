"""Builds or loads a model straight into the store."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator

import torch

from overspill import _native
from overspill.core import torch_internals
from overspill.core.device import choose_device
from overspill.core.model import in_place, placement, sharding, transformers_loading
from overspill.core.model.loading_checks import is_loaded
from overspill.core.model.spilling import configure, place_activations
from overspill.core.paging import tiling
from overspill.core.paging.tensor import PagedTensor, swap_contents
from overspill.core.ranks.job import Job, current_job
from overspill.core.store import Runtime, Settings


@contextlib.contextmanager
def building(config: _native.Config, dtype: torch.dtype | None) -> Iterator[None]:
    """Blocks may nest, and the innermost takes the parameters."""
    job = current_job()
    outer = job.builders[-1].settings if job.builders else Settings()
    builder = _Builder(job, outer.overridden_by(config), dtype)
    modules = weakref.WeakValueDictionary[int, torch.nn.Module]()
    if builder.runtime is not None:
        configure(builder.runtime, config)
    with contextlib.ExitStack() as stack:
        job.builders.append(builder)
        stack.callback(job.builders.pop)
        hook = torch.nn.modules.module.register_module_parameter_registration_hook(builder.register)
        stack.callback(hook.remove)
        stack.enter_context(
            torch.nn.modules.module.register_module_buffer_registration_hook(in_place.read_buffer)
        )
        stack.enter_context(
            torch.nn.modules.module.register_module_module_registration_hook(
                lambda parent, *_: modules.__setitem__(id(parent), parent)
            )
        )
        if dtype is not None:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        postponed = stack.enter_context(transformers_loading.streaming())
        if builder.runtime is not None:
            stack.enter_context(sharding.writing_weights(builder.runtime))
        try:
            yield
        except Exception:
            builder.check_budget()  # the likely cause
            raise
        runtime = builder.finish()
    if runtime.cache is not None:
        gc.collect()  # or the ranks might differ in the modules that they have thrown away
        for model in _outermost([*modules.values(), *builder.modules.values()]):
            placement.move_to_device(runtime, model)
            sharding.shard_model(runtime, model)
    for work in postponed:
        work()
    if config.activations_on_disk:
        for module in (*modules.values(), *builder.modules.values()):
            place_activations(module, runtime, config)


def _outermost(modules: list[torch.nn.Module]) -> list[torch.nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return list({id(module): module for module in modules if id(module) not in children}.values())


class _Builder:
    """Pages a parameter at a later registration, once nothing else refers to its memory.

    The delay lets a constructor initialise the tensor that a parameter was made from. A parameter
    made on the CPU stays there until the block ends, as do the tensors that it is used with.
    """

    def __init__(self, job: Job, settings: Settings, dtype: torch.dtype | None) -> None:
        self._job, self.settings = job, settings
        self._dtype = dtype
        self._budget_bytes = settings.budget_bytes()
        self._largest_bytes = 0
        settings.join_ranks(job)
        self._on_gpu = not choose_device(settings.device).is_host
        self.runtime = Runtime(settings, job=job) if self._fits() else None
        self._waiting = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.modules = weakref.WeakValueDictionary[int, torch.nn.Module]()
        self._laid_out = weakref.WeakValueDictionary[int, torch.nn.Module]()
        self._announced_bytes = 0
        self._has_loaded = False  # whether any weight has come from transformers' files

    def register(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if self._job.builders[-1] is self and isinstance(parameter, PagedTensor):
            self.modules[id(module)] = module
            if in_place.is_unread(parameter):
                dtype = placement.stored_dtype(parameter, self._dtype)
                runtime = self.begin_loading(is_borrowed=in_place.can_borrow(parameter, dtype))
                in_place.settle(runtime, parameter, dtype)
        if self._job.builders[-1] is not self or not placement.can_page(parameter):
            return
        size_bytes = placement.largest_bytes(parameter, self._on_gpu, self._dtype)
        self._largest_bytes = max(self._largest_bytes, size_bytes)
        if parameter.is_meta:  # transformers lays the whole model out before it loads any of it
            self._laid_out[id(module)] = module
            if self.runtime is not None:
                self._announced_bytes += placement.kept_bytes(self.runtime, parameter, self._dtype)
        elif parameter.is_cpu or parameter.is_cuda:
            if self._announced_bytes:
                self._reserve(is_borrowed=False)
            self._page([p for p in self._unpaged() if p is not parameter and self._is_ready(p)])
            self._waiting[id(parameter)] = parameter
            self.modules[id(module)] = module
            self._page_if_out_of_order(torch_internals.own_parameters(module).get(name), parameter)
            # A large one must be initialised tile by tile, before its pages have been touched.
            is_large = parameter.nbytes > tiling.LARGE_BYTES and placement.can_page(parameter)
            if is_large and self._is_ready(parameter):
                self._page([parameter])

    def begin_loading(self, *, is_borrowed: bool) -> Runtime:
        """Before each weight that comes from files. If the first is read in place, all are taken
        to be. Any that is copied after all asks for its own disk space."""
        if self._announced_bytes:
            self._reserve(is_borrowed=is_borrowed)
        self._has_loaded = True
        return self._require_runtime()

    def _reserve(self, *, is_borrowed: bool) -> None:
        self.check_budget()
        new_bytes, self._announced_bytes = self._announced_bytes, 0
        self._require_runtime().expect(self._largest_bytes, new_bytes, 0, new_bytes * is_borrowed)

    def _is_ready(self, parameter: torch.Tensor) -> bool:
        """The ranks must page in one order, and an alias that transformers' loader leaves behind
        may live longer on one of them. Nothing writes through such an alias."""
        has_ranks = self.runtime is not None and self.runtime.group.size > 1
        has_no_alias = torch_internals.tensor_count(parameter.untyped_storage()) <= 1
        return has_no_alias or (has_ranks and is_loaded(parameter))

    def _page_if_out_of_order(self, old: torch.Tensor | None, parameter: torch.Tensor) -> None:
        """transformers makes the weights that its files lack in the order of a set, which differs
        between processes. They are resharded as they are initialised, in the model's order."""
        was_read = is_loaded(parameter)
        self._has_loaded |= was_read
        is_made_up = self._has_loaded and not was_read and old is not None and old.is_meta
        if is_made_up and self.runtime is not None and self.runtime.group.size > 1:
            with self._job.exchange.keeping_local():
                self._page([parameter])

    def finish(self) -> Runtime:
        self._announced_bytes = 0
        for module in list(self._laid_out.values()):  # `to_empty` registers nothing
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.is_meta and id(parameter) not in self._waiting:
                    self.register(module, name, parameter)
        self.check_budget()
        others = placement.other_tensors(self.modules.values())
        runtime = self._require_runtime()
        placement.page(runtime, self._unpaged(), self._dtype, others)
        runtime.engine.trim_heap()
        return runtime

    def check_budget(self) -> None:
        try:
            self.settings.check_budgets(self._job, self._budget_bytes, self._largest_bytes)
        except _native.ConfigError as error:
            raise error from None

    def _fits(self) -> bool:
        try:
            self.check_budget()
        except _native.ConfigError:
            return False
        return True

    def _require_runtime(self) -> Runtime:
        assert self.runtime is not None, "the runtime exists if the budget has been checked"
        return self.runtime

    def _unpaged(self) -> list[torch.Tensor]:
        for key, parameter in list(self._waiting.items()):
            if not placement.can_page(parameter) or parameter.is_meta:
                del self._waiting[key]
        return list(self._waiting.values())

    def _page(self, parameters: list[torch.Tensor]) -> None:
        if self._fits():
            placement.page(self._require_runtime(), parameters, self._dtype)
            return
        # The rest is built without values, to learn the budget that the error should ask for.
        for parameter in parameters:
            empty = torch.empty_like(parameter, device="meta")
            swap_contents(parameter, empty.requires_grad_(parameter.requires_grad), type(parameter))
