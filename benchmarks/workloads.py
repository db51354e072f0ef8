"""The models and settings that the speed benchmarks train."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
LLAMAS: dict[str, dict[str, int]] = {
    "tiny": {
        "hidden_size": 256,
        "intermediate_size": 704,
        "num_attention_heads": 4,
        "num_hidden_layers": 8,
        "vocab_size": 2000,
    },
    "0.2B": {**SMALL, "num_hidden_layers": 16, "vocab_size": 8000},
    "1B": {**LARGE, "num_hidden_layers": 19, "vocab_size": 8000},
    "3B": {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_attention_heads": 24,
        "num_hidden_layers": 26,
        "vocab_size": 8000,
    },
    "7B": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "num_hidden_layers": 34,
        "vocab_size": 32000,
    },
}
ADAMW: dict[str, Any] = {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIP_NORM = 1.0
LONGEST_SEQUENCE = 512
# Without these instructions a product in bf16 is up to hundreds of times slower than in fp32. Parts
# that count bytes then take steps of a few tokens, and those that compare times run in fp32.
CPU_HAS_BF16 = "bf16" in Path("/proc/cpuinfo").read_text()
BF16_TOKENS = 32 if CPU_HAS_BF16 else 2
TIMED_DTYPE = "bfloat16" if CPU_HAS_BF16 else "float32"


@dataclass(frozen=True)
class Workload:
    system: str  # a key of systems.BUILDERS
    model: str
    folder: str
    memory: str = ""  # Overspill's budget
    dtype: str = "float32"
    checkpointing: bool = False
    activations: str = "memory"
    layers: int | None = None  # in place of the model's own number
    micro_steps: int = 1
    ranks: int = 1
    # For Overspill alone.
    saved: str | None = None  # a folder to load the model from
    lora: int | None = None
    optimizer: str = "AdamW"
    group_settings: dict[str, Any] | None = None  # for each of the optimizer's groups
    dpo: bool = False  # with a reference model
    tuning: dict[str, Any] | None = None  # more keys for its section

    @property
    def sizes(self) -> dict[str, int]:
        sizes = LLAMAS[self.model]
        return {**sizes, "num_hidden_layers": self.layers or sizes["num_hidden_layers"]}

    @property
    def largest_tensor(self) -> int:
        sizes = self.sizes
        return sizes["hidden_size"] * max(sizes["vocab_size"], sizes["intermediate_size"])
