"""How transformers loads a model inside a block that builds it into the store."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from overspill import _native
from overspill.base.messages import first_line
from overspill.core.model import loading_checks, quantizers

_with_default_kernels: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@contextlib.contextmanager
def streaming() -> Iterator[list[Callable[[], None]]]:
    """Yields the work that must wait until the models are on their device."""
    postponed: list[Callable[[], None]] = []
    with contextlib.ExitStack() as stack:
        # By default transformers reads all tensors ahead on threads, from files that stay mapped.
        variable = loading_checks.ASYNC_VARIABLE
        if variable in os.environ:
            stack.callback(os.environ.__setitem__, variable, os.environ[variable])
        else:
            stack.callback(os.environ.pop, variable, None)
        os.environ[variable] = "1"

        def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
            original = loading_checks.require(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, wrapper(original))

        if "transformers" in sys.modules:
            loader: Any = importlib.import_module("transformers.modeling_utils")
            if loading_checks.require(loader, "is_deepspeed_zero3_enabled")():
                raise _native.ConfigError(
                    "transformers has started DeepSpeed, which would empty this model's weights. "
                    "Import TrainingArguments and HfDeepSpeedConfig from overspill.hf."
                )
            kind = loader.PreTrainedModel
            set_use_kernels = loading_checks.require(kind, "set_use_kernels")
            if not hasattr(set_use_kernels, "is_postponed"):  # else an outer block has done it
                wrap(loader, "safe_open", loading_checks.watching)
                # On a mount of the hub, transformers avoids mmap by reading each file whole.
                wrap(loader, "_is_on_hf_mount", lambda _: lambda path: False)
                wrap(loader, "get_hf_quantizer", quantizers.keeping_packed)
                wrap(kind, "_load_pretrained_model", loading_checks.checking)
                wrap(kind, "from_pretrained", _on_the_host)
                wrap(kind, "set_use_kernels", functools.partial(_later, postponed))
        yield postponed


def _on_the_host(from_pretrained: Any) -> Any:
    """A `device_map` would leave what does not fit the GPU on the meta device, where it cannot
    train, and would fill the GPU's cache. A default device stands for one."""

    @functools.wraps(from_pretrained.__func__)
    def load(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_map", None)
        kwargs.pop("disable_mmap", None)  # would read each file whole; pread maps nothing either
        loads = loading_checks.loads_so_far()
        on_gpu = torch.get_default_device().type == "cuda"
        with torch.device("cpu") if on_gpu else contextlib.nullcontext():
            result = from_pretrained.__func__(kind, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if loading_checks.loads_so_far() == loads and not _has_own_loader(model, kwargs):
            raise loading_checks.unsupported(
                "has loaded this model without _load_pretrained_model, and so outside the budget"
            )
        _require_values(model)
        if not (kwargs.get("use_kernels") or kwargs.get("kernel_config")):
            _with_default_kernels.add(model)
        return result

    return classmethod(load)


def _has_own_loader(model: Any, kwargs: dict[str, Any]) -> bool:
    """Some model classes load their own weights, as do torch.distributed.checkpoint folders."""
    loader = sys.modules["transformers.modeling_utils"]
    find = getattr(loader, "get_distributed_checkpoint_dir", None)
    if find and find(model.name_or_path, kwargs.get("subfolder") or "", None, None):
        return True
    return sum("_load_pretrained_model" in vars(kind) for kind in type(model).__mro__) > 1


def _require_values(model: torch.nn.Module) -> None:
    if empty := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise _native.Error(
            f"Loading {type(model).__name__} left {len(empty)} parameter(s) on the meta device, "
            f"with no values, such as {empty[0]}. Load it with no options that offload weights, "
            "and check that its files hold them all."
        )


def _later(postponed: list[Callable[[], None]], method: Callable[..., None]) -> Callable[..., None]:
    """transformers picks its kernels for the device that the model is on at that moment."""

    @functools.wraps(method)
    def postpone(model: Any, /, *args: Any, **kwargs: Any) -> None:
        postponed.append(functools.partial(_set_kernels, model, args, kwargs))

    vars(postpone)["is_postponed"] = True
    return postpone


def _set_kernels(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    is_default = model in _with_default_kernels
    _with_default_kernels.discard(model)  # only the first call is the loader's own
    try:
        model.set_use_kernels(*args, **kwargs)
    except (OSError, ValueError) as error:  # such as a machine that cannot reach the hub
        if not is_default:
            raise
        model.reset_kernels()
        logging.getLogger("overspill").warning(
            "transformers cannot load the kernels that it would pick for this GPU, so PyTorch's "
            "own operators run. Set USE_HUB_KERNELS=0 to stop it trying. It said: %s",
            first_line(error),
        )
