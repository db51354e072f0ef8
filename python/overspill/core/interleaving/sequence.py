"""A step whose micro-batches run one after the other, and what paging asks of any step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from overspill.core.interleaving.sums import Sums
from overspill.core.paging import PagedTensor, Storage


class Task(NamedTuple):
    """What to do for each micro-batch."""

    run: Callable[[Any], Any]  # a batch's forward pass, `end_forward`, and its backward pass
    roots: dict[str, Any]  # from which the models and the user's state are found, by their labels
    resume: Callable[[int], None] = lambda _: None  # before each turn of that micro-batch
    harmless: tuple[str, ...] = ()  # beginnings of labels whose changes do no harm
    first_index: int = 0


class Sequence:
    """Sums the gradients as `Turns` does, so that on one rank the order changes no bit."""

    def __init__(self, task: Task, batches: Iterable[Any], reason: str | None) -> None:
        """An iterator's next batch is taken only after the last one's backward pass."""
        self.sums = Sums()
        self._task, self._batches, self._reason = task, batches, reason
        self._index, self._is_in_backward = 0, False
        self._has_side_effects = False

    def run(self) -> list[Any]:
        results = self._run_from(0, self._batches)
        self.sums.complete_all()
        return results

    def outcome(self) -> tuple[str, str | None, int]:
        """The order, the reason for it, and how many micro-batches shared a pass."""
        return "sequential", self._reason, 1

    def end_forward(self, loss: torch.Tensor) -> None:
        self._is_in_backward = True

    @property
    def is_leading(self) -> bool:
        """Whether the running micro-batch is the first to use its unit."""
        return True

    @property
    def defers_averaging(self) -> bool:
        """Whether more parts will be added to the gradients before the ranks average them."""
        return False

    @property
    def averages_at_its_end(self) -> bool:
        """Whether the ranks take all of the step's backward passes for one."""
        return False

    @property
    def joins_passes(self) -> bool:
        """Whether a backward pass can end while the gradients are still being worked on."""
        return False

    def begin_backward(self) -> Sums | None:
        """For a pass that will add to `.grad`. None leaves the sums to autograd."""
        if not self._is_in_backward:
            self.before_side_effect("the loss function runs a backward pass of its own")
        return None if self._has_side_effects else self.sums

    def before_use(self, storages: Iterable[Storage]) -> None:
        """An operator is about to page these in."""
        # Autocast's cache belongs to the process, and would join the micro-batches' graphs.
        torch.clear_autocast_cache()

    def after_part(self, weight: PagedTensor) -> None:
        if self._is_last and not self._has_side_effects:
            self.sums.complete(weight)

    def before_hook(self) -> None:
        """The micro-batch is about to put a hook on a tensor."""

    def before_gradient_read(self) -> None:
        if not self._is_in_backward:
            self.before_side_effect("the loss function reads a weight's gradient")

    def before_side_effect(self, what: str) -> None:
        """The micro-batch is about to do something that needs the gradients as they stand."""
        self._has_side_effects = True
        self.sums.join_all()

    @property
    def _is_last(self) -> bool:
        return isinstance(self._batches, list) and self._index + 1 == len(self._batches)

    def _run_from(self, index: int, batches: Iterable[Any]) -> list[Any]:
        results = []
        for number, batch in enumerate(batches, index):
            self._index, self._is_in_backward = number, False
            self._task.resume(self._task.first_index + self._index)
            results.append(self._task.run(batch))
        return results
