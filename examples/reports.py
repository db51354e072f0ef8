"""Made-up news reports with their headlines, so that the examples need no data set."""

import itertools
import random

TOWNS = ("Leeds", "Bristol", "Oxford", "Derby", "York", "Exeter", "Bath", "Norwich")
PROJECTS = ("library", "bridge", "school", "hospital", "museum", "station", "park", "theatre")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")


def reports() -> list[dict[str, str]]:
    """64 of them, each about another town or project."""
    dice = random.Random(0)
    rows = [
        {
            "report": f"After {dice.randint(2, 9)} hours of debate on {dice.choice(DAYS)}, the "
            f"council of {town} voted to build a new {project}. Work begins next spring.",
            "headline": f"New {project} approved for {town}",
        }
        for town, project in itertools.product(TOWNS, PROJECTS)
    ]
    dice.shuffle(rows)
    return rows
