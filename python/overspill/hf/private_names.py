"""The private names of transformers and accelerate that this package relies on.

A release may rename any of them. An override or an assignment would then do nothing, in silence.
The names in transformers' loader are checked as a model loads, in core/model/loading_checks.py.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from overspill import _native
from overspill.base.attributes import wrapped

TRAINER_METHODS = (
    "_build_accelerator_args",
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_move_model_to_device",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
)
_LOOP_METHODS = (
    "_init_training_state",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_prepare_inputs",
    "_run_epoch",
)
# For our trainer and our accelerator, by module or `module:class`. DEFINED names are attributes of
# that owner, and USED names occur in its code.
_Table = dict[str, dict[str, tuple[str, ...]]]
DEFINED: _Table = {
    "trainer": {
        "transformers:Trainer": (*TRAINER_METHODS, *_LOOP_METHODS),
        "transformers:TrainingArguments": ("_setup_devices",),
        "transformers:PreTrainedModel": ("_keys_to_ignore_on_save",),
        "transformers.trainer": ("_is_peft_model",),
        "accelerate.state:GradientState": ("_set_sync_gradients",),
    },
}
USED: _Table = {
    "trainer": {
        "transformers:Trainer": (
            "_created_lr_scheduler",
            "_tr_loss",
            "_train_batch_size",
            *_LOOP_METHODS,
        ),
        "transformers:TrainingArguments": ("_n_gpu",),
    },
    "accelerator": {
        "accelerate:Accelerator": (
            "_dataloaders",
            "_is_accelerate_prepared",
            "_models",
            "_optimizers",
            "_schedulers",
        ),
        "accelerate.optimizer:AcceleratedOptimizer": ("_is_overflow",),
    },
}
# Attributes that Overspill only assigns, each with the public property that must return it.
_SHOWN_BY = {"_n_gpu": "n_gpu", "_is_overflow": "step_was_skipped"}
_TESTED = {"transformers": "5.27", "accelerate": "1.16"}


class ReleaseError(_native.ConfigError, ImportError):
    """Also an ImportError, since most are raised by an import."""


def check(*users: str) -> None:
    for user in users:
        for place, names in DEFINED.get(user, {}).items():
            owner = _owner(place)
            _refuse_missing(place, [name for name in names if not hasattr(owner, name)])
        for place, names in USED.get(user, {}).items():
            owner = _owner(place)
            used = set(names_in(owner))
            _refuse_missing(place, [x for x in names if x not in used or not _is_shown(owner, x)])


def names_in(owner: Any) -> Iterator[str]:
    """The names and strings in the functions of a module, or in the methods of a class."""
    for scope in getattr(owner, "__mro__", [owner]):
        for member in list(vars(scope).values()):
            for function in _functions(member):
                yield from _names_in_code(function.__code__)


class Calls:
    """Detects a private method of the Trainer that transformers has stopped calling. Calls are
    noted on the instance, so a subclass's override counts as a call too."""

    def __init__(self) -> None:
        self._called: set[str] = set()

    @classmethod
    @contextlib.contextmanager
    def to(cls, trainer: Any) -> Iterator[Calls]:
        """Records which of TRAINER_METHODS are called in the block."""
        calls = cls()
        notes = {name: functools.partial(calls._call, name) for name in TRAINER_METHODS}
        with wrapped(trainer, **notes):
            yield calls

    def require(self, name: str, when: str) -> None:
        if name not in self._called:
            raise _refusal("transformers", f"did not call Trainer.{name} {when}")

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._called.add(name)
        return method(*args, **kwargs)


def _owner(place: str) -> Any:
    module, _, kind = place.partition(":")
    found = importlib.import_module(module)
    return getattr(found, kind) if kind else found


def _functions(member: Any) -> Iterator[types.FunctionType]:
    if isinstance(member, property):
        yield from _functions(member.fget)
    elif isinstance(member, staticmethod | classmethod):
        yield from _functions(member.__func__)
    elif isinstance(member, functools.cached_property):
        yield from _functions(member.func)
    elif inspect.isfunction(member):
        yield member
        yield from _functions(getattr(member, "__wrapped__", None))


def _names_in_code(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in_code(constant)
        elif isinstance(constant, str):
            yield constant


def _is_shown(kind: Any, name: str) -> bool:
    if name not in _SHOWN_BY:
        return True
    bare, value = object.__new__(kind), object()
    vars(bare)[name] = value
    try:
        return getattr(bare, _SHOWN_BY[name]) is value
    except AttributeError:
        return False


def _refuse_missing(place: str, names: list[str]) -> None:
    if names:
        library = place.replace(":", ".").partition(".")[0]
        owner = place.rpartition(":")[2]
        raise _refusal(library, "no longer uses " + ", ".join(f"{owner}.{x}" for x in names))


def _refusal(library: str, problem: str) -> ReleaseError:
    version = importlib.import_module(library).__version__
    return ReleaseError(
        f"{library} {version} {problem}, which Overspill relies on. Upgrade Overspill, or run "
        f"`pip install '{library}=={_TESTED[library]}.*'`."
    )
