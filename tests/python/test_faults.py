"""Bad folders, failing disks, old kernels and killed jobs, in real processes."""

import os
import platform
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import support
import torch
from support import assert_same_weights, mlp, mlp_loss, tight, train, twins

import overspill

PRELUDE = f"""
    import sys
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import overspill, torch
    from support import *
    folder = sys.argv[1]
"""


def config_for(folder):
    return {"overspill": {"memory": "64MiB", "paths": [str(folder)]}}


@pytest.mark.parametrize("kind", ["missing", "a file", "read-only"])
def test_a_bad_folder_is_named_and_the_model_is_untouched(kind, tmp_path):
    (tmp_path / "file").touch()
    folder = {"missing": tmp_path / "no", "a file": tmp_path / "file", "read-only": "/sys"}[kind]
    model = mlp()
    with pytest.raises(overspill.StorageError, match=str(folder)):
        overspill.spill(model, config_for(folder))
    assert type(model[0].weight) is torch.nn.Parameter


def test_too_little_disk_is_found_before_any_weight_exists(tmp_path):
    free_bytes = os.statvfs(tmp_path).f_bavail * os.statvfs(tmp_path).f_frsize
    with torch.device("meta"):  # the weights would fit, but not their optimizer state
        model = torch.nn.ParameterList(torch.empty(1 << 28) for _ in range(1 + (free_bytes >> 31)))
    config = {"overspill": {"memory": "4GiB", "paths": [str(tmp_path)]}}
    with pytest.raises(overspill.StorageError, match=rf"Not enough disk space .*{tmp_path}"):
        overspill.check_training(model, config)
    with pytest.raises(overspill.Error, match="meta device"):
        overspill.spill(model, config)


def test_a_short_write_raises_and_keeps_raising(tmp_path):
    script = """
    import resource
    model = overspill.spill(mlp(width=512), tight(mlp(width=512), folder))
    optimizer = overspill.AdamW(model.parameters())
    resource.setrlimit(resource.RLIMIT_FSIZE, (6_000_000, 6_000_000))
    for attempt in (lambda: train(model, optimizer, mlp_loss), lambda: model[0].bias.sum()):
        try:
            attempt()
        except overspill.StorageError as error:
            print(error)
    """
    first, second = support.run_python(PRELUDE + script, tmp_path).stdout.splitlines()
    assert first == second
    assert str(tmp_path) in first
    assert "File too large" in first


def open_scratch_files(pid, folder):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [link for link in links if link.is_symlink() and str(folder) in str(link.readlink())]


def test_damage_on_disk_is_never_taken_for_a_weight(tmp_path):
    plain, model = twins(mlp(width=512, depth=8), tmp_path)
    support.settled_stats(model)
    with open_scratch_files("self", tmp_path)[0].open("r+b") as scratch:
        # The writers race for the file's first block, and a bias that stays in RAM may get it.
        scratch.seek(scratch.read().index(plain[0].weight.detach().numpy().tobytes()[:64]))
        scratch.write(b"damage")
        scratch.flush()
        os.fsync(scratch.fileno())
    with pytest.raises(overspill.StorageError, match=rf"{tmp_path}.*checksum"):
        mlp_loss(model, 0)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_two_jobs_share_a_folder_and_a_stopped_one_leaves_nothing(stop, tmp_path):
    script = """
    model = overspill.spill(mlp(width=300, seed=9), tight(mlp(width=300), folder))
    optimizer = overspill.AdamW(model.parameters())
    train(model, optimizer, mlp_loss)
    print(flush=True)
    train(model, optimizer, mlp_loss, steps=10**9)
    """
    command = [sys.executable, "-c", textwrap.dedent(PRELUDE + script), str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert open_scratch_files(other.pid, tmp_path)
            models = twins(mlp(), tmp_path)
            for model, kind in zip(models, (torch.optim.SGD, overspill.SGD), strict=True):
                train(model, kind(model.parameters(), lr=0.1), mlp_loss)
            assert_same_weights(*models)
            other.send_signal(stop)
            assert other.wait(60) == -stop
        finally:
            other.kill()
    assert not list(tmp_path.iterdir())


def test_an_interrupt_at_any_moment_leaves_whole_values_and_a_free_budget(tmp_path):
    script = """
    import signal, time
    _, model = twins(mlp(width=1024, depth=5), folder)
    weight, ones, kept = model[0].weight, torch.ones(1024, 1024), []
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def interrupted(action, delay):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            action()
            time.sleep(9)
        except KeyboardInterrupt as error:
            kept.append(error)  # with its traceback, as a notebook does

    for attempt in range(1, 30):
        weight.data.zero_()
        mlp_loss(model, 0).backward()  # pushes the weight out
        weight.data[:9].sum()  # and brings one chunk back
        interrupted(lambda: weight.data.uniform_(2, 3), attempt * 2e-4)
        assert (weight >= 2).float().mean().item() in (0, 1)
        weight.grad.fill_(1).mul_(0.5)
        interrupted(lambda: weight.grad.add_(0), attempt * 3e-5)
        assert (weight.grad == 0.5).all()
        interrupted(lambda: setattr(model[2].weight, "data", ones), attempt * 1e-4)
        torch.addcmul(model[4].weight, model[6].weight, model[8].weight)  # needs the whole window
    """
    support.run_python(PRELUDE + script, tmp_path)


def test_a_model_that_is_dropped_closes_its_files(tmp_path):
    model = overspill.spill(mlp(), tight(mlp(), tmp_path))
    train(model, overspill.AdamW(model.parameters()), mlp_loss)
    assert open_scratch_files("self", tmp_path)
    del model
    assert not open_scratch_files("self", tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86-64's call numbers")
def test_a_kernel_without_direct_or_asynchronous_io(tmp_path):
    """The child filters its own system calls, as a container's runtime would."""
    script = """
    import ctypes, errno, os, struct
    LOAD, EQUALS, HAS_BITS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x45, 0x06, 0x50000, 0x7FFF0000
    IO_SETUP, OPENAT, IO_URING_SETUP = 206, 257, 425
    rules = [
        (LOAD, 0, 0, 0), (EQUALS, 1, 0, IO_SETUP), (EQUALS, 0, 1, IO_URING_SETUP),
        (RETURN, 0, 0, FAIL | errno.ENOSYS),
        (EQUALS, 0, 3, OPENAT), (LOAD, 0, 0, 32), (HAS_BITS, 0, 1, os.O_DIRECT),
        (RETURN, 0, 0, FAIL | errno.EINVAL), (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0 and prctl(22, 2, program, 0, 0) == 0

    for width in (64, 300):
        plain, paged = twins(mlp(width), folder)
        train(plain, torch.optim.SGD(plain.parameters(), lr=0.1), mlp_loss)
        train(paged, overspill.SGD(paged.parameters(), lr=0.1), mlp_loss)
        assert_same_weights(paged, plain)
    stats = overspill.stats(paged)
    print(stats["io_backend"], stats["direct_io"], stats["bytes_read"] > 0)
    try:
        overspill.spill(mlp(), tight(mlp(), folder, io="uring"))
    except overspill.ConfigError as error:
        print(error)
    """
    result = support.run_python(PRELUDE + script, tmp_path)
    figures, refusal = result.stdout.splitlines()
    assert figures == "threads False True"
    assert "uring" in refusal
    assert result.stderr.count('"uring" does not work') == result.stderr.count("no direct I/O") == 1


def test_an_nvme_path_is_made_unless_its_drive_is_missing(tmp_path):
    def config(path):
        return {"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": str(path)}}}

    overspill.spill(mlp(), config(tmp_path / "job/offload"))
    assert (tmp_path / "job/offload").is_dir()
    with pytest.raises(overspill.StorageError, match="no-such-drive"):
        overspill.spill(mlp(), config("/no-such-drive/offload"))
    assert not os.path.exists("/no-such-drive")
