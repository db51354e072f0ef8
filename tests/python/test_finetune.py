"""`overspill finetune` from end to end, in this process unless the process is the point."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from overspill import ConfigError, Error
from overspill.finetune.job import finetune
from overspill.finetune.options import parse_options
from overspill.finetune.report import Report

PROGRAM = Path(sys.executable).with_name("overspill")
TEXT = "the cat sat on the mat and the dog sat on the cat"
WORDS = ["<end>", "<unknown>", "User", "Assistant", ":", *sorted(set(TEXT.split()))]
LONGEST_SEQUENCE = 32


def save_model(folder, model, *, end_token=False):
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if end_token:
        words.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def llama(**changes):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": LONGEST_SEQUENCE,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), llama())


class Job:
    """A folder with data, scratch and output, and the ways to run a job on it."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.data, self.output = folder / "data", folder / "tuned"
        self.data.write_text(TEXT)

    def write_records(self, records):
        self.data.write_text("\n".join(map(json.dumps, records)))

    def arguments(self, flags):
        data = "" if "--data" in flags else f"--data {self.data}"
        folders = f"{data} --output {self.output} --path {self.folder}"
        return f"{self.model} {folders} --memory 64MiB {flags}".split()

    def run(self, flags=""):
        report = Report()
        finetune(parse_options(self.arguments(flags)), report)
        return report

    def command(self, flags):
        return [PROGRAM, "finetune", *self.arguments(flags)]

    def run_program(self, flags, **options):
        return subprocess.run(self.command(flags), capture_output=True, text=True, **options)

    def left_nothing(self):
        return list(self.folder.iterdir()) == [self.data]


@pytest.fixture
def job(tmp_path, tiny):
    (tmp_path / "job").mkdir()
    return Job(tmp_path / "job", tiny)


def test_activations_on_disk_and_a_timeline(job, tmp_path):
    job.data.write_text(" ".join([TEXT] * 40))
    flags = "--steps 2 --batch-size 8"
    kept = job.run(flags)
    shutil.rmtree(job.output)
    spilled = job.run(f"{flags} --activations disk --timeline {tmp_path}/timeline.json")
    assert spilled.losses == kept.losses
    assert spilled.stats["bytes_written"] > kept.stats["bytes_written"]
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert {"forward", "backward", "update", "write"} <= {event["name"] for event in events}


def text_tokens():
    return torch.tensor([[WORDS.index(word) for word in [*TEXT.split(), "<end>"]]])


def plain_pytorch_losses(model, optimizer, rates, clip):
    losses = []
    for rate in rates:
        loss = model(text_tokens(), labels=text_tokens()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_the_program_shows_its_progress_and_reports_in_json(job):
    result = job.run_program("--memory 5MiB --steps 20 --json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert set(report) == {"losses", "stats", "estimate"} and len(report["losses"]) == 20
    stats = report["stats"]
    assert stats["io_backend"] in {"uring", "aio", "threads"} and stats["simd"]
    assert stats["peak_memory_bytes"] <= 5 * 2**20 and stats["bytes_written"] > 0
    shown = ("20/20", "loss", "tokens/s", "wait", "TFLOPS", "MB/s", "hits", "wasted")
    assert all(word in result.stderr for word in shown)


def test_losses_and_saved_weights_are_plain_pytorchs(job):
    report = job.run("--steps 5 --lr 1e-2")
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    expected = plain_pytorch_losses(model, optimizer, [1e-2] * 5, clip=1)
    assert report.losses == pytest.approx(expected, rel=1e-4)
    tuned = AutoModelForCausalLM.from_pretrained(job.output)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), atol=1e-3, rtol=0)
    assert AutoTokenizer.from_pretrained(job.output).encode("cat") == [WORDS.index("cat")]
    assert {path.stat().st_mode for path in job.output.iterdir()} == {job.data.stat().st_mode}


def test_the_configs_optimizer_schedule_and_clipping_apply(job, tmp_path):
    warmup = {"warmup_num_steps": 2, "warmup_type": "linear", "total_num_steps": "auto"}
    config = {
        "optimizer": {"type": "SGD", "params": {"lr": 2, "momentum": 0.5}},
        "scheduler": {"type": "WarmupDecayLR", "params": {**warmup, "warmup_max_lr": "auto"}},
        "gradient_clipping": 0.1,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = job.run(f"--steps 6 --config {tmp_path}/config.json")
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    expected = plain_pytorch_losses(model, optimizer, [0, 0, 1, 2, 1.5, 1], clip=0.1)
    assert report.losses == pytest.approx(expected, rel=1e-4)


def test_one_pass_gives_the_same_losses_however_a_step_is_split(job):
    words = TEXT.split()
    job.write_records({"prompt": "the", "completion": " " + " ".join(words[n:])} for n in range(11))
    whole = job.run("--lr 1e-2 --batch-size 4").losses
    assert len(whole) == 3
    flags = "--overwrite --lr 1e-2"
    split = job.run(f"{flags} --batch-size 2 --accumulate 2 --gradient-checkpointing").losses
    assert split == pytest.approx(whole, rel=1e-4)
    assert job.run(f"{flags} --batch-size 4 --seed 1").losses != whole


def test_lora_saves_a_merged_model_and_an_adapter_that_agree(job, tiny):
    report = job.run("--lora 4 --steps 10 --lr 1e-2 --gradient-checkpointing")
    merged = AutoModelForCausalLM.from_pretrained(job.output)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(job.output / "adapter")
    loss = merged(text_tokens(), labels=text_tokens()).loss.item()
    assert loss < report.losses[0] - 0.1
    assert adapted(text_tokens(), labels=text_tokens()).loss.item() == pytest.approx(loss, rel=1e-4)
    assert torch.equal(merged.lm_head.weight, llama().lm_head.weight)


def test_a_model_with_no_chat_template_answers_through_the_one_that_it_got(job):
    question = {"role": "user", "content": "the cat"}
    job.write_records([{"messages": [question, {"role": "assistant", "content": "sat on"}]}])
    job.run("--steps 30 --lr 1e-2 --dtype bfloat16")
    tokenizer = AutoTokenizer.from_pretrained(job.output)
    prompt = tokenizer.apply_chat_template(
        [question], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(job.output)
    answer = model.generate(prompt.input_ids, max_new_tokens=3)[0, -3:]
    assert (model.dtype, tokenizer.decode(answer)) == (torch.bfloat16, "sat on <end>")


def test_an_encoder_decoder_learns_pairs(job, tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    tokens = {"vocab_size": len(WORDS), "decoder_start_token_id": 1, "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **tokens))
    job.model = save_model(tmp_path / "t5", model, end_token=True)
    with pytest.raises(ConfigError, match="only from pairs"):
        job.run()
    job.write_records([{"prompt": "the cat", "completion": "sat on"}])
    job.run("--steps 30 --lr 1e-2")
    tokenizer = AutoTokenizer.from_pretrained(job.output)
    tuned = AutoModelForSeq2SeqLM.from_pretrained(job.output)
    answer = tuned.generate(torch.tensor([tokenizer.encode("the cat")]), max_new_tokens=5)
    assert tokenizer.decode(answer[0, 1:]) == "sat on <end>"


def test_the_model_caps_the_sequence_length(job, capsys):
    job.data.write_text("cat " * (3 * LONGEST_SEQUENCE - 1))
    assert len(job.run("--seq-len 1000").losses) == 3
    assert f"--seq-len is {LONGEST_SEQUENCE}, not 1000" in capsys.readouterr().err


def remove_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (transformers.BertConfig().save_pretrained, "does not generate text"),
        (
            transformers.BartConfig(is_decoder=True, is_encoder_decoder=False).save_pretrained,
            "not generate",
        ),
        (transformers.WhisperConfig().save_pretrained, "does not generate text"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot load the model"),
        (lambda folder: llama(vocab_size=4).save_pretrained(folder), "knows only 4"),
        (lambda folder: (folder / "model.safetensors").unlink(), "safetensors"),
        (remove_tokenizer, "tokenizer"),
    ],
)
def test_a_model_that_cannot_be_tuned(job, tmp_path, spoil, message):
    job.model = shutil.copytree(job.model, tmp_path / "spoilt")
    spoil(job.model)
    with pytest.raises(ConfigError, match=message):
        job.run()
    assert job.left_nothing()


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("--memory 1KiB", {}, "memory"),
        ("--memory 4TiB", {"vocab_size": 2**33}, "cannot fit.*are free in"),
        ("--seq-len 2", {}, "Raise --seq-len"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_weights_are_read(
    job, tmp_path, flags, changes, message
):
    job.model = shutil.copytree(job.model, tmp_path / "no-weights")
    (job.model / "model.safetensors").unlink()
    transformers.AutoConfig.from_pretrained(job.model, **changes).save_pretrained(job.model)
    job.write_records([{"prompt": "the cat sat", "completion": " on"}])
    with pytest.raises(ConfigError, match=message):
        job.run(flags)


@pytest.mark.filterwarnings("ignore:.*gradient")
def test_a_job_that_never_updated_the_model_fails(job, tmp_path):
    (tmp_path / "config.json").write_text('{"fp16": {"enabled": true, "initial_scale_power": 60}}')
    with pytest.raises(Error, match="overflowed at every step"):
        job.run(f"--steps 2 --config {tmp_path}/config.json")
    (tmp_path / "config.json").write_text('{"scheduler": {"type": "WarmupLR"}}')
    with pytest.raises(Error, match="kept the learning rate at 0"):
        job.run(f"--steps 2 --config {tmp_path}/config.json")
    assert job.left_nothing()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr nan", "--lr"),
        ("--data /dev/null", "not a file"),
        ("--config missing.json", "missing.json"),
        ("--path missing", "--path missing"),
        ("--path /proc", "--path /proc"),
        ("--output /proc/tuned", "--output"),
        ("--output data", "Not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_json_without_importing_pytorch(job, flags, message):
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    result = job.run_program(f"{flags} --json", env=environment, cwd=job.folder)
    lines = result.stderr.splitlines()
    imports = {line.split()[-1] for line in lines if line.startswith("import time:")}
    [error] = [line for line in lines if not line.startswith("import time:")]
    assert "overspill" in imports and "torch" not in imports
    assert result.returncode == 2 and message in error
    assert error == "overspill finetune: error: " + json.loads(result.stdout)["error"]
    assert job.left_nothing()


def test_no_data_file_is_left_out(job):
    (more := job.folder / "more.jsonl").write_text('{"prompt": "the", "completion": " dog"}')
    assert len(job.run(f"--data {more} --data {job.data}").losses) == 2


def test_lora_does_not_replace_its_base(job):
    with pytest.raises(ConfigError, match="needs its base model"):
        job.run(f"--lora 4 --output {job.model}/.")


def test_a_missing_extra_is_named(job, monkeypatch):
    for package in ("peft", "trl"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match="--lora needs peft.*extra `lora`"):
        job.run("--lora 4")
    with pytest.raises(ImportError, match="SFTTrainer needs trl"):
        from overspill.hf import SFTTrainer  # noqa: F401


def test_an_unknown_model(job):
    job.model = "nobody/nothing"
    result = job.run_program("", env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (2, "")
    # torchao, which the benchmarks install, prints as transformers imports it.
    [error] = [x for x in result.stderr.splitlines() if not re.search("torchao|_pytree", x)]
    assert "nobody/nothing" in error and "Check the name" in error


def test_a_run_that_diverges_fails_with_valid_json(job):
    result = job.run_program("--steps 20 --lr 1e38 --json")
    report = json.loads(result.stdout)
    assert result.returncode == 1 and "Lower --lr" in report["error"]
    assert report["losses"] and all(map(math.isfinite, report["losses"]))
    assert "Traceback" not in result.stderr and job.left_nothing()


def test_a_signal_stops_importing_at_once(job):
    number, moment = signal.SIGTERM, b" torch._C\n"
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        job.command("--steps 1000000 --json"), env=environment, **pipes
    ) as process:
        try:
            seen = b""
            while moment not in seen:
                chunk = os.read(process.stderr.fileno(), 4096)
                assert chunk, seen.decode()[-2000:]
                seen += chunk
            process.send_signal(number)
            output, errors = process.communicate(timeout=10)
        finally:
            process.kill()
    assert process.returncode == 128 + number and number.name in json.loads(output)["error"]
    assert b"Traceback" not in errors and job.left_nothing()
