"""`overspill finetune` on several ranks, each a process of its own."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from ranks_support import on_ranks, rank
from safetensors.torch import load_file
from test_finetune import TEXT, Job, llama, save_model
from test_finetune_resume import saved_steps, wait_for

from overspill.finetune import command, identity, training

FLAGS = "--lr 1e-3 --steps 6"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Its largest weights have several chunks, and a slice begins in the middle of one.
    wide = llama(intermediate_size=5000, num_hidden_layers=1)
    return save_model(tmp_path_factory.mktemp("llama"), wide)


@pytest.fixture
def job(tmp_path, model):
    (tmp_path / "job").mkdir()
    job, words = Job(tmp_path / "job", model), TEXT.split()
    job.write_records({"prompt": "the", "completion": " " + " ".join(words[n:])} for n in range(11))
    return job


class Result(NamedTuple):
    statuses: list[int]
    report: dict
    notes: str
    others_notes: str


def run_on_ranks(job, flags, *, count=2, prepare=None):
    statuses = on_ranks(count, _main, job, f"{flags} --json", prepare)
    (out, *others_out), (notes, *others_notes) = (
        [(job.folder / f"{stream}{number}").read_text() for number in range(count)]
        for stream in ("out", "err")
    )
    assert not any(others_out)
    return Result(list(statuses), json.loads(out), notes, "".join(others_notes))


def _main(job, flags, prepare):
    for descriptor, stream in enumerate(("out", "err"), 1):
        with open(job.folder / f"{stream}{rank()}", "w") as file:
            os.dup2(file.fileno(), descriptor)
    if rank() > 0:  # nothing but checkpoints may be written there
        flags += f" --checkpoints {job.output}/checkpoints --output /proc/tuned"
    sys.argv = ["overspill-finetune", *job.arguments(flags)]
    if prepare is not None:
        prepare()
    return command.main()


def before_step(action):
    """`action` gets the number of the step, and may give a loss in the place of its own."""
    step = training.Training._step

    def wrapped(self, *arguments):
        replacement = action(self.engine.global_steps)
        loss = step(self, *arguments)
        return replacement or loss

    training.Training._step = wrapped


def tuned_weights(job):
    return load_file(job.output / "model.safetensors")


def rank_1_saves_by_its_clock_and_is_signalled():
    if rank() == 1:
        sys.argv += ["--save-minutes", "1e-9"]
        before_step(lambda step: os.kill(os.getpid(), signal.SIGTERM) if step == 1 else None)


@pytest.mark.parametrize(
    "flags", [FLAGS, pytest.param(f"{FLAGS} --lora 2", marks=pytest.mark.slow)]
)
def test_ranks_take_over_from_one_process_and_from_each_other(job, flags):
    flags += " --eval-split 0.3 --eval-every 3"
    expected, weights = job.run(f"{flags} --batch-size 6"), tuned_weights(job)
    shutil.rmtree(job.output)
    if "--lora" in flags:
        job.run(f"{flags} --batch-size 3 --accumulate 2 --steps 2 --keep-checkpoints")
    else:
        prepare = rank_1_saves_by_its_clock_and_is_signalled
        stopped = run_on_ranks(job, f"{flags} --batch-size 2", count=3, prepare=prepare)
        assert stopped.statuses == [128 + signal.SIGTERM] * 3 and saved_steps(job) == [1, 2]
        assert "SIGTERM. Step 2 is saved" in stopped.report["error"]

    result = run_on_ranks(job, f"{flags} --accumulate 3 --timeline {job.folder}/timeline.json")
    assert result.statuses == [0, 0] and result.report["resumed_from_step"] == 2
    assert result.report["losses"] == pytest.approx(expected.losses, rel=1e-4)
    assert result.report["eval_steps"] == [0, 3, 6]
    assert result.report["eval_losses"] == pytest.approx(expected.eval_losses, rel=1e-4)
    torch.testing.assert_close(tuned_weights(job), weights, atol=2e-4, rtol=0)
    assert "Running on cpu, with 2 ranks." in result.notes and "6/6" in result.notes
    assert result.others_notes == ""
    assert not (job.output / "checkpoints").exists()
    assert json.loads((job.folder / "timeline.json").read_text())["traceEvents"]


def rank_1_has_no_scratch_folder():
    sys.argv += ["--path", "missing"] * rank()


def rank_1_has_another_seed():
    sys.argv += ["--seed", str(rank())]


def rank_1_diverges():
    before_step(lambda step: math.nan if (rank(), step) == (1, 1) else None)


def rank_1_breaks():
    before_step(lambda step: 1 / 0 if (rank(), step) == (1, 1) else None)


@pytest.mark.parametrize(
    ("prepare", "status", "message"),
    [
        (rank_1_has_no_scratch_folder, 2, "On rank 1: Cannot use --path missing"),
        (rank_1_has_another_seed, 2, "--seed is 0 on rank 0 and 1 on rank 1"),
        (rank_1_diverges, 1, "The loss is nan at step 2"),
        (rank_1_breaks, 1, "On rank 1: ZeroDivisionError"),
    ],
)
def test_trouble_on_one_rank_ends_all_and_is_reported_once(job, prepare, status, message):
    result = run_on_ranks(job, FLAGS, prepare=prepare)
    assert result.statuses == [status] * 2 and message in result.report["error"]
    assert "Traceback" not in result.notes and not job.output.exists()


def note_random_numbers_and_fill_rank_1s_drive():
    before_step(lambda step: print("drew", torch.rand(()).item(), file=sys.stderr))
    if rank() == 1:
        mock.patch("overspill.finetune.checkpoints.free_bytes", return_value=0).start()


def test_added_ranks_draw_numbers_of_their_own_and_agree_that_there_is_no_room(job):
    job.run(f"{FLAGS} --batch-size 2 --steps 1 --keep-checkpoints")
    prepare = note_random_numbers_and_fill_rank_1s_drive
    result = run_on_ranks(
        job, f"{FLAGS} --steps 3 --save-every 1 --keep-checkpoints", prepare=prepare
    )
    lines = (result.notes + result.others_notes).splitlines()
    assert len({line.split("drew")[1] for line in lines if "drew" in line}) == 4
    assert result.statuses == [0, 0] and "no room" in result.notes and saved_steps(job) == [1]


def test_a_checkpoint_of_the_release_before_ranks_is_the_same_job():
    now = {identity._GLOBAL_BATCH: 6}
    assert identity.changes({"--batch-size": 2, "--accumulate": 3}, now) == {}
    [change] = identity.changes({"--batch-size": 2, "--accumulate": 2}, now).values()
    assert "was 4 and is 6" in change


def test_a_restart_deletes_only_what_an_earlier_launch_saved(job, monkeypatch):
    flags = f"{FLAGS} --steps 1 --keep-checkpoints --restart --overwrite"
    for launch, count, resumed in [("a", 0, None), ("a", 1, 1), ("b", 1, None), ("b", 0, None)]:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", launch)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(count))
        assert job.run(flags).resumed_from_step == resumed


def children_of(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


@pytest.mark.slow
def test_torchrun_starts_the_ranks_again_and_passes_on_a_signal(job):
    torchrun, program = (
        Path(sys.executable).with_name(x) for x in ("torchrun", "overspill-finetune")
    )
    launch = "--nproc-per-node 2 --max-restarts 1 --no-python --local-addr 127.0.0.1 --standalone"
    flags = "--steps 1000000 --save-every 1 --restart --json"
    arguments = [torchrun, *launch.split(), program, *job.arguments(flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(arguments, env=environment, **pipes) as process:
        try:
            while not (job.output / "checkpoints/latest").exists():
                wait_for(process, b"tokens/s")
            for pid in children_of(process):
                if b"\0RANK=1\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                    os.kill(pid, signal.SIGKILL)
            wait_for(process, b"Resuming from")
            wait_for(process, b"tokens/s")
        finally:
            process.terminate()  # unlike a kill, this ends the ranks too
            output, _ = process.communicate(timeout=60)
    died, stopped = map(json.loads, output.splitlines())
    assert "rank 1" in died["error"].lower() or "transfer failed" in died["error"]
    assert stopped["resumed_from_step"] > 0 and process.returncode != 0
    assert f"SIGTERM. Step {saved_steps(job)[-1]} is saved" in stopped["error"]
