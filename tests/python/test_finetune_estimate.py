"""What finetune expects a job to cost, and the jobs that it refuses."""

import copy
import re

import architectures
import pytest
import torch
import transformers
from test_finetune import TEXT, Job, llama, save_model
from test_plan import LLAMA_70B

from overspill import ConfigError, _native
from overspill.base import random_state
from overspill.config import load_config
from overspill.finetune.costs import capacity, estimate
from overspill.finetune.costs.subject import Batches, Subject
from overspill.finetune.loss.lean_layers import lean_layers
from overspill.finetune.model.base_model import _auto_class, adapted
from overspill.finetune.options import parse_options
from overspill.finetune.settings import resolve_config

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
LLAMA_1B = {**LLAMA_70B, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Checks a Llama of 1.5B parameters on a machine of the given sizes, and times nothing."""
    monkeypatch.setattr(estimate, "_time", lambda *_: (7200.0, 72.0))
    monkeypatch.setattr(estimate, "drive_of", lambda folder: capacity.Drive(-3, folder, TIB))

    def run(flags, ram=TIB, swap=0, gpu=None, scratch=TIB, output=TIB, shared=False):
        drives = (
            capacity.Drive(-1, tmp_path, scratch),
            capacity.Drive(-1 if shared else -2, tmp_path / "out", output),
        )
        machine = capacity.Capacity(ram, swap, gpu, drives[:1], drives[1])
        monkeypatch.setattr(estimate, "find_capacity", lambda *_: machine)
        options = parse_options(f"m --data d --output o --dtype bf16 {flags}".split())
        with torch.device("meta"):
            config = transformers.LlamaConfig(**LLAMA_1B)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model = adapted(model, options)
        tokens = (options.batch_size or 1) * (options.seq_len or 512)
        work = estimate.Work(100, tokens, tokens, eval_tokens=0, output_bytes=3 * GIB)
        return estimate.check(options, resolve_config(options), model, work)

    return run


LARGE_BATCH = "--memory 2GiB --batch-size 12 --seq-len 2048"
LONG_BATCH = "--memory 2GiB --batch-size 8 --seq-len 16384"


@pytest.mark.parametrize(
    ("flags", "machine", "lack", "cures"),
    [
        ("--memory 32GiB", {"ram": 8 * GIB}, "RAM", ["--memory", "--lora 16"]),
        (
            LARGE_BATCH,
            {"ram": 16 * GIB},
            "RAM",
            ["--batch-size 3 --accumulate 4", "--gradient-ch", "--activations disk"],
        ),
        (LARGE_BATCH, {"gpu": 16 * GIB}, "GPU", ["--batch-size", "--gradient-checkpointing"]),
        ("--device-memory 8GiB", {"gpu": 2400 * MIB}, "GPU", ["^--device-memory .*MiB"]),
        ("--memory 2GiB", {"scratch": 10 * GIB}, "scratch", ["--memory", "--lora 16", "--path"]),
        pytest.param(
            *(
                f"{LARGE_BATCH} --memory 9GiB",
                {"ram": 4 * GIB},
                "RAM",
                ["--memory .* --batch-size"],
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            LARGE_BATCH,
            {"ram": 16 * GIB, "scratch": GIB},
            "RAM.*scratch",
            ["^--batch-size .* --path", "--lora 16 .*--path"],
            marks=pytest.mark.slow,
        ),
        (LONG_BATCH, {"ram": 8 * GIB}, "RAM", ["^--batch-size . --accumulate . --gradient-ch"]),
        (
            "--memory 2GiB",
            {"ram": 4 * GIB, "scratch": GIB, "output": GIB},
            "scratch.*output",
            ["^--path .* --output", "--lora 16 --path .* --output"],
        ),
    ],
)
def test_each_cure_of_a_refusal_makes_the_job_fit(check, capsys, flags, machine, lack, cures):
    with pytest.raises(ConfigError, match=f"cannot fit.*{lack}") as refusal:
        check(flags, **machine)
    named = [line.strip() for line in str(refusal.value).splitlines()[1:]]
    assert all(any(re.search(cure, line) for line in named) for cure in cures), named
    harms = [("--seq-len" in line, "--lora" in line) for line in named]
    assert harms == sorted(harms) and harms[0] == (False, False), named
    for line in named:
        cure = re.split("--path|--output", line)[0]
        drives = re.findall(r"--(path|output) DIR, on a drive with (\S+ \S+) free", line)
        roomy = {flag.replace("path", "scratch"): _native.parse_size(size) for flag, size in drives}
        check(f"{flags} {cure}", **machine | roomy)
        assert "warning" not in capsys.readouterr().err


def test_some_jobs_have_other_cures_or_none(check):
    with pytest.raises(ConfigError, match="Give --output a drive with 3.1 GiB free"):
        check("--memory 2GiB", output=GIB)
    with pytest.raises(ConfigError, match=r"Give --output a drive with 3.1 GiB free\.$"):
        check("--memory 64GiB", scratch=2900 * MIB, output=2900 * MIB, shared=True)
    with pytest.raises(ConfigError, match="No flags make it fit"):
        check("--memory 8GiB", ram=64 * MIB)


def test_a_job_that_might_fit_gets_a_warning(check, capsys):
    check("--memory 8GiB", ram=8 * GIB)
    assert re.search("may not fit.*\n  --memory", capsys.readouterr().err)
    check("--memory 32GiB", ram=8 * GIB, swap=32 * GIB)
    assert "may not fit" in capsys.readouterr().err
    check("--memory 900GiB", ram=32 * GIB)  # a budget that the job does not fill
    assert not capsys.readouterr().err


def test_checkpoints_are_counted_by_steps_and_by_time(check, capsys, monkeypatch, tmp_path):
    never, timed = check("--save-every 0"), check("")
    one = check("--save-every 0 --keep-checkpoints").checkpoint_bytes
    assert never.checkpoint_bytes == 0 and one == pytest.approx(12 * 1.48e9, rel=0.02)
    assert (timed.checkpoint_bytes, timed.written_bytes - never.written_bytes) == (3 * one, 8 * one)
    assert "2.0 hours, at 72 s a step" in timed.describe()
    monkeypatch.setattr(estimate, "drive_of", lambda folder: capacity.Drive(-3, folder, 2 * one))
    capsys.readouterr()
    assert check("--save-every 10").written_bytes - never.written_bytes == 9 * one
    assert "Lower --keep-last" in capsys.readouterr().err


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = llama(hidden_size=256, intermediate_size=768, num_hidden_layers=4)
    return save_model(tmp_path_factory.mktemp("wide"), model)


def test_a_real_job_writes_what_was_expected(tmp_path, wide, capsys, monkeypatch):
    def undisturbing(*arguments, **named):
        before = random_state.capture()["torch"], torch.get_num_threads()
        result = real(*arguments, **named)
        assert before[0].equal(torch.get_rng_state()) and before[1] == torch.get_num_threads()
        return result

    real = estimate.check
    monkeypatch.setattr(estimate, "check", undisturbing)
    job = Job(tmp_path, wide)
    job.data.write_text(" ".join([TEXT] * 20))
    report = job.run("--steps 8 --memory 16MiB")
    costs, weights = report.estimate, (job.output / "model.safetensors").stat().st_size
    scratch_writes = costs["written_bytes"] - costs["output_bytes"] - weights
    assert scratch_writes == pytest.approx(report.stats["bytes_written"], rel=0.1)
    assert costs["scratch_bytes"] - weights == pytest.approx(report.stats["disk_bytes"], rel=0.05)
    assert costs["seconds"] == pytest.approx(8 * costs["step_seconds"]) and costs["seconds"] > 0
    printed = capsys.readouterr().err
    assert 0 < printed.index("written to the SSD") < printed.index("Training ")


def test_a_refusal_comes_before_the_weights_are_read(tmp_path, wide, monkeypatch):
    monkeypatch.setattr(_native, "default_memory_bytes", lambda: 8 * MIB)
    monkeypatch.setattr(capacity, "kernel_figure", lambda *_: 0)
    monkeypatch.setattr("overspill.finetune.tuning.from_pretrained", pytest.fail)
    job = Job(tmp_path, wide)
    with pytest.raises(ConfigError, match="cannot fit.*16.0 MiB are free"):
        job.run("--steps 2 --memory 1GiB")
    assert not job.output.exists()


def subject_of(model):
    return Subject(model, load_config(), model.dtype, recomputes=False, on_gpu=False)


def test_towers_are_stored_and_never_run():
    whole = architectures.shrunk("llava", transformers.AutoModelForMultimodalLM)
    text = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    whole, text = subject_of(whole), subject_of(text)
    assert whole.weight_bytes > text.weight_bytes
    assert whole.anatomy.products == text.anatomy.products
    assert len(whole.anatomy.uses) == len(text.anatomy.uses)


def saved_and_expected(model, flags="", length=128):
    options = parse_options(f"m --data d --output o {flags}".split())
    model, saved = adapted(model, options).train(), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def pack(tensor):
        if (memory := tensor.untyped_storage()).data_ptr() not in weights:
            saved[memory.data_ptr()] = memory
        return tensor

    tokens = torch.randint(3, 10, (1, length), generator=torch.Generator().manual_seed(0))
    with lean_layers(model), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(input_ids=tokens, labels=tokens, use_cache=False)
    sides = 1 + model.config.is_encoder_decoder
    expected = subject_of(model).activations(Batches(sides * length, length, 1))
    return sum(memory.nbytes() for memory in saved.values()), expected


@pytest.mark.parametrize(
    ("name", "dtype", "flags"),
    [
        ("llama", torch.float32, ""),
        ("llama", torch.bfloat16, "--lora 8"),
        ("mixtral", torch.float32, ""),
        ("gpt2", torch.float32, ""),
        ("gemma4_text", torch.float32, ""),  # its layers' configs differ
        ("t5", torch.float32, ""),
    ],
)
def test_the_activations_are_near_what_autograd_saves(name, dtype, flags):
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    saved, expected = saved_and_expected(architectures.shrunk(name, kind, 4).to(dtype), flags)
    assert expected.least_kept_bytes < saved == pytest.approx(expected.kept_bytes, rel=0.3)


@pytest.mark.parametrize("targets", ["lm_head", "layers.3.mlp.down_proj", "q_proj"])
def test_few_adapters_save_no_less_than_the_least(targets):
    model = llama(num_hidden_layers=4, intermediate_size=256, max_position_embeddings=128)
    saved, expected = saved_and_expected(model, f"--lora 2 --lora-targets {targets}")
    assert expected.least_kept_bytes < saved


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora 2"])
@pytest.mark.parametrize("name", sorted({*architectures.CAUSAL, *architectures.SEQ_TO_SEQ}))
def test_no_architecture_saves_less_than_the_least(name, flags):
    try:
        kind = _auto_class(name, transformers.CONFIG_MAPPING[name](), old_layout=False)
        model = architectures.shrunk(name, kind, 4)
        tokens = torch.ones(1, 32, dtype=torch.long)
        model(input_ids=tokens, labels=tokens, use_cache=False)
        adapted(copy.deepcopy(model), parse_options(f"m --data d --output o {flags}".split()))
    except Exception as error:
        pytest.skip(f"finetune refuses {name}, or no tiny one trains: {repr(error)[:200]}")
    saved, expected = saved_and_expected(model, flags, length=32)
    assert expected.least_kept_bytes <= saved
