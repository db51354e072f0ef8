"""A model's parameters, masters and buffers."""

from __future__ import annotations

import json
import logging
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from overspill import _native
from overspill.base.messages import first_line
from overspill.core import torch_internals
from overspill.core.checkpoint.run import Run
from overspill.core.checkpoint.tensors import Collector, Reader, is_storable
from overspill.core.optim import masters
from overspill.core.paging import PagedTensor, storage_of

Part = _native.Part
_CONVERTIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_NAMES = 5


def collect(run: Run, collector: Collector, *, exclude_frozen: bool) -> dict[str, Any]:
    saved: dict[str, Any] = {
        "parameters": [],
        "frozen": [],
        "excluded": [],
        "aliases": {},
        "values": {},
        "base": {},
    }
    frozen = {name for name, each in run.parameters.items() if not each.requires_grad}
    for name, value in run.contents.items():
        if not isinstance(value, torch.Tensor):
            saved["values"][name] = value
        elif run.names[id(value)] != name:
            saved["aliases"][name] = run.names[id(value)]
        elif exclude_frozen and name not in run.parameters and owner_of_scales(name) in frozen:
            saved["excluded"].append(name)
        elif name not in run.parameters:
            collector.add(f"model/{name}", value, Part.STATE)
        elif exclude_frozen and not value.requires_grad:
            saved["excluded"].append(name)
            if fingerprint := _fingerprint_of(value):
                saved["base"][name] = fingerprint
        else:
            saved["parameters"].append(name)
            if not value.requires_grad:
                saved["frozen"].append(name)
            part = Part.WEIGHTS if value.requires_grad else Part.FROZEN
            collector.add(f"model/{name}", value, part)
            if (remainder := masters.remainder_of(run.master_holder(value))) is not None:
                collector.add(f"remainder/{name}", remainder, part)
    return saved


def owner_of_scales(name: str) -> str:
    """The weight that an entry of a state dict belongs to, if bitsandbytes has added the entry."""
    return re.sub(r"(?<![^.])(weight\..*|SCB|weight_format)$", "weight", name)


def _fingerprint_of(tensor: Any) -> str | None:
    return storage_of(tensor).fingerprint if isinstance(tensor, PagedTensor) else None


def describe_for_export(model: Any) -> dict[str, Any] | None:
    """What `save_pretrained` would write beside the weights, as JSON text."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return None
    try:
        generation = getattr(model, "generation_config", None)
        adapters = getattr(model, "peft_config", {})
        return {
            "classes": [kind.__name__ for kind in type(model).__mro__],
            "config": model.config.to_json_string(use_diff=False),
            "generation_config": generation and generation.to_json_string(use_diff=False),
            "adapters": {
                name: json.dumps(config.to_dict(), default=_plain)
                for name, config in adapters.items()
            },
        }
    except Exception as error:  # transformers validates as it writes, and that must not lose a run
        logging.getLogger("overspill").warning(
            "The model's config is left out of the checkpoint, so exporting it will need --model: "
            "%s.",
            first_line(error),
        )
        return None


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def contents_of(reader: Reader, saved: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """This rank's state dict: where each tensor is in the checkpoint, and the other values."""
    keys = {key.removeprefix("model/"): key for key in reader.infos if key.startswith("model/")}
    own = saved.get("own") or {"tensors": {}, "values": {}}
    values = {k: v for k, v in saved["values"].items() if k not in own["tensors"]} | own["values"]
    return {k: v for k, v in keys.items() if k not in values} | own["tensors"], values


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


class Restorer:
    """The constructor only checks. The `restore_` methods change the model."""

    def __init__(
        self,
        run: Run,
        reader: Reader,
        saved: dict[str, Any],
        *,
        strict: bool,
        loaded: Sequence[torch.Tensor] = (),
    ) -> None:
        self._run, self._reader = run, reader
        self._loaded = set(map(id, loaded))
        self.sources: dict[str, str] = {}  # for each of the model's tensors, its saved name
        aliases, excluded = saved["aliases"], set(saved["excluded"])
        self._keys, values = contents_of(reader, saved)
        for name in filter(_is_extra_state, run.contents):  # of any kind and shape, as in PyTorch
            if (source := aliases.get(name, name)) in self._keys:
                values[name] = reader.tensor(self._keys[source])
        self._values = {k: v for k, v in values.items() if k in run.contents}
        stored = self._keys.keys() - self._values.keys()

        for name, value in run.contents.items():
            source = aliases.get(name, name)
            if isinstance(value, torch.Tensor) and source in stored and name not in self._values:
                first = run.names[id(value)]
                if self.sources.setdefault(first, source) != source:
                    self._refuse(f"{first} and {name} are tied in the model, and were not")
                self._check(name, value, source)

        for name, fingerprint in saved.get("base", {}).items():
            if _fingerprint_of(run.contents.get(name)) not in (None, fingerprint):
                self._refuse(
                    f"it was trained on another base model, whose {name} has other values",
                    "Load the model that it was trained on.",
                )
        if strict:
            missing = [
                name
                for name, value in run.contents.items()
                if run.names.get(id(value), name) not in self.sources
                and name not in self._values
                and aliases.get(name, name) not in excluded
                and owner_of_scales(name) not in excluded
            ]
            unexpected = sorted((stored - set(self.sources.values())) | values.keys())
            unexpected = [name for name in unexpected if name not in self._values]
            if run.optimizer is None:
                unexpected = [name for name in unexpected if not name.startswith("<optimizer>")]
            if missing or unexpected:
                problems = {"it lacks": missing, "the model lacks": unexpected}
                self._refuse(
                    "; ".join(f"{who} {_list(names)}" for who, names in problems.items() if names),
                    "Build the model as before, or load with load_module_strict=False.",
                )
        if stored and not self.sources:
            self._refuse(f"they have no name in common, and it has {_list(sorted(stored))}")

    def _check(self, name: str, value: torch.Tensor, source: str) -> None:
        reader, key = self._reader, self._keys[source]
        if not is_storable(value):
            self._refuse(f"{name} is a quantized, sparse or meta tensor, or of a special class")
        dtype, shape = reader.dtype(key), reader.shape(key)
        remainder = f"remainder/{source}"
        if remainder in reader.infos and not (
            masters.fits(reader.dtype(remainder), dtype) and reader.shape(remainder) == shape
        ):
            raise ValueError(f"{remainder} does not fit its weight")
        if reader.holds(key, value.dtype, value.shape):
            return
        # Some modules size an empty buffer as they load it.
        if shape != value.shape and (value.numel() > 0 or isinstance(value, torch.nn.Parameter)):
            self._refuse(f"{name} has the shape {shape} there, and {tuple(value.shape)} here")
        if dtype != value.dtype and not (dtype in _CONVERTIBLE and value.dtype in _CONVERTIBLE):
            self._refuse(f"{name} is {dtype} there, and {value.dtype} here")

    def _refuse(self, problem: str, cure: str = "Build the model as before.") -> None:
        raise _native.CheckpointError(
            f"{self._reader.path} does not fit this model: {problem}. {cure}"
        )

    def targets(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self._run.parameters.items() if name in self.sources}

    def restore_weights(self) -> None:
        targets = {name: p for name, p in self.targets().items() if id(p) not in self._loaded}
        for name, parameter in targets.items():
            key = f"model/{self.sources[name]}"
            if self._reader.holds(key, parameter.dtype, parameter.shape):
                self._reader.load(key, parameter.detach())
                continue
            for begin, (part,) in masters.pieces(parameter):
                master = self._reader.master(self.sources[name], begin, begin + part.numel())
                narrow = part.dtype in masters.REMAINDER_DTYPES
                part.copy_(
                    (masters.split(master, part.dtype)[0] if narrow else master).view_as(part)
                )
        # A graph that saved the old weights must refuse to run.
        torch.autograd.graph.increment_version(list(targets.values()))

    def restore_own_weights(self) -> None:
        """Restores the frozen weights that differed from rank 0's."""
        for name, parameter in self.targets().items():
            if (key := self._keys[self.sources[name]]) != f"model/{self.sources[name]}":
                self._reader.copy_into(key, parameter)

    def restore_masters(self) -> None:
        reader = self._reader
        for name, parameter in self.targets().items():
            source = self.sources[name]
            same_type = reader.holds(f"model/{source}", parameter.dtype, parameter.shape)
            wanted = f"remainder/{source}" in reader.infos if same_type else parameter.requires_grad
            holder = self._run.master_holder(parameter)
            if holder is not parameter:
                holder.copy_(parameter)  # which clears its remainder
            key = f"remainder/{source}"
            is_short = same_type and wanted and reader.dtype(key) is torch.int8
            remainder = (
                masters.remainder_of(holder, create=True, is_short=is_short) if wanted else None
            )
            if remainder is None:
                continue
            if same_type and reader.dtype(key) is remainder.dtype:
                reader.load(key, remainder)
                continue
            for begin, (part,) in masters.pieces(remainder):
                master = reader.master(source, begin, begin + part.numel())
                part.copy_(masters.split(master, parameter.dtype)[1].view_as(part))

    def restore_buffers(self) -> None:
        """Goes through `load_state_dict`, which some modules extend."""
        run, reader = self._run, self._reader
        state: Any = OrderedDict(self._values)
        torch_internals.copy_state_metadata(run.contents, state)
        for name, value in run.contents.items():
            first = run.names.get(id(value))
            if first in self.sources and first not in run.parameters:
                key = self._keys[self.sources[first]]
                if reader.holds(key, value.dtype, value.shape):
                    state[name] = reader.elements(key, 0, value.numel(), value.dtype).view_as(value)
                else:
                    state[name] = reader.tensor(key)
        if state:
            torch.nn.Module.load_state_dict(run.model, state, strict=False)


def _list(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
