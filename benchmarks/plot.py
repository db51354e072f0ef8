"""Steps a second against tokens a step, for the three systems."""

import statistics
from pathlib import Path

from results import BUDGETS
from training import CURVE_TOKENS

_LINES = {
    "PyTorch": ("PyTorch, all in RAM", "#777777", "--"),
    "Overspill": (f"Overspill, from disk in {BUDGETS['0.2B']}", "#0072b2", "-"),
    "DeepSpeed": ("DeepSpeed ZeRO-3, NVMe offload", "#d55e00", "-"),
}


def draw(samples: dict[str, list[float]], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour, style) in _LINES.items():
        rates = [1 / statistics.median(samples[f"{name}/{tokens}"]) for tokens in CURVE_TOKENS]
        axes.loglog(CURVE_TOKENS, rates, style, color=colour, marker="o", label=label)
    axes.set_xticks(CURVE_TOKENS, map(str, CURVE_TOKENS))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="tokens a step", ylabel="steps a second")
    axes.set_title("Llama of 0.2B parameters in fp32, AdamW with clipping")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "overspill"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
