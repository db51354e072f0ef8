"""An ordinary tensor that the script assigns to `.grad` stays ordinary while the script holds it.

Paging the tensor would free no memory, and a write through either name must reach the other. The
tensor is paged once `.grad` is its only holder.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from overspill.base.signals import uninterrupted
from overspill.core.paging import links
from overspill.core.paging.tensor import (
    PagedTensor,
    is_pageable_gradient,
    page_gradient,
    take_gradient,
)
from overspill.core.ranks.job import current_job
from overspill.core.torch_internals import PLAIN_GRAD, hidden_from_compiler, is_in_backward

# The parameters whose `.grad` is such an ordinary tensor, by their ids.
_owners: weakref.WeakValueDictionary[int, PagedTensor] = weakref.WeakValueDictionary()
# A loop's variables hold a value for a turn or two after it has been assigned.
_recent: deque[int] = deque(maxlen=4)
# The held gradients during a pass on several ranks, which replaces each by the paged mean.
_displaced: dict[int, tuple[PagedTensor, Any]] = {}


@hidden_from_compiler
def assign(parameter: PagedTensor, gradient: Any = None) -> None:
    """The setter of a paged tensor's `.grad`."""
    PLAIN_GRAD.__set__(parameter, gradient)
    if type(gradient) is torch.Tensor:
        _displaced.pop(id(parameter), None)
        _page_recent()
        _owners[id(parameter)] = parameter
        _recent.append(id(parameter))
    elif _owners:
        _owners.pop(id(parameter), None)


def sink(parameter: PagedTensor) -> None:
    """Pages a step's first gradient. Autograd adds later gradients to it with `add_`."""
    if _owners:
        _page_recent()
    if id(parameter) in _owners:
        _page_if_dropped(parameter)
    elif is_pageable_gradient(gradient := parameter.grad):
        take = take_gradient if is_in_backward() else _copy_of
        PLAIN_GRAD.__set__(parameter, take(parameter, gradient))
    elif type(gradient) is torch.Tensor:  # part of a graph: the script may take it and detach it
        _owners[id(parameter)] = parameter


def _copy_of(parameter: PagedTensor, gradient: torch.Tensor) -> PagedTensor:
    return page_gradient(parameter, gradient, gradient.dtype)


def page_dropped() -> None:
    for parameter in list(_owners.values()):
        _page_if_dropped(parameter)


@contextlib.contextmanager
def keeping_aliases() -> Iterator[None]:
    """Keeps the script's aliases of gradients current across an outermost backward pass."""
    links.end_unheld()
    page_dropped()
    try:
        if current_job().group.size > 1:
            _displaced.update({key: (each, each.grad) for key, each in _owners.items()})
        yield
        _put_back()
    finally:
        _displaced.clear()
    links.give_out_all()


def _put_back() -> None:
    for key, (parameter, gradient) in _displaced.items():
        if is_pageable_gradient(gradient) and isinstance(mean := parameter.grad, PagedTensor):
            PLAIN_GRAD.__set__(parameter, gradient.copy_(mean.to_plain()))
            _owners[key] = parameter


def _page_recent() -> None:
    for parameter in [_owners.get(key) for key in _recent]:
        if parameter is not None:
            _page_if_dropped(parameter)


def _page_if_dropped(parameter: PagedTensor) -> None:
    gradient: Any = parameter.grad
    if not is_pageable_gradient(gradient):
        return
    # In the middle of a cast or a move, the setter would not take the gradient back.
    wanted = (parameter.shape, parameter.device, parameter.grad_dtype or gradient.dtype)
    if (gradient.shape, gradient.device, gradient.dtype) != wanted:
        return
    # Whether anything else holds the tensor shows once `.grad` has let go of it.
    reference, spare = weakref.ref(gradient), gradient.detach()
    del gradient
    with uninterrupted:
        PLAIN_GRAD.__set__(parameter, None)
        held = reference()
        PLAIN_GRAD.__set__(parameter, spare if held is None else held)
    if held is None and not links.is_held(spare.untyped_storage(), besides=1):
        PLAIN_GRAD.__set__(parameter, page_gradient(parameter, spare, spare.dtype))
        del _owners[id(parameter)]
