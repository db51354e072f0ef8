"""What the GPU benchmark trains, and in which order."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from measure import GIB, MIB
from workloads import ADAMW

SYSTEMS = ("overspill", "pytorch", "fsdp2", "deepspeed")


@dataclass(frozen=True)
class Llama:
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_value_heads: int
    vocabulary: int
    tied: bool

    @property
    def key_value_width(self) -> int:
        return self.width // self.heads * self.key_value_heads

    @property
    def block_matrices(self) -> list[tuple[int, int]]:
        columns = [self.width] * 2 + [self.key_value_width] * 2 + [self.mlp_width] * 3
        return [(self.width, each) for each in columns]

    @property
    def block_tensors(self) -> list[int]:
        """The elements of each tensor of all the blocks."""
        matrices = [rows * columns for rows, columns in self.block_matrices]
        return [*matrices, self.width, self.width] * self.layers

    @property
    def outer_tensors(self) -> list[int]:
        """Those of the embedding, the head and the last norm."""
        return [self.vocabulary * self.width] * (1 if self.tied else 2) + [self.width]

    @property
    def parameters(self) -> int:
        return sum(self.block_tensors) + sum(self.outer_tensors)

    @property
    def largest_tensor(self) -> int:
        return max(self.block_tensors + self.outer_tensors)


@dataclass(frozen=True)
class Case:
    name: str
    llama: Llama
    home: Literal["gpu", "ram", "disk"]  # the nearest place that holds the training state
    length: int = 4096
    sequences: int = 1  # in a micro-batch
    micro_batches: int = 1
    recomputes: bool = False
    lora_rank: int | None = None
    learning_rate: float = 2e-5
    most_timed_steps: int = 8
    # Overspill's budgets where the state is on disk. Together they hold little over half of it.
    memory_bytes: int | None = None
    device_memory_bytes: int | None = None

    @property
    def tokens(self) -> int:
        return self.length * self.sequences * self.micro_batches

    @property
    def trained(self) -> int:
        if self.lora_rank is None:
            return self.llama.parameters
        return self.lora_rank * self.llama.layers * sum(map(sum, self.llama.block_matrices))

    @property
    def frozen(self) -> int:
        return 0 if self.lora_rank is None else self.llama.parameters

    @property
    def adamw(self) -> dict[str, Any]:
        return {**ADAMW, "lr": self.learning_rate}

    def tiny(self) -> "Case":
        """The same case at a toy size."""
        toy = replace(
            self,
            llama=Llama(64, 128, 2, 4, 2, 256, self.llama.tied),
            length=16,
            learning_rate=self.learning_rate * 20,
            most_timed_steps=1,
        )
        if self.home != "disk":
            return toy
        # DeepSpeed keeps tensors under 1 MiB in RAM, and Overspill accepts no less `memory`.
        llama = replace(toy.llama, vocabulary=4096)
        return replace(toy, llama=llama, memory_bytes=6 * MIB, device_memory_bytes=3 * MIB)


# The shapes of Llama 3.2 1B and 3B, and of Llama 3.1 8B.
_1B = Llama(2048, 8192, 16, 32, 8, 128256, tied=True)
_3B = Llama(3072, 8192, 28, 24, 8, 128256, tied=True)
_8B = Llama(4096, 14336, 32, 32, 8, 128256, tied=False)
_SMALL_BUDGETS = {"memory_bytes": 8 * GIB, "device_memory_bytes": 16 * GIB}

CASES = {
    case.name: case
    for case in (
        Case("1B-fits", _1B, "gpu"),
        Case("8B-ram-4k", _8B, "ram"),
        Case("8B-ram-16k", _8B, "ram", sequences=4, recomputes=True),
        Case("8B-ram-8x4k", _8B, "ram", micro_batches=8, recomputes=True, most_timed_steps=3),
        Case("3B-disk-1", _3B, "disk", **_SMALL_BUDGETS),
        Case("3B-disk-8", _3B, "disk", micro_batches=8, **_SMALL_BUDGETS),
        Case("8B-lora", _8B, "gpu", lora_rank=16, learning_rate=1e-4),
    )
}


class Run(NamedTuple):
    case: str
    system: str
    seconds: int  # estimated for an H100, 16 cores and a disk of 2 GB/s, with building and exit

    def __str__(self) -> str:
        return f"{self.case}/{self.system}"


# What matters most comes first. A slow disk takes all the time that is left, so the first case on
# disk follows those that cannot be done without, and the peer that checks its losses.
RUNS = (
    Run("1B-fits", "overspill", 18),
    Run("1B-fits", "pytorch", 8),
    Run("8B-ram-4k", "overspill", 50),
    Run("8B-ram-4k", "fsdp2", 80),
    Run("8B-lora", "overspill", 28),
    Run("8B-lora", "pytorch", 12),
    Run("8B-ram-8x4k", "overspill", 60),
    Run("3B-disk-1", "pytorch", 10),
    Run("3B-disk-1", "overspill", 85),
    Run("8B-ram-16k", "overspill", 55),
    Run("8B-ram-16k", "fsdp2", 90),
    Run("3B-disk-8", "overspill", 90),
    Run("8B-ram-8x4k", "fsdp2", 130),
    Run("1B-fits", "fsdp2", 22),
    Run("1B-fits", "deepspeed", 35),
    Run("8B-lora", "fsdp2", 28),
    Run("8B-lora", "deepspeed", 20),
    Run("3B-disk-8", "pytorch", 25),
    Run("3B-disk-1", "fsdp2", 40),
    Run("3B-disk-8", "fsdp2", 50),
    Run("3B-disk-1", "deepspeed", 210),
    Run("3B-disk-8", "deepspeed", 240),
    # These fit only a machine with more RAM, or a larger GPU.
    Run("8B-ram-4k", "deepspeed", 130),
    Run("8B-ram-16k", "deepspeed", 140),
    Run("8B-ram-4k", "pytorch", 15),
    Run("8B-ram-16k", "pytorch", 25),
    Run("8B-ram-8x4k", "deepspeed", 200),
    Run("8B-ram-8x4k", "pytorch", 35),
)


def named(names: list[str]) -> list[Run]:
    """The runs of the named cases, systems and CASE/SYSTEM pairs; with no name, all."""
    for name in names:
        if name not in (*CASES, *SYSTEMS, *map(str, RUNS)):
            raise ValueError(
                f"{name!r} is no case ({', '.join(CASES)}), system ({', '.join(SYSTEMS)}) "
                "or CASE/SYSTEM"
            )
    return [run for run in RUNS if not names or {run.case, run.system, str(run)} & set(names)]
