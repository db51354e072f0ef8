"""After a load that failed half way, the model refuses to be used until another load succeeds."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from overspill import _core
from overspill.checkpoint.run import Run
from overspill.paging import PagedTensor


class _Refusal:
    """A forward hook, for the parameters that are not paged."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, *_: Any) -> NoReturn:
        raise _core.CheckpointError(self.reason)


def impose(run: Run, reason: str) -> None:
    states = run.optimizer.state.values() if run.optimizer else ()
    _mark([*run.parameters.values(), *(v for state in states for v in state.values())], reason)
    run.model.register_forward_pre_hook(_Refusal(reason))


def lift(run: Run, parameters: Iterable[torch.Tensor]) -> None:
    """For the parameters that are about to be loaded. Their old optimizer state stays refused."""
    _mark(parameters, None)
    hooks = run.model._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Refusal)]:
        del hooks[key]


def check(run: Run) -> None:
    for hook in run.model._forward_pre_hooks.values():
        if isinstance(hook, _Refusal):
            hook()


def _mark(values: Iterable[Any], reason: str | None) -> None:
    for value in values:
        if isinstance(value, PagedTensor):
            value._paged_storage.refusal = reason
