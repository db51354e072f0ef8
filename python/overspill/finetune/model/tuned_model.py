"""The files of a finished job."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import GenerationConfig, modeling_utils

from overspill._native import ConfigError, Error
from overspill.base.messages import first_line
from overspill.core.checkpoint import trial
from overspill.core.model.loading_checks import require, unsupported
from overspill.finetune.console import listed
from overspill.finetune.model import lora, merging, rounding
from overspill.finetune.model.base_model import BaseModel

_SHARD_SIZE = "2GB"
_MOST_NAMES = 10
_Tensors = dict[str, torch.Tensor]


class TunedModel:
    def __init__(
        self,
        model: Any,
        base: BaseModel,
        *,
        has_adapters: bool,
        stop_tokens: set[int],
        seed: int,
        merges: bool = True,
    ) -> None:
        """`model` comes from `adapted`. Only `write` needs its weights to have values. Unless it
        `merges`, only the adapters and the tokenizer are written."""
        self._merges = merges
        self.model = model
        self._base, self._has_adapters, self._seed = base, has_adapters, seed
        self._generation_config = copy.deepcopy(base.generation_config)
        self._new_stops = _add_stop_tokens(self._generation_config, base.config, stop_tokens)
        self._unties = has_adapters and merging.adapts_tied_weight(model)
        self._adapter_folder: Path | None = None

    def size_bytes(self) -> int:
        """The size of what `write` will write, less the tokenizer."""
        if not self._merges:
            return sum(each.nbytes for each in self.model.parameters() if each.requires_grad)
        parameters = self.model.named_parameters(remove_duplicate=not self._unties)
        return sum(each.nbytes for _, each in parameters) + self._base.files.extra_bytes()

    def try_writing(self, folder: Path) -> None:
        """Rehearses `write`, without the weights' values. Raises OSError or ConfigError.

        If the base model's weights have been fetched, `write` no longer needs its folder.
        """
        if not self._merges:
            trial.write_weights(folder)
            trial.write_processor(self._base.tokenizer, folder)
            return
        skeleton = self._base.skeleton(torch.float32)
        skeleton.generation_config = GenerationConfig()
        trial.write_weights(folder)
        trial.write_configs(skeleton, folder)
        trial.write_processor(self._base.tokenizer, folder)
        self._write_small_files(folder)
        self._base.files.untrained_tensors()
        try:
            with (
                tempfile.TemporaryDirectory() as unused,
                suppress(_ReadyToWrite),
                _editing_stored_tensors(_stop_before_writing),
            ):
                skeleton.save_pretrained(Path(unused))
        except (OSError, Error):
            raise
        except Exception as error:  # each conversion raises its own kind
            raise ConfigError(
                f"transformers would refuse to save the weights of {self._base.name}: "
                f"{first_line(error)}. Try another release of transformers."
            ) from error

    def write(self, folder: Path) -> None:
        """May be called again after a failure, for another folder, while the first still exists."""
        if not self._merges:
            lora.save_adapters(self.model, folder / "adapter")
            self._base.tokenizer.save_pretrained(folder / "adapter")
            return
        if self._adapter_folder is not None:  # merging has taken the adapters out of the model
            shutil.copytree(self._adapter_folder, folder / "adapter")
        elif self._has_adapters:
            lora.save_adapters(self.model, folder / "adapter")
            self._adapter_folder = folder / "adapter"
            # Should merging fail half way, a second try keeps only the adapters.
            unmerged, self.model = self.model, None
            self.model = merging.merge(unmerged, self._seed)
        else:
            rounding.round_masters(self.model, self._seed)
        if self.model is not None:
            self._write_model(folder)
        self._base.tokenizer.save_pretrained(folder)
        self._write_small_files(folder)

    def notes(self) -> list[str]:
        """What to tell the user after the save."""
        notes = []
        if not self._merges:
            return [
                "A quantized model cannot take its adapters in. Load the folder `adapter` there "
                "with PEFT's PeftModel.from_pretrained."
            ]
        if self._new_stops:
            tokens = ", ".join(
                map(repr, self._base.tokenizer.convert_ids_to_tokens(self._new_stops))
            )
            notes.append(f"The model now also stops at {tokens}, as its replies were trained to.")
        if self._unties:
            notes.append("Weights that were tied got different updates, so they are saved untied.")
        if names := listed(list(map(repr, self._base.files.too_large)), _MOST_NAMES):
            notes.append(f"Too large to copy from the base model: {names}.")
        if names := listed(list(map(repr, self._base.files.foreign)), _MOST_NAMES):
            notes.append(
                f"Not copied from {self._base.name}, as they may be no part of the model: "
                f"{names}. Copy any that you want in the output."
            )
        return notes

    def _write_model(self, folder: Path) -> None:
        model, files = self.model, self._base.files
        untrained = files.untrained_tensors()

        def with_untrained(state: _Tensors) -> _Tensors:
            if untrained is None:
                return state
            return {key: state[key] for key in state if not files.is_in_tower(key)} | untrained

        # Some releases refuse to save settings that they load, such as an unused temperature.
        model.generation_config = GenerationConfig()
        with _editing_stored_tensors(with_untrained):
            model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
        model.generation_config = self._generation_config
        if type(model.config) is not type(self._base.config):  # only the text model was loaded
            config = copy.deepcopy(self._base.config)
            config.dtype = config.get_text_config().dtype = model.dtype
            config.save_pretrained(folder)

    def _write_small_files(self, folder: Path) -> None:
        self._generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
        for name, content in self._base.files.small.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)


class _ReadyToWrite(Exception):
    """Ends a skeleton's save, which has no values to write."""


def _stop_before_writing(_: _Tensors) -> NoReturn:
    raise _ReadyToWrite


@contextmanager
def _editing_stored_tensors(edit: Callable[[_Tensors], _Tensors]) -> Iterator[None]:
    """`edit` gets what save_pretrained is about to write, in the layout of the base model's files.

    Given that layout as its `state_dict`, save_pretrained would copy every expert into RAM.
    """
    revert, calls = require(modeling_utils, "revert_weight_conversion"), []

    def revert_and_edit(model: Any, state: _Tensors) -> _Tensors:
        calls.append(model)
        with suppress(NotImplementedError):  # transformers also loads the layout that it works in
            state = revert(model, state)
        return edit(state)

    vars(modeling_utils)["revert_weight_conversion"] = revert_and_edit
    try:
        yield
    finally:
        vars(modeling_utils)["revert_weight_conversion"] = revert
    if not calls:
        raise unsupported("saves a model without modeling_utils.revert_weight_conversion")


def _add_stop_tokens(generation: Any, config: Any, tokens: set[int]) -> list[int]:
    """Returns the new end tokens. The old ones stay first, as `generate` pads with the first."""
    sources = (generation, config, config.get_text_config(decoder=True))
    found = (getattr(source, "eos_token_id", None) for source in sources)
    old: Any = next((each for each in found if each is not None), [])
    old = [old] if isinstance(old, int) else list(old)
    if new := sorted(tokens - set(old)):
        # The flag lets a loader rebuild the settings from config.json, which lacks the new tokens.
        generation._from_model_config = False
        generation.eos_token_id = old + new
    elif tokens and generation.eos_token_id is None:
        generation.eos_token_id = old
    return new
