"""The GPU benchmark's own logic: its budgets, checks, table and processes."""

import dataclasses
import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from on_gpu import cases, losses, needs, processes, records, report, traces  # noqa: E402

GIB = 1 << 30
H100 = needs.Room(78 * GIB, 120 * GIB, 55 * GIB, has_libaio=True)
FALLING = [12.0, 11.5, 10.5, 9.0]


def obstacles(run, room):
    return [setup.obstacle(room) for setup in needs.setups(cases.CASES[run.case], run.system)]


def test_every_case_has_every_system_once():
    pairs = [(run.case, run.system) for run in cases.RUNS]
    assert sorted(pairs) == sorted((c, s) for c in cases.CASES for s in cases.SYSTEMS)


def test_names_choose_runs_and_keep_their_order():
    chosen = cases.named(["8B-lora/fsdp2", "1B-fits"])
    assert [str(run) for run in chosen][::4] == ["1B-fits/overspill", "8B-lora/fsdp2"]
    assert {run.system for run in cases.named(["pytorch"])} == {"pytorch"}
    with pytest.raises(ValueError, match="'8B' is no case"):
        cases.named(["8B"])


def test_the_models_have_the_published_sizes():
    counts = {name: case.trained for name, case in cases.CASES.items()}
    assert counts["1B-fits"] == 1_235_814_400
    assert counts["3B-disk-1"] == 3_212_749_824
    assert counts["8B-ram-4k"] == 8_030_261_248


def test_on_an_h100_overspill_and_fsdp2_fit_every_case():
    refused = {str(run) for run in cases.RUNS if obstacles(run, H100)[0]}
    sizes = ("4k", "16k", "8x4k")
    assert refused == {f"8B-ram-{n}/{s}" for n in sizes for s in ("pytorch", "deepspeed")}


def test_what_does_not_fit_gets_its_arithmetic():
    (run,) = cases.named(["8B-ram-4k/fsdp2"])
    assert obstacles(run, dataclasses.replace(H100, ram_bytes=100 * GIB)) == [
        "it needs 115.5 GiB of RAM (58.0 pinned masters and gradients + 52.0 moments + 5%), "
        "and 100.0 are free"
    ]
    (run,) = cases.named(["3B-disk-1/deepspeed"])
    on_disk, in_ram = obstacles(run, dataclasses.replace(H100, disk_bytes=45 * GIB))
    assert "50.3 GiB of disk" in on_disk and in_ram is None


@pytest.mark.parametrize(
    "wrong",
    [
        [12.0, 12.0, 11.5, 10.5],  # a step late
        [12.0, 11.55, 10.65, 9.3],  # a tenth too short
        [12.02, 11.52, 10.52, 9.02],  # other weights
        [12.0, 11.5, float("nan"), 9.0],
    ],
)
def test_wrong_losses_differ(wrong):
    assert losses.compare(FALLING, wrong).is_wrong


def test_losses_agree_only_if_they_move():
    assert losses.compare(FALLING, [12.001, 11.51, 10.48]) == ("3 agree within 0.0200", False)
    flat = [12.0, 11.99, 11.98]
    assert losses.compare(flat, flat).words == "not compared"
    assert losses.falls(flat).is_wrong and not losses.falls(FALLING).is_wrong


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the benchmark trains on a GPU")
def test_a_toy_case_shows_a_wrong_update(tmp_path):
    from on_gpu import model, systems

    def train(case, untrained=()):
        system, found = systems.BUILDERS["pytorch"](case, "gpu", str(tmp_path)), []
        (batch,) = model.batches(case)
        for _ in range(3):
            loss = system.forward(input_ids=batch, labels=batch).loss
            system.backward(loss, True)
            for name in untrained:
                system.forward.get_parameter(name).grad.zero_()
            system.update()
            found.append(loss.item())
        return found

    case = cases.CASES["8B-ram-4k"].tiny()
    right = train(case)
    assert losses.compare(right, train(case)).words.startswith("3 agree")
    attention = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkvo"]
    assert losses.compare(right, train(case, attention)).is_wrong
    slower = dataclasses.replace(case, learning_rate=0.9 * case.learning_rate)
    assert losses.compare(right, train(slower)).is_wrong


def event(category, start, duration, name=""):
    return {"cat": category, "name": name, "ts": start * 1e6, "dur": duration * 1e6}


def test_the_gpu_works_while_any_kernel_runs():
    copies = [
        event("gpu_memcpy", 0, 9, "Memcpy HtoD (Pinned -> Device)"),
        event("gpu_memcpy", 9, 2, "Memcpy DtoH (Device -> Pinned)"),
        event("gpu_memcpy", 20, 1, "Memcpy DtoD (Device -> Device)"),
    ]
    others = [event("cpu_op", 0, 99), event("gpu_user_annotation", 0, 99), {"ph": "M"}]
    kernels = [event("kernel", 3, 3), event("kernel", 0, 4), event("kernel", 1, 1)]
    found = traces.gpu_seconds({"traceEvents": kernels + copies + others})
    assert found == {"working": 7, "uploading": 9, "downloading": 2}
    assert traces.gpu_seconds({"traceEvents": copies + others}) is None


def test_a_large_trace_loses_the_hosts_events_and_not_the_kernels():
    noise = random.Random(0)
    kernels = [event("kernel", 0, 1)]
    trace = {"traceEvents": [*kernels, *(event("cpu_op", noise.random(), 1) for _ in range(999))]}
    assert json.loads(gzip.decompress(traces.packed(trace)[0])) == trace
    data, dropped = traces.packed(trace, 1000)
    assert json.loads(gzip.decompress(data))["traceEvents"] == kernels and "cpu_op" in dropped
    with pytest.raises(RuntimeError, match="GPU's events alone"):
        traces.packed(trace, 10)


def record(system, status="measured", values=FALLING, seconds=2.0, case="1B-fits", **more):
    steps = [
        {
            "purpose": "warm-up" if number < 2 else "timed",
            "seconds": 100 if number < 2 else seconds,
            "phases": {"forward": 0.5, "backward": 1.0, "update": 0.5},
            "loss": loss,
            "read_bytes": 3e9,
            "written_bytes": 1e9,
            "stats": {"uploaded_bytes": 7 * number},
        }
        for number, loss in enumerate(values)
    ]
    found = {"steps": steps, "notes": [], "peak_ram_bytes": GIB, "peak_gpu_bytes": GIB, **more}
    return {
        "case": case,
        "system": system,
        "status": status,
        "reason": "a reason",
        "setup": "a",
        "tiny": False,
        "settings": dataclasses.asdict(cases.CASES[case]),
        "machine": {"gpu": "a GPU", "cpu": "a CPU", "cores": 1, "python": "3"},
        **records.figures(found, 4096),
        **found,
    }


def test_figures_are_of_the_timed_steps_and_none_is_made_up():
    found = record("overspill")
    assert (found["seconds"], found["tokens_per_second"]) == (2, 2048)
    assert found["stats"] == {"uploaded_bytes": 7} and found["gpu_working_share"] is None
    assert record("overspill", gpu_seconds={"working": 0.5})["gpu_working_share"] == 0.25
    assert "seconds" not in record("overspill", values=FALLING[:2])


@pytest.mark.parametrize(("parameters", "status"), [(5e8, "measured"), (1e9, "failed")])
def test_a_disk_case_must_reach_the_disk(parameters, status):
    records.check_disk_traffic(found := record("overspill"), parameters)
    assert found["status"] == status


def test_only_overspills_failures_and_wrong_losses_fail_the_benchmark():
    def problems(*found):
        return report.problems(found, found)

    ours = record("overspill")
    assert problems(ours, record("fsdp2", "failed", []), record("deepspeed", "skipped", [])) == []
    assert problems(ours, record("overspill", "cut short", [], case="8B-lora")) == []
    assert problems(record("overspill", "timed out")) == ["1B-fits/overspill: timed out"]
    assert problems(record("overspill", "not run", [])) == ["no step of Overspill's was timed"]
    assert "DIFFER at step 2" in problems(ours, record("fsdp2", values=[12, 11, 10]))[0]
    assert "DO NOT FALL" in problems(record("overspill", values=[12] * 3))[0]


def benchmark(*arguments):
    command = [sys.executable, BENCHMARKS / "gpu.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_later_calls_add_to_a_file_even_if_a_kill_has_torn_it(tmp_path):
    file = tmp_path / "results.jsonl"
    records.append(file, record("overspill"))
    records.append(file, record("fsdp2", "not run", []))
    assert "no time for: 1B-fits/fsdp2" in benchmark("--report", file).stdout
    file.write_text(file.read_text() + '{"case": "1B')
    records.append(file, record("fsdp2", seconds=5.0))
    records.append(file, record("overspill", "not run", []))

    result = benchmark("--report", file)
    assert result.returncode == 0 and "Line 3" in result.stderr and "no time" not in result.stdout
    (row,) = (line for line in result.stdout.splitlines() if "| fsdp2" in line)
    assert [cell.strip() for cell in row.split("|")[3:-1]] == [
        *("5.000", "0.500", "1.000", "0.500", "819", "2.50", "-", "1.0", "1.0", "3.0 + 1.0"),
        "4 agree within 0.0000",
    ]
    records.append(file, record("pytorch", values=[12, 11, 10]))
    assert benchmark("--report", file).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--results", "r"], "--path must name a folder"),
        (["--path", "."], "--results or --trace"),
        (["--path", ".", "--results", "no/such/file"], "a folder that exists"),
        (["--path", ".", "--results", "r", "--seconds", "0"], "above 0"),
        (["--report", "no/such/file"], "there is no file"),
    ],
)
def test_bad_usage(arguments, message):
    result = benchmark(*arguments)
    assert result.returncode == 2 and message in result.stderr


def _ends_well(_):
    print("printed", file=sys.__stdout__, flush=True)


def _raises(_):
    raise ValueError("bad\nmore")


def _fills_the_gpu(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def _dies(_):
    os.kill(os.getpid(), signal.SIGKILL)


def _hangs(_):
    time.sleep(60)


@pytest.mark.parametrize(
    ("job", "limits", "status", "words"),
    [
        (_ends_well, {}, "measured", "printed"),
        (_raises, {}, "failed", "in _raises"),
        (_fills_the_gpu, {}, "out of memory", "CUDA out of memory"),
        (_dies, {}, "failed", "its process ended: Killed"),
        (_hangs, {"seconds": 2}, "timed out", "in _hangs"),
        (_hangs, {"ram_bytes": 1 << 20}, "out of memory", "GiB of RAM"),
    ],
)
def test_a_job_keeps_its_reports_however_it_ends(job, limits, status, words):
    def reports_first(report):
        report({"step": os.getpid()})
        job(report)

    limits = {"seconds": 50, "ram_bytes": None, **limits}
    found = processes.run(reports_first, method="fork", **limits)
    assert found["status"] == status and words in found.get("reason", "") + found["log"]
    assert len(found["steps"]) == 1 or limits["ram_bytes"]  # which it exceeds from the start
    assert not any(Path(f"/proc/{pid}").exists() for pid in found["steps"])


def test_what_a_job_has_started_ends_with_it():
    def starts_a_compiler(report):
        report({"pid": subprocess.Popen(["sleep", "60"], preexec_fn=os.setpgrp).pid})

    pid = processes.run(starts_a_compiler, method="fork", seconds=50, ram_bytes=None)["pid"]
    wait_until(lambda: has_ended(pid))


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


_KILLED = """
import pathlib, sys, time
from on_gpu import processes

def job(report, folder):
    pathlib.Path(folder, "state").write_text("some")
    time.sleep(60)

with processes.scratch_folder(sys.argv[1]) as folder:
    processes.run(job, folder, method="fork", seconds=60, ram_bytes=None)
"""


def test_a_killed_benchmark_leaves_no_files(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", _KILLED, tmp_path]
    with subprocess.Popen(command, cwd=BENCHMARKS, env=environment) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("*/state")))
        finally:
            process.kill()
    # The job holds the folder too, so it must have ended.
    wait_until(lambda: not list(tmp_path.iterdir()))
