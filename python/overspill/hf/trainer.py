"""The Trainer on paged weights. It runs as it does without DeepSpeed, on an accelerator of ours."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import logging
import re
import warnings
from typing import Any

import torch
import transformers
from accelerate.utils import DistributedType

from overspill import _native
from overspill._native import ConfigError
from overspill.base.attributes import replaced
from overspill.config import Config, ConfigSource
from overspill.core import monitors
from overspill.core.model.building import building
from overspill.core.optim.algorithms import AdamW, AdamW8bit
from overspill.core.optim.blocks import from_block
from overspill.core.optim.schedule import ConfigScheduler
from overspill.core.ranks import job
from overspill.hf import filling, settings, trainer_reference
from overspill.hf.monitoring import MonitorCallback
from overspill.hf.preparing import PagingAccelerator
from overspill.hf.trainer_checkpoints import CheckpointsMixin
from overspill.hf.trainer_output import OutputCheck, make_output_dir

# The values of `optim` that need another package, and what stands in for each.
_OPTIMIZERS: dict[str, type[Any]] = {
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), AdamW8bit
    ),
    "paged_adamw_32bit": AdamW,
}


class TrainerMixin(CheckpointsMixin):
    """Goes before a Trainer among a class's bases.

    The config is `overspill`, or the arguments' `deepspeed`, or both, where `overspill` wins.
    """

    def __init__(self, *args: Any, overspill: ConfigSource = None, **kwargs: Any) -> None:
        given = [*args, *kwargs.values()]
        arguments = next((x for x in given if isinstance(x, transformers.TrainingArguments)), None)
        deepspeed = _config_of(arguments)
        config = settings.layered(deepspeed, overspill)
        self._has_deepspeed_config = deepspeed is not None or settings.has_deepspeed_keys(config)
        with contextlib.ExitStack() as stack:
            if arguments is not None:
                config = _fit_arguments(arguments, config)
                make_output_dir(arguments)
                # TRL rebuilds plain arguments as a config of its own, which would want DeepSpeed.
                stack.enter_context(replaced(arguments, deepspeed=None))
            self._written_config = settings.sharing_budget(config, given)
            # TRL's trainers load models that are given by name, and reference models.
            stack.enter_context(building(self._written_config, dtype=None))
            super().__init__(*args, **kwargs)
        self.accelerator.page(self.model)
        self.add_callback(OutputCheck(trainer_reference.synced_by(self)))
        if monitors.is_enabled(self._written_config):
            self.add_callback(MonitorCallback(self))

    def __init_subclass__(cls, **options: Any) -> None:
        """Scripts read the constructor's signature, to learn which keywords this release takes."""
        super().__init_subclass__(**options)
        if cls.__init__ is not TrainerMixin.__init__:
            return

        def construct(self: Any, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs)

        stock = list(inspect.signature(super().__init__).parameters.values())
        own = inspect.signature(TrainerMixin.__init__).parameters["overspill"]
        vars(construct)["__signature__"] = inspect.Signature(
            sorted([*stock, own], key=lambda parameter: parameter.kind)
        )
        cls.__init__ = construct  # type: ignore[method-assign]

    def _filled_config(self, steps: int | None = None) -> Config:
        """Filled anew at each use: callbacks and hyperparameter searches change the arguments."""
        return filling.with_training_arguments(
            self._written_config, self.args, steps, casts=self._has_deepspeed_config
        )

    def create_accelerator_and_postprocess(self) -> None:
        self._written_config = _fit_arguments(self.args, self._written_config)
        super().create_accelerator_and_postprocess()
        self.accelerator = PagingAccelerator(self._filled_config(), **self._accelerator_options)
        self.accelerator._has_deepspeed_config = self._has_deepspeed_config
        self.accelerator._evaluates_unwrapped = True
        self.accelerator._trainers_micro_batches = self.args.gradient_accumulation_steps

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        options = self._accelerator_options = super()._build_accelerator_args(**kwargs)
        config = self._filled_config()
        options["mixed_precision"] = (
            config.autocast_dtype or config.precision or options["mixed_precision"]
        )
        return options

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        with building(self._written_config, dtype=None):
            return super().call_model_init(trial)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        block = self._filled_config().optimizer
        is_open = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        if block is None and is_open and (kind := _OPTIMIZERS.get(self.args.optim.value)):
            given = self.args
            settings = {"betas": (given.adam_beta1, given.adam_beta2), "eps": given.adam_epsilon}
            chosen = kind, {"lr": given.learning_rate, **settings}
            with replaced(self, optimizer_cls_and_kwargs=chosen):
                return super().create_optimizer(*args, **kwargs)
        if (
            block is None
            and is_open
            and re.search(r"^(paged|lion|ademamix)|bnb|\dbit", name := self.args.optim.value)
        ):
            raise ConfigError(
                f"optim={name!r} has kernels that cannot reach paged weights. Use adamw_torch, "
                f"adafactor or one of {', '.join(_OPTIMIZERS)}."
            )
        if block is None or not is_open:
            return super().create_optimizer(*args, **kwargs)
        if not self.args.optim.startswith("adamw_torch"):
            warnings.warn(
                f"optim={self.args.optim.value!r} is not used, as the config has an `optimizer` "
                "block. Remove one of them.",
                stacklevel=2,
            )
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        decayed = set(self.get_decay_parameter_names(self.model))
        groups: list[Any] = [
            {"params": [p for name, p in trained.items() if name in decayed]},
            {
                "params": [p for name, p in trained.items() if name not in decayed],
                "weight_decay": 0,
            },
        ]
        # DeepSpeed decays every parameter, so a run that DeepSpeed began keeps one group.
        parameters = trained.values() if self._resumes_one_group() else groups
        self.optimizer: Any = from_block(parameters, [self.model], block, spares=False)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._written_config.schedule is not None:
            block = self._filled_config(num_training_steps).schedule
            assert block is not None
            optimizer = optimizer or self.optimizer
            for group in optimizer.param_groups:  # an earlier run has left its last rate there
                group["lr"] = group.setdefault("initial_lr", group["lr"])
            self.lr_scheduler: Any = ConfigScheduler(optimizer, block, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)


def _config_of(arguments: Any) -> Config | None:
    if hasattr(arguments, "overspill_config"):
        return arguments.overspill_config
    if getattr(arguments, "deepspeed_plugin", None) is not None:
        raise _native.ConfigError(
            f"These {type(arguments).__name__} have started DeepSpeed. Import them from "
            "overspill.hf, or add overspill.hf.TrainingArgumentsMixin to their bases."
        )
    return None


def _fit_arguments(arguments: Any, config: Config) -> Config:
    """Makes the arguments and the config agree on the device and the ranks."""
    arguments.has_overspill_trainer = True
    state = arguments.distributed_state
    if state.distributed_type == DistributedType.DEEPSPEED:  # scripts set it by hand, for one GPU
        kind = "MULTI_CPU" if state.device.type == "cpu" else "MULTI_GPU"
        state.distributed_type = DistributedType(kind if state.backend else "NO")
    config = settings.on_cpu_if(arguments.use_cpu, config)
    is_host = settings.is_on_cpu(config)
    if is_host and (arguments.device.type != "cpu" or arguments.world_size != job.world_size()):
        settings.start_process_group(config, datetime.timedelta(seconds=arguments.ddp_timeout))
        arguments.use_cpu, arguments.dataloader_pin_memory = True, False
        del arguments._setup_devices
        arguments.device  # noqa: B018  # reading it sets the devices up again
    if arguments.n_gpu > 1:
        logging.getLogger("overspill").warning(
            "One process trains on one GPU. To use all %d, start it with `overspill launch`.",
            arguments.n_gpu,
        )
        arguments._n_gpu = 1
    return config


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    pass
