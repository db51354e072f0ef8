"""Each example runs as it is written, and stock transformers loads what it saves."""

import runpy
import sys
from pathlib import Path

import hf_support
import pytest
import support
import torch
import transformers

import overspill

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # huggingface_hub has read it already

    def run(name, *arguments):
        hf_support.reset_accelerate()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


@pytest.mark.parametrize(
    "name", ["pytorch_loop.py", "trainer.py", "accelerate_loop.py", "sft_lora.py", "dpo.py"]
)
def test_an_example_tunes_a_tiny_model(run, tmp_path, name):
    reports = runpy.run_path(str(EXAMPLES / "reports.py"))["reports"]()
    words = {word for row in reports for text in row.values() for word in text.split()}
    base = support.tiny("llama")
    base.save_pretrained(tmp_path / "base")
    hf_support.tokenizer(sorted(words)).save_pretrained(tmp_path / "base")
    run(name, tmp_path / "base")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    key = "model.layers.1.mlp.up_proj.weight"
    assert 0 < (tuned.state_dict()[key] - base.state_dict()[key]).abs().max() < 0.05


@pytest.mark.slow
def test_t5_small_learns_to_summarise_from_disk(run, tmp_path):
    script = run("summarise.py")
    assert script["before"]["eval_exact"] == 0 and script["after"]["eval_exact"] >= 0.75
    stats = overspill.stats(script["model"])
    assert stats["peak_memory_bytes"] <= 512 << 20
    assert stats["bytes_written"] > 12 * 400e6  # of 970 MB of state, at each step

    tuned = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "tuned")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    row = script["reports"]()[0]  # it is held out
    with torch.no_grad():
        (ids,) = tuned.generate(**tokenizer("summarize: " + row["report"], return_tensors="pt"))
    assert tokenizer.decode(ids, skip_special_tokens=True) == row["headline"]
