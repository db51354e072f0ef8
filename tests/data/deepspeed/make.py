"""Has real DeepSpeed write the checkpoints of job.py.

usage: python make.py [FOLDER NAME...]

Without arguments it rewrites the committed ones. It needs the `bench` extra.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import job
import torch
from safetensors.torch import save_file


def train_step(engine, step):
    """Returns the mean loss over the global batch."""
    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    total = torch.zeros(())
    for micro_batch in job.batch(step).chunk(job.ACCUMULATION):
        loss = engine(micro_batch.chunk(ranks)[rank])
        engine.backward(loss)
        engine.step()
        total += loss.detach()
    torch.distributed.all_reduce(total)
    return total / (ranks * job.ACCUMULATION)


def masters(model, prefix):
    from deepspeed.utils import safe_get_full_fp32_param

    return {
        f"{prefix}/{name}": safe_get_full_fp32_param(parameter).clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def moments(model):
    from deepspeed.utils import safe_get_full_optimizer_state

    return {
        f"{key}/{name}": safe_get_full_optimizer_state(parameter, key).clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
        for key in ("exp_avg", "exp_avg_sq")
    }


def write(name, folder):
    import deepspeed

    settings, config = job.JOBS[name], job.config(name)
    model = job.Model(settings.vocabulary, settings.hidden).to(settings.dtype)
    expected = {"frozen/frozen.weight": model.frozen.weight.detach().clone()}
    groups = job.parameter_groups(model)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    for step in range(settings.saved_at):
        train_step(engine, step)
    engine.save_checkpoint(
        str(folder),
        client_state=job.client_state(),
        exclude_frozen_parameters=settings.exclude_frozen,
    )
    expected["buffers/shift"] = model.shift.clone()
    expected |= masters(model, "weights")
    if settings.saved_at and config["zero_optimization"]["stage"] == 3:
        expected |= moments(model)
    if name in job.COMMITTED:
        losses, rates = [], []
        for step in range(settings.saved_at, settings.saved_at + job.FURTHER_STEPS):
            rates.append(engine.get_lr())
            losses.append(train_step(engine, step))
        expected |= masters(model, "final")
        expected["losses"] = torch.stack(losses)
        expected["lrs"] = torch.tensor(rates, dtype=torch.float64)
    if torch.distributed.get_rank() == 0:
        save_file(expected, folder / "expected.safetensors")
        for converter in folder.glob("*.py"):  # DeepSpeed's code, not ours
            converter.unlink()


def run_rank(rank, ranks, names, folder, scratch):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    import deepspeed

    rendezvous = f"file://{scratch}/rendezvous"
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    deepspeed.init_distributed("gloo")
    for name in names:
        # The config is pickled into the checkpoint, so its swap path is a relative one.
        os.makedirs(f"{scratch}/{name}", exist_ok=True)
        os.chdir(f"{scratch}/{name}")
        write(name, folder / name)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main():
    folder = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent).resolve()
    names = sys.argv[2:] or list(job.COMMITTED)
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # ninja
    for ranks in sorted({job.JOBS[name].ranks for name in names}):
        alike = [name for name in names if job.JOBS[name].ranks == ranks]
        for name in alike:
            shutil.rmtree(folder / name, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            torch.multiprocessing.spawn(run_rank, (ranks, alike, folder, scratch), ranks)


if __name__ == "__main__":
    main()
