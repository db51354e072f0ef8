"""Whether the engine's forward pass runs under autocast."""

from __future__ import annotations

import re

import torch

from overspill import _core
from overspill.model.placement import DTYPES


def autocast_dtype(model: torch.nn.Module, config: _core.Config) -> torch.dtype | None:
    """DeepSpeed casts a model as a whole. Here one that is partly in the config's precision keeps
    its types, so autocast converts between them, unless the model is known to do that itself."""
    if config.autocast_dtype is not None:
        return DTYPES[config.autocast_dtype]
    dtype = DTYPES.get(config.precision or "")
    others = {id(p) for p in model.parameters() if p.is_floating_point() and p.dtype != dtype}
    if dtype is None or others <= set(map(id, _converted_by_the_model(model))):
        return None
    return dtype


def _converted_by_the_model(model: torch.nn.Module) -> list[torch.Tensor]:
    """PEFT's adapter layers cast their inputs, and so do the modules that a transformers model
    keeps in fp32. Autocast would take away the precision that they are kept for."""
    found: list[torch.Tensor] = []
    for module in model.modules():
        for name in getattr(module, "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), torch.nn.Module):
                found += adapters.parameters()
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            for kept in getattr(module, attribute, None) or ():
                pattern = re.compile(kept.replace("*", ".*"))
                found += (p for name, p in module.named_parameters() if pattern.search(name))
    return found
