"""The messages that docs/troubleshooting.md quotes are the product's."""

import ast
import functools
import re
import subprocess
import sys
import warnings
from pathlib import Path

import manual
import pytest
import support
import torch
from manual import ROOT

import overspill
from overspill.config import load_config

PROGRAM = Path(sys.executable).with_name("overspill")
QUOTED = manual.inline_code(
    " ".join(manual.first_cells(manual.text("docs/troubleshooting.md"), "message"))
)

# A comment, a character, or a run of string literals, which the compiler joins.
_CPP_STRING = r'R"\((.*?)\)"|"((?:[^"\\\n]|\\.)*)"'
_CPP_TOKEN = re.compile(rf"//[^\n]*|'(?:[^'\\]|\\.)'|(?P<strings>(?:(?:{_CPP_STRING})\s*)+)")


def cpp_strings(source):
    for token in _CPP_TOKEN.finditer(source):
        parts = re.findall(_CPP_STRING, token["strings"] or "")
        yield "".join(raw or plain.replace('\\"', '"') for raw, plain in parts)


def python_strings(source):
    """Without docstrings. The parser has joined those that are split over lines."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


@functools.cache
def product_strings():
    readers = {
        "src/**/*.cc": cpp_strings,
        "src/**/*.h": cpp_strings,
        "python/**/*.py": python_strings,
        "scripts/setup": str.splitlines,
        "cmake/*.cmake": str.splitlines,
    }
    return "\n".join(
        string
        for pattern, read in readers.items()
        for file in ROOT.glob(pattern)
        for string in read(manual.text(file))
    )


def occurs(fragment, text):
    return re.search(".+".join(map(re.escape, fragment.split("…"))), text) is not None


def test_each_quoted_message_is_in_the_source():
    assert len(QUOTED) > 50
    assert [fragment for fragment in QUOTED if not occurs(fragment, product_strings())] == []


def test_only_strings_count_as_messages():
    cpp = '// "a comment"\nfail(\'"\', "split "\n  R"(over "two")" " \\"lines\\"");'
    assert [each for each in cpp_strings(cpp) if each] == ['split over "two" "lines"']
    python = '"""A docstring."""\nfail("split "\n  f"at {place}")'
    assert set(python_strings(python)) == {"split at {}", "split at "}


def paged(width=64, **settings):
    return overspill.spill(support.mlp(width), support.roomy(".", **settings))


def engine(**config):
    config = {**support.roomy("."), "optimizer": {"type": "AdamW"}, **config}
    return overspill.initialize(model=support.mlp(), config=config)[0]


def step_after_a_bare_backward():
    trainer = engine(gradient_accumulation_steps=2)
    for step in range(2):
        support.mlp_loss(trainer, step).backward()
        trainer.step()


def step_with_an_infinite_gradient():
    model = paged()
    optimizer = overspill.AdamW(model.parameters())
    (support.mlp_loss(model, 0) * torch.inf).backward()
    optimizer.step()


def load_into_a_wider_model():
    overspill.save_checkpoint("run", paged())
    overspill.load_checkpoint("run", paged(width=32))


def load_a_truncated_checkpoint():
    overspill.save_checkpoint("run", paged())
    next(Path("run").rglob("weights*")).write_bytes(b"")
    overspill.load_checkpoint("run", paged())


def command(*arguments):
    result = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    raise overspill.ConfigError(result.stderr)


def finetune(data, *flags):
    Path("data.jsonl").write_bytes(data)
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    command("finetune", "model", "--data", "data.jsonl", "--output", "tuned", *flags)


MISTAKES = {
    "The memory budget is too small": lambda: paged(memory="1MiB"),
    "will be killed for want of RAM": lambda: paged(memory="4TiB"),
    "Check the path, and create the folder if it is missing": lambda: paged(paths=["missing"]),
    "Cannot read the config": lambda: load_config("missing.json"),
    "is not a known key": lambda: paged(memroy="1GiB"),
    "is in the wrong block": lambda: load_config({"zero_optimization": {"bf16": {"enabled": 1}}}),
    "which Overspill does not support yet": lambda: engine(sequence_parallel_size=2),
    "which Overspill does not have. Use one of": lambda: engine(optimizer={"type": "Lamb"}),
    "train_batch_size is …, but must be": lambda: engine(
        train_batch_size=5, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=2
    ),
    "total_num_steps is missing": lambda: engine(scheduler={"type": "WarmupDecayLR"}),
    "the record is not valid JSON": lambda: finetune(b'{"text": "One\nTwo"}'),
    "the record has": lambda: finetune(b'{"colour": "red"}'),
    "Cannot use --path": lambda: finetune(b'{"text": "One"}', "--path", "missing"),
    "This model has no paged parameters": lambda: overspill.stats(support.mlp()),
    "is on the meta device, so it has no values": lambda: overspill.spill(
        support.mlp().to("meta"), support.roomy(".")
    ),
    "A gradient is not finite, so this step was skipped": step_with_an_infinite_gradient,
    "Call engine.backward(loss), not loss.backward()": step_after_a_bare_backward,
    "A paged tensor has no storage in memory": lambda: paged().share_memory(),
    "cannot be used: Overspill has no": lambda: overspill.init_inference(support.mlp()),
    "There is no latest checkpoint in": lambda: engine().load_checkpoint("run"),
    "Restore it from a copy, or load another checkpoint": load_a_truncated_checkpoint,
    "does not fit this model": load_into_a_wider_model,
    "holds a checkpoint of DeepSpeed's. Convert it": lambda: engine().load_checkpoint(
        ROOT / "tests/data/deepspeed/fp32_two_ranks"
    ),
    "which a checkpoint cannot hold, as loading runs no pickled code": lambda: (
        engine().save_checkpoint("run", client_state={"mine": object()})
    ),
    "is not a flag of the launcher": lambda: command("launch", "--deepspeed", "train.py"),
}


@pytest.mark.parametrize("fragment", MISTAKES)
def test_a_mistake_gives_the_quoted_message(fragment, tmp_path, monkeypatch):
    assert fragment in QUOTED
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises((overspill.Error, Warning)) as raised:
            MISTAKES[fragment]()
    assert occurs(fragment, str(raised.value))
