"""Check, load, train, save."""

import functools
import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import overspill
from overspill import ConfigError
from overspill.checkpoint import peers, trial
from overspill.config import Config
from overspill.device import choose_device
from overspill.files import nearest_existing
from overspill.finetune import identity, interrupts, team
from overspill.finetune.base_model import BaseModel, adapted, find_model
from overspill.finetune.checkpoints import Checkpoints
from overspill.finetune.console import counted, note
from overspill.finetune.data_file import Survey
from overspill.finetune.dataset import Dataset
from overspill.finetune.options import Options
from overspill.finetune.output import Output, write_elsewhere
from overspill.finetune.preparation import prepare_data
from overspill.finetune.report import Report
from overspill.finetune.settings import choose_dtype, with_dtype
from overspill.finetune.training import Training
from overspill.finetune.tuned_model import TunedModel
from overspill.store import Settings

# For the tokenizer and the other small files.
_OUTPUT_MARGIN_BYTES = 32 << 20


def tune(
    options: Options, config: Config, contents: Survey, output: Output | None, report: Report
) -> None:
    """Only the first rank has an `output`."""
    if not team.is_first():
        transformers.logging.disable_progress_bar()
    if not team.is_first_on_host():
        transformers.logging.set_verbosity_error()
    with team.agreed():
        base = find_model(options.model)
        dtype_name = choose_dtype(config, options, base.config.dtype)
        config, dtype = with_dtype(config, dtype_name), getattr(torch, dtype_name)
        skeleton = adapted(base.skeleton(dtype), options)
        output_bytes = sum(p.nbytes for p in skeleton.parameters()) + _OUTPUT_MARGIN_BYTES
        if output is not None:
            output.check_room(output_bytes)
        _check_training(skeleton, config)
    device = choose_device(config.device).torch_device
    note(f"Running on {device.type}, with {counted(team.size(), 'rank')}.")

    with ExitStack() as stack:
        with team.agreed():
            folder = _folder_for_tokens(config, output)
            token_file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            dataset = prepare_data(options, base, contents, token_file)
            _check_vocabulary(skeleton, base, dataset)
        sizes = config.batch_sizes(team.size())
        assert sizes.micro is not None and sizes.total is not None
        steps = options.steps or math.ceil(len(dataset) / sizes.total)
        job = identity.describe_job(options, config, dataset, dtype_name)
        identity.require_same_on_all_ranks({**job, "--steps": steps})
        checkpoints = Checkpoints(options, job, output_bytes)

        torch.manual_seed(options.seed)
        model = overspill.from_pretrained(
            base.name, config=config, dtype=dtype, model_class=base.auto_class
        )
        model = adapted(model, options).train()
        engine, *_ = overspill.initialize(model=model, config=config, total_steps=steps)
        with team.agreed():
            # The scratch files may have taken the room, if they share the drive.
            if output is not None:
                output.check_room(output_bytes)
                _try_saving(model, base, output)
        _describe(model, dtype_name)
        if engine.global_rank > 0:
            _seed_dropout(options, engine)
        history = checkpoints.resume(engine, steps)
        if engine.global_rank >= checkpoints.resumed_ranks:  # it got another rank's random state
            _seed_dropout(options, engine)
        report.resumed_from_step = len(history.losses) or None

        # A signal during the last step or the last save lets the job end as usual.
        with interrupts.putting_off() as stop:
            try:
                training = Training(engine, dataset, sizes.micro, sizes.accumulation)
                training.run(steps, history, checkpoints, stop, report)
            finally:
                checkpoints.wait()
            if options.keep_checkpoints:
                checkpoints.save_at_end(engine, history)
            # The other ranks serve their slices of the weights meanwhile.
            with team.agreed(), peers.alone(team.joined()):
                if output is not None:
                    tuned = TunedModel(model, base.tokenizer, has_adapters=bool(options.lora))
                    spares = [checkpoints.folder, *Settings().overridden_by(config).folders()]
                    rescue = functools.partial(write_elsewhere, tuned.write, output_bytes, spares)
                    with output.saving(rescue) as folder:
                        tuned.write(folder)
                        report.stats = overspill.stats(tuned.model)
                    _announce(tuned.model, options)
            interrupts.ignore_signals()
    if not options.keep_checkpoints:
        checkpoints.remove()


def _folder_for_tokens(config: Config, output: Output | None) -> Path:
    """On a drive, because the system's temporary folder is often in RAM."""
    if output is not None:
        return nearest_existing(output.folder)
    return Settings().overridden_by(config).folders()[0]


def _seed_dropout(options: Options, engine: Any) -> None:
    entropy = [options.seed, engine.global_rank, engine.global_steps]
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def _try_saving(model: Any, base: BaseModel, output: Output) -> None:
    with output.trial() as folder:
        trial.write_weights(folder)
        trial.write_configs(model, folder)
        base.tokenizer.save_pretrained(folder)


def _announce(tuned: Any, options: Options) -> None:
    note(f"Saved the model and its tokenizer in {options.output}.")
    adapter = options.output / "adapter"
    if options.lora and tuned.dtype is not torch.float32:
        note(f"Merging into 16 bits rounds a part of the update away. {adapter} has all of it.")
    elif not options.lora and (adapter / "adapter_config.json").exists():
        note(f"{adapter} is left from before, and does not belong to this model.")


def _check_training(skeleton: Any, config: Config) -> None:
    try:
        overspill.check_training(skeleton, config)
    except overspill.StorageError as error:
        # Nothing has failed yet: the folder was a bad choice.
        raise ConfigError(str(error)) from error


def _check_vocabulary(skeleton: Any, base: BaseModel, dataset: Dataset) -> None:
    size = skeleton.get_input_embeddings().weight.shape[0]
    if dataset.largest_token >= size:
        raise ConfigError(
            f"The tokenizer of {base.name} gives token {dataset.largest_token}, and the model "
            f"knows only {size}. Save it with its own tokenizer, or resize its embeddings."
        )


def _describe(model: Any, dtype_name: str) -> None:
    total = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    stats = overspill.stats(model)
    note(
        f"Training {trained:,} of {total:,} parameters in {dtype_name} "
        f"(I/O: {stats['io_backend']}, SIMD: {stats['simd']})."
    )
