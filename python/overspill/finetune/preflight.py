"""All that is checked and worked out before the model's weights are fetched."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import IO, Any

import torch
import transformers

from overspill._native import ConfigError, StorageError
from overspill.base.files import nearest_existing
from overspill.config import Config
from overspill.core.device import choose_device
from overspill.core.store import Settings
from overspill.finetune import identity, schedule, team
from overspill.finetune.batching.batches import Batcher
from overspill.finetune.batching.dataset import Dataset
from overspill.finetune.checkpoints import Checkpoints
from overspill.finetune.console import counted, note, warn
from overspill.finetune.costs import estimate
from overspill.finetune.costs.needs import Work
from overspill.finetune.model.base_model import BaseModel, adapted, find_model
from overspill.finetune.model.output import Output
from overspill.finetune.model.packing import Packing
from overspill.finetune.model.tuned_model import TunedModel
from overspill.finetune.options import Options
from overspill.finetune.preparation import Data, prepare_data
from overspill.finetune.reading.data_file import Survey
from overspill.finetune.report import Report
from overspill.finetune.settings import choose_dtype, with_dtype
from overspill.pytorch import check_training

# For the tokenizer and the other small files.
_OUTPUT_MARGIN_BYTES = 32 << 20


@dataclass(frozen=True)
class CheckedJob:
    options: Options
    config: Config  # with the precision and the schedule's length filled in
    dtype_name: str
    base: BaseModel
    packing: Packing
    data: Data
    length: schedule.Length
    checkpoints: Checkpoints
    output: Output | None  # only the first rank has one
    owner: dict[str, Any] | None  # what marks a model in the output as this job's

    def tuned(self, model: Any) -> TunedModel:
        return TunedModel(
            model,
            self.base,
            has_adapters=bool(self.options.lora),
            merges=self.packing.settings is None,
            stop_tokens=self.data.stop_tokens,
            seed=self.options.seed,
        )

    def output_bytes(self, model: Any) -> int:
        return self.tuned(model).size_bytes() + _OUTPUT_MARGIN_BYTES

    def try_saving(self, model: Any) -> None:
        """Raises ConfigError for what would stop the last save."""
        if self.output is not None:
            self.output.check_room(self.output_bytes(model))
            with self.output.trial() as folder:
                self.tuned(model).try_writing(folder)

    def batcher(self, dataset: Dataset, packs: bool, rank: int = 0) -> Batcher:
        sizes = self.config.batch_sizes(team.size())
        assert sizes.micro is not None
        return Batcher(
            dataset,
            batch_size=sizes.micro,
            accumulation=sizes.accumulation,
            ranks=team.size(),
            rank=rank,
            packs=packs,
        )


def check(
    options: Options,
    config: Config,
    contents: Survey,
    held_out: Survey | None,
    output: Output | None,
    files: ExitStack,
    report: Report,
) -> CheckedJob:
    """Checks and tokenizes the job. The token files close with `files`. Raises ConfigError."""
    if not team.is_first():
        transformers.logging.disable_progress_bar()
    if not team.is_first_on_host():
        transformers.logging.set_verbosity_error()
    checkpoints = Checkpoints(options)
    old_layout = checkpoints.has_old_layout
    with team.agreed():
        if output is not None and checkpoints.first_step is None:
            output.require_vacant(resumes=False)
        base = find_model(options.model, old_layout=old_layout)
        dtype_name = choose_dtype(config, options, base.config.dtype)
        config = with_dtype(config, dtype_name)
        packing = Packing.find(base.config, options, getattr(torch, dtype_name))
        skeleton = base.skeleton(getattr(torch, dtype_name))
        skeleton = packing.mark(adapted(skeleton, options, old_layout=old_layout))
    device = choose_device(config.device).torch_device
    note(f"Running on {device.type}, with {counted(team.size(), 'rank')}.")

    with team.agreed():
        # The tokens go on a drive, because the system's temporary folder is often in RAM.
        settings = Settings().overridden_by(config)
        folder = nearest_existing(output.folder) if output else settings.folders()[0]

        def new_file() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile(dir=folder))

        data = prepare_data(options, base, contents, held_out, checkpoints.date, new_file)
        _check_vocabulary(skeleton, base, data)
    global_batch = config.batch_sizes(team.size()).total
    assert global_batch is not None
    length = schedule.length_of(options, len(data.training), global_batch)
    description = identity.describe_job(options, config, data.training, dtype_name, old_layout)
    identity.require_same_on_all_ranks(
        {
            **description,
            "--steps": length.steps,
            "--epochs": options.epochs,
            "--eval-every": options.eval_every,
            "checksum of the held-out data": data.held_out_checksum,
        }
    )
    config = schedule.with_auto_filled(config, options, length.steps)
    owner = None if old_layout else description
    job = CheckedJob(
        options, config, dtype_name, base, packing, data, length, checkpoints, output, owner
    )
    checkpoints.expect(description, length.steps)
    with team.agreed():
        if output is not None and checkpoints.first_step is not None:
            output.require_vacant(resumes=True, job=owner)
        costs = _estimate(job, skeleton)  # before the other checks, whose cures are poorer
        job.try_saving(skeleton)
        _check_training(skeleton, config)
    schedule.describe(config, options, length.steps)
    if held_out is not None:
        _warn_of_overlap(contents, held_out)
    note(costs.describe())
    report.estimate = asdict(costs)
    return job


def _warn_of_overlap(contents: Survey, held_out: Survey) -> None:
    trained = {os.path.realpath(file.path) for file in contents.files}
    if both := [file.name for file in held_out.files if os.path.realpath(file.path) in trained]:
        warn(f"{both[0]} is in --data too, so its loss is not held out. Use --eval-split for that.")


def _estimate(job: CheckedJob, skeleton: Any) -> estimate.Estimate:
    first, last, every = job.checkpoints.first_step or 0, job.length.steps, job.options.eval_every
    evaluations = 1 + (first == 0) + ((last - first - 1) // every if every else 0)
    # Only the loaded model shows whether it can pack. Most models can.
    batcher = job.batcher(job.data.training, packs=not job.base.encoder_decoder)
    work = Work(
        steps=last - first,
        typical_tokens=max(1, round(batcher.typical_tokens)),
        most_tokens=batcher.most_tokens,
        eval_tokens=0 if job.data.held_out is None else evaluations * job.data.held_out.tokens,
        output_bytes=job.output_bytes(skeleton),
    )
    return estimate.check(job.options, job.config, skeleton, work)


def _check_training(skeleton: Any, config: Config) -> None:
    """Frozen weights may be packed or read in place, which only the estimate knows."""
    trained = [each for each in skeleton.parameters() if each.requires_grad]
    has_adapters = hasattr(skeleton, "peft_config")
    try:
        check_training(torch.nn.ParameterList(trained) if has_adapters else skeleton, config)
    except StorageError as error:
        # Nothing has failed yet: the folder was a bad choice.
        raise ConfigError(str(error)) from error


def _check_vocabulary(skeleton: Any, base: BaseModel, data: Data) -> None:
    size = skeleton.get_input_embeddings().weight.shape[0]
    datasets = [data.training] if data.held_out is None else [data.training, data.held_out]
    if (largest := max(each.largest_token for each in datasets)) >= size:
        raise ConfigError(
            f"The tokenizer of {base.name} gives token {largest}, and the model knows only "
            f"{size}. Save it with its own tokenizer, or resize its embeddings."
        )
