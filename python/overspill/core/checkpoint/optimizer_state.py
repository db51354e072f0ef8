"""An optimizer's groups and state, by the names of its parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from overspill import _native
from overspill.core.checkpoint.run import Run, without_functions
from overspill.core.checkpoint.tensors import Collector, Reader
from overspill.core.optim import coded
from overspill.core.optim.base import PagedOptimizer
from overspill.core.optim.decay_groups import SPARED_GROUP
from overspill.core.optim.hyperparameters import are_of_two_rules
from overspill.core.optim.state import new_moment
from overspill.core.paging import PagedTensor, stock_state, storage_of

_CURE = "Build the optimizer as before, or load with load_optimizer_states=False."
_MEMBERSHIP = ("params", "param_names")
_FIXED = ("weight_decay", "eps")
_SCHEDULED = ("lr", "betas", "momentum")


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    """A name that optimizers have in common if their state means the same."""
    if isinstance(optimizer, PagedOptimizer):
        return optimizer.family
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer:
            return "Adam" if kind.__name__ == "AdamW" else kind.__name__
    return type(optimizer).__name__


def steps_of(optimizer: torch.optim.Optimizer | None) -> int | None:
    """The steps taken, or None if the optimizer keeps no count, as torch.optim.SGD does not."""
    if optimizer is None:
        return None
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    counts = [int(state["step"]) for state in states if "step" in state]
    if isinstance(optimizer, PagedOptimizer):
        counts.append(optimizer.steps_taken)
    return max(counts, default=None)


def collect(run: Run, collector: Collector) -> dict[str, Any] | None:
    optimizer = run.optimizer
    if optimizer is None:
        return None
    states = {}
    whole = {"state_dict": optimizer.state_dict()} if _has_other_state(optimizer) else {}
    for name, parameter in () if whole else run.parameters.items():
        state = dict(optimizer.state.get(parameter, {}))
        moments = [key for key, value in state.items() if _is_moment(key, value, parameter)]
        for key in moments:
            collector.add(f"optimizer/{key}/{name}", state.pop(key), _native.Part.OPTIMIZER)
        if state or moments:
            states[name] = {"moments": moments, "values": state}
    groups = [
        {
            "parameters": [run.names[id(parameter)] for parameter in group["params"]],
            "settings": {k: v for k, v in without_functions(group).items() if k not in _MEMBERSHIP},
        }
        for group in optimizer.param_groups
    ]
    return {"kind": kind_of(optimizer), "groups": groups, "state": states, **whole}


def _has_other_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer may keep something that belongs to no parameter or group."""
    return not isinstance(optimizer, PagedOptimizer) and (
        type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
        or not all(map(torch.is_tensor, optimizer.state))
    )


def _is_moment(key: Any, value: Any, parameter: torch.Tensor) -> bool:
    return key in coded.NAMES or (
        isinstance(value, torch.Tensor)
        and isinstance(key, str)
        and key != "step"
        and "/" not in key
        and value.shape == parameter.shape
        and value.dtype in (parameter.dtype, torch.float32)
    )


def _differences(first: dict[str, Any], second: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return value.tolist() if isinstance(value, torch.Tensor) else value

    pairs = {
        key: (plain(first[key]), plain(second[key]))
        for key in keys
        if key in first and key in second
    }
    return [f"{key} {a} in the place of {b}" for key, (a, b) in pairs.items() if a != b]


class Restorer:
    """The constructor only checks. `restore` changes the optimizer."""

    def __init__(
        self, run: Run, reader: Reader, saved: dict[str, Any] | None, sources: dict[str, str]
    ) -> None:
        """`sources` gives each parameter's name in the checkpoint, if it has one."""
        assert run.optimizer is not None
        self._optimizer, self._reader = run.optimizer, reader
        if saved is None:
            raise _native.CheckpointError(
                f"{reader.path} has no optimizer state. Load it with load_optimizer_states=False."
            )
        if saved["kind"] != kind_of(run.optimizer):
            raise _native.CheckpointError(
                f"{reader.path} has the state of {saved['kind']}, and the optimizer is "
                f"{type(run.optimizer).__name__}. {_CURE}"
            )
        self._settings = list(self._match_groups(run, saved["groups"], sources))
        if saved["kind"] == "Adafactor" and any(are_of_two_rules(*x) for x in self._settings):
            raise _native.CheckpointError(
                f"{reader.path} has the state of the other Adafactor: torch.optim's and "
                f"transformers' are different rules. {_CURE}"
            )
        self._state_dict = saved.get("state_dict")
        if self._state_dict is not None:  # a state dict knows parameters by their positions
            order = [[sources.get(run.names[id(p)]) for p in g["params"]] for g in run.groups]
            if order != [list(group["parameters"]) for group in saved["groups"]]:
                raise _native.CheckpointError(
                    f"The optimizer had other parameters, or another order of them, in "
                    f"{reader.path}. {_CURE}"
                )
        self._states: list[tuple[torch.Tensor, dict[str, str], dict[str, Any]]] = []
        for parameter in (p for group in run.groups for p in group["params"]):
            source = sources.get(run.names[id(parameter)])
            if (state := saved["state"].get(source)) is not None:
                moments = {key: f"optimizer/{key}/{source}" for key in state["moments"]}
                for key, name in moments.items():
                    shape = coded.shape_for(parameter) if key in coded.NAMES else parameter.shape
                    if (
                        not reader.holds(name, parameter.dtype, shape)
                        and reader.shape(name) != shape
                    ):
                        raise ValueError(f"{name} is not of its parameter's shape")
                self._states.append((parameter, moments, dict(state["values"])))

    def _match_groups(
        self, run: Run, saved: list[dict[str, Any]], sources: dict[str, str]
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        homes = {name: number for number, group in enumerate(saved) for name in group["parameters"]}
        taken: dict[int, dict[str, Any]] = {}
        for position, group in enumerate(run.groups):
            numbers = set()
            for parameter in group["params"]:
                name = run.names[id(parameter)]
                if sources.get(name) in homes:
                    numbers.add(homes[sources[name]])
                elif name in sources and parameter.requires_grad:
                    raise _native.CheckpointError(
                        f"{name} is trained now, and was not in the optimizer of "
                        f"{self._reader.path}. {_CURE}"
                    )
            if not numbers and len(saved) == len(run.groups):
                numbers = {position}
            settings = [dict(saved[number]["settings"]) for number in sorted(numbers)]
            if any(repr(each) != repr(settings[0]) for each in settings):
                raise _native.CheckpointError(
                    f"The parameters of group {position} were in groups with different settings "
                    f"in {self._reader.path}. {_CURE}"
                )
            # The config, not the script, splits off the spared group, so a checkpoint that has
            # no such group may still be loaded.
            if group.get("name") != SPARED_GROUP and any(
                _differences(taken.setdefault(n, group), group, (*_FIXED, *_SCHEDULED))
                for n in numbers
            ):
                raise _native.CheckpointError(
                    f"Group {position} and an earlier one with other settings were one group in "
                    f"{self._reader.path}. {_CURE}"
                )
            if settings:
                yield group, {k: v for k, v in settings[0].items() if k not in _MEMBERSHIP}

    def overridden(self, scheduled: bool) -> list[str]:
        """The settings that the user has changed since, and that loading will change back."""
        found: list[str] = []
        for group, settings in self._settings:
            moving = scheduled or "initial_lr" in group or "initial_lr" in settings
            found += _differences(settings, group, _FIXED if moving else (*_FIXED, *_SCHEDULED))
        return list(dict.fromkeys(found))

    def page_parameters(self) -> None:
        """Adapters that were added after the model was paged need a place for their masters."""
        if isinstance(self._optimizer, PagedOptimizer):
            self._optimizer.page_parameters([parameter for parameter, _, _ in self._states])

    def hold_room_for_gradients(self) -> list[Any]:
        """Memory goes to whichever tensor comes first, and gradients need it more than state."""
        paged = [p for p, _, _ in self._states if isinstance(p, PagedTensor) and p.requires_grad]
        room = [storage_of(p).new_gradient(p.grad_dtype or p.dtype, p.numel()) for p in paged]
        return [each.runtime.sharding.room_for(tile.stored) for each in room for tile in each.tiles]

    def restore(self) -> None:
        optimizer = self._optimizer
        for group, settings in self._settings:
            group.update(settings)
        if self._state_dict is not None:
            optimizer.load_state_dict(self._state_dict)
        for parameter, moments, values in self._states:
            optimizer.state[parameter] = values
            for key, value in values.items():
                if isinstance(value, torch.Tensor) and value.dim() > 0:  # such as Adafactor's
                    values[key] = value.to(parameter.device)
            for key, name in moments.items():
                if key in coded.NAMES:
                    values.update([self._coded_moment(parameter, coded.NAMES[key], name)])
                else:
                    values[key] = self._new_moment(parameter, name)
                    self._reader.load(name, values[key])
        if isinstance(optimizer, PagedOptimizer):
            optimizer.steps_taken = self._reader.step

    def _coded_moment(self, parameter: torch.Tensor, key: str, name: str) -> tuple[str, Any]:
        """One of Overspill's optimizers changes the format at its next step, if it must."""
        if isinstance(self._optimizer, PagedOptimizer) and isinstance(parameter, PagedTensor):
            self._reader.load(name, blocks := coded.new_codes(parameter, key))
            return coded.KEYS[key], blocks
        if isinstance(parameter, PagedTensor):
            moment: torch.Tensor = new_moment(parameter, dtype=parameter.dtype)
        else:
            moment = torch.empty_like(parameter, requires_grad=False)
        coded.decode_into(moment, self._reader.tensor(name), key)
        return key, moment

    def _new_moment(self, parameter: torch.Tensor, name: str) -> torch.Tensor:
        if isinstance(self._optimizer, PagedOptimizer) and isinstance(parameter, PagedTensor):
            return new_moment(parameter)
        # As in torch.optim, where an optimizer's state has its parameter's type.
        from_torch = type(self._optimizer).__module__.startswith("torch.optim.")
        exact = self._reader.holds(name, parameter.dtype, parameter.shape)
        dtype = parameter.dtype if from_torch or exact else self._reader.dtype(name)
        if isinstance(parameter, PagedTensor) and stock_state.is_stock(type(self._optimizer).step):
            storage_of(moment := new_moment(parameter, dtype=dtype)).let_stay_on_gpu()
            return moment
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
