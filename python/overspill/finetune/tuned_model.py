"""The files of a finished job."""

import shutil
from pathlib import Path
from typing import Any

from overspill.finetune import lora

_SHARD_SIZE = "2GB"


class TunedModel:
    def __init__(self, model: Any, tokenizer: Any, *, has_adapters: bool) -> None:
        self.model = model
        self._tokenizer, self._has_adapters = tokenizer, has_adapters
        self._adapter_folder: Path | None = None

    def write(self, folder: Path) -> None:
        """After a failure it can write into another folder, while the first is still there."""
        if self._adapter_folder is not None:  # merging has taken the adapters out of the model
            shutil.copytree(self._adapter_folder, folder / "adapter")
        elif self._has_adapters:
            lora.save_adapters(self.model, folder / "adapter")
            self._adapter_folder = folder / "adapter"
            # Should merging fail half way, a second try keeps only the adapters.
            unmerged, self.model = self.model, None
            self.model = unmerged.merge_and_unload()
        if self.model is not None:
            self.model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
        self._tokenizer.save_pretrained(folder)
