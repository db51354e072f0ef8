"""A kernel's hyperparameters, as constructor arguments, in parameter groups and in update rules."""

from __future__ import annotations

import math
from inspect import Parameter, Signature
from typing import Any

from overspill import _native

ParamGroup = dict[str, Any]


class HyperparameterError(_native.ConfigError, ValueError):
    """Also a ValueError, which is what torch.optim raises."""


def are_of_two_rules(first: ParamGroup, second: ParamGroup) -> bool:
    """Tells the two Adafactors and Muon from each other and from the rest, by a setting of each."""
    return any(
        (name in first) != (name in second) for name in ("beta2_decay", "decay_rate", "ns_steps")
    )


def defaults_of(kernel: _native.Kernel) -> ParamGroup:
    # torch.optim writes a zero as an int, and state dicts show the difference.
    values = {each.name: each.default for each in kernel.hyperparameters}
    return {k: 0 if isinstance(v, float) and v == 0 else v for k, v in values.items()}


def signature_of(kernel: _native.Kernel) -> Signature:
    """The signature of the constructor of the kernel's optimizer class."""
    kind: Any = Parameter.POSITIONAL_OR_KEYWORD
    parameters, defaults = [Parameter("self", kind), Parameter("params", kind)], defaults_of(kernel)
    for each in kernel.hyperparameters:
        kind = Parameter.KEYWORD_ONLY if each.name == "maximize" else kind
        if not each.is_fixed:
            parameters.append(Parameter(each.name, kind, default=defaults[each.name]))
    return Signature([*parameters, Parameter("implementation", Parameter.VAR_KEYWORD)])


def rule_of(kernel: _native.Kernel, group: ParamGroup) -> _native.UpdateRule:
    rule = _native.UpdateRule()
    rule.algorithm = kernel.name
    for each in kernel.hyperparameters:
        if isinstance(each.default, tuple):
            rule.set(each.name, *map(float, group[each.name]))
        elif not each.is_fixed:
            rule.set(each.name, float(group[each.name] or 0))
    return rule


def check(kernel: _native.Kernel, group: ParamGroup) -> None:
    for name, default in ((each.name, each.default) for each in kernel.hyperparameters):
        value = group[name]
        if isinstance(default, float) and not 0 <= float(value) < math.inf:
            raise HyperparameterError(f"{name} is {value}. It must be 0 or more.")
        if isinstance(default, tuple) and [0 <= float(v) < 1 for v in value] != [True, True]:
            raise HyperparameterError(f"{name} is {value}. Give two numbers from 0 to below 1.")
    if conflict := rule_of(kernel, group).conflict:
        raise HyperparameterError(conflict)
