"""The README's first command, beside plain PyTorch on the same GPU."""

import datetime
import json
import os
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from gpu_support import IS_FAKE, from_the_hub

from overspill.finetune.batching.batches import Batcher
from overspill.finetune.model.base_model import find_model
from overspill.finetune.options import parse_options
from overspill.finetune.preparation import prepare_data
from overspill.finetune.reading.data_file import survey

COMMAND = """finetune distilbert/distilgpt2 --data /usr/share/common-licenses/GPL-3 \\
    --output tuned --memory 512MiB --steps 20"""
README = Path(__file__).parents[2] / "README.md"
# On the fake, a CPU does the arithmetic of both the command and the reference.
STEPS = [4, pytest.param(20, marks=pytest.mark.slow)] if IS_FAKE else [20]


def make_up_distilgpt2(folder, text):
    """Its shape, with random weights, and a token for each word of the text."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train([text], tokenizers.trainers.WordLevelTrainer(special_tokens=["<end>"]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).save_pretrained(folder)
    return folder


def plain_pytorch(arguments):
    """Only the batches come from Overspill."""
    options = parse_options(arguments)
    with tempfile.TemporaryFile() as file:
        base, today = find_model(options.model), datetime.date.today()
        data = prepare_data(options, base, survey(options.data), None, today, lambda: file)
        alone = Batcher(data.training, batch_size=1, accumulation=1, ranks=1, rank=0, packs=False)
        batches = [alone.step(step)[0].inputs for step in range(options.steps)]
    torch.manual_seed(options.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).cuda().train()
    optimizer, losses = (
        torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True),
        [],
    )
    for batch in batches:
        inputs = {name: value.cuda() for name, value in batch.items()}
        labels = inputs.pop("labels")[0, 1:]
        # On a CPU, PyTorch's fp32 softmax over this many logits is off by up to the test's bound.
        logits = model(**inputs, use_cache=False).logits[0, :-1].double()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


def test_the_command_is_the_readmes():
    assert (
        re.search(r"```sh\n(.*?)\n```", README.read_text(), re.S)[1]
        == f"scripts/overspill {COMMAND}"
    )


@pytest.mark.timeout(900)
@pytest.mark.parametrize("steps", STEPS)
def test_the_readmes_first_command_has_plain_pytorchs_losses(steps, tmp_path):
    _, name, *flags = shlex.split(COMMAND.replace("\\\n", ""))
    flags[flags.index("--steps") + 1] = str(steps)
    if not from_the_hub(name):
        print(f"The hub cannot be reached, so a model of the same shape stands in for {name}.")
        name = str(make_up_distilgpt2(tmp_path / "model", flags[1]))
    variables = {key: value for key, value in os.environ.items() if key != "USE_HUB_KERNELS"}
    command = ["overspill", "finetune", name, *flags, "--path", tmp_path, "--json"]
    options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
    with ThreadPoolExecutor() as thread:  # side by side, for time
        running = thread.submit(subprocess.run, command, **options)
        losses, plain = plain_pytorch([name, *flags])
    assert running.result().returncode == 0, running.result().stderr
    report = json.loads(running.result().stdout)
    assert report["stats"]["device"] == "cuda:0"
    print(f"Overspill: {report['losses']}\nPyTorch: {losses}")
    assert report["losses"] == pytest.approx(losses, rel=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    # Adam magnifies the rounding of a gradient that is near zero.
    for actual, expected in zip(tuned.parameters(), plain.parameters(), strict=True):
        assert (actual - expected.cpu()).abs().mean() < 2e-5
