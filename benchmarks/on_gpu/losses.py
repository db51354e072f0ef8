"""Whether two systems have trained alike."""

from typing import NamedTuple

_STEPS = 5  # after these the batch is nearly learnt, and rounding decides the loss
_ROUNDING = 5e-4  # of the first loss
_PART_OF_THE_FALL = 0.03
_LEAST_FALL = 10 * _ROUNDING


class Verdict(NamedTuple):
    words: str
    is_wrong: bool = False


def falls(losses: list[float]) -> Verdict:
    """A loss that hardly moves would agree with that of any wrong update."""
    losses = losses[:_STEPS]
    if len(losses) < 3:
        return Verdict("too few to judge")
    course = f"{losses[0]:.3f} to {losses[-1]:.3f}"
    if min(losses) > losses[0] * (1 - _LEAST_FALL):
        return Verdict(f"DO NOT FALL: {course}", is_wrong=True)
    return Verdict(course)


def compare(ours: list[float], theirs: list[float]) -> Verdict:
    """The tolerance follows how far the loss has moved, as an update's errors do."""
    pairs = list(zip(ours, theirs, strict=False))[:_STEPS]
    moved = 0.0
    for step, (own, other) in enumerate(pairs, 1):
        moved = max(moved, abs(own - ours[0]))
        if not abs(own - other) <= _ROUNDING * ours[0] + _PART_OF_THE_FALL * moved:
            return Verdict(f"DIFFER at step {step}: {other:.3f}, not {own:.3f}", is_wrong=True)
    if len(pairs) < 3 or moved < _LEAST_FALL * ours[0]:
        return Verdict("not compared")
    return Verdict(f"{len(pairs)} agree within {max(abs(a - b) for a, b in pairs):.4f}")
