"""`overspill run`, on programs that never name Overspill. The frameworks are in tests/packages."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

BIN = Path(sys.executable).parent
PROGRAMS = Path(__file__).with_name("programs")
NEVER_TRAINED = "took a training step"
STAGE_3 = {"zero_optimization": {"stage": 3}}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("scratch", "temporary"):
        Path(name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"d_model": 128, "d_ff": 512, "num_layers": 2, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    folder = tmp_path_factory.mktemp("t5")
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def under_run(*command, memory="12MiB"):
    return ["overspill", "run", "--memory", memory, "--path", "scratch", "--", *command]


def call(command, status=0):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def trained(*command, **options):
    result = call(under_run(*command, **options))
    assert "has trained through Overspill" in result.stderr
    return result.stdout


def python(code):
    return call(under_run("python", "-c", code)).stdout.strip()


def write_config(config):
    Path("ds.json").write_text(json.dumps(config))
    return "ds.json"


def test_a_stock_trainer_trains_saves_and_resumes(t5):
    def command(output, *flags):
        settings = "--max_steps 4 --save_steps 2 --logging_steps 1 --gradient_accumulation_steps 2"
        settings += " --lr_scheduler_type constant --learning_rate 1e-3 --adam_epsilon 1e-5"
        script = ["python", PROGRAMS / "seq2seq.py", t5, "--output_dir", output]
        return [*script, *settings.split(), *flags]

    adam = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps"), "auto")}
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/another/machines"}}
    config = ["--deepspeed", write_config({"optimizer": adam, "zero_optimization": zero})]
    call(command("plain"))
    trained(*command("paged", *config))
    trained(*command("resumed", *config, "--resume_from_checkpoint", "paged/checkpoint-2"))
    names = ("plain", "paged", "resumed")
    plain, paged, resumed = (json.loads(Path(x, "report.json").read_text()) for x in names)
    assert paged["losses"] == pytest.approx(plain["losses"], rel=1e-5)
    assert resumed == paged and paged["kind_at_load"] == "PagedTensor"
    plain, paged, resumed = (safetensors.torch.load_file(f"{x}/model.safetensors") for x in names)
    torch.testing.assert_close(paged, plain, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(resumed, paged, rtol=0, atol=0)


def test_the_deepspeed_launcher_and_its_api():
    config = write_config({**STAGE_3, "train_micro_batch_size_per_gpu": 1})
    script = [PROGRAMS / "initialize.py", "--deepspeed_config", config]
    printed = trained("deepspeed", "--num_gpus=1", *script) + trained("python", *script)
    steps = [json.loads(line) for line in printed.splitlines()]
    assert steps[-1]["memory_budget_bytes"] == 12 << 20 and steps[-1]["bytes_written"] > 0

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))
    optimizer = torch.optim.Adam(model.parameters())
    assert len(steps) == 4
    for step in steps:
        (loss := model(torch.ones(1, 256)).square().mean()).backward()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "launcher",
    [
        "accelerate launch --use_deepspeed --zero_stage 3 --num_processes 1 --gradient_clipping 1e9"
        " --main_process_port 0",
        pytest.param("torchrun --standalone --nproc-per-node 2", marks=pytest.mark.slow),
    ],
)
def test_a_stock_accelerate_loop_under_a_launcher(launcher, t5):
    printed = trained(*launcher.split(), PROGRAMS / "accelerated.py", t5, memory="40MiB")
    model = transformers.T5ForConditionalGeneration.from_pretrained(t5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)
    tokens, expected = torch.arange(1, 9)[None], []
    for _ in range(3):
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert json.loads(printed.splitlines()[-1]) == pytest.approx(expected, rel=1e-4)


def test_an_accelerate_loop_saves_and_loads_through_the_engines_methods(t5):
    trained("python", PROGRAMS / "accelerated_engine.py", t5, "steps", memory="40MiB")


def test_an_accelerate_loop_that_leaves_the_step_to_deepspeed_is_stopped(t5):
    command = under_run("python", PROGRAMS / "accelerated_engine.py", t5, memory="40MiB")
    printed = call(command, status=1).stderr
    assert "optimizer.step() never" in printed and "PYTHONPATH" not in printed


def test_the_libraries_classes_keep_their_looks_and_mix_with_overspills():
    code = """
import inspect, pickle, accelerate, torch, transformers
from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled
import overspill.hf

kept = HfDeepSpeedConfig({"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}})
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
model = transformers.AutoModelForCausalLM.from_config(config)
assert model.dtype is torch.bfloat16 and not is_deepspeed_zero3_enabled()
assert overspill.stats(model)["memory_budget_bytes"] == 12 << 20
assert "mixed_precision" in inspect.signature(accelerate.Accelerator).parameters
assert "train_dataset" in inspect.signature(transformers.Trainer).parameters

class Own(transformers.Trainer):
    pass

for library in (transformers, overspill.hf):
    arguments = library.TrainingArguments("out", deepspeed={"zero_optimization": {"stage": 3}})
    assert pickle.loads(pickle.dumps(arguments)).deepspeed == arguments.deepspeed
    for kind in (Own, library.Trainer):
        trainer = kind(model=model, args=arguments)
        assert isinstance(trainer, kind) and isinstance(trainer, overspill.hf.TrainerMixin)
print(type(Own(model=model, args=arguments)).__name__)
"""
    assert python(code) == "Own"


def test_deepspeed_seems_installed_and_what_is_lacking_is_named():
    code = """
import importlib.metadata, sys, deepspeed
assert "torch" not in sys.modules
assert importlib.metadata.version("deepspeed") == deepspeed.__version__
import overspill.zero, deepspeed.runtime.zero.partition_parameters as private
assert deepspeed.zero is overspill.zero and private.ZeroParamStatus
for use in ("import deepspeed.elasticity", "deepspeed.new_thing", "deepspeed.init_inference()"):
    try:
        exec(use)
    except (ImportError, AttributeError, overspill.ConfigError) as error:
        print(error)
"""
    module, attribute, feature = python(code).splitlines()
    assert module.startswith("deepspeed.elasticity is a part of DeepSpeed that Overspill lacks")
    assert attribute.startswith("deepspeed.new_thing is a part")
    assert "init_inference cannot be used" in feature


def test_flags_win_over_the_file_and_that_over_the_programs_config():
    section = {"memory": "1GiB", "io": "threads", "paths": ["scratch"]}
    code = """
import os, overspill.config
os.chdir("/")
own = {"gradient_clipping": 2, "overspill": {"io": "auto", "memory": "2GiB"}}
print(overspill.config.load_config(own).to_json())
"""
    flags = ["--config", write_config({"overspill": section}), "--memory", "64MiB"]
    found = json.loads(call(["overspill", "run", *flags, "python", "-c", code]).stdout)
    section |= {"memory": "64MiB", "paths": [str(Path("scratch").absolute())]}
    assert found == {"gradient_clipping": 2, "overspill": section}


def test_a_program_that_trains_in_ram_is_reported_and_keeps_its_status():
    code = "import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step(); exit(7)"
    assert NEVER_TRAINED in call(under_run("python", "-c", code), status=7).stderr


def test_nothing_outlasts_the_command_and_another_sitecustomize_still_runs(monkeypatch):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')")
    monkeypatch.setenv("PYTHONPATH", str(Path("own").absolute()))
    assert python("import deepspeed").split() == ["own", "own"]  # `overspill run` is a Python too
    assert list(Path("temporary").iterdir()) == []


def test_a_python_without_overspill_starts_quietly():
    call([sys.executable, "-m", "venv", "--without-pip", "bare"])
    result = call(under_run("bare/bin/python", "-c", "print(1)"))
    assert result.stdout == "1\n" and result.stderr.count("\n") == 1


WAITS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [int(sys.argv[1])])
print("ready", flush=True)
signal.sigwait([int(sys.argv[1])])
sys.exit(6 if signal.sigtimedwait([int(sys.argv[1])], 0.5) else 5)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_is_passed_on_once(number):
    command = under_run("python", "-c", WAITS, str(int(number)))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == 5


def test_ctrl_c_arrives_once():
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *under_run("python", "-c", WAITS, str(int(signal.SIGINT)))]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        os.write(keyboard, b"\x03")
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_death_by_signal_is_passed_back(number):
    call(under_run("sh", "-c", f"kill -{int(number)} $$"), status=-number)


def test_the_command_ends_if_run_is_killed():
    command = under_run("sh", "-c", f"echo ready; exec {shutil.which('sleep')} 200")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=60)[0] == b""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--memory 1GiB", 2, "Give a command"),
        ("--memory lots -- true", 2, "--memory"),
        ("--config absent.json -- true", 2, "absent.json"),
        ("--path absent/too -- true", 2, "absent/too"),
        ("-- no-such-program", 127, "Cannot start no-such-program"),
    ],
)
def test_bad_input(arguments, status, message):
    assert message in call(["overspill", "run", *arguments.split()], status).stderr
