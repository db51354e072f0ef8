"""Loads the model of a checked job, trains it and saves it."""

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.contrib.logging import logging_redirect_tqdm
from transformers import BitsAndBytesConfig

from overspill.core import monitors
from overspill.core.model.pretrained import from_pretrained
from overspill.core.model.spilling import stats
from overspill.core.store import Settings
from overspill.deepspeed.initializing import initialize
from overspill.finetune import interrupts, schedule, summary, team
from overspill.finetune.batching.batches import Batcher
from overspill.finetune.batching.packing import can_pack
from overspill.finetune.console import note, warn
from overspill.finetune.history import History
from overspill.finetune.loss.lean_layers import lean_layers
from overspill.finetune.model.base_model import adapted
from overspill.finetune.model.output import write_elsewhere
from overspill.finetune.preflight import CheckedJob
from overspill.finetune.progress import Progress
from overspill.finetune.report import Report
from overspill.finetune.training import Training


def tune(job: CheckedJob, report: Report) -> None:
    with ExitStack() as stack:
        engine = _load(job)
        stack.enter_context(lean_layers(engine.module))
        with team.agreed():
            # The scratch files may have taken the room, if they share the drive.
            job.try_saving(engine.module)
            output_bytes = job.output_bytes(engine.module)
        _describe(engine.module, job.dtype_name)
        batcher, held_out_batcher = _batchers(job, engine)
        history = _resume(job, engine, output_bytes, report)
        settings = summary.settings_of(job)
        loggers = _open_loggers(job, engine, settings, stack)

        # A signal during the last step or the last save lets the job end as usual.
        stop = stack.enter_context(interrupts.putting_off())
        progress = Progress(engine, len(history.losses), job.length.steps, loggers, report)
        training = Training(job, engine, batcher, held_out_batcher, history, stop, progress)
        try:
            with progress.bar, logging_redirect_tqdm():
                training.run()
        finally:
            job.checkpoints.wait()
        # Saved before the last evaluation, which a longer job would not make at this step.
        if job.options.keep_checkpoints:
            job.checkpoints.save_at_end(engine, history)
        training.evaluate()
        # The other ranks serve their shards of the weights meanwhile.
        with team.agreed(), team.group().alone():
            _save(job, engine.module, settings, history, report)
        interrupts.ignore_signals()
    if not job.options.keep_checkpoints:
        job.checkpoints.remove()


def _load(job: CheckedJob) -> Any:
    options, config, steps = job.options, job.config, job.length.steps
    torch.manual_seed(options.seed)
    keywords: dict[str, Any] = {"dtype": getattr(torch, job.dtype_name)}
    if job.packing.is_packed_at_load:
        keywords["quantization_config"] = BitsAndBytesConfig(**job.packing.settings or {})
    model = from_pretrained(job.base.name, config, model_class=job.base.auto_class, **keywords)
    engine, *_ = initialize(
        model=adapted(model, options, old_layout=job.checkpoints.has_old_layout).train(),
        config=config,
        lr_scheduler=schedule.scheduler_of_flags(config, options, steps),
        total_steps=steps,
    )
    return engine


def _batchers(job: CheckedJob, engine: Any) -> tuple[Batcher, Batcher | None]:
    data, model, rank = job.data, engine.module, engine.global_rank
    if packs := can_pack(model, data.training, batch_size=engine.train_micro_batch_size_per_gpu()):
        note("Short sequences share rows, with no attention between them.")
    training = job.batcher(data.training, packs, rank)
    if data.held_out is None:
        return training, None
    return training, job.batcher(data.held_out, can_pack(model, data.held_out), rank)


def _resume(job: CheckedJob, engine: Any, output_bytes: int, report: Report) -> History:
    if engine.global_rank > 0:
        _seed_dropout(job.options.seed, engine)
    history = job.checkpoints.resume(engine, output_bytes)
    if engine.global_rank >= job.checkpoints.resumed_ranks:  # a new rank got another rank's state
        _seed_dropout(job.options.seed, engine)
    schedule.follow_new_length(engine)
    if history.eval_checksum != job.data.held_out_checksum:
        if history.eval_steps:
            note("The held-out data has changed, so its earlier losses are dropped.")
        history.eval_checksum = job.data.held_out_checksum
        history.eval_steps, history.eval_losses = [], []
    report.resumed_from_step, report.losses = len(history.losses) or None, history.losses
    if job.data.held_out is not None:
        report.eval_steps, report.eval_losses = history.eval_steps, history.eval_losses
    return history


def _seed_dropout(seed: int, engine: Any) -> None:
    entropy = [seed, engine.global_rank, engine.global_steps]
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def _open_loggers(job: CheckedJob, engine: Any, settings: dict[str, Any], stack: ExitStack) -> Any:
    names = job.options.report_to if team.is_first() else None
    with team.agreed():
        return stack.enter_context(
            monitors.open_loggers(
                names or [],
                folder=job.options.output / "logs",
                run_name=job.options.output.absolute().name,
                settings=settings,
                first_step=engine.global_steps,
                engine=engine,
            )
        )


def _save(
    job: CheckedJob, model: Any, settings: dict[str, Any], history: History, report: Report
) -> None:
    if job.output is None:
        return
    tuned = job.tuned(model)

    def write(folder: Path) -> None:
        tuned.write(folder)
        summary.write(folder, settings, history)

    spares = [job.checkpoints.folder, *Settings().overridden_by(job.config).folders()]
    rescue = functools.partial(write_elsewhere, write, job.output_bytes(model), spares)
    with job.output.saving(rescue, job.owner) as folder:
        write(folder)
        report.stats = stats(tuned.model)
    what = "the model and its tokenizer" if job.packing.settings is None else "the adapters"
    note(f"Saved {what} in {job.options.output.absolute()}.")
    for sentence in tuned.notes():
        note(sentence)
    measured = [loss for loss in history.eval_losses if loss is not None]
    if measured and measured[-1] > measured[0]:
        warn(
            f"The held-out loss rose from {measured[0]:.4f} to {measured[-1]:.4f}. Try a lower "
            "--lr or fewer --epochs; loss.png has the curves."
        )


def _describe(model: Any, dtype_name: str) -> None:
    # A 4-bit weight has the shape of its bytes.
    total = sum(getattr(p, "quant_state", p).shape.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    figures = stats(model)
    note(
        f"Training {trained:,} of {total:,} parameters in {dtype_name} "
        f"(I/O: {figures['io_backend']}, SIMD: {figures['simd']})."
    )
