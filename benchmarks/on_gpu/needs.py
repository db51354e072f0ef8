"""The memory and disk that a system needs for a case, on paper. What cannot fit is not started."""

from dataclasses import dataclass, field

from measure import GIB, MIB

from on_gpu.cases import Case

_MARGIN = 0.05  # for the libraries' own memory, and the allocators' gaps

Parts = dict[str, int]  # bytes, by what they hold


@dataclass(frozen=True)
class Room:
    gpu_bytes: int
    ram_bytes: int
    disk_bytes: int
    has_libaio: bool


@dataclass(frozen=True)
class Setup:
    """One way for a system to train a case."""

    home: str  # of the optimizer's state
    label: str
    gpu: Parts
    ram: Parts = field(default_factory=dict)
    disk: Parts = field(default_factory=dict)
    needs_libaio: bool = False

    def obstacle(self, room: Room) -> str | None:
        if self.needs_libaio and not room.has_libaio:
            return "libaio is not installed"
        for what, parts, free_bytes in (
            ("GPU memory", self.gpu, room.gpu_bytes),
            ("RAM", self.ram, room.ram_bytes),
            ("disk", self.disk, room.disk_bytes),
        ):
            if (needed_bytes := sum(parts.values()) * (1 + _MARGIN)) > free_bytes:
                terms = " + ".join(f"{size / GIB:.1f} {name}" for name, size in parts.items())
                return (
                    f"it needs {needed_bytes / GIB:.1f} GiB of {what} ({terms} + {_MARGIN:.0%}), "
                    f"and {free_bytes / GIB:.1f} are free"
                )
        return None


def activation_bytes(case: Case) -> int:
    """What transformers' Llama holds at the start of the backward pass."""
    llama = case.llama
    block = 22 * llama.width + 4 * llama.key_value_width + 8 * llama.mlp_width
    blocks = block + 2 * llama.width * llama.layers if case.recomputes else block * llama.layers
    loss = 12 * llama.vocabulary  # three arrays in fp32
    return (blocks + loss) * case.length * case.sequences


def _overspill_state_bytes(case: Case) -> int:
    return 14 * case.trained + 2 * case.frozen


def overspill_memory_bytes(case: Case) -> int:
    """Unless the case sets it, `memory` holds all of the state beside the engine's buffers."""
    buffer_bytes = 6 * 2 * case.llama.largest_tensor + 256 * MIB
    return case.memory_bytes or _overspill_state_bytes(case) + buffer_bytes


def _pinned_bytes(counts: list[int], item_bytes: int) -> int:
    """PyTorch rounds each pinned block up to a power of two."""
    return sum(1 << (count * item_bytes - 1).bit_length() for count in counts)


def _size(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.0f} GiB" if size_bytes > 4 * GIB else f"{size_bytes / MIB:.0f} MiB"


def _overspill(case: Case) -> list[Setup]:
    gpu = {"activations": activation_bytes(case)}
    ram = {"`memory`": overspill_memory_bytes(case)}
    label = f"`memory` of {_size(overspill_memory_bytes(case))}"
    if case.device_memory_bytes is None:
        return [Setup("ram", f"{label}, the default `device_memory`", gpu, ram)]
    gpu["`device_memory`"] = case.device_memory_bytes
    label += f", `device_memory` of {_size(case.device_memory_bytes)}"
    return [Setup("disk", label, gpu, ram, {"state": _overspill_state_bytes(case)})]


def _all_on_gpu(case: Case) -> Parts:
    return {"state": 16 * case.trained + 2 * case.frozen, "activations": activation_bytes(case)}


def _pytorch(case: Case) -> list[Setup]:
    return [Setup("gpu", "all state on the GPU", _all_on_gpu(case))]


def fsdp2_offloads_outer_tensors(case: Case) -> bool:
    """With them the 8B model needs 126 GiB of RAM, which a machine of 128 GiB cannot give."""
    return case.home != "ram"


def _fsdp2(case: Case) -> list[Setup]:
    gpu = {"weights": 2 * case.llama.parameters, "activations": activation_bytes(case)}
    if case.micro_batches > 1:
        gpu["gradients"] = 2 * case.trained
    label, offloaded = "all state in RAM", case.llama.block_tensors
    if fsdp2_offloads_outer_tensors(case):
        offloaded += case.llama.outer_tensors
    else:
        label = "the blocks' state in RAM, the embedding's and the head's on the GPU"
        gpu["state"] = 16 * sum(case.llama.outer_tensors)
    if case.frozen:
        ram = {"pinned weights": _pinned_bytes(offloaded, 2), "state": 24 * case.trained}
    else:
        pinned_bytes = 2 * _pinned_bytes(offloaded, 4)
        ram = {"pinned masters and gradients": pinned_bytes, "moments": 8 * sum(offloaded)}
    return [Setup("ram", label, gpu, ram)]


def _deepspeed(case: Case) -> list[Setup]:
    if case.frozen:
        return [Setup("gpu", "ZeRO-2, all state on the GPU", _all_on_gpu(case))]
    # Stage 3 gathers a second copy of the weights, even on one rank.
    gpu = {"weights": 4 * case.trained, "activations": activation_bytes(case)}
    gradients = {"pinned bf16 gradients": _pinned_bytes([case.trained], 2)}
    ram = {"state": 16 * case.trained, "staging and rounding": 4 * case.trained, **gradients}
    in_ram = Setup("ram", "ZeRO-3, the optimizer's state in RAM", gpu, ram)
    if case.home != "disk":
        return [in_ram]
    ram = {"buffers": 16 * _pinned_bytes([case.llama.largest_tensor], 4), **gradients}
    disk = {"state": 16 * case.trained}
    return [Setup("disk", "ZeRO-3, the optimizer's state on disk", gpu, ram, disk, True), in_ram]


def setups(case: Case, system: str) -> list[Setup]:
    """The first that fits is run."""
    ways = {"overspill": _overspill, "pytorch": _pytorch, "fsdp2": _fsdp2, "deepspeed": _deepspeed}
    return ways[system](case)
