"""Whether the engine's forward pass runs under autocast."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch

from overspill import _core, random_state
from overspill.messages import first_line
from overspill.model.placement import DTYPES

_MISMATCH = re.compile(r"same dtype|scalar type|should be the same|mixed dtype")


class Autocast:
    """DeepSpeed casts a model as a whole, and here one that is partly 16-bit keeps its types. If it
    casts between them itself it runs as it is. If it turns out not to, autocast does that."""

    def __init__(self, model: torch.nn.Module, config: _core.Config, device: torch.device) -> None:
        self._device = device.type
        self._dtype = DTYPES.get(config.autocast_dtype or "")
        is_mixed = len({p.dtype for p in model.parameters() if p.is_floating_point()}) > 1
        self._dtype_if_needed = DTYPES.get(config.precision or "") if is_mixed else None

    def run(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._dtype is not None:
            with torch.autocast(self._device, self._dtype):
                return model(*args, **kwargs)
        if self._dtype_if_needed is None:
            return model(*args, **kwargs)
        generators = random_state.capture()
        try:
            return model(*args, **kwargs)
        except RuntimeError as error:
            if not _MISMATCH.search(str(error)):
                raise
            warnings.warn(
                f"The model's parameters have several types, and its forward pass failed with "
                f"{first_line(error)!r}. From now on it runs under autocast. To avoid that, call "
                f"model.to({self._dtype_if_needed}) before initialize.",
                stacklevel=5,
            )
        random_state.restore(generators)
        self._dtype = self._dtype_if_needed
        return self.run(model, args, kwargs)
