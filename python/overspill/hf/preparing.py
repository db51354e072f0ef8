"""An accelerator that pages what it prepares. The Trainer and `hf.Accelerator` build on it."""

from __future__ import annotations

import functools
from typing import Any

import accelerate
import torch

from overspill import _native
from overspill.config import Config
from overspill.core.device import choose_device
from overspill.core.interleaving.step import end_forward
from overspill.core.model.placement import DTYPES
from overspill.core.model.spilling import page_model
from overspill.core.monitors import Monitor
from overspill.core.optim import reserving
from overspill.core.optim.adoption import adopted
from overspill.core.optim.loss_scale import GradScalerRule, ScaleRule, rule_of
from overspill.core.optim.stepping import TorchStep, gradients_of
from overspill.core.paging.operands import map_tensors
from overspill.core.ranks import buffers, job
from overspill.core.torch_internals import uncompiled
from overspill.deepspeed.autocast import needs_autocast
from overspill.hf import settings
from overspill.hf.stepping import LossScale, PreparedOptimizer

_PLAIN_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU")


class PagingAccelerator(accelerate.Accelerator):
    """A config's precision means 16-bit weights over fp32 masters, as under DeepSpeed. If it has
    none, `mixed_precision` is accelerate's own: autocast over the weights as they are."""

    _has_deepspeed_config = False
    _evaluates_unwrapped = False  # the stock Trainer evaluates without its DDP wrapper
    _trainers_micro_batches: int | None = None  # a Trainer counts micro-batches itself
    _in_backward = False  # stays set if a signal or an error interrupts the backward pass
    _has_more_passes = False  # a Trainer's whole step is running, and will call `end_backward`

    def __init__(self, config: Config, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._grad_scaler_state = self.scaler.state_dict() if self.scaler else {}
        if config.precision or config.autocast_dtype:
            self.native_amp = config.autocast_dtype is not None
        self.follow(config)
        self._refuse_what_cannot_be_paged()

    def follow(self, config: Config) -> None:
        """Takes a new config, and the loss scale that it asks for."""
        self.overspill_config = config
        if self._optimizers:  # prepared optimizers already hold the present loss scale
            return
        rule: ScaleRule | None = rule_of(config)
        if rule is None and self._grad_scaler_state:
            rule = GradScalerRule(self._grad_scaler_state)
        self.scaler: Any = rule and LossScale(rule, self._owners)

    @functools.cached_property
    def monitor(self) -> Monitor:
        """Opened at the first backward pass, when the config can no longer change."""
        return Monitor(self.overspill_config, self.process_index)

    def _owners(self) -> list[Any]:
        return [*self._models, *self._optimizers]

    def _refuse_what_cannot_be_paged(self) -> None:
        features = {
            self.distributed_type.value: self.distributed_type.value not in _PLAIN_KINDS,
            "FSDP": getattr(self.state, "fsdp_plugin", None) is not None,
            "`parallelism_config`": self.parallelism_config is not None,
            "fp8": self.mixed_precision == "fp8",
        }
        for name in (name for name, is_on in features.items() if is_on):
            raise _native.ConfigError(f"Overspill cannot be combined with {name}. Switch it off.")
        device = choose_device(self.overspill_config.device).torch_device
        if self.num_processes != job.world_size() or self.device.type != device.type:
            raise _native.ConfigError(
                f"accelerate has begun with {self.num_processes} process(es) on {self.device}, and "
                f"this job has {job.world_size()} on {device}. Make Overspill's Accelerator or "
                "TrainingArguments before any other object of accelerate's."
            )

    def page(self, model: torch.nn.Module) -> None:
        """On a model that is already paged, takes in the parameters added or written since."""
        config = settings.sharing_budget(self.overspill_config, [*self._models, model])
        page_model(model, config)
        self.overspill_config = settings.sharing_budget(config, [model])

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        # Models go first, or an optimizer would page its parameters without the config.
        models = {id(x): self.prepare_model(x) for x in args if isinstance(x, torch.nn.Module)}
        items = [models.get(id(item), item) for item in args]
        return super().prepare(*items, device_placement=device_placement)

    def prepare_model(
        self, model: torch.nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        if any(each is uncompiled(model) for each in self._models):
            return model
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            raise _native.ConfigError(
                f"The model is wrapped in {type(model).__name__}. Pass the model itself: "
                "Overspill averages the gradients."
            )
        self.page(model)
        if not evaluation_mode:
            self._share_buffers_as_ddp_would(model)
        if precision := self.overspill_config.precision:
            # A model that is mixed on purpose counts on autocast, as it would without Overspill.
            is_mixed = needs_autocast(model, DTYPES[precision])
            self.native_amp |= is_mixed
            if not (is_mixed or getattr(model, "_is_accelerate_prepared", False)):
                hook = functools.partial(_cast_inputs, DTYPES[precision])
                for entrance in _entrances(model):
                    entrance.register_forward_pre_hook(hook, with_kwargs=True)
        # `evaluation_mode` only keeps accelerate from adding DistributedDataParallel.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def _share_buffers_as_ddp_would(self, model: torch.nn.Module) -> None:
        is_trained = any(parameter.requires_grad for parameter in model.parameters())
        is_wanted = getattr(self.ddp_handler, "broadcast_buffers", None) is not False
        if is_trained and is_wanted and not self._has_deepspeed_config:
            buffers.follow_rank_0(model, _is_syncing, in_evaluation=not self._evaluates_unwrapped)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> PreparedOptimizer:
        if not isinstance(optimizer, PreparedOptimizer):
            optimizer = PreparedOptimizer(adopted(optimizer))
        micro_batches = self._trainers_micro_batches or self.gradient_accumulation_steps
        reserving.expect_micro_batches(optimizer.optimizer, micro_batches)
        optimizer.loss_scale = self.scaler
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        for optimizer in self._optimizers:
            optimizer.is_clipped = False
        self.monitor.add_loss(loss, 1 / self.gradient_accumulation_steps)
        self._in_backward = True
        if self._has_more_passes:
            end_forward(loss)
        super().backward(loss, **kwargs)
        if not self._has_more_passes:
            self.end_backward()

    def end_backward(self) -> None:
        self.unscale_gradients()
        self._in_backward = False

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.scaler is not None:
            self.scaler.unscale_()

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Leaves an overflow alone, since clamping would hide it from `step`. Clamps at the loss
        scale, since small gradients would vanish in unscaled fp16."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if TorchStep(parameters, None).overflow:
            return
        scale = self.scaler.get_scale() if self.scaler else 1
        if self.scaler is not None:
            self.scaler.carry(scale)
        with torch.no_grad():
            for gradient in gradients_of(parameters):
                limit = min(clip_value * scale, torch.finfo(gradient.dtype).max)
                gradient.clamp_(-limit, limit)
        self.unscale_gradients()


def _is_syncing() -> bool:
    return accelerate.state.GradientState().sync_gradients


def _entrances(model: Any) -> list[torch.nn.Module]:
    """The modules that take a script's inputs: the model, and an encoder that `generate` calls."""
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return (
        [model, model.get_encoder()] if has_encoder and hasattr(model, "get_encoder") else [model]
    )


def _cast_inputs(dtype: torch.dtype, _: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        # A scalar, such as the Trainer's count of tokens, mixes with any type and must stay exact.
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dim() else tensor

    return map_tensors(cast, args), {name: map_tensors(cast, x) for name, x in kwargs.items()}
