"""Fine-tunes pretrained models with fp32, 8-bit and bitsandbytes' state, and plots the losses.

The text is the reference manual that comes with Python, a tenth of which is held out. The weights
are bf16 under Overspill. bitsandbytes has no masters, so it gets fp32 weights under autocast.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import on_cpu  # noqa: F401
import torch
import transformers
from workloads import CPU_HAS_BF16

import overspill

MODELS = ("EleutherAI/pythia-14m", "distilbert/distilgpt2")
RATES, SEEDS = (5e-6, 5e-5), (0, 1, 2)
STATES = {"fp32 state": "#777777", "8-bit state": "#0072b2", "bitsandbytes": "#d55e00"}
STEPS, EVERY, WARMUP, TOKENS, HELD_OUT_ROWS = 200, 50, 10, 64, 32
Curves = dict[tuple[str, float, str], list[list[float]]]  # for each seed


def widen_products(library: torch.library.Library) -> None:
    """Has all three systems multiply bf16 matrices in fp32 and round the result, as a CPU with bf16
    instructions does. PyTorch's own loops for other CPUs would take half a day."""

    def product(kernel: Any, keys: Any, *factors: torch.Tensor, **options: Any) -> torch.Tensor:
        if factors[0].dtype != torch.bfloat16:
            return kernel.call_boxed(keys, *factors, **options)
        out = options.pop("out", None)
        wide = torch.mm if len(factors) == 2 else torch.addmm
        result = wide(*(each.float() for each in factors), **options)
        return result.bfloat16() if out is None else out.copy_(result)

    for name in ("mm", "mm.out", "addmm"):
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, functools.partial(product, kernel), "CPU", with_keyset=True)


def rows_of(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to train on, and those held out. The manual repeats some paragraphs."""
    paragraphs = dict.fromkeys(
        " ".join(x.split()) for x in "\n\n".join(topics.values()).split("\n\n")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0]
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)
    is_held = torch.arange(len(rows)) % 10 == 0
    return rows[~is_held], rows[is_held][:: int(is_held.sum()) // HELD_OUT_ROWS][:HELD_OUT_ROWS]


def optimizer_for(model: Any, state: str, rate: float, folder: str) -> Any:
    if state != "bitsandbytes":
        overspill.spill(model, {"overspill": {"memory": "4GiB", "paths": [folder]}})
        kind = overspill.AdamW8bit if state == "8-bit state" else overspill.AdamW
        return kind(model.parameters(), lr=rate)
    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(model.float().parameters(), lr=rate)
    for table in (each for each in model.modules() if isinstance(each, torch.nn.Embedding)):
        optimizer.mng.register_module_override(
            table, "weight", {"optim_bits": 32}
        )  # as the Trainer
    return optimizer


def held_out_losses(name: str, rate: float, state: str, seed: int, folder: str) -> list[float]:
    trained, held_out = rows_of(name)
    # With no dropout, a seed is the order of the data, and is the same for all three.
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16
    ).eval()
    optimizer = optimizer_for(model, state, rate, folder)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS)
    order = torch.randperm(len(trained), generator=torch.Generator().manual_seed(seed))

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=state == "bitsandbytes"):
            return model(rows, labels=rows, use_cache=False).loss

    losses = []
    for step in range(STEPS + 1):
        if step % EVERY == 0:
            with torch.no_grad():
                losses.append(statistics.mean(float(loss_of(x)) for x in held_out.split(8)))
        if step < STEPS:
            loss_of(trained[order[step]][None]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return losses


def draw(curves: Curves, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure, steps = Figure(figsize=(8, 6), layout="constrained"), range(0, STEPS + 1, EVERY)
    panels = figure.subplots(len(MODELS), len(RATES)).flat
    for axes, (name, rate) in zip(panels, itertools.product(MODELS, RATES), strict=True):
        for (state, colour), style in zip(STATES.items(), ("-", "--", ":"), strict=True):
            points = list(zip(*curves[name, rate, state], strict=True))
            axes.plot(steps, list(map(statistics.mean, points)), style, color=colour, label=state)
            bounds = (list(map(end, points)) for end in (min, max))
            axes.fill_between(steps, *bounds, color=colour, alpha=0.12, linewidth=0)
        axes.set(title=f"{name.split('/')[1]}, lr {rate:g}", xlabel="step", ylabel="held-out loss")
    figure.axes[0].legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "overspill"}):
        figure.savefig(file, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder; the runs that it has are not repeated")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
    if not CPU_HAS_BF16:
        widen_products(library)
    curves: Curves = {}
    for seed, name, rate, state in itertools.product(SEEDS, MODELS, RATES, STATES):
        file = output / f"{name.split('/')[1]} {rate:g} {state} {seed}.json"
        if not file.exists():
            with tempfile.TemporaryDirectory(dir=output) as folder:
                file.write_text(json.dumps(held_out_losses(name, rate, state, seed, folder)))
        curves.setdefault((name, rate, state), []).append(json.loads(file.read_text()))
    draw(curves, output / "learning.svg")

    verdicts = []
    for name, rate in itertools.product(MODELS, RATES):
        full, own, peer = ([each[-1] for each in curves[name, rate, state]] for state in STATES)
        verdicts.append(min(full) <= statistics.mean(own) <= max(full))
        cells = (
            f"{statistics.mean(x):.4f} ({min(x):.4f} to {max(x):.4f})" for x in (full, own, peer)
        )
        print(
            f"| {name} | {rate:g} | {curves[name, rate, 'fp32 state'][0][0]:.4f} |",
            " | ".join(cells),
            "|",
        )
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
