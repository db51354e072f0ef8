"""The Accelerator of hand-written loops, with what accelerate does for a DeepSpeed config."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import math
import os
import warnings
import weakref
from typing import Any

import accelerate
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.utils.deepspeed import (
    DeepSpeedSchedulerWrapper,
    DummyOptim,
    DummyScheduler,
    HfDeepSpeedConfig,
)

from overspill import _native
from overspill.config import RUN_CONFIG_VARIABLE, Argument, Config, ConfigSource
from overspill.core import monitors
from overspill.core.optim.blocks import from_block
from overspill.core.optim.schedule import ConfigScheduler
from overspill.hf import engine_calls, filling, loaders, settings
from overspill.hf.accelerator_state import SavingAccelerator
from overspill.hf.monitoring import StepCounter
from overspill.hf.stepping import PreparedOptimizer

_SIGNATURE = inspect.signature(accelerate.Accelerator)


class _StateWithPlugin(AcceleratorState):
    """Scripts ask `state.deepspeed_plugin` whether to make a DummyOptim, and edit its config."""

    __slots__ = ("deepspeed_plugin",)  # a slot, because all AcceleratorStates share one __dict__


class Accelerator(SavingAccelerator):
    """Takes accelerate's arguments, and a config as `overspill`, `deepspeed_plugin` or both."""

    gradient_accumulation_steps: int

    def __init__(self, *args: Any, overspill: ConfigSource = None, **kwargs: Any) -> None:
        options = _SIGNATURE.bind(*args, **kwargs).arguments
        plugin = _take_plugin(options)
        config = settings.layered(plugin and plugin.deepspeed_config, overspill)
        self._has_deepspeed_config = bool(plugin) or settings.has_deepspeed_keys(config)
        if self._has_deepspeed_config:
            config = _with_precision(config, options.get("mixed_precision"))
        config = settings.on_cpu_if(options.get("cpu", False), config)
        options["cpu"] = settings.is_on_cpu(config)
        if precision := config.autocast_dtype or config.precision:
            options["mixed_precision"] = precision
        handlers = [InitProcessGroupKwargs(), *(options.get("kwargs_handlers") or ())]
        timeouts = [h.timeout for h in handlers if isinstance(h, InitProcessGroupKwargs)]
        settings.start_process_group(config, timeouts[-1])
        super().__init__(config, **options)

        self._overrides = overspill if plugin else None
        self._expects_engine = bool(plugin) and RUN_CONFIG_VARIABLE in os.environ
        self._backward_passes = 0
        self._plugin = plugin or _plugin_for(config)
        self._plugin_keys = copy.deepcopy(self._plugin.deepspeed_config)
        if plugin or overspill is not None:
            self.state = _StateWithPlugin()
            self.state.deepspeed_plugin = self._plugin
        self._made: weakref.WeakKeyDictionary[DummyOptim, Any] = weakref.WeakKeyDictionary()
        self._given_accumulation = self.gradient_accumulation_steps
        self._follow_accumulation()
        loaders.announce(self, config)

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        return self._plugin.deepspeed_config

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        self._take_edits_of_plugin()
        dummies = [item for item in args if isinstance(item, DummyOptim)]
        if self.overspill_config.optimizer and any(map(_is_optimizer, args)):
            _warn_of_unused_block("optimizer", "DummyOptim")
        for model in (item for item in args if dummies and isinstance(item, torch.nn.Module)):
            self.prepare_model(model)
        self._made.update({dummy: self._make_optimizer(dummy) for dummy in dummies})
        items = [self._made[item] if isinstance(item, DummyOptim) else item for item in args]
        prepared = super().prepare(*items, device_placement=device_placement)
        items = [
            self._make_schedule(item) if isinstance(item, DummyScheduler) else item
            for item in (prepared if len(items) > 1 else [prepared])
        ]
        for optimizer in filter(_is_optimizer, items if self.overspill_config.schedule else ()):
            if not any(_drives(each.scheduler, optimizer) for each in self._schedulers):
                self._make_schedule(DummyScheduler(optimizer))
            elif optimizer.schedule is None:
                _warn_of_unused_block("scheduler", "DummyScheduler")
        if self._expects_engine:
            engine_calls.fill_batch_sizes(self, args)
            self._plugin_keys = copy.deepcopy(self.deepspeed_config)
            for model in self._models:
                engine_calls.lend_methods(self, model)
        return tuple(items) if len(items) > 1 else items[0]

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._backward_passes += 1
        if self._expects_engine:
            engine_calls.require_steps(self, self._backward_passes)
        super().backward(loss, **kwargs)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> PreparedOptimizer:
        prepared = super().prepare_optimizer(optimizer)
        if self.overspill_config.written("gradient_clipping") is not None:
            prepared.clipping = self.overspill_config.gradient_clipping
        if prepared is self._optimizers[0] and monitors.is_enabled(self.overspill_config):
            prepared.after_step = prepared.after_step or StepCounter(self)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if any(each.schedule and _drives(scheduler, each) for each in self._optimizers):
            raise _native.ConfigError(
                "This optimizer follows the config's `scheduler` block already. Prepare the "
                "scheduler together with it, or remove the block."
            )
        return super().prepare_scheduler(scheduler)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """An infinite `max_norm` asks only for the norm, so the config's limit still applies."""
        config = self.overspill_config
        if is_explicit := settings.is_explicit(config, "gradient_clipping"):
            limit = config.gradient_clipping or math.inf
            if max_norm not in (limit, math.inf):
                raise settings.MismatchError(
                    f"clip_grad_norm_ is given {max_norm:g}, but the config's `gradient_clipping` "
                    f"is {config.gradient_clipping:g}. "
                    'Make them equal, or write "auto" in the config.'
                )
            max_norm = limit
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        clipped = set(map(id, parameters)) if max_norm != math.inf else set()
        for optimizer in self._optimizers:
            covered = [id(p) in clipped for p in optimizer.parameters() if p.grad is not None]
            optimizer.is_clipped |= all(covered) if is_explicit else any(covered)
        with contextlib.ExitStack() as stack:  # loops also clip after a step, to get the norm
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.rescaling())
            return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def _take_edits_of_plugin(self) -> None:
        if self.deepspeed_config == self._plugin_keys:
            return
        self._plugin_keys = copy.deepcopy(self.deepspeed_config)
        config = settings.layered(self._plugin_keys, self._overrides)
        if self._has_deepspeed_config:
            config = _with_precision(config, self.mixed_precision)
        if config.precision != self.overspill_config.precision:
            raise _native.ConfigError(
                "The plugin's precision was changed after the Accelerator was made. Pass "
                "`mixed_precision` to it instead."
            )
        self.follow(settings.on_cpu_if(self.device.type == "cpu", config))
        self._follow_accumulation()

    def _follow_accumulation(self) -> None:
        """The config's accumulation steps replace the default of 1. Loaders keep their sizes."""
        config, given = self.overspill_config, self._given_accumulation
        keys = ("train_batch_size", "train_micro_batch_size_per_gpu")
        implied = all(settings.is_explicit(config, key) for key in keys)
        if not (implied or settings.is_explicit(config, "gradient_accumulation_steps")):
            return
        steps = config.batch_sizes(self.num_processes).accumulation
        if given not in (1, steps):
            raise settings.MismatchError(
                f"gradient_accumulation_steps is {given}, but the config's is {steps}. "
                'Make them equal, or write "auto" in the config.'
            )
        self.gradient_accumulation_steps = steps

    def _make_optimizer(self, dummy: DummyOptim) -> torch.optim.Optimizer:
        block = settings.filled(self.overspill_config, filling.of_dummy_optimizer(dummy)).optimizer
        if block is None:
            raise _native.ConfigError(
                "A DummyOptim stands for the config's `optimizer` block, and there is none. Add "
                "one, or pass a real optimizer."
            )
        return from_block(dummy.params, self._models, block)

    def _make_schedule(self, dummy: DummyScheduler) -> Any:
        """The optimizer, not the loop, steps this schedule: once for each update."""
        wanted = self._made.get(dummy.optimizer, dummy.optimizer) if dummy.optimizer else None
        optimizer = next((o for o in self._optimizers if wanted in (o, o.optimizer)), None)
        if optimizer is None:
            raise _native.ConfigError(
                "A DummyScheduler needs its optimizer. Prepare them together."
            )
        if dummy.lr_scheduler_callable is not None:
            optimizer.schedule = dummy.lr_scheduler_callable(optimizer.optimizer)
        else:
            arguments = filling.of_dummy_scheduler(dummy)
            block = settings.filled(self.overspill_config, arguments).schedule
            if block is None:
                raise _native.ConfigError(
                    "A DummyScheduler stands for the config's `scheduler` block, and there is "
                    "none. Add one, or pass a real scheduler."
                )
            # Scripts count the batches of all ranks, as accelerate's own schedulers do.
            ranks = 1 if self.split_batches else self.num_processes
            steps = dummy.total_num_steps and math.ceil(dummy.total_num_steps / ranks)
            optimizer.schedule = ConfigScheduler(optimizer.optimizer, block, steps)
        self._schedulers.append(DeepSpeedSchedulerWrapper(optimizer.schedule, optimizer))
        return self._schedulers[-1]


def _is_optimizer(item: Any) -> bool:
    return isinstance(item, torch.optim.Optimizer)


def _drives(scheduler: Any, optimizer: PreparedOptimizer) -> bool:
    return getattr(scheduler, "optimizer", None) in (optimizer, optimizer.optimizer)


def _warn_of_unused_block(block: str, dummy: str) -> None:
    warnings.warn(
        f"The config's `{block}` block is not used, as the script gives its own. To use the block, "
        f"pass a {dummy}.",
        stacklevel=3,
    )


def _take_plugin(options: dict[str, Any]) -> Any:
    launchers = settings.launchers_plugin()
    given = [options.pop(name, None) for name in ("deepspeed_plugin", "deepspeed_plugins")]
    plugin = next(filter(None, given), launchers)
    if isinstance(plugin, dict):
        raise _native.ConfigError(
            "Several DeepSpeed plugins are given. Give one: all models share its budget, and one "
            "`prepare` takes any number of them."
        )
    return plugin


def _plugin_for(config: Config) -> DeepSpeedPlugin:
    """The config bypasses the plugin's constructor, which would add accelerate's defaults."""
    plugin = DeepSpeedPlugin(zero_stage=config.zero_stage)
    plugin.hf_ds_config = HfDeepSpeedConfig(json.loads(config.to_json()))
    plugin.deepspeed_config = plugin.hf_ds_config.config
    return plugin


def _with_precision(config: Config, precision: Any) -> Config:
    name = str(precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")).lower()
    if name not in ("bf16", "fp16") or name == config.autocast_dtype:
        return config
    other = "fp16" if name == "bf16" else "bf16"
    words = f"whether mixed_precision is {{}} (it is {name})".format
    return settings.filled(
        config,
        [
            Argument(f"{name}.enabled", True, words(name), supplies=True),
            Argument(f"{other}.enabled", False, words(other)),
        ],
    )
