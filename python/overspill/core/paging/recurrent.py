"""cuDNN's recurrent layers, which want all of their weights in one buffer."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from overspill.core import torch_internals
from overspill.core.cache.buffers import tensor_over
from overspill.core.cache.stash import DeviceStash
from overspill.core.paging.execute import execute
from overspill.core.paging.storage import Storage
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View


class _Spilled(NamedTuple):
    stash: DeviceStash

    def evaluate(self, view: View) -> torch.Tensor:
        return view.over(self.stash.fetch().untyped_storage())


def run_cudnn_rnn(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator packs the weights at each call. Autograd keeps the pack, so it is spilled."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single")
        *results, flat = execute(op, args, kwargs)
    weight = next((each for each in args[1] if isinstance(each, PagedTensor)), None)
    is_training = args[12]  # without which cuDNN has no backward pass
    if weight is not None and is_training and (cache := storage_of(weight).runtime.cache):
        values = tensor_over(flat.untyped_storage())
        storage = Storage(storage_of(weight).runtime, flat.dtype, len(values) // flat.itemsize)
        storage.origin = _Spilled(cache.stashes.spill(values))
        flat = PagedTensor.over(storage, View.of(flat))
    return *results, flat


def unless_paged(flatten: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps `flatten_parameters`, since paged weights cannot become views of one buffer."""

    @functools.wraps(flatten)
    def checked(rnn: Any) -> None:
        weights = torch_internals.flat_weights_of(rnn)
        if not any(isinstance(weight, PagedTensor) for weight in weights):
            flatten(rnn)

    return checked
