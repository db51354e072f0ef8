"""The GPU kit: a rehearsal on the fake CUDA device, parts that go wrong, and bad usage."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest
from installing import ROOT, Environment, rehearse, run

GPU_KIT = ROOT / "scripts/gpu-kit"
NOTHING_CARRIED = ["--without", "deepspeed", "--without", "liger", "--without", "trl"]
# What a GPU machine must have beside Overspill's dependencies.
MACHINES_PACKAGES = ["accelerate", "peft", "pip", "pytest", "pytest-timeout", "pytest-xdist"]

# Faults are put into a copy of the kit. This spares those runs the import of PyTorch.
DEVICE = """
import json, sys
facts = {"gpus": 1, "gpu_bytes": 0, "kernel": "", "python": "", "packages": {}}
print(json.dumps({"name": "device", "device": "No GPU", **facts}), file=open(sys.argv[2], "a"))
"""
# It floods the log, and leaves a process that is in neither its group nor its family.
HANGING = """
import os, signal, sys, time
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGABRT, signal.SIG_IGN)
    print("orphan", os.getpid())
else:
    os.wait()
    time.sleep(0.2)
    sys.stdout.write(("flood" * 200 + "\\n") * 20_000)
def hang_here():
    time.sleep(600)
hang_here()
"""
CRASHING_TRACE = """
import os, signal, sys
if "--trace" in sys.argv:
    os.kill(os.getpid(), signal.SIGSEGV)
elif "--report" in sys.argv:
    print("the table")
else:
    print("{}", file=open(sys.argv[sys.argv.index("--results") + 1], "a"))
"""
# The first test spoils its process as an illegal access spoils a CUDA context.
FAILING_TESTS = """
import importlib.util, os, subprocess, sys, time, types
def spoilt():
    raise RuntimeError("an illegal memory access")
def test_spoils():
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=spoilt)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    spoilt()
def test_gets_a_new_process():
    assert "torch" not in sys.modules
def test_an_orphan_that_ends_goes():
    orphan = int(subprocess.check_output("sleep 0.1 & echo $!", shell=True))
    while os.path.exists(f"/proc/{orphan}"):
        time.sleep(0.05)
def test_aborts():
    os.abort()
def test_sees_only_the_packages_that_work():
    assert importlib.util.find_spec("liger_kernel") and not importlib.util.find_spec("with_trl")
"""
SKIPPED_TESTS = """
import pytest
def test_skips():
    pytest.skip("There is no reason.")
"""


@pytest.fixture(scope="module")
def kit(checkout_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    run(GPU_KIT, "--wheel", checkout_wheel, *NOTHING_CARRIED, folder)
    return folder


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("machine")).borrow_dependencies(*MACHINES_PACKAGES)


def records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def problems(results):
    return {it["part"]: it["problem"] for it in records(results / "parts.jsonl") if "part" in it}


def files_of(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def packages_of(machine):
    return {*os.listdir(machine.packages), *os.listdir(machine.bin)} - {"__pycache__"}


def altered(kit, folder, files):
    shutil.copytree(kit, folder)
    shutil.rmtree(folder / "tests/gpu")
    for name, text in {"kit/device.py": DEVICE, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_wheel(folder, name, files):
    folder.mkdir()
    about = f"{name}-1.dist-info"
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
        for file, text in files.items():
            wheel.writestr(file, text)


def status_and_output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_rehearsal(kit, machine, tmp_path):
    before, results = (files_of(kit), packages_of(machine)), tmp_path / "results"
    printed = rehearse(machine, kit, results)

    parts = ["install", "device", "machine", "tests", "nccl", "trace", "benchmark"]
    assert problems(results) == dict.fromkeys(parts)
    assert "A tiny rehearsal, and no measurement, on Fake GPU" in printed
    assert printed == (results / "summary.txt").read_text()
    assert len(list(results.iterdir())) <= 8
    rates = {record["name"]: record for record in records(results / "machine.jsonl")}
    assert {record["device"] for record in rates.values()} == {"Fake GPU"}
    assert rates["pinned_link"]["down_bytes_per_second"] > 0
    assert rates["disk"]["write_bytes_per_second"] > 0
    runs = [it for it in records(results / "benchmark.jsonl") if it["system"] != "deepspeed"]
    assert [run["status"] for run in runs] == ["measured"] * 7 * 3  # cases and systems
    assert json.loads(gzip.decompress((results / "trace.json.gz").read_bytes()))["traceEvents"]
    assert (files_of(kit), packages_of(machine)) == before


@pytest.mark.slow
def test_a_part_that_hangs_or_crashes_costs_only_itself(kit, machine, tmp_path):
    faults = {
        "kit/machine.py": HANGING,
        "tests/gpu/test_failing.py": FAILING_TESTS,
        "tests/gpu/test_nccl.py": SKIPPED_TESTS,
        "benchmarks/gpu.py": CRASHING_TRACE,
    }
    kit, results = altered(kit, tmp_path / "kit", faults), tmp_path / "results"
    write_wheel(kit / "carried/liger", "liger", {"liger_kernel/transformers/rms_norm.py": ""})
    broken = {"datasets.py": "raise ImportError('old pyarrow')", "with_trl.py": ""}
    write_wheel(kit / "carried/trl", "trl", broken)
    (scratch := tmp_path / "scratch").mkdir()

    flags = ["--seconds", 70, "--scratch", scratch]
    status, printed = status_and_output(machine.python, kit / "run", results, *flags)

    assert problems(results) == {
        **dict.fromkeys(["install", "device", "liger", "benchmark"]),
        "trl": "failed with status 1",
        "machine": "timed out",
        "tests": "failed with status 1",
        "nccl": "failed: no test passed",
        "trace": "killed by signal 11 (Segmentation fault)",
    }
    assert status == 1
    assert re.search(r"test_aborts: worker .* crashed", printed)
    for words in ("old pyarrow", "2 failed, 3 passed", "illegal memory", "no reason", "the table"):
        assert words in printed
    assert len(printed) < 12_000
    log = (results / "log.txt").read_text()
    assert "in hang_here" in log and "lines are left out" in log and len(log) < 2_000_000
    assert not psutil.pid_exists(int(re.search(r"orphan (\d+)", log)[1]))
    assert list(scratch.iterdir()) == []


def test_a_signal_ends_the_parts_and_keeps_earlier_results(kit, machine, tmp_path):
    kit = altered(kit, tmp_path / "kit", {"kit/machine.py": HANGING})
    (results := tmp_path / "results").mkdir()
    (log := results / "log.txt").write_text("earlier\n")
    command = [machine.python, kit / "run", results, "machine", "trace", "--scratch", tmp_path]
    with subprocess.Popen(command) as process:
        while not (orphan := re.search(r"orphan (\d+)", log.read_text())):
            assert process.poll() is None
            time.sleep(0.1)
        process.terminate()

    assert process.returncode == 128 + signal.SIGTERM
    assert problems(results)["machine"] == "stopped by SIGTERM"
    assert problems(results)["trace"] == "not run: the run got SIGTERM"
    assert log.read_text().startswith("earlier\n")
    assert not psutil.pid_exists(int(orphan[1]))


def test_the_kits_python_takes_the_place_of_the_wheels(kit, machine, tmp_path):
    code = "import importlib.util as u, overspill\nprint(overspill.MENDED)\n"
    code += "print([bool(u.find_spec(f'overspill.{name}')) for name in ('_native', 'doctor')])"
    files = {"kit/machine.py": code, "python/overspill/__init__.py": "MENDED = 'mended'"}
    kit = altered(kit, tmp_path / "kit", files)
    (kit / "python/overspill/tools/doctor.py").unlink()
    run(machine.python, kit / "run", tmp_path / "results", "machine", "--scratch", tmp_path)
    assert re.search(r"mended\n.*\[True, False\]", (tmp_path / "results/log.txt").read_text())


def test_without_a_gpu_nothing_passes(kit, machine, tmp_path):
    command = [machine.python, kit / "run", tmp_path, "tests", "--scratch", tmp_path]
    status, printed = status_and_output(*command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert status == 1 and "finds no GPU" in printed
    assert problems(tmp_path)["tests"] == "not run: it needs the part device"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "RESULTS"),
        (["tests"], "The folder for results comes first"),
        (["out", "test"], '"test" is not a part. The parts are machine, tests'),
        (["out", "--case", "9B"], "'9B' is no case"),
        (["out", "tests", "--case", "1B-fits"], "--case needs the part benchmark"),
        (["out", "--seconds", "0"], "--seconds must be at least"),
        (["out", "--scratch", "nowhere"], "--scratch nowhere is not a folder"),
        (["/dev/null/out"], "Not a directory"),
    ],
)
def test_run_refuses_bad_usage(arguments, words, kit, machine, tmp_path):
    status, printed = status_and_output(machine.python, kit / "run", *arguments, cwd=tmp_path)
    assert status == 2 and words in printed
    assert list(tmp_path.iterdir()) == []


def test_run_names_what_its_python_lacks(kit, tmp_path):
    status, printed = status_and_output(sys.executable, "-S", kit / "run", tmp_path)
    assert status == 1 and "lacks pip, psutil, torch" in printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "usage:"),
        (["one", "two"], "usage:"),
        (["new", "--pyhton"], "--pyhton is not a flag"),
        (["new", "--python"], "--python needs a value"),
        (["new", "--python", "nowhere"], "There is no program nowhere"),
        (["new", "--python", "false"], "must name a working Python"),
        (["new", "--without", "torch"], '"torch" is not carried'),
        (["new", "--wheel", "notes.txt"], "is not a wheel of Overspill"),
        (["."], "is neither empty nor a kit"),
        (["notes.txt"], "is not a folder"),
        ([ROOT / "python/kit"], "is in a folder that a kit is made from"),
    ],
)
def test_gpu_kit_refuses_bad_usage(arguments, words, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, printed = status_and_output(GPU_KIT, *NOTHING_CARRIED, *arguments, cwd=tmp_path)
    assert status == 2 and words in printed
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_gpu_kit_says_how_to_get_the_machines_python(tmp_path):
    for name in ("python3", "python3.12", "pyenv", "uv"):
        (tmp_path / name).symlink_to(shutil.which("false"))
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    status, printed = status_and_output(GPU_KIT, *NOTHING_CARRIED, tmp_path / "kit", env=variables)
    assert status == 2 and "has Python 3.12" in printed and "--python" in printed


def test_a_kit_is_written_anew_unless_it_is_too_large(kit, checkout_wheel, tmp_path):
    kit = altered(kit, tmp_path / "kit", {"python/overspill/gone.py": "", "results/log.txt": ""})
    with (large := tmp_path / checkout_wheel.name).open("wb") as file:
        file.truncate(50 << 20)
    message = run(GPU_KIT, "--wheel", large, *NOTHING_CARRIED, kit, fails=True).stderr
    assert "may take 50 MiB" in message and large.name in message
    assert (kit / "python/overspill/gone.py").exists()

    run(GPU_KIT, "--wheel", checkout_wheel, *NOTHING_CARRIED, kit)
    assert not (kit / "python/overspill/gone.py").exists()
    assert (kit / "results/log.txt").exists()
    assert not [file for file in kit.rglob("*") if file.is_symlink()]
