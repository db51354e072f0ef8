"""Ranks that die, freeze or lose their disk; restarts; and hosts with a network between them."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ranks_support as ranks
import torch
from ranks_support import mlp_loss, outcomes_on_ranks
from support import mlp, train

import overspill

JOB = str(Path(__file__).with_name("ranks_job.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def meet_a_fault(folder, fault, victim, moment):
    config = ranks.config(folder, rank_timeout=4 if fault == "frozen" else None)
    model = overspill.spill(mlp(width=256, depth=12), config)
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer, mlp_loss, steps=1)

    def strike(*_):
        match fault:
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "frozen":
                ranks.report(ranks.Failure("Frozen", ""))
                os.kill(os.getpid(), signal.SIGSTOP)
            case "a bug":
                raise ZeroDivisionError("the user's own")
            case "its disk":
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))

    if ranks.rank() == victim:
        layer = model[11]
        (layer.register_forward_hook if moment == "forward" else layer.register_full_backward_hook)(
            strike
        )
    train(model, optimizer, mlp_loss, steps=50)


@pytest.mark.parametrize(
    ("fault", "victim", "moment", "message"),
    [
        ("killed", 0, "forward", "Rank 0 has died"),
        ("killed", 2, "backward", "Rank 2 has died"),
        ("frozen", 0, "backward", "Rank 0 has been silent for 4 s"),
        ("frozen", 1, "forward", "Rank 1 has been silent for 4 s"),
        ("a bug", 1, "forward", "Rank 1 failed with ZeroDivisionError: the user's own"),
        ("a bug", 0, "backward", "Rank 0 failed with ZeroDivisionError: the user's own"),
        ("its disk", 2, "forward", "Rank 2 failed with StorageError"),
    ],
)
def test_a_rank_that_fails_stops_the_others(fault, victim, moment, message, tmp_path):
    outcomes = outcomes_on_ranks(3, meet_a_fault, tmp_path, fault, victim, moment, seconds=60)
    for outcome in outcomes[:victim] + outcomes[victim + 1 :]:
        assert outcome.kind == "RankError", outcome.trace
        assert message in outcome.message


def test_a_world_size_without_a_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(overspill.ConfigError, match="Cannot join the other ranks.*torchrun"):
        overspill.spill(mlp(), {"overspill": {"paths": [str(tmp_path)]}})


def expected_history():
    model = mlp()
    return train(model, torch.optim.AdamW(model.parameters(), lr=1e-3), mlp_loss, steps=6)


def history_in(folder):
    lines = [json.loads(line) for line in (folder / "history").read_text().splitlines()]
    steps = [step for step, _ in lines]
    return steps, torch.tensor(list(dict(lines).values()), dtype=torch.float64)


def test_torchrun_restarts_from_the_last_checkpoint(tmp_path):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", JOB]
    arguments = [tmp_path, tmp_path, "--die-at=3"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    steps, history = history_in(tmp_path)
    assert steps == [0, 1, 2, 2, 3, 4, 5]
    torch.testing.assert_close(history, expected_history(), rtol=1e-5, atol=0)


@pytest.fixture
def hosts():
    """Two network namespaces, with a virtual cable between them."""
    names = [f"osp{os.getpid()}{end}" for end in "ab"]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)

    if shutil.which("ip") is None:
        pytest.skip("iproute2 is not installed")
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "net0",
                "type",
                "veth",
                "peer",
                "net0",
                "netns",
                names[1],
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for number, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{number + 1}/24", "dev", "net0")
            for link in ("lo", "net0"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False, capture_output=True)


def test_two_hosts_train_and_resume(hosts, tmp_path):
    for steps in (3, 6):
        processes = []
        for number, host in enumerate(hosts):
            scratch = tmp_path / f"scratch of {host} until step {steps}"
            scratch.mkdir()
            variables = {
                **os.environ,
                "RANK": str(number),
                "GROUP_RANK": str(number),
                "WORLD_SIZE": "2",
                "MASTER_ADDR": "192.0.2.1",
                "MASTER_PORT": "29500",
                "GLOO_SOCKET_IFNAME": "net0",
            }
            command = ["ip", "netns", "exec", host, sys.executable, JOB, tmp_path, scratch]
            processes.append(subprocess.Popen([*command, f"--steps={steps}"], env=variables))
        try:
            assert [process.wait(120) for process in processes] == [0, 0]
        finally:
            for process in processes:
                process.kill()
    steps, history = history_in(tmp_path)
    assert steps == [0, 1, 2, 2, 3, 4, 5]
    torch.testing.assert_close(history, expected_history(), rtol=1e-5, atol=0)
