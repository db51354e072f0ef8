"""`overspill finetune` saves its progress, and the same command takes it up."""

import fcntl
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import termios
import time

import pytest
from resumable import flip_bit, held
from safetensors.torch import load_file
from support import assert_identical
from test_finetune import TEXT, Job, llama, save_model

import overspill
from overspill import ConfigError

FLAGS = "--seq-len 8 --accumulate 2 --lr 1e-3"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), llama(attention_dropout=0.2))


@pytest.fixture
def jobs(tmp_path, model):
    made = []
    for name in ("broken", "unbroken"):
        (tmp_path / name).mkdir()
        made.append(Job(tmp_path / name, model))
        made[-1].data.write_text(" ".join([TEXT] * 5))
    return made


def saved_steps(job):
    return sorted(int(p.parent.name[11:]) for p in job.output.glob("checkpoints/*/manifest.json"))


def assert_ends_as_if_unbroken(jobs, flags, resumed_from):
    resumed, unbroken = (job.run(flags) for job in jobs)
    assert (resumed.resumed_from_step, unbroken.resumed_from_step) == (resumed_from, None)
    assert resumed.losses == unbroken.losses
    assert_identical(*(load_file(job.output / "model.safetensors") for job in jobs))
    assert not (jobs[0].output / "checkpoints").exists()


def wait_for(process, text):
    seen = b""
    while text not in seen:
        chunk = os.read(process.stderr.fileno(), 4096)
        assert chunk, seen.decode()[-2000:]
        seen += chunk


def started(job, flags):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(job.command(f"{flags} --steps 1000000 --json"), **pipes)


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGTERM, "--dtype bf16"),
        pytest.param(signal.SIGINT, "--lora 2", marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_and_the_job_resumes(number, flags, jobs):
    with started(jobs[0], f"{FLAGS} {flags}") as process:
        try:
            wait_for(process, b"tokens/s")
            process.send_signal(number)
            process.send_signal(number)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    report = json.loads(output)
    steps = len(report["losses"])
    assert process.returncode == 128 + number and b"Traceback" not in errors
    assert f"{number.name}. Step {steps} is saved" in report["error"]
    assert saved_steps(jobs[0]) == [steps]
    assert_ends_as_if_unbroken(jobs, f"{FLAGS} {flags} --steps {steps + 3}", steps)


def test_a_second_ctrl_c_stops_at_once_and_a_periodic_save_resumes(jobs):
    with started(jobs[0], f"{FLAGS} --save-minutes 0.002 --keep-last 1") as process:
        try:
            while not saved_steps(jobs[0]):
                assert process.poll() is None
                time.sleep(0.05)
            with held(jobs[0].output / "checkpoints"):
                (step,) = saved_steps(jobs[0])
                wait_for(process, b"Waiting for another save")
                process.send_signal(signal.SIGINT)
                wait_for(process, b"Ctrl-C stops at once")
                time.sleep(1.1)
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 128 + signal.SIGINT
        finally:
            process.kill()
    assert_ends_as_if_unbroken(jobs, f"{FLAGS} --steps {step + 2}", step)


def test_kept_checkpoints_go_on_from_the_newest_that_is_whole(jobs):
    jobs[0].run(f"{FLAGS} --steps 7 --save-every 2 --keep-last 3 --keep-checkpoints")
    assert saved_steps(jobs[0]) == [4, 6, 7]
    jobs[0].model = shutil.copytree(jobs[0].model, jobs[0].folder / "moved")
    flip_bit(next(jobs[0].output.glob("checkpoints/global_step7/weights*")))
    with pytest.warns(UserWarning, match="the older global_step6"):
        assert_ends_as_if_unbroken(jobs, f"{FLAGS} --steps 9 --memory 16MiB", 6)


def test_another_jobs_checkpoint_is_refused_until_restart(jobs):
    job = jobs[0]
    job.run(f"{FLAGS} --steps 3 --keep-checkpoints")
    (config := job.folder / "config.json").write_text('{"scheduler": {"type": "WarmupLR"}}')
    for flags, message in [
        (f"--config {config}", "the schedule was off"),
        ("--lr 1e-2 --seed 4", "--seed was 0 and is 4; --lr was 0.001 and is 0.01"),
        ("--seq-len 9", "tokenized data was"),
        ("--steps 2", "past step 2"),
    ]:
        with pytest.raises(ConfigError, match=f"{message}.*--restart"):
            job.run(f"{FLAGS} --steps 3 {flags}")
    (job.output / "checkpoints/global_step3/manifest.json").write_text("{")
    with pytest.raises(ConfigError, match="manifest.json is damaged.*--restart"):
        job.run(f"{FLAGS} --steps 3")
    assert_ends_as_if_unbroken(jobs, f"{FLAGS} --steps 2 --restart --overwrite", None)


def test_adapters_are_not_resumed_on_another_base_model(jobs):
    job = jobs[0]
    job.model = save_model(job.folder / "own", llama())
    job.run(f"{FLAGS} --steps 2 --lora 2 --keep-checkpoints")
    (job.model / "model.safetensors").write_bytes((job.output / "model.safetensors").read_bytes())
    with pytest.raises(ConfigError, match="checksum of the base model's weights was"):
        job.run(f"{FLAGS} --steps 2 --lora 2 --keep-checkpoints")


def test_a_checkpoint_that_fails_does_not_cost_the_model(jobs, capsys):
    (folder := jobs[0].folder / "saved").mkdir()
    for step in (1, 2):
        (folder / f"global_step{step}").touch()
    jobs[0].run(f"{FLAGS} --steps 2 --save-every 1 --keep-checkpoints --checkpoints {folder}")
    assert (jobs[0].output / "model.safetensors").exists()
    assert "global_step2 was not saved" in capsys.readouterr().err


def test_the_checkpoints_of_others_are_never_deleted(jobs, monkeypatch, capsys):
    folder, flags = (
        jobs[0].output / "checkpoints",
        f"{FLAGS} --steps 3 --save-every 1 --keep-last 1",
    )
    monkeypatch.setattr(
        "overspill.finetune.tuning._describe",
        lambda *_: overspill.save_checkpoint(folder, llama(), tag="global_step9"),
    )
    jobs[0].run(flags)
    assert "Another job has saved global_step9" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="not a folder that `overspill finetune` saved into"):
        jobs[0].run(f"{flags} --restart")
    assert saved_steps(jobs[0]) == [9]


def test_a_terminal_that_hangs_up_loses_nothing(jobs):
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        pytest.skip("these tests run under nohup, which the job would inherit")
    ours, theirs = pty.openpty()
    command = jobs[0].command(f"{FLAGS} --steps 1000000")
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        try:
            os.close(theirs)
            seen = b""
            while b"tokens/s" not in seen:
                seen += os.read(ours, 4096)
            os.close(ours)
            process.send_signal(signal.SIGHUP)
            assert process.wait(60) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert saved_steps(jobs[0])[0] > 0
