"""Long runs with saves and evaluations, in which nothing that the process holds may grow.

It measures no time. Each job is a process of its own, which runs this file.
"""

import contextlib
import ctypes
import gc
import importlib.metadata
import json
import os
import random
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import measure
from measure import MIB
from results import Findings, Options, Row

_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "vocab_size": 512,
}
_LONGEST_SEQUENCE = 32
_SAVE_EVERY = 25
_SAMPLE_EVERY = 2 * _SAVE_EVERY
_KEEP_LAST = 2
_WARM_UP_STEPS = 800  # until then the order of use is filling
_WINDOW_SAMPLES = 3

Sample = dict[str, float]


class _Job(NamedTuple):
    title: str
    loop: str
    steps: int
    ranks: int = 1
    memory: str = "12MiB"  # near the least that works
    objects_per_step: float = 0  # that it keeps on purpose


_JOBS = (
    _Job("DeepSpeed's loop", "engine", 5000),
    _Job("The same on 2 ranks", "engine", 1400, ranks=2, memory="36MiB"),
    # transformers keeps each evaluation's log entry, and accelerate its loader.
    _Job("The Trainer", "trainer", 1400, objects_per_step=0.5),
    _Job("finetune", "finetune", 1400, objects_per_step=1),  # the losses
)
# How much the most in a run's last samples may exceed the most in the first after its warm-up.
_GROWTH_LIMITS = {
    "resident memory, MiB": 8,
    "allocated by malloc, MiB": 0.25,
    "Python's objects": 200,
    "open files": 0,
    "threads": 0,
    "memory mappings": 4,
    "scratch space in use, MiB": 2,
    "checkpoints, MiB": 0.1,
}


def stays_flat(options: Options) -> Findings:
    found = Findings()
    for job in _JOBS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            samples = _run(job, Path(folder))
        limits = dict(_GROWTH_LIMITS)
        limits["Python's objects"] += job.objects_per_step * (job.steps - _WARM_UP_STEPS)
        for name, limit in limits.items():
            series = [[sample[name] for sample in rank] for rank in samples]
            before, after = max(map(_ends, series), key=lambda pair: pair[1] - pair[0])
            work = f"{job.title}, {job.steps:,} steps: growth of {name}"
            measured = f"{round(before, 1):,} to {round(after, 1):,}"
            found.rows.append(Row(work, measured, after - before, at_most=limit))
            for rank, values in enumerate(series):
                found.samples[f"{job.title}, rank {rank}: {name}"] = values
        found.rows.append(_scratch_row(job, samples, found))
    return found


def _scratch_row(job: _Job, samples: list[list[Sample]], found: Findings) -> Row:
    """The files keep the room that the slowest background save has needed, whenever that came."""
    sizes = [sum(each["scratch_bytes"] for each in ranks) for ranks in zip(*samples, strict=True)]
    found.samples[f"{job.title}: scratch files, MiB"] = [size / MIB for size in sizes]
    last = samples[0][-1]
    bound = last["state_bytes"] + last["checkpoints, MiB"] * MIB / _KEEP_LAST
    work = f"{job.title}, {job.steps:,} steps: scratch files over the state and one checkpoint"
    measured = "{:.1f} to {:.1f} MiB".format(*(size / MIB for size in _ends(sizes)))
    return Row(work, measured, max(sizes) / bound, at_most=1.1)


def _ends(values: list[float]) -> tuple[float, float]:
    settled = values[_WARM_UP_STEPS // _SAMPLE_EVERY :]
    return max(settled[:_WINDOW_SAMPLES]), max(settled[-_WINDOW_SAMPLES:])


def _run(job: _Job, folder: Path) -> list[list[Sample]]:
    """Each rank's samples. Raises unless the job has really trained from the disk, and saved."""
    (folder / "scratch").mkdir()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={job.ranks}"]
    command = [*(launcher if job.ranks > 1 else ()), __file__, json.dumps(job), folder]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=os.environ | variables
    )
    if result.returncode != 0:
        raise RuntimeError(f"{job.title} failed:\n{result.stderr[-4000:]}")
    logs = [(folder / f"rank{rank}.jsonl").read_text() for rank in range(job.ranks)]
    samples = [[json.loads(line) for line in log.splitlines()] for log in logs]
    if any(len(rank) != job.steps // _SAMPLE_EVERY for rank in samples):
        raise RuntimeError(f"{job.title} did not take its {job.steps} steps.")
    last = samples[0][-1]
    if last["written_bytes"] / job.steps < last["state_bytes"] / job.ranks / 2:
        raise RuntimeError(f"{job.title} kept most of its state in RAM: {last}")
    if last["checkpoints, MiB"] * MIB < last["state_bytes"]:
        raise RuntimeError(f"{job.title} did not keep {_KEEP_LAST} checkpoints: {last}")
    return samples


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _MallocInfo


def _open_files() -> Iterator[os.stat_result]:
    with os.scandir("/proc/self/fd") as entries:
        yield from (entry.stat() for entry in entries)


def _thread_names() -> Iterator[str]:
    """Those that start with "iou-" are the kernel's, which it starts and ends as it sees fit."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield (task / "comm").read_text()


def _empty_the_interpreters_caches() -> None:
    """They fill slowly, like a leak. Old garbage stays, as a real run hardly ever collects it."""
    gc.collect(1)
    gc.freeze()
    gc.collect()  # of nothing, but it empties the free lists
    gc.unfreeze()
    sys._clear_type_cache()


def _holdings(checkpoints: Path) -> Sample:
    _empty_the_interpreters_caches()
    files, heap = list(_open_files()), _mallinfo()
    unnamed = {f.st_ino: f.st_blocks for f in files if stat.S_ISREG(f.st_mode) and not f.st_nlink}
    saved_bytes = sum(path.stat().st_size for path in checkpoints.rglob("*"))
    return {
        "resident memory, MiB": measure.resident_bytes() / MIB,
        "allocated by malloc, MiB": (heap.uordblks + heap.hblkhd) / MIB,
        "Python's objects": sys.getallocatedblocks(),
        "open files": len(files),
        "threads": sum(not name.startswith("iou-") for name in _thread_names()),
        "memory mappings": Path("/proc/self/maps").read_bytes().count(b"\n"),
        "scratch_bytes": sum(unnamed.values()) * 512,
        "checkpoints, MiB": saved_bytes / MIB,
    }


def _sample_steps(folder: Path) -> None:
    """Hooks into every optimizer. A sample is taken just before a save, when the last has ended."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import overspill

    # The notice that the disk is the limit times such a product, once, at any step. BLAS keeps the
    # buffer that it takes for that.
    torch.nn.functional.linear(torch.ones(512, 1024), torch.ones(1024, 1024))
    steps = 0

    def after_step(optimizer: Any, *_: Any) -> None:
        nonlocal steps
        steps += 1
        if steps % _SAMPLE_EVERY != _SAMPLE_EVERY - 2:
            return
        weights = torch.nn.ParameterList(p for g in optimizer.param_groups for p in g["params"])
        (drive,) = overspill.stats(weights)["drives"]
        sample = {
            **_holdings(folder / "checkpoints"),
            "scratch space in use, MiB": drive["stored_bytes"] / MIB,
            "written_bytes": measure.written_bytes(),
            "state_bytes": 16 * sum(weight.numel() for weight in weights),
        }
        with open(folder / f"rank{os.environ.get('RANK', 0)}.jsonl", "a") as log:
            print(json.dumps(sample), file=log)

    register_optimizer_step_post_hook(after_step)


def _llama() -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA))


def _sequences(count: int, seed: int) -> list[list[int]]:
    """Of varying length. Each counts upwards, which a model can learn."""
    draw = random.Random(seed).randint
    spans = [(draw(3, 400), draw(4, _LONGEST_SEQUENCE)) for _ in range(count)]
    return [list(range(first, first + length)) for first, length in spans]


def _config(job: _Job, folder: Path) -> dict[str, Any]:
    return {"overspill": {"memory": job.memory, "paths": [str(folder / "scratch")]}}


def _check_learning(before: float, after: float) -> None:
    if not after < before / 2:
        raise RuntimeError(f"The model has not learnt: its loss went from {before} to {after}.")


def _engine_loop(job: _Job, folder: Path) -> None:
    import torch

    import overspill

    config = {
        **_config(job, folder),
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-4, "warmup_num_steps": 9}},
    }
    data, held_out = ([*map(torch.tensor, _sequences(count, count))] for count in (210, 3))
    with overspill.zero.Init(config_dict_or_path=config):
        model = _llama()
    engine, _, loader, _ = overspill.initialize(model=model, config=config, training_data=data)
    batches = overspill.utils.RepeatingLoader(loader)

    def evaluate() -> float:
        engine.eval()
        with torch.no_grad():
            loss = sum(engine(ids[None], labels=ids[None]).loss.item() for ids in held_out)
            model.generate(next(batches), min_new_tokens=4, max_new_tokens=4, do_sample=False)
        engine.train()
        return loss

    first_loss = evaluate()
    for step in range(1, job.steps + 1):
        ids = next(batches)
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        if step % _SAVE_EVERY == 0:
            # A failure in the background would end the next save, or the process.
            blocks = step % _SAMPLE_EVERY != 0
            engine.save_checkpoint(folder / "checkpoints", wait=blocks, keep_last=_KEEP_LAST)
        if step % _SAMPLE_EVERY == 1:  # beside the background save
            evaluate()
    _check_learning(first_loss, evaluate())


def _trainer_loop(job: _Job, folder: Path) -> None:
    from overspill.hf import Trainer, TrainingArguments

    arguments = TrainingArguments(
        output_dir=str(folder / "checkpoints"),
        deepspeed=_config(job, folder),
        max_steps=job.steps,
        learning_rate=3e-4,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        eval_strategy="steps",
        eval_steps=_SAMPLE_EVERY,
        save_steps=_SAVE_EVERY,
        save_total_limit=_KEEP_LAST,
        report_to=[],
    )
    data, held_out = (
        [{"input_ids": ids, "labels": ids} for ids in _sequences(count, count)]
        for count in (210, 3)
    )
    trainer = Trainer(model=_llama(), args=arguments, train_dataset=data, eval_dataset=held_out)
    first_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    _check_learning(first_loss, trainer.evaluate()["eval_loss"])


def _finetune_loop(job: _Job, folder: Path) -> None:
    import tokenizers
    import transformers

    numbers = {str(number): number for number in range(_LLAMA["vocab_size"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2")
    tokenizer.save_pretrained(folder / "model")
    _llama().save_pretrained(folder / "model")
    with open(folder / "data.jsonl", "w") as data:
        for first, *rest in _sequences(210, 0):
            pair = {"prompt": str(first), "completion": "".join(f" {word}" for word in rest)}
            print(json.dumps(pair), file=data)
    flags = {
        "--data": folder / "data.jsonl",
        "--output": folder / "tuned",
        "--checkpoints": folder / "checkpoints",
        "--path": folder / "scratch",
        "--memory": job.memory,
        "--steps": job.steps,
        "--save-every": _SAVE_EVERY,
        "--keep-last": _KEEP_LAST,
    }
    sys.argv[1:] = [str(folder / "model"), *(f"{flag}={value}" for flag, value in flags.items())]
    (command,) = importlib.metadata.entry_points(name="overspill-finetune")
    sys.exit(command.load()())


_LOOPS: dict[str, Callable[[_Job, Path], None]] = {
    "engine": _engine_loop,
    "trainer": _trainer_loop,
    "finetune": _finetune_loop,
}

if __name__ == "__main__":
    _job, _folder = _Job(*json.loads(sys.argv[1])), Path(sys.argv[2])
    _sample_steps(_folder)
    _LOOPS[_job.loop](_job, _folder)
