"""The DeepSpeed engine: what `initialize` returns, with `backward`, `step` and checkpoints."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from overspill import _native
from overspill.base.attributes import replaced
from overspill.core import torch_internals
from overspill.core.checkpoint import loading, saving
from overspill.core.checkpoint.run import OwnsRun, Run
from overspill.core.checkpoint.weights_file import copied_state, save_weights, state_of
from overspill.core.data.training_loader import make_loader
from overspill.core.device import choose_device
from overspill.core.model import placement
from overspill.core.monitors import Monitor
from overspill.core.optim import reserving
from overspill.core.optim.stepping import DeepSpeedStep, gradients_of
from overspill.core.paging import rank_gradients
from overspill.core.paging.operands import map_tensors
from overspill.core.paging.rank_optimizers import parameters_of
from overspill.core.ranks import job
from overspill.core.ranks.members import Syncing
from overspill.deepspeed import accumulating
from overspill.deepspeed.autocast import autocast_dtype
from overspill.deepspeed.progress import EngineProgress, EngineState
from overspill.deepspeed.unfinished_batch import UnfinishedBatch

_log = logging.getLogger("overspill")


class _Norm(float):
    """A gradient norm with `item`, because DeepSpeed returns a tensor at some ZeRO stages."""

    def item(self) -> float:
        return float(self)


class DeepSpeedEngine(EngineState, OwnsRun):
    """Runs a model's forward pass, backward pass and updates. Other names reach the model."""

    def __init__(
        self,
        module: torch.nn.Module,
        config: _native.Config,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        training_dataloader: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(config, job.world_size())
        self.module = module
        self.optimizer = self.basic_optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader = training_dataloader
        self.collate_fn = collate_fn
        self.training = module.training
        runtime = placement.runtime_of(module.parameters())
        self.device = (runtime.device if runtime else choose_device(config.device)).torch_device
        self._autocast_dtype = autocast_dtype(module, config)
        self.global_rank = job.rank()
        self.local_rank = job.local_ranks().index(self.global_rank)
        self._boundary: bool | None = None  # set by the script, and overrides the count
        self._is_destroyed = False
        self._syncs, self._has_local_gradients = True, False
        if optimizer is not None:
            reserving.expect_micro_batches(optimizer, self.gradient_accumulation_steps())
            optimizer.register_step_pre_hook(functools.partial(_check_step, weakref.ref(self)))
        self._show_loss_scale()
        self.monitor = Monitor(config, self.global_rank)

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
        if self._autocast_dtype is None:
            return self.module(*args, **kwargs)
        with torch.autocast(self.device.type, self._autocast_dtype):
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Accumulates gradients, and returns the loss divided by the accumulation steps."""
        self._check_gradients_are_kept()
        if scale_wrt_gas and self._batch.accumulation > 1:
            loss = loss / self._batch.accumulation
        self.monitor.add_loss(loss)
        scaled = loss if self._scaler is None else loss.float() * self._scaler.scale
        self._has_gradients = self._awaits_step = self._in_backward = True
        # `always`, since a rank whose loss reaches no weight must still join the averaging.
        with rank_gradients.averaging(job.current_job(), always=self._syncs):
            scaled.backward(retain_graph=retain_graph)
        self._in_backward = False
        return loss

    def accumulate(
        self, loss_of: Callable[[Any], torch.Tensor], batches: Iterable[Any]
    ) -> list[torch.Tensor]:
        """Does `backward(loss_of(batch))` and `step()` for each batch, with one pass over the
        weights for each update. Returns the losses as `loss_of` gave them, detached."""
        return accumulating.accumulate(self, loss_of, batches)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale. Its `backward()` does what `engine.backward` does."""
        self._check_gradients_are_kept()
        scaled = loss.float() * self._scaler.scale if self._scaler else loss.clone()
        value = loss.detach()

        def end() -> None:
            self._in_backward = False

        def begin(gradient: torch.Tensor) -> torch.Tensor:
            self._has_gradients = self._awaits_step = self._in_backward = True
            self.monitor.add_loss(value, 1 / self._batch.accumulation)
            torch_internals.after_backward(end)
            return gradient / self._batch.accumulation

        scaled.register_hook(begin)
        return scaled

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The ranks average the block's gradients with the next ones. Until then each keeps its
        own, whole."""
        members = list(filter(None, map(job.current_job().members.averaged, self.parameters())))
        self._has_local_gradients = bool(members)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self, _syncs=False))
            for member in members:
                stack.enter_context(replaced(member, syncing=Syncing(is_local=True)))
            yield

    def zero_grad(self, set_to_none: bool = True) -> None:
        """At ZeRO stages 2 and 3, keeps the gradients of an unfinished batch, as DeepSpeed does:
        scripts call zero_grad before every micro-batch."""
        if self._is_between_micro_batches() and self._config.zero_stage >= 2:
            return
        super().zero_grad(set_to_none)
        self._has_gradients = self._awaits_step = False
        self.monitor.forget_loss()

    def _is_between_micro_batches(self) -> bool:
        return self._has_gradients and not self._awaits_step

    def _resume_batch(self) -> None:
        self._unfinished.undo_zero_grad()
        self._unfinished = UnfinishedBatch()

    def _check_gradients_are_kept(self) -> None:
        self._check_alive()
        self._resume_batch()
        if self._is_between_micro_batches() and all(p.grad is None for p in self.parameters()):
            warnings.warn(
                "The gradients of this batch's earlier micro-batches were cleared, so they will "
                "not count. Remove the call of zero_grad(): engine.step() clears them.",
                stacklevel=3,
            )

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. The last call of a batch clips, updates and clears."""
        self._check_alive()
        if self.optimizer is None:
            raise _native.ConfigError(
                "There is no optimizer to step. Add an `optimizer` block to the config, or pass "
                "`optimizer=` to initialize."
            )
        self._step_applied = False
        self._resume_batch()
        if self.is_gradient_accumulation_boundary():
            self._update(self.optimizer, lr_kwargs or {})
        self.micro_steps += 1
        self._stepping = self._awaits_step = False
        self._hold_batch()

    def _update(self, optimizer: torch.optim.Optimizer, lr_kwargs: dict[str, Any]) -> None:
        parameters = list(parameters_of(optimizer))
        needs_backward = self._scaler or self._batch.accumulation > 1
        if needs_backward and not self._has_gradients and gradients_of(parameters):
            raise _native.Error(
                "These gradients lack the loss scale or the division by the accumulation steps. "
                "Call engine.backward(loss), not loss.backward()."
            )
        if self._has_local_gradients:  # the last backward pass may have been under `no_sync`
            rank_gradients.average_local(job.current_job())
            self._has_local_gradients = not self._syncs
        step = DeepSpeedStep(parameters, self._scaler)
        self._stepping, self._has_gradients = True, False
        self._step_applied = not step.overflow
        self.global_steps += 1
        self.global_samples += self._batch.total or 0
        self.skipped_steps += step.overflow

        def update() -> None:
            self._grad_norm = step.norm
            optimizer.step()
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)

        step.take(self._config.gradient_clipping, update)
        optimizer.zero_grad()
        super().zero_grad()
        try:
            step.end(f" It was step {self.global_steps}.")
        finally:
            self._show_loss_scale(overflow=step.overflow)
        if self.monitor.enabled:
            self.monitor.end_step(*self._step_figures())
        if self._config.steps_per_print and self.global_steps % self._config.steps_per_print == 0:
            _log.info(
                "step %d: lr %s, gradient norm before clipping %.4g, %d steps skipped",
                *(self.global_steps, self.get_lr(), step.norm, self.skipped_steps),
            )

    def _step_figures(self) -> tuple[int, int, float, float | None]:
        """The arguments of `Monitor.end_step`. With no batch size, a step counts as one sample."""
        samples = self.global_samples if self._batch.total else self.global_steps
        scale = self._scaler.scale if self._scaler else None
        return samples, self._batch.total or 1, self.get_lr()[0], scale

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
        return saving.save_checkpoint(
            save_dir,
            self,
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
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str | None, dict[Any, Any] | None]:
        """Returns (path, client_state), or warns and returns (None, None) if nothing was saved.

        Without a tag it takes the latest or, with a warning, the newest that is not damaged.
        `custom_load_fn(src=state_dict, dst=module)` sets the weights and buffers in our place.
        """
        return loading.load_checkpoint(
            load_dir,
            self._run(custom_load_fn=custom_load_fn),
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

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state = {} if destination is None else destination
        for name, value in state_of(self.module, exclude_frozen_parameters).items():
            is_detached = isinstance(value, torch.Tensor) and not keep_vars
            state[prefix + name] = value.detach() if is_detached else value
        return state

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Scripts call this private name. Rank 0 gets a copy on the host, and the others None."""
        if self.global_rank != 0:
            return None
        return copied_state(self.module, exclude_frozen_parameters)

    def _run(self, **given: Any) -> Run:
        """An argument that is given replaces the DeepSpeed engine's own object."""
        self._check_alive()
        self._unfinished.undo_zero_grad()
        own = {
            "optimizer": self.optimizer,
            "lr_scheduler": self.lr_scheduler,
            "loader": self.training_dataloader,
        }
        return Run(self.module, progress=EngineProgress(self), **{**own, **given})

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` updates."""
        if self._boundary is not None:
            return self._boundary
        managed = self._config.managed_gradient_accumulation
        return not managed or (self.micro_steps + 1) % self._batch.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Says whether `step()` updates, until it is called again. None goes back to counting."""
        self._boundary = None if is_boundary is None else bool(is_boundary)

    def _set_accumulation(self, steps: int) -> None:
        if steps == self._batch.accumulation:
            return
        if self._has_gradients:
            raise _native.ConfigError(
                "The accumulation steps cannot change in the middle of a batch, whose gradients "
                "have been divided by the old number. Change them after the batch's last step()."
            )
        if self.optimizer is not None:
            reserving.expect_micro_batches(self.optimizer, steps)
        self.micro_steps = self.global_steps * steps  # so that the next batch is a whole one
        super()._set_accumulation(steps)

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last applied step's gradients, before clipping."""
        return None if self._grad_norm is None else _Norm(self._grad_norm)

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        """Each group's betas, or else its momentum."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        """Another loader like the one that `initialize` returns. All ranks must call it."""
        return make_loader(
            dataset,
            self._batch.micro if batch_size is None else batch_size,
            route=route,
            sampler=data_sampler,
            accumulation=self._batch.accumulation,
            collate_fn=collate_fn or self.collate_fn,
            drop_last=self._config.dataloader_drop_last,
            num_workers=num_local_io_workers or 0,
            pin_memory=pin_memory and self.device.type == "cuda",
        )

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Any = None, **options: Any
    ) -> None:
        super().compile(backend=backend, **(compile_kwargs or {}), **options)

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Nothing moves: the budgets decide what is in memory."""
        if self.device.type != "cpu":
            warnings.warn(
                "This call frees no GPU memory. To leave room for other work, set `device_memory`.",
                stacklevel=2,
            )

    empty_partition_cache = offload_states

    def reload_states(self, non_blocking: bool = False) -> None:
        """Does nothing, because `offload_states` moves nothing."""

    def destroy(self) -> None:
        """Lets go of the gradients, the optimizer and the loader. The model stays usable."""
        super().zero_grad()
        self.optimizer = self.basic_optimizer = self.lr_scheduler = self.training_dataloader = None
        self._has_gradients, self._is_destroyed = False, True
        self.monitor.close()
        self._unfinished = UnfinishedBatch()

    def _check_alive(self) -> None:
        if self._is_destroyed:
            raise _native.Error("This engine was destroyed. Call initialize for a new one.")


def _check_step(reference: weakref.ref[DeepSpeedEngine], *_: Any) -> None:
    """The optimizer's pre-step hook, which refuses a step that bypasses `engine.step`."""
    engine = reference()
    if (
        engine is not None
        and engine._has_gradients
        and (engine._scaler or engine.gradient_clipping())
    ):
        raise _native.Error(
            "These gradients have not been unscaled and clipped. After engine.backward(loss), "
            "call engine.step(), not optimizer.step()."
        )
