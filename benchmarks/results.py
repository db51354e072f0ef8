"""What a speed benchmark finds, and the checks that all of them share."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trainer import Trainer

WARM_UP_STEPS = 2  # the first applies no update, and the second has no moments to read
BUDGETS = {"0.2B": "336MiB", "1B": "1536MiB"}  # just under a tenth of the state in fp32
_LOSS_TOLERANCE = 2e-3


@dataclass
class Row:
    work: str
    measured: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        above = self.at_least is None or self.value >= self.at_least
        return above and (self.at_most is None or self.value <= self.at_most)

    def __str__(self) -> str:
        target = ""
        if self.at_least is not None and self.at_most is not None:
            target = f"{self.at_least:g} to {self.at_most:g}"
        elif self.at_least is not None:
            target = f"at least {self.at_least:g}"
        elif self.at_most is not None:
            target = f"at most {self.at_most:g}"
        verdict = "" if self.met else ": MISSED"
        return f"| {self.work} | {self.measured} | {self.value:.2f} | {target}{verdict} |"


@dataclass
class Findings:
    rows: list[Row] = field(default_factory=list)
    samples: dict[str, list[float]] = field(default_factory=dict)  # what the medians are taken of

    def median(self, name: str, values: Iterable[float]) -> float:
        self.samples[name] = list(values)
        return statistics.median(self.samples[name])


@dataclass(frozen=True)
class Options:
    folder: str
    rounds: int
    output: Path


def take_turns(
    trainers: dict[str, Trainer], tokens: int, rounds: int, micro_steps: int | None = None
) -> dict[str, list[float]]:
    """The seconds of each step. The order rotates, so that no system always follows another."""
    names = list(trainers)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(trainers[name].step(tokens, micro_steps).seconds)
    return seconds


def check_losses(first: Trainer, *others: Trainer, tolerance: float = _LOSS_TOLERANCE) -> None:
    """Raises unless the systems have trained alike, for as many steps as each has taken."""
    expected = [step.loss for step in first.steps]
    if not expected[1] < expected[0] * (1 - 2 * _LOSS_TOLERANCE):
        raise RuntimeError(f"The loss does not fall enough for a wrong step to show: {expected}")
    for other in others:
        losses = [step.loss for step in other.steps]
        pairs = zip(losses, expected, strict=False)
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs):
            raise RuntimeError(
                f"The losses differ.\n{first.workload}: {expected}\n{other.workload}: {losses}"
            )
