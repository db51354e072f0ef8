"""DeepSpeed's training loop: `initialize`, and the engine that it returns."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from overspill import _core, optim, placement
from overspill.checkpoint import loading, saving
from overspill.checkpoint.run import Run
from overspill.checkpoint.weights_file import save_weights
from overspill.config import ConfigSource, load_config
from overspill.device import choose_device
from overspill.model import page_model
from overspill.paged_optimizer import PagedOptimizer, warn_of_skipped_step
from overspill.paging import rank_gradients
from overspill.paging.dispatch import whole_gradient
from overspill.paging.execute import map_tensors
from overspill.placement import DTYPES
from overspill.ranks import job
from overspill.schedule import ConfigScheduler
from overspill.training_loader import TrainingLoader

_log = logging.getLogger("overspill")


class Engine(torch.nn.Module):
    """Runs a model's forward pass, backward pass and updates. Other names reach the model."""

    def __init__(
        self,
        module: torch.nn.Module,
        config: _core.Config,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        training_dataloader: Any = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader = training_dataloader
        self.training = module.training
        runtime = placement.runtime_of(module.parameters())
        self.device = (runtime.device if runtime else choose_device(config.device)).torch_device
        self.global_rank, self.world_size = job.rank(), job.world_size()
        self.local_rank = job.local_ranks().index(self.global_rank)
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._config = config
        self._batch = config.batch_sizes(self.world_size)
        scales_loss = "fp16" in (config.precision, config.autocast_dtype)
        self._scaler = _core.LossScaler(config.loss_scale) if scales_loss else None
        self._grad_norm: float | None = None
        self._step_applied = False
        self._has_gradients = False  # from backward(), and not yet unscaled and clipped
        # These stay set if a signal or an error cuts the call short, and a save must know of that.
        self._in_backward = self._stepping = False
        if optimizer is not None:
            optimizer.register_step_pre_hook(functools.partial(_check_step, weakref.ref(self)))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.fp16_auto_cast and self.fp16_enabled():
            args = map_tensors(lambda t: t.half() if t.is_floating_point() else t, args)
        dtype = self._config.autocast_dtype
        with torch.autocast(self.device.type, DTYPES[dtype]) if dtype else contextlib.nullcontext():
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds this micro-batch's share to the gradients, and returns its share of the loss."""
        if scale_wrt_gas and self._batch.accumulation > 1:
            loss = loss / self._batch.accumulation
        scaled = loss if self._scaler is None else loss.float() * self._scaler.scale
        self._has_gradients = self._in_backward = True
        with contextlib.ExitStack() as stack:
            if (ranks := job.joined()) is not None:  # even if this rank's loss reaches no weight
                stack.enter_context(rank_gradients.averaging(ranks))
                rank_gradients.begin(ranks)
            scaled.backward(retain_graph=retain_graph)
        self._in_backward = False
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. On the last of a batch it clips, updates and clears."""
        if self.optimizer is None:
            raise _core.ConfigError(
                "There is no optimizer to step. Add an `optimizer` block to the config, or pass "
                "`optimizer=` to initialize."
            )
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(self.optimizer, lr_kwargs or {})
        self.micro_steps += 1
        self._stepping = False

    def _update(self, optimizer: torch.optim.Optimizer, lr_kwargs: dict[str, Any]) -> None:
        gradients = [
            parameter.grad
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        if gradients and not self._has_gradients and (self._scaler or self._batch.accumulation > 1):
            raise _core.Error(
                "These gradients lack the loss scale or the division by the accumulation steps. "
                "Call engine.backward(loss), not loss.backward()."
            )
        scale = self.loss_scale
        norm = _total_norm(gradients) / scale
        self._stepping, self._has_gradients = True, False
        self._step_applied = math.isfinite(norm)
        self.global_steps += 1
        self.global_samples += self._batch.total or 0
        if self._step_applied:
            self._grad_norm = norm
            factor = _core.clip_factor(norm, self._config.gradient_clipping) / scale
            with torch.no_grad():
                for gradient in gradients if factor != 1 else ():
                    gradient.mul_(factor)
            optimizer.step()
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)
        optimizer.zero_grad()
        self.zero_grad()
        if self._scaler is not None:
            self._scaler.update(not self._step_applied)
        if not self._step_applied:
            self.skipped_steps += 1
            scaling = f" The loss scale is now {self.loss_scale:g}." if self._scaler else ""
            warn_of_skipped_step(f" It was step {self.global_steps}.{scaling}")
        if self._config.steps_per_print and self.global_steps % self._config.steps_per_print == 0:
            _log.info(
                "step %d: lr %s, gradient norm before clipping %.4g, %d steps skipped",
                *(self.global_steps, self.get_lr(), norm, self.skipped_steps),
            )

    def save_checkpoint(
        self,
        save_dir: saving.Folder,
        tag: Any = None,
        client_state: Mapping[Any, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        wait: bool = True,
        keep_last: int | None = None,
    ) -> Any:
        """Saves the run into `save_dir/tag`, and returns True once that survives a loss of power.

        With `wait=False` it returns a future at once, and training may go on. `keep_last` deletes
        all but so many of the folder's checkpoints. A failure raises CheckpointError, and harms
        neither them nor the run.
        """
        return saving.save(
            self._run(),
            save_dir,
            tag=tag,
            client_state=client_state,
            save_latest=save_latest,
            exclude_frozen_parameters=exclude_frozen_parameters,
            wait=wait,
            keep_last=keep_last,
        )

    def load_checkpoint(
        self,
        load_dir: saving.Folder,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[Any, Any] | None]:
        """Returns (path, client_state), or warns and returns (None, None) if nothing was saved.

        Without a tag it takes the latest or, with a warning, the newest that is not damaged.
        """
        if custom_load_fn is not None:
            raise _core.CheckpointError(
                "custom_load_fn is not supported, as the weights are never in RAM together. Load "
                "with load_module_strict=False, and set the other weights afterwards."
            )
        return loading.load(
            self._run(),
            load_dir,
            tag=tag,
            load_module_strict=load_module_strict,
            load_optimizer_states=load_optimizer_states,
            load_lr_scheduler_states=load_lr_scheduler_states,
            load_module_only=load_module_only,
        )

    def save_16bit_model(
        self,
        save_dir: saving.Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the whole state dict, in the model's own types."""
        path = Path(saving.resolved(save_dir), save_filename)
        save_weights(self.module, path, exclude_frozen=exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def _run(
        self,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        loader: Any = None,
        scaler: Any = None,
    ) -> Run:
        """What is given takes the place of the engine's own."""
        return Run(
            self.module,
            optimizer or self.optimizer,
            lr_scheduler or self.lr_scheduler,
            self.training_dataloader if loader is None else loader,
            scaler,
            self,
        )

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` updates."""
        managed = self._config.managed_gradient_accumulation
        return not managed or (self.micro_steps + 1) % self._batch.accumulation == 0

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last applied step's gradients, before clipping."""
        return self._grad_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.scale

    def train_batch_size(self) -> int | None:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def fp16_enabled(self) -> bool:
        return self._config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._config.precision == "bf16"


def _check_step(reference: weakref.ref[Engine], *_: Any) -> None:
    engine = reference()
    if (
        engine is not None
        and engine._has_gradients
        and (engine._scaler or engine.gradient_clipping())
    ):
        raise _core.Error(
            "These gradients have not been unscaled and clipped. After engine.backward(loss), "
            "call engine.step(), not optimizer.step()."
        )


def _total_norm(gradients: list[torch.Tensor]) -> float:
    return math.hypot(*map(_norm, gradients))


def _norm(gradient: torch.Tensor) -> float:
    if (storage := whole_gradient(gradient)) is not None:
        return math.sqrt(storage.sum_of_squares())
    dense = gradient.coalesce().values() if gradient.is_sparse else gradient.detach()
    wide = torch.complex128 if dense.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(dense, dtype=wide))


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: torch.utils.data.Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    *,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource = None,
    config_params: ConfigSource = None,
    total_steps: int | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Pages the model, and returns (engine, optimizer, data loader, scheduler).

    An `optimizer` or `lr_scheduler`, or a function that makes one, beats the config's block.
    `total_steps` fills a schedule's `"total_num_steps": "auto"`.
    """
    if model is None:
        raise _core.ConfigError("initialize needs a model. Call it as initialize(model=...).")
    parsed = load_config(_config_source(args, config, config_params))
    sizes = parsed.batch_sizes(job.world_size())  # refuses a mismatch before the model is touched
    if training_data is not None and sizes.micro is None:
        raise _core.ConfigError(
            "`training_data` needs a batch size. Set `train_micro_batch_size_per_gpu`."
        )

    block = parsed.optimizer if optimizer is None else None
    page_model(model, parsed, _core.moment_count(block.rule) if block else None)
    # Paging has joined the ranks, on the model's device.
    loader = (
        None if training_data is None else _make_loader(training_data, collate_fn, parsed, sizes)
    )
    parameters = model.parameters() if model_parameters is None else model_parameters
    if block is not None:
        optimizer = optim.from_rule(parameters, block.rule)
    elif optimizer is not None:
        made = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer(parameters)
        optimizer = _checked(optim.take_over(made))

    if optimizer is not None:
        if lr_scheduler is None and parsed.schedule is not None:
            lr_scheduler = ConfigScheduler(optimizer, parsed.schedule, total_steps)
        elif lr_scheduler is not None and not hasattr(lr_scheduler, "step"):
            lr_scheduler = lr_scheduler(optimizer)
    return Engine(model, parsed, optimizer, lr_scheduler, loader), optimizer, loader, lr_scheduler


def _config_source(args: Any, *sources: ConfigSource) -> ConfigSource:
    given = [s for s in (*sources, getattr(args, "deepspeed_config", None)) if s is not None]
    if len(given) > 1:
        raise _core.ConfigError(
            "The config was given twice. Use one of `config`, `config_params` and "
            "`args.deepspeed_config`."
        )
    return given[0] if given else None


def _make_loader(data: Any, collate_fn: Any, config: _core.Config, sizes: _core.BatchSizes) -> Any:
    assert sizes.micro is not None
    return TrainingLoader(
        data,
        sizes.micro,
        accumulation=sizes.accumulation,
        collate_fn=collate_fn,
        drop_last=config.dataloader_drop_last,
        ranks=job.joined(),
    )


def _checked(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    if isinstance(optimizer, PagedOptimizer):
        return optimizer
    name = type(optimizer).__name__
    if any(p.itemsize < 4 and p.requires_grad for g in optimizer.param_groups for p in g["params"]):
        raise _core.ConfigError(
            f"{name} would update 16-bit weights without fp32 masters. Use AdamW, Adam, SGD, Lion "
            "or Adagrad, or train in fp32."
        )
    _log.warning("%s keeps its state in RAM, outside the memory budget.", name)
    return optimizer
