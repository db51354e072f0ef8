"""Makes the stock classes of transformers and accelerate behave as those of `overspill.hf`.

Each class keeps its identity, so neither the order of a program's imports nor its subclasses
matter. A patch imports `overspill.hf` only when it is called, by when its library is whole.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

TRAINED_VARIABLE = "OVERSPILL_RUN_TRAINED"  # a file to make at the first step on paged weights


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the stock function, and then that function's arguments."""
    member = vars(owner)[name]
    stock = getattr(member, "__func__", member)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, call if stock is member else classmethod(call))


def _make_instead(owner: Any, choose: Callable[[type], type]) -> None:
    """A call of `owner`, or of a subclass, then makes an object of the subclass that is chosen."""

    @functools.wraps(owner.__init__, assigned=())  # for its signature
    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(choose(kind))

    owner.__new__ = staticmethod(new)


@functools.cache
def _joined(kind: Any, *bases: Any) -> type:
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def _trainer(module: Any) -> None:
    def choose(kind: Any) -> type:
        from overspill.hf.trainer import TrainerMixin

        return kind if issubclass(kind, TrainerMixin) else _joined(kind, TrainerMixin, kind)

    _make_instead(module.Trainer, choose)
    # The trainer's first accelerator only settles its options, and is then replaced.
    module.Accelerator = type("Accelerator", (module.Accelerator,), {"_stays_stock": True})


def _accelerator(module: Any) -> None:
    stock = module.Accelerator

    def choose(kind: Any) -> type:
        from overspill.hf.accelerator import Accelerator
        from overspill.hf.preparing import PagingAccelerator

        if issubclass(kind, PagingAccelerator) or hasattr(kind, "_stays_stock"):
            return kind
        return Accelerator if kind is stock else _joined(kind, kind, Accelerator)

    _make_instead(stock, choose)


def _state(module: Any) -> None:
    def start(stock: Any, *args: Any, **kwargs: Any) -> None:
        if "ACCELERATE_USE_DEEPSPEED" in os.environ:
            from overspill.hf import settings

            settings.launchers_plugin()
        stock(*args, **kwargs)

    def start_on_device(stock: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
        """The first state settles the device and the ranks, and a program may make it before its
        trainer. Unless it is told of the CPU, accelerate takes each rank there for the only one."""
        if not module.PartialState._shared_state:
            from torch.distributed import default_pg_timeout

            from overspill.hf import settings

            config = settings.on_cpu_if(cpu, settings.layered())
            cpu = settings.is_on_cpu(config)
            timeout = kwargs.get("timeout") or default_pg_timeout
            settings.start_process_group(config, timeout)
        start(stock, state, cpu, **kwargs)

    _wrap(module.PartialState, "__init__", start_on_device)
    _wrap(module.AcceleratorState, "__init__", start)


def _arguments(module: Any) -> None:
    kind = module.TrainingArguments
    stock_mode = kind.parallel_mode.fget

    def post_init(stock: Any, given: Any) -> None:
        from overspill.hf import arguments

        arguments.post_init(given, functools.partial(stock, given))

    def parallel_mode(given: Any) -> Any:
        """Programs insist on what DeepSpeed reports even for one rank. A trainer gets the truth."""
        pretends = given.deepspeed and not getattr(given, "has_overspill_trainer", False)
        return module.ParallelMode.DISTRIBUTED if pretends else stock_mode(given)

    _wrap(kind, "__post_init__", post_init)
    kind.parallel_mode = property(parallel_mode)


def _models(module: Any) -> None:
    def load(stock: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        from overspill.core.ranks.job import current_job
        from overspill.hf import loaders

        if current_job().builders or not loaders.would_stream():
            return stock(kind, *args, **kwargs)

        def again(*args: Any, **kwargs: Any) -> Any:
            """Through the wrappers that streaming has meanwhile put around this one."""
            return vars(module.PreTrainedModel)[stock.__name__].__func__(kind, *args, **kwargs)

        return loaders.stream(again, *args, **kwargs)

    for name in ("from_pretrained", "_from_config"):
        _wrap(module.PreTrainedModel, name, load)


def _zero_3_switch(module: Any) -> None:
    def announce(stock: Any, owner: Any, *args: Any, **kwargs: Any) -> None:
        from overspill.config import load_config
        from overspill.hf import loaders

        stock(owner, *args, **kwargs)
        module.unset_hf_deepspeed_config()
        loaders.announce(owner, load_config(owner.config))

    _wrap(module.HfDeepSpeedConfig, "__init__", announce)


def _optimizers(module: Any) -> None:
    untouched = list(filter(None, [os.environ.get(TRAINED_VARIABLE)]))

    def note_step(optimizer: Any, *_: Any) -> None:
        if not (untouched and "overspill.core.paging" in sys.modules):
            return
        from overspill.core.paging import PagedTensor

        if any(
            isinstance(x, PagedTensor) for each in optimizer.param_groups for x in each["params"]
        ):
            with contextlib.suppress(OSError):  # another host lacks the folder
                Path(untouched.pop()).touch()

    module.register_optimizer_step_post_hook(note_step)


_PATCHES: dict[str, Callable[[Any], None]] = {
    "accelerate.accelerator": _accelerator,
    "accelerate.state": _state,
    "torch.optim.optimizer": _optimizers,
    "transformers.integrations.deepspeed": _zero_3_switch,
    "transformers.modeling_utils": _models,
    "transformers.trainer": _trainer,
    "transformers.training_args": _arguments,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _PATCHES[self.name](module)


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec
