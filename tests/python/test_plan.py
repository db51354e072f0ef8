"""`overspill plan`. Its times are held against real runs in the benchmarks."""

import json
import subprocess
import sys
from pathlib import Path

import base_support
import pytest
from plan_support import MODELS, UNTIMED, measure, plan

import overspill

PROGRAM = Path(sys.executable).with_name("overspill")
LLAMA_70B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
}


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "--memory 16MiB --dtype bf16 --seq-len 2"),
        ("llama", "--memory 100MiB --accumulate 4"),
        pytest.param(
            "llama",
            "--memory 30MiB --accumulate 5 --dtype bf16 --seq-len 2",
            marks=pytest.mark.slow,
        ),
        ("llama", "--memory 60MiB --lora 8 --gradient-checkpointing"),
        ("llama", "--memory 64MiB --ranks 2"),
        ("llama", "--memory 20MiB --dtype bf16 --optimizer adamw-8bit"),
        pytest.param(
            "llama", "--memory 20MiB --dtype bf16 --optimizer adafactor", marks=pytest.mark.slow
        ),
        pytest.param(
            "llama", "--memory 20MiB --dtype bf16 --optimizer muon", marks=pytest.mark.slow
        ),
        ("gpt2", "--memory 24MiB"),
        ("t5", "--memory 20MiB"),
        ("mixtral", "--memory 20MiB --lora 8"),
    ],
)
def test_disk_and_traffic_are_those_of_a_real_run(name, flags, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    arguments = [tmp_path, "--path", tmp_path, "--seq-len", 16, *flags.split(), *UNTIMED]
    planned, real = plan(*arguments), measure(*arguments)
    assert planned["disk_bytes"] == pytest.approx(real.disk_bytes, rel=0.05)
    assert planned["read_bytes_per_step"] == pytest.approx(real.read_bytes, rel=0.05)
    assert planned["written_bytes_per_step"] == pytest.approx(real.written_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "--memory 16MiB"),
        ("llama", "--memory 9MiB --lora 2 --lora-targets q_proj --quantize nf4"),
        ("fp8", "--memory 6MiB --lora 2 --lora-targets o_proj --dtype float32"),
    ],
)
def test_tiles_and_packed_weights_are_planned_from_the_config(name, flags, tmp_path):
    if name == "fp8":
        sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_hidden_layers": 6}
        base_support.save_fp8(base_support.deepseek(**sizes), tmp_path, block=128)
    else:
        MODELS[name]().save_pretrained(tmp_path)
    arguments = [tmp_path, "--path", tmp_path, "--seq-len", 64, *flags.split(), *UNTIMED]
    with base_support.small_tiles(1 << 20, 1 << 19):
        planned, real = plan(*arguments), measure(*arguments)
    moved_bytes = planned["read_bytes_per_step"] + planned["written_bytes_per_step"]
    assert moved_bytes == pytest.approx(real.read_bytes + real.written_bytes, rel=0.1)


@pytest.mark.parametrize("flags", ["", "--quantize nf4"])
def test_lora_on_70b_needs_under_a_gibibyte(flags, large):
    planned = plan(large, "--lora", 16, "--memory", "1GiB", *flags.split(), *UNTIMED)
    assert planned["least_memory_bytes"] < 1 << 30
    own_bytes = planned["weight_bytes"] - planned["in_place_bytes"]
    assert own_bytes == pytest.approx(36e9 if flags else 0.83e9, rel=0.02)
    assert planned["disk_bytes"] < own_bytes + 4e9


def test_the_least_memory_is_the_least_and_the_other_spills_nothing(tmp_path):
    MODELS["llama"]().save_pretrained(tmp_path)
    arguments = [tmp_path, "--path", tmp_path, "--seq-len", 4, *UNTIMED]
    planned = plan(*arguments)
    least = planned["least_memory_bytes"]
    for attempt in (plan, measure):
        with pytest.raises(overspill.ConfigError, match=rf"\({least} bytes\)"):
            attempt(*arguments, "--memory", least - (1 << 20))
    real = measure(*arguments, "--memory", planned["memory_to_hold_all_bytes"])
    assert (real.disk_bytes, real.read_bytes, real.written_bytes) == (0, 0, 0)


def test_a_large_model_on_many_gpus_needs_only_its_config(large):
    flags = "--ranks 64 --ranks-per-host 8 --device cuda --memory 64GiB --seq-len 2048"
    planned = plan(large, *flags.split(), "--disk-speed", "10GB/s", "--tflops", 400)
    assert planned["parameters"] == 70_553_706_496
    assert planned["state_bytes"] == pytest.approx(14 * planned["parameters"] / 8, rel=0.001)
    assert planned["compute_seconds"] > 6 * 69e9 * 2048 / 400e12
    assert planned["step_seconds"] >= max(planned["disk_seconds"], planned["network_seconds"])
    day = planned["written_bytes_per_step"] * 86400 / planned["step_seconds"] / 1e12
    assert planned["written_terabytes_per_day"] == pytest.approx(day)
    assert any("12.5 GB/s" in note for note in planned["notes"])


def test_the_tokens_that_it_names_hide_the_disk(large):
    arguments = [large, "--memory", "16GiB", "--seq-len", 8, *UNTIMED]
    few = plan(*arguments)
    many = plan(*arguments, "--batch-size", -(-few["tokens_to_hide_disk"] // 8))
    assert few["step_seconds"] > 10 * few["compute_seconds"]
    assert many["step_seconds"] == pytest.approx(many["compute_seconds"], rel=0.01)


def test_a_deepspeed_config_decides_precision_optimizer_and_batches(large):
    keys = {"train_batch_size": 12, "gradient_accumulation_steps": 3, "optimizer": {"type": "SGD"}}
    (large / "ds.json").write_text(json.dumps(keys))
    planned = plan(
        large, "--config", large / "ds.json", "--ranks", 2, "--memory", "64GiB", *UNTIMED
    )
    assert (planned["dtype"], planned["tokens_per_step"]) == ("float32", 12 * 512)
    assert planned["state_bytes"] == pytest.approx(8 * planned["parameters"], rel=0.001)


def test_notes_name_a_typo_and_activations_that_may_not_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    large = plan(tmp_path, *UNTIMED, "--seq-len", "2048", "--batch-size", "4")
    assert "add --gradient-checkpointing" in " ".join(large["notes"])
    assert "typo" not in " ".join(large["notes"])
    assert large["step_seconds"] >= large["compute_seconds"]
    mistyped = json.dumps(LLAMA_70B).replace("num_hidden_layers", "num_hiden_layers")
    (tmp_path / "config.json").write_text(mistyped)
    notes = " ".join(plan(tmp_path, *UNTIMED, "--seq-len", "8")["notes"])
    assert "lacks 'num_hidden_layers'" in notes and "activations" not in notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    text = json.dumps({**LLAMA_70B, "num_hidden_layers": 1}, indent=2)
    (tmp_path / "my.json").write_text(text, encoding=encoding, newline="\r\n")
    assert plan(tmp_path / "my.json", *UNTIMED)["parameters"] == 2_957_008_896


@pytest.mark.parametrize(
    ("text", "flags", "named"),
    [
        ("{", "", "not JSON at line 1"),
        ('{"model_type": "llama", "vocab_size": "many"}', "", "vocab_size.*many"),
        ("[" * 100_000, "", "Cannot load the model"),
        ('{"train_batch_size": 8}', "", "goes after --config"),
        ('{"model_type": "novel"}', "", "does not know the model type"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "", "The most is 4096"),
        ('{"model_type": "llama", "vocab_size": -5}', "", "Cannot build the model"),
        ("", "--ranks 6 --ranks-per-host 4", "not a multiple"),
        ("", "--disk-speed 3000", "such as 3GB"),
        ("", "--tflops inf", "--tflops"),
    ],
    ids=range(10),
)
def test_bad_input_is_named(text, flags, named, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(overspill.ConfigError, match=named):
        plan(tmp_path, *UNTIMED, *flags.split())


def test_the_command_times_this_machine_and_leaves_no_file(tmp_path):
    MODELS["llama"]().config.save_pretrained(tmp_path)
    command = [PROGRAM, "plan", tmp_path, "--path", tmp_path, "--memory", "64MiB", "--ranks", "2"]
    result = subprocess.run([*command, "--seq-len", "16"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for row in (
        "Least --memory",
        "Time of a step",
        "Tokens that hide the disk",
        "Written in a day",
    ):
        figure = next(line for line in result.stdout.splitlines() if line.startswith(row))
        assert float(figure.removeprefix(row).split()[0].replace(",", "")) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]

    result = subprocess.run([*command, "--lora", "0", "--json"], capture_output=True, text=True)
    assert result.returncode == 2 and "--lora" in json.loads(result.stdout)["error"]


def test_the_files_of_a_quantized_job_hold_only_its_adapters(large):
    planned = plan(large, "--lora", 16, "--quantize", "nf4", "--memory", "8GiB", *UNTIMED)
    assert planned["saved_bytes"] <= 4 * planned["trained_parameters"]
    assert planned["checkpoint_bytes"] <= 12 * planned["trained_parameters"]
