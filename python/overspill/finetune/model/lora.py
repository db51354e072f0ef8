"""LoRA through PEFT: which weights get adapters."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from overspill._native import ConfigError
from overspill.base.messages import first_line
from overspill.base.text import read_text
from overspill.finetune.model import merging, towers

_ALL = "all-linear"
_EXPERTS = re.compile(r"expert|moe")


class _Target(NamedTuple):
    name: str  # of a module, or of a parameter that holds all of a layer's experts
    is_parameter: bool
    is_default: bool

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    def is_called(self, name: str) -> bool:
        if name == _ALL:
            return self.is_default
        return any(f".{own}".endswith(f".{name}") for own in (self.name, self.layer))


def add_adapters(
    model: Any,
    rank: int,
    alpha: float | None = None,
    names: Sequence[str] | None = None,
    *,
    old_layout: bool = False,
) -> Any:
    """Freezes the model, and adapts the layers whose names end in one of `names`. The default is
    every linear layer and expert that text reaches, but for routers, grouped layers and the output.

    `old_layout` leaves the default to PEFT, as the jobs that wrote older checkpoints did.
    """
    import peft  # slow to import, and most jobs do not need PEFT

    targets = [] if old_layout and not names else _choose(model, names or [_ALL])
    modules = [each.name for each in targets if not each.is_parameter]
    experts = [each.name for each in targets if each.is_parameter]
    alpha = alpha or 2 * rank
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=modules if targets else _ALL,
        target_parameters=experts or None,
        # GPT-2 keeps its weights transposed.
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        with warnings.catch_warnings():
            # PEFT advises settings that no flag gives. Merging unties the weights, and PEFT
            # corrects fan_in_fan_out for each layer of a model that has both kinds.
            warnings.filterwarnings("ignore", "Model (has|with) `tie_word_embeddings=True`")
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to")
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(
            f"PEFT cannot adapt this model: {first_line(error)}. Name other layers with "
            "--lora-targets, or train it without --lora."
        ) from error
    if targets and any(map(_is_experts, model.named_parameters())):
        # PEFT has shortened the names, and on loading would take "up_proj" to mean the experts too.
        adapted.peft_config["default"].target_modules = set(modules)
    if model.config.is_encoder_decoder and merging.adapts_tied_weight(adapted):
        raise ConfigError(
            "This model's embeddings and output share one weight, so their adapters cannot be "
            "merged. Leave them out of --lora-targets."
        )
    return adapted


def save_adapters(model: Any, folder: Path) -> None:
    # The embeddings are never trained here; left to find that out, PEFT would ask the hub.
    model.save_pretrained(folder, save_embedding_layers=False)
    # A model card of placeholders, which must not replace one that the user wrote.
    (folder / "README.md").unlink(missing_ok=True)
    # PEFT writes sets in an order that changes from one process to the next.
    file = folder / "adapter_config.json"
    settings = json.loads(read_text(file))
    for key in ("target_modules", "target_parameters"):
        if isinstance(settings[key], list):
            settings[key].sort()
    file.write_text(json.dumps(settings, indent=2))


def _choose(model: Any, names: Sequence[str]) -> list[_Target]:
    targets = list(_targets_in(model))
    if unknown := [name for name in names if not any(each.is_called(name) for each in targets)]:
        known = sorted({_short_name(each.layer) for each in targets})
        raise ConfigError(
            f"{type(model).__name__} has no layer to adapt that is called {unknown[0]!r}. Give "
            f"--lora-targets some of these, with spaces between them: {' '.join(known)}."
        )
    return [each for each in targets if any(map(each.is_called, names))]


def _targets_in(model: Any) -> Iterator[_Target]:
    in_towers = towers.tensor_names(model)
    for name, module in model.named_modules():
        if f"{name}.weight" in in_towers:
            continue
        if isinstance(module, torch.nn.Embedding) and module is model.get_input_embeddings():
            yield _Target(name, False, is_default=False)
        elif isinstance(module, torch.nn.Linear | Conv1D) and not _is_grouped(module):
            is_default = module is not model.get_output_embeddings() and not _routes(model, name)
            yield _Target(name, False, is_default)
    for name, _ in filter(_is_experts, model.named_parameters()):
        if name not in in_towers:
            yield _Target(name, True, is_default=True)


def _is_experts(named: tuple[str, torch.Tensor]) -> bool:
    name, parameter = named
    return parameter.dim() == 3 and min(parameter.shape[1:]) > 1 and bool(_EXPERTS.search(name))


def _is_grouped(layer: torch.nn.Module) -> bool:
    """Whether a layer is block-diagonal, as in DeepSeek-V4. PEFT's adapters have the wrong shape
    for it. transformers, too, knows such a layer only by its class's name."""
    return "GroupedLinear" in type(layer).__name__


def _routes(model: Any, name: str) -> bool:
    """Whether a layer is a router, or part of one."""
    parts = name.split(".")
    if "gate" not in parts:
        return "router" in parts
    block = model.get_submodule(".".join(parts[: parts.index("gate")]))
    return any("expert" in child for child, _ in block.named_children())


def _short_name(layer: str) -> str:
    """The last part of a layer's name, or the last two if it is only an index in a list."""
    parts = layer.split(".")
    return ".".join(parts[-2:]) if parts[-1].isdecimal() else parts[-1]
