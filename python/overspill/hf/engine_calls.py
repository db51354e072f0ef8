"""Under `overspill run`, an Accelerate script may take its prepared model for DeepSpeed's engine.

The model is no engine here, so it is lent the engine's methods that such scripts call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch

from overspill import _native
from overspill.core.checkpoint import loading, saving
from overspill.core.checkpoint.weights_file import save_weights

_LOAD_FLAGS = (
    "load_module_strict",
    "load_optimizer_states",
    "load_lr_scheduler_states",
    "load_module_only",
)


def lend_methods(accelerator: Any, model: torch.nn.Module) -> None:
    for function in (save_checkpoint, load_checkpoint, save_16bit_model, get_global_grad_norm):
        if getattr(model, function.__name__, None) is None:
            setattr(model, function.__name__, _Method(function, accelerator, model))


def fill_batch_sizes(accelerator: Any, items: Iterable[Any]) -> None:
    """Scripts read these from the plugin's config after `prepare`."""
    loaders = (each for each in items if isinstance(each, torch.utils.data.DataLoader))
    if not (sizes := [each.batch_size for each in loaders if each.batch_size]):
        return
    ranks, accumulation = accelerator.num_processes, accelerator.gradient_accumulation_steps
    micro = min(sizes) // (ranks if accelerator.split_batches else 1)
    for key, value in (
        ("train_micro_batch_size_per_gpu", micro),
        ("gradient_accumulation_steps", accumulation),
        ("train_batch_size", micro * accumulation * ranks),
    ):
        if accelerator.deepspeed_config.get(key, "auto") == "auto":
            accelerator.deepspeed_config[key] = value


def require_steps(accelerator: Any, passes: int) -> None:
    """DeepSpeed steps inside `backward`, so a script for it trains even with no `step()`."""
    optimizers = accelerator._optimizers
    is_overdue = passes > 2 * accelerator.gradient_accumulation_steps
    if is_overdue and optimizers and not any(each.was_stepped for each in optimizers):
        raise _native.ConfigError(
            f"accelerator.backward() has been called {passes} times and optimizer.step() never, so "
            "nothing is trained. Unlike DeepSpeed, Overspill does not step inside backward(). "
            "Call step() and zero_grad() on the prepared optimizer after it."
        )


class _Method:
    """Keeps neither its model nor the accelerator alive, and goes into no copy of the model."""

    def __init__(self, function: Callable[..., Any], *owners: Any) -> None:
        self._function, self._owners = function, [weakref.ref(each) for each in owners]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        accelerator, model = (each() for each in self._owners)
        if accelerator is None or not any(each is model for each in accelerator._models):
            raise _native.Error("This model's Accelerator has been freed. Prepare the model again.")
        return self._function(accelerator, model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _training_of(accelerator: Any, model: torch.nn.Module) -> tuple[Any, Any]:
    """The model's prepared optimizer and its scheduler. Either may be None."""
    own = set(map(id, model.parameters()))
    for optimizer in accelerator._optimizers:
        if not own.isdisjoint(map(id, optimizer.parameters())):
            schedulers = (each.scheduler for each in accelerator._schedulers)
            driven = (optimizer, optimizer.optimizer)
            return optimizer, next((x for x in schedulers if x.optimizer in driven), None)
    return None, None


def _parts(accelerator: Any, model: torch.nn.Module) -> dict[str, Any]:
    optimizer, scheduler = _training_of(accelerator, model)
    return {
        "optimizer": optimizer and optimizer.optimizer,
        "lr_scheduler": scheduler,
        "scaler": accelerator.scaler,
    }


def save_checkpoint(
    accelerator: Any,
    model: torch.nn.Module,
    save_dir: saving.Folder,
    tag: Any = None,
    client_state: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> Any:
    return saving.save_checkpoint(
        save_dir,
        model,
        **_parts(accelerator, model),
        tag=tag,
        client_state=client_state,
        save_latest=save_latest,
        exclude_frozen_parameters=exclude_frozen_parameters,
    )


def load_checkpoint(
    accelerator: Any,
    model: torch.nn.Module,
    load_dir: saving.Folder,
    tag: Any = None,
    *flags: bool,
    **options: Any,
) -> Any:
    options.update(zip(_LOAD_FLAGS, flags, strict=False))
    return loading.load_checkpoint(
        load_dir, model, **_parts(accelerator, model), tag=tag, **options
    )


def save_16bit_model(
    _: Any,
    model: torch.nn.Module,
    save_dir: saving.Folder,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    path = Path(saving.resolved(save_dir), save_filename)
    save_weights(model, path, exclude_frozen=exclude_frozen_parameters)
    return True


def get_global_grad_norm(accelerator: Any, model: torch.nn.Module) -> NoReturn:
    raise _native.ConfigError(
        "get_global_grad_norm() is not available in an Accelerate loop. Use what "
        "accelerator.clip_grad_norm_ returns; a limit of float('inf') only measures."
    )
