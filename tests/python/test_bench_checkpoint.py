"""`overspill bench checkpoint`, as a user runs it. The arithmetic is in tests/cpp/dlio."""

import contextlib
import json
import lzma
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROGRAM = Path(sys.executable).with_name("overspill")
WORKLOADS = Path(__file__).parents[3] / "shared" / "dlio-workloads"
MIB = 1 << 20

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")

FORTY_LAYERS = """
model: forty
checkpoint:
  type: all_ranks
  model_size: 0
  num_layers: 40
  tensor_parallelism: 4
  pipeline_parallelism: 8
  layer_parameters: [1048576, 1073741824]
"""
STAGES = [(0, 5), (6, 11), (12, 17), (18, 23), (24, 28), (29, 33), (34, 38), (39, 43)]

SMALL = """
model:
  type: transformer
  num_layers: 2
  parallelism: {pipeline: 2, zero_stage: 1}
  transformer: {vocab_size: 301, hidden_size: 64, ffn_hidden_size: 99}
checkpoint:
  checkpoint_folder: out/run
  num_checkpoints_write: 2
  num_checkpoints_read: 2
"""
READ_ONLY = "checkpoint.num_checkpoints_write=0"
ONE_FILE = "model: {{model_size_bytes: {}}}\ncheckpoint: {{checkpoint_folder: out}}"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("w.yaml").write_text(SMALL)


def mpirun(ranks):
    loopback = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *loopback, "-np", str(ranks)]


def command(*arguments, workload="w.yaml"):
    return [PROGRAM, "bench", "checkpoint", workload, *map(str, arguments)]


def run(*arguments, under=(), workload="w.yaml", **variables):
    return subprocess.run(
        [*under, *command(*arguments, workload=workload)],
        capture_output=True,
        text=True,
        env=os.environ | variables,
    )


def report(*arguments, **options):
    result = run(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def left_behind():
    return sorted(str(path) for path in Path().rglob("*") if path.name != "w.yaml")


def sizes_in(folder):
    return {path.name: path.stat().st_size for path in Path(folder).rglob("*.pt")}


@pytest.mark.skipif(not WORKLOADS.is_dir(), reason="../shared/dlio-workloads is not there")
def test_dlios_own_workloads():
    expected = {
        "llama_7b": (8, 13476831232, 80862953472, 9),
        "llama_7b_zero3": (8, 13476831232, 80862953472, 16),
        "llama_8b_zero3": (8, 16060522496, 96365101056, 16),
        "llama_70b": (64, 139783700480, 838622871552, 728),
        "llama_70b_zero3": (64, 139783700480, 838622871552, 128),
        "llama_405b": (512, 811764809728, 4870743982080, 1544),
        "llama_1t": (1024, 2366163292416, 14198010802176, 2072),
        "megatron_deepspeed_LLNL": (32, 10492293120, 180011827200, 224),
    }
    assert {path.stem for path in WORKLOADS.glob("*.yaml")} == set(expected)
    for name, figures in expected.items():
        plan = report("--dry-run", "--ranks", figures[0], workload=WORKLOADS / f"{name}.yaml")
        assert (
            plan["ranks"],
            plan["model_bytes"],
            plan["optimizer_bytes"],
            plan["files"],
        ) == figures
        assert plan["metric"]["checkpoint_size_GB"] == (figures[1] + figures[2]) / 2**30
        llama = name.startswith("llama")
        assert (plan["fsync"], plan["checkpoints_written"]) == (llama, 10 if llama else 1)
    assert "model.model_size " in plan["notes"][0]
    assert not left_behind()


def test_forty_layers_are_planned_and_written_by_the_old_rule():
    Path("w.yaml").write_text(FORTY_LAYERS)
    plan = report("--ranks", 32, "--dry-run")
    assert [(stage["first_layer"], stage["last_layer"]) for stage in plan["stages"]] == STAGES
    assert (plan["stages"][0]["first_rank"], plan["stages"][0]["last_rank"]) == (0, 3)
    assert (plan["files"], plan["model_bytes"]) == (176, 176 * (256 * 1024 + 256 * MIB))

    small = "++workload.checkpoint.layer_parameters=[1024,1048576]"
    result = report(small, "--ranks", 32, "--path", "out", "--keep", "--fsync")
    assert sizes_in("out") == {
        f"layer-{layer}-1-1-{rank}.pt": 256 + 256 * 1024
        for rank in range(32)
        for layer in range(STAGES[rank // 4][0], STAGES[rank // 4][1] + 1)
    }
    assert result["fsync"] and result["read_bytes"] == sum(sizes_in("out").values())


def test_a_dry_run_of_many_ranks_fits_a_screen():
    result = run("--dry-run", "--ranks", 1_000_000)
    assert len(result.stdout.splitlines()) < 30 and "Ranks 2-999999: " in result.stdout
    assert "layer_4-model_1_model_states.pt" in result.stdout
    assert not left_behind()


def test_the_table_has_dlios_metrics_and_says_whether_it_synced():
    synced = run("checkpoint.fsync=true").stdout
    for kind in ("save", "load"):
        assert f"{kind}_checkpoint_io_mean_GB_per_second" in synced
        assert f"{kind}_checkpoint_duration_stdev_seconds" in synced
    assert "fsync on" in synced and "were synced" in synced
    unsynced = run(
        "checkpoint.fsync=true", "--no-fsync", "checkpoint.num_checkpoints_read=0"
    ).stdout
    assert "fsync off" in unsynced and "not synced" in unsynced and "load_" not in unsynced
    assert not left_behind()


def test_data_neither_compresses_nor_repeats_across_ranks_steps_and_runs():
    for folder in ("first", "second"):
        report("--path", folder, "--keep", "--block-size", "16KiB")
    files = [path.read_bytes() for path in Path().rglob("*.pt")]
    assert len(files) == 2 * 2 * 7
    everything = b"".join(files)
    assert len(lzma.compress(everything, preset=1)) > 0.999 * len(everything)
    blocks = [file[at : at + 32] for file in files for at in range(0, len(file) - 31, 32)]
    assert len(set(blocks)) == len(blocks)


@pytest.mark.parametrize("size_bytes", [64 * MIB + 100, 3000])
def test_reads_reach_the_device(size_bytes):
    Path("w.yaml").write_text(ONE_FILE.format(size_bytes))
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    result = report()
    from_device = 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before)
    if result["reads_may_be_cached"]:
        pytest.skip("the temporary folder is in RAM, or has no direct I/O")
    assert from_device >= result["device_read_bytes"] >= size_bytes == result["read_bytes"]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")
def test_a_folder_in_ram_is_labelled():
    result = report("--path", f"/dev/shm/overspill-test-{os.getpid()}")
    assert result["reads_may_be_cached"] and "in RAM" in result["notes"][0]


def test_memory_does_not_follow_the_size():
    Path("w.yaml").write_text(ONE_FILE.format(256 * MIB))
    # A child's peak starts from its parent's size, so a small process stands between.
    peak = "import os, resource, sys; os.spawnv(0, sys.argv[1], sys.argv[1:]); "
    peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    output, kib = run("--json", under=[sys.executable, "-S", "-c", peak]).stdout.splitlines()
    assert json.loads(output)["read_bytes"] == 256 * MIB and int(kib) * 1024 < 64 * MIB


def test_a_later_run_verifies_kept_files_and_leaves_them():
    assert "is missing" in run(READ_ONLY).stderr
    report("--keep")
    kept = left_behind()
    result = report(READ_ONLY, "checkpoint.recovery_rank_shift=true")
    assert result["read_bytes"] == 2 * sum(sizes_in("out").values())
    assert "save_checkpoint_io_mean_GB_per_second" not in result["metric"]
    assert " bytes, not " in run(READ_ONLY, "model.model_datatype=fp32").stderr

    victim = Path("out/run/global_epoch1_step2/layer_2-model_1_model_states.pt")
    data = bytearray(victim.read_bytes())
    data[-1] ^= 1
    victim.write_bytes(data)
    result = run(READ_ONLY)
    assert result.returncode == 1
    assert f"{victim} is damaged: the byte at offset {len(data) - 1} " in result.stderr
    assert left_behind() == kept


def test_a_users_files_are_neither_overwritten_nor_removed():
    folder = Path("out/run/global_epoch1_step2")
    folder.mkdir(parents=True)
    Path("out/run/global_epoch1_step1").mkdir()
    (folder / "notes.txt").write_text("mine")
    before = left_behind()
    report()
    assert left_behind() == before

    taken = (folder / "notes.txt").rename(folder / "zero_pp_rank_0_mp_rank_1_optim_states.pt")
    before = left_behind()
    result = run()
    assert result.returncode == 2 and f"{taken} already exists" in result.stderr
    assert "Saved" not in result.stderr and left_behind() == before and taken.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.layer_parameters=[1e15]"], "Not enough disk space in out/run"),
        (["--ranks", 3], "not a multiple of 2"),
        (["--ranks", 2048], "too many for one machine"),
        (["checkpoint.fsinc=true"], "The nearest is checkpoint.fsync"),
        (["model.transformer.hidden_size=1e12"], "4 EiB"),
        ([READ_ONLY, "checkpoint.num_checkpoints_read=0"], "writes and reads no checkpoint"),
        (["--path", "w.yaml/out"], "is not a folder"),
        (["--path", "new/../out"], "cannot follow"),
        (["--path", ""], "--path is empty"),
        (["--block-size", 1000], "multiple of 4KiB"),
        (["--threads", 0], "from 1 to"),
    ],
)
def test_bad_input_stops_before_anything_is_written(arguments, message):
    result = run(*arguments, "--json")
    assert result.returncode == 2 and message in result.stderr
    assert message in json.loads(result.stdout)["error"]
    assert not left_behind()


def test_space_is_needed_for_all_ranks_together():
    Path("w.yaml").write_text(ONE_FILE.format(shutil.disk_usage(".").free // 4))
    # Should the check fail, the limit on file sizes saves the drive, with another message.
    limited = ["sh", "-c", 'ulimit -f 1024; exec "$@"', "sh"]
    result = run("--ranks", 8, "model.parallelism.zero_stage=3", under=limited)
    assert result.returncode == 2 and "from 8 of the ranks" in result.stderr
    result = run(under=limited)
    assert result.returncode == 2 and "ulimit -f" in result.stderr
    assert not left_behind()


@contextlib.contextmanager
def paused_after_a_save(*arguments, under=()):
    with subprocess.Popen(
        [*under, *command("checkpoint.time_between_checkpoints=1000", *arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any("Saved checkpoint 1" in line for line in process.stderr)
            assert sizes_in("out")
            yield process
        finally:
            process.terminate()


def last_child(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[-1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_file(number):
    with paused_after_a_save("--keep") as process:
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        if number != signal.SIGKILL:
            process.wait()
            assert not left_behind()
        process.communicate()  # until all that it started have ended
    assert process.returncode == -number and not left_behind()


def test_a_killed_rank_ends_the_run():
    with paused_after_a_save() as process:
        os.kill(last_child(process), signal.SIGKILL)
        assert "Rank 1 was ended by signal 9" in process.communicate()[1]
    assert process.returncode == 1 and not left_behind()


@needs_mpirun
def test_mpirun_makes_one_job_of_its_ranks():
    result = report("checkpoint.recovery_rank_shift=true", "--fsync", "--keep", under=mpirun(4))
    assert (result["ranks"], result["files"], len(sizes_in("out"))) == (4, 9, 9)
    assert result["written_bytes"] == result["read_bytes"] == 2 * sum(sizes_in("out").values())
    assert [rank["read_files_of"] for rank in result["per_rank"]] == [1, 2, 3, 0]


@needs_mpirun
def test_mpirun_reports_one_ranks_error_once():
    taken = Path("out/run/global_epoch1_step1/layer_4-model_1_model_states.pt")
    taken.parent.mkdir(parents=True)
    taken.touch()
    before = left_behind()
    result = run(under=mpirun(2))
    assert result.returncode == 2 and result.stderr.count("already exists") == 1
    assert left_behind() == before


@needs_mpirun
def test_mpirun_prints_one_object_for_a_bad_flag():
    assert "--bogus" in json.loads(run("--bogus", "--json", under=mpirun(2)).stdout)["error"]


def test_a_mistyped_model_type_gets_a_note():
    assert "transfomer" in report("model.type=transfomer", "--dry-run")["notes"][0]
    assert report("--dry-run")["notes"] == []


@needs_mpirun
def test_mpirun_refuses_ranks_that_disagree():
    assert "mpirun started 2" in run("--ranks", 4, under=mpirun(2)).stderr
    result = run("model.num_layers=4", under=[*mpirun(1), *command(), ":", "-np", "1"])
    assert result.returncode == 2 and "different workloads" in result.stderr
    assert not left_behind()


@needs_mpirun
def test_a_killed_mpi_rank_ends_the_run():
    with paused_after_a_save(under=mpirun(2)) as process:
        os.kill(last_child(process), signal.SIGKILL)
        process.communicate()
    assert process.returncode != 0
    while Path("out").exists():  # mpirun need not wait for the clean-up
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("variables", "status", "message"),
    [
        ({"PMI_SIZE": "2"}, 2, "a launcher other than Open MPI's"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, 2, "a launcher other than Open MPI's"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OVERSPILL_MPI_LIBRARY": "./no.so"}, 1, "cannot be loaded"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OVERSPILL_MPI_LIBRARY": "libm.so.6"}, 1, "not Open MPI"),
    ],
)
def test_without_a_usable_mpi_no_rank_runs_alone(variables, status, message):
    result = run(**variables)
    assert result.returncode == status and message in result.stderr
    assert not left_behind()


def test_mpi_is_not_loaded_without_mpirun():
    result = run(LD_DEBUG="libs")
    assert result.returncode == 0 and "libc.so" in result.stderr and "libmpi" not in result.stderr


@pytest.mark.parametrize(
    ("name", "ranks", "gib"),
    [
        ("llama3-8b", 8, 105),
        ("llama3-70b", 64, 911),
        ("LLAMA3_405B", 512, 5292),
        ("llama3-1t", 1024, 15427),
    ],
)
def test_mlperfs_workloads_by_name(name, ranks, gib):
    whole = report("--dry-run", workload=name)
    assert (whole["ranks"], whole["subset"], whole["fsync"]) == (ranks, False, True)
    assert (whole["checkpoints_written"], whole["checkpoints_read"]) == (10, 10)
    assert whole["metric"]["checkpoint_size_GB"] == pytest.approx(gib, abs=1)
    part = report("--dry-run", "--ranks", 4, workload=name)
    assert part["subset"] and part["data_parallelism"] == whole["data_parallelism"]
    for key in ("model_bytes", "optimizer_bytes"):
        assert part["groups"][0][key] == whole["groups"][0][key]


def test_a_subset_of_a_named_workload_runs_with_direct_fs():
    sizes = [f"model.transformer.{x}=128" for x in ("vocab_size", "hidden_size", "ffn_hidden_size")]
    settings = ["checkpoint.time_between_checkpoints=0", "storage.storage_type=direct_fs"]
    done = report(*sizes, *settings, "model.num_layers=2", "--ranks", 2, workload="llama3-70b")
    assert done["subset"] and done["metric"]["load_checkpoint_io_mean_GB_per_second"] > 0
    assert left_behind() == []


def test_a_file_wins_over_a_name_and_an_unknown_name_lists_them():
    Path("w.yaml").rename("llama3-8b")
    assert report("--dry-run", workload="llama3-8b")["ranks"] == 2
    refused = run("--dry-run", workload="llama3-13b")
    assert refused.returncode == 2 and "llama3-405b" in refused.stderr
