"""`overspill doctor` and `overspill tune`, and what training makes of their findings."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import support
import torch

import overspill
from overspill.config import load_config

PROGRAM = Path(sys.executable).with_name("overspill")
needs_ram_folder = pytest.mark.skipif(
    not os.access("/dev/shm", os.W_OK), reason="needs a folder in RAM"
)


def run(*arguments, program=PROGRAM, **options):
    return subprocess.run([program, *arguments], capture_output=True, text=True, **options)


def finding(report, topic):
    return next(each for each in report["findings"] if each["topic"] == topic)


@pytest.fixture
def without_python(tmp_path):
    """Runs a copy of the program that has no Python package, which spares importing PyTorch."""
    (tmp_path / "bin").mkdir()
    program = shutil.copy(PROGRAM, tmp_path / "bin")
    return lambda *arguments, **options: run(
        *arguments, program=program, env={"HOME": str(tmp_path)}, **options
    )


def test_doctor_reports_this_machine_as_others_see_it(tmp_path):
    result = run("doctor", "--path", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 0, report["findings"]
    model = overspill.spill(support.mlp(), support.roomy(tmp_path))
    stats, (folder,) = overspill.stats(model), report["folders"]
    assert (
        next(name for name, works in report["io_backends"].items() if works) == stats["io_backend"]
    )
    assert (report["simd"], folder["direct_io"]) == (stats["simd"], stats["direct_io"])
    assert (report["torch"], len(report["gpus"])) == (torch.__version__, torch.cuda.device_count())
    assert report["memory"]["total_bytes"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf(
        "SC_PAGESIZE"
    )
    described = run("--output=fstype", tmp_path, program="df").stdout
    assert folder["file_system"] == described.split()[-1]
    assert folder["free_bytes"] == pytest.approx(shutil.disk_usage(tmp_path).free, abs=16 << 30)
    assert folder["medium"] == "ram" or folder["update_bytes_per_second"] > 0
    assert all(bool(each["cure"]) == (each["verdict"] != "ok") for each in report["findings"])
    assert not any(tmp_path.iterdir())


@needs_ram_folder
def test_doctor_sees_through_a_configs_link_to_ram(tmp_path, without_python):
    (tmp_path / "nvme").symlink_to("/dev/shm")
    offload = {"device": "nvme", "nvme_path": str(tmp_path / "nvme" / "not-made-yet")}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"offload_param": offload}}))
    result = without_python("doctor", "--config", tmp_path / "ds.json")
    assert "not-made-yet is in RAM (tmpfs)" in result.stdout and "local NVMe" in result.stdout
    assert not Path("/dev/shm/not-made-yet").exists()


def test_doctor_goes_on_past_limits_a_missing_package_and_a_folder_it_cannot_write(without_python):
    def confine():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    result = without_python("doctor", "--path", "/proc", "--json", preexec_fn=confine)
    report = json.loads(result.stdout)
    assert (result.returncode, report["locked_memory_bytes"]) == (1, 65536)
    assert "ulimit -l" in finding(report, "locked memory")["cure"]
    assert "ulimit -f" in finding(report, "file size")["cure"]
    assert (
        finding(report, "PyTorch")["verdict"] == finding(report, "writing")["verdict"] == "problem"
    )


def test_doctor_names_a_broken_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("print('noise'); raise OSError('libtorch.so is missing')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = run("doctor", "--path", tmp_path, "--no-timing", "--json", env=environment)
    assert result.returncode == 1
    assert "libtorch.so is missing" in finding(json.loads(result.stdout), "PyTorch")["text"]


@needs_ram_folder
def test_training_warns_once_of_a_folder_in_ram(caplog):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for memory in ("32MiB", "33MiB"):
            overspill.spill(support.mlp(), {"overspill": {"memory": memory, "paths": [folder]}})
    assert caplog.text.count(f"{folder} is in RAM") == 1


def test_training_takes_what_tune_prints(tmp_path):
    (drive := tmp_path / 'a "drive"').mkdir()
    result = run("tune", "--path", drive.name, "--seconds", "2", "--size", "16MiB", cwd=tmp_path)
    assert result.returncode == 0 and "chosen" in result.stderr, result.stderr
    assert not any(drive.iterdir())
    (tmp_path / "tuned.json").write_text(result.stdout)
    section = json.loads(result.stdout)["overspill"]
    config = load_config(tmp_path / "tuned.json")
    assert not config.warnings
    stats = overspill.stats(overspill.spill(support.mlp(), config))
    assert [drive["path"] for drive in stats["drives"]] == [str(drive)]
    used = [stats[key] for key in ("io_backend", "io_depth", "io_threads")]
    assert used == [section[key] for key in ("io", "io_depth", "io_threads")]
    assert f"{stats['io_block_bytes'] >> 10}KiB" == section["io_block_size"]


def test_tune_keeps_to_the_back_end_that_it_is_given(tmp_path):
    result = run(
        "tune", "--path", tmp_path, "--seconds", "1", "--size", "8MiB", "--io", "Threads", "--json"
    )
    report = json.loads(result.stdout)
    assert {row["io_backend"] for row in report["table"]} == {"threads"}
    assert report["best"] in report["table"] and report["best"]["step_bytes_per_second"] > 0
    assert report["config"]["overspill"]["io_depth"] == report["best"]["depth"]


def test_the_tuning_changes_no_number(tmp_path):
    results = []
    for tuning in ({}, {"io_block_size": "20KiB", "io_depth": 1, "io_threads": 1}):
        model = support.mlp(width=400)
        overspill.spill(model, support.tight(model, tmp_path, **tuning))
        support.train(model, overspill.AdamW(model.parameters()), support.mlp_loss)
        results.append(support.weights(model))
    stats = overspill.stats(model)
    assert stats["bytes_read"] > 0 and (stats["io_block_bytes"], stats["io_threads"]) == (20480, 1)
    support.assert_identical(*results)


@pytest.mark.parametrize(
    "section",
    [{"io_block_size": "1MiB"}, {"io_block_size": 1000}, {"io_depth": 0}, {"io_threads": 1e6}],
)
def test_a_tuning_that_cannot_work_is_refused_by_name(section):
    with pytest.raises(overspill.ConfigError, match=f"overspill.{next(iter(section))}"):
        load_config({"overspill": section})


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["doctor", "--path", "missing"], "missing"),
        (["doctor", "--config", "missing.json"], "missing.json"),
        (["tune", "--path", "missing"], "missing"),
        (["tune", "--seconds", "nan"], "--seconds"),
        (["tune", "--size", "large"], "--size"),
        (["tune", "--size", "4KiB"], "--size"),
        (["tune", "--io", "fast"], "--io"),
    ],
)
def test_bad_input_is_named(arguments, named, tmp_path):
    result = run(*arguments, "--json", cwd=tmp_path)
    assert result.returncode == 2 and named in json.loads(result.stdout)["error"]
