"""LoRA through PEFT."""

from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from overspill import ConfigError
from overspill.messages import first_line


def add_adapters(model: Any, rank: int) -> Any:
    """Freezes the model, and adapts every linear layer but the output."""
    import peft  # It is slow to import, and most jobs do not need it.

    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        # GPT-2 keeps its weights transposed.
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(
            f"PEFT cannot adapt this model: {first_line(error)}. Train it without --lora."
        ) from error


def save_adapters(model: Any, folder: Path) -> None:
    # The embeddings are never trained here; left to find that out, PEFT would ask the hub.
    model.save_pretrained(folder, save_embedding_layers=False)
    # A model card of placeholders, which must not replace one that the user wrote.
    (folder / "README.md").unlink(missing_ok=True)
