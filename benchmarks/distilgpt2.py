"""Runs the README's fine-tuning job, and measures the result with stock transformers.

Further flags go to `overspill finetune`. It fails unless the loss falls by a tenth.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import on_cpu  # noqa: F401

MODEL = "distilbert/distilgpt2"
TEXT = Path("/usr/share/common-licenses/GPL-3")


def loss_on_text(model_name: str) -> float:
    # Imported late, because a child's peak memory starts from its parent's.
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    ids = tokenizer(TEXT.read_text(), return_tensors="pt", verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(model_name)
    with torch.no_grad():
        losses = [model(part, labels=part).loss for part in ids.split(512, dim=1)]
    return torch.stack(losses).mean().item()


def main() -> int:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        output = f"{folder}/tuned"
        command = [Path(sys.executable).with_name("overspill"), "finetune", MODEL, "--json"]
        command += ["--data", TEXT, "--output", output, "--memory", "512MiB", "--steps", "20"]
        start = time.perf_counter()
        job = subprocess.run([*command, *sys.argv[1:]], check=True, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - start
        peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        before, after = loss_on_text(MODEL), loss_on_text(output)

    print(json.loads(job.stdout)["stats"])
    print(f"{seconds:.0f} s; the whole process peaked at {peak_mib:.0f} MiB")
    print(f"loss on the text: {before:.3f} before, {after:.3f} after")
    return 0 if measure.report("loss left", 100 * after / before, 90, "%") else 1


if __name__ == "__main__":
    sys.exit(main())
