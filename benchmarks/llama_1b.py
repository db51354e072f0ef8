"""Trains a 1B-parameter Llama in bf16 with AdamW (14 GB of state) in 512 MiB, and saves it.

It fails if peak resident memory is more than 1 GiB above that of the imports, or if a step moves
more than 31 bytes a parameter to and from the disk.
"""

import argparse
import statistics
import sys
import tempfile
import time

import measure
import on_cpu  # noqa: F401
import torch
from measure import MIB
from transformers import LlamaConfig, LlamaForCausalLM

import overspill

TOKENS = 32
MODEL = LlamaConfig(
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=20,
    num_attention_heads=32,
    num_key_value_heads=4,
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", help="a folder on the drive to use, with 19 GB free")
    parser.add_argument("--steps", type=int, default=8, help="at least 4")
    arguments = parser.parse_args()
    if arguments.steps < 4:
        parser.error("--steps must be at least 4: the first two do less than a whole step's work")
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
        "overspill": {"memory": "512MiB", "paths": [arguments.path] if arguments.path else None},
    }
    imports_bytes = measure.resident_bytes()

    torch.manual_seed(0)
    with overspill.zero.Init(config_dict_or_path=config):
        model = LlamaForCausalLM(MODEL)
    engine, *_ = overspill.initialize(model=model, config=config)
    count = sum(parameter.numel() for parameter in model.parameters())
    batch = torch.randint(MODEL.vocab_size, (1, TOKENS))
    print(f"{count:,} parameters")

    seconds, traffic = [], []
    for step in range(1, arguments.steps + 1):
        start, moved = time.perf_counter(), measure.disk_bytes()
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        seconds.append(time.perf_counter() - start)
        traffic.append((measure.disk_bytes() - moved) / count)
        print(
            f"step {step}: loss {loss.item():.3f}, {seconds[-1]:.2f} s, "
            f"{traffic[-1]:.2f} bytes a parameter"
        )

    with tempfile.TemporaryDirectory(dir=arguments.path) as folder:
        model.save_pretrained(folder)

    # Step 1 applies no update, and step 2 has no optimizer state to read yet.
    print(overspill.stats(model))
    print(f"median step: {statistics.median(seconds[2:]):.2f} s")
    peak_mib = (measure.peak_resident_bytes() - imports_bytes) / MIB
    met = [
        measure.report("peak memory above the imports", peak_mib, 1024, "MiB"),
        measure.report(
            "disk traffic a step", statistics.mean(traffic[2:]), 31, "bytes a parameter"
        ),
    ]
    if min(traffic) < 1:
        print("The folder is not on a drive, so the traffic was not measured.")
        return 1
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
