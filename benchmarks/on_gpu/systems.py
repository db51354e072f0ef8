"""Each system, set up to train a case in bf16 with fp32 masters, AdamW and clipping."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from measure import MIB
from torch.distributed import fsdp
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from workloads import CLIP_NORM

from on_gpu import model as models
from on_gpu import needs
from on_gpu.cases import Case

_BUCKETS = 4


@dataclass
class System:
    forward: Callable[..., Any]
    backward: Callable[[torch.Tensor, bool], Any]  # takes the loss, and whether it is the last
    update: Callable[[], None]  # after the last micro-batch: clips, steps and clears
    stats: Callable[[], dict[str, Any]] = dict
    accumulate: Callable[..., list[torch.Tensor]] | None = None  # a whole step of several batches


def _engine_config(case: Case) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": case.sequences,
        "gradient_accumulation_steps": case.micro_batches,
        "gradient_clipping": CLIP_NORM,
        "optimizer": {"type": "AdamW", "params": case.adamw},
        "bf16": {"enabled": True},
    }


def _of_engine(engine: Any, stats: Callable[[], dict[str, Any]] = dict) -> System:
    def backward(loss: torch.Tensor, is_last: bool) -> None:
        engine.backward(loss)
        if not is_last:
            engine.step()  # which only counts

    return System(engine, backward, engine.step, stats)


def _overspill(case: Case, home: str, folder: str) -> System:
    import overspill  # Only here, so that a peer's process does not load it.

    section = {
        "memory": needs.overspill_memory_bytes(case),
        "paths": [folder],
        "device": "cuda",
        "device_memory": case.device_memory_bytes,
    }
    config = {**_engine_config(case), "overspill": section}
    model = models.build(case, overspill.zero.Init(config_dict_or_path=config))
    engine, *_ = overspill.initialize(
        model=model, model_parameters=models.trained_parameters(model), config=config
    )
    system = _of_engine(engine, lambda: overspill.stats(model))
    system.accumulate = engine.accumulate
    return system


def _clip_within_step(optimizer: Any, norms: list[torch.Tensor]) -> None:
    """A fused optimizer divides the gradients by `grad_scale`, which saves a pass over them."""
    norm = torch.linalg.vector_norm(torch.stack(norms))
    optimizer.grad_scale = ((norm + 1e-6) / CLIP_NORM).clamp(min=1)


def _pytorch(case: Case, home: str, folder: str) -> System:
    """A bf16 model beside its masters. Autocast would cast every weight in each micro-batch."""
    model = models.build(case)
    weights = models.trained_parameters(model)
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, **case.adamw, fused=True)

    @torch.no_grad()
    def update() -> None:
        gradients = [weight.grad for weight in weights]
        _clip_within_step(optimizer, torch._foreach_norm(gradients, 2, dtype=torch.float32))
        # All gradients in fp32 at once would not fit beside the 3B model.
        for bucket in (slice(first, None, _BUCKETS) for first in range(_BUCKETS)):
            for master in masters[bucket]:
                master.grad = torch.empty_like(master)
            torch._foreach_copy_([master.grad for master in masters[bucket]], gradients[bucket])
            optimizer.step()
            optimizer.zero_grad()
        torch._foreach_copy_(weights, masters)
        for weight in weights:
            weight.grad = None

    return System(model, lambda loss, _: (loss / case.micro_batches).backward(), update)


def _join_as_only_rank(folder: str) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("nccl", f"file://{folder}/ranks", rank=0, world_size=1)


def _fsdp2(case: Case, home: str, folder: str) -> System:
    """The bf16 weights stay on the GPU through a step, and the gradients leave it once."""
    _join_as_only_rank(folder)
    mesh = torch.distributed.init_device_mesh("cuda", (1,))
    model: Any = models.build(case)

    def shard(module: torch.nn.Module, offloads: bool) -> None:
        for parameter in models.trained_parameters(module):
            if parameter.dtype != torch.float32:
                parameter.data = parameter.data.float()
        fsdp.fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=False,
            mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            offload_policy=fsdp.CPUOffloadPolicy() if offloads else fsdp.OffloadPolicy(),
        )

    for block in [module for module in model.modules() if isinstance(module, LlamaDecoderLayer)]:
        shard(block, offloads=True)
    shard(model, needs.fsdp2_offloads_outer_tensors(case))
    shards = models.trained_parameters(model)
    # One rank's shard is the whole tensor, so the update can do without DTensor's dispatch.
    with torch.no_grad():
        masters = [each.to_local().detach() for each in shards]
    optimizer = torch.optim.AdamW(masters, **case.adamw, fused=True)

    def backward(loss: torch.Tensor, is_last: bool) -> None:
        if case.micro_batches > 1:
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        (loss / case.micro_batches).backward()

    @torch.no_grad()
    def update() -> None:
        for master, each in zip(masters, shards, strict=True):
            master.grad, each.grad = each.grad.to_local(), None
        # On the CPU, only a norm by rows uses all the cores.
        rows = [torch.linalg.vector_norm(master.grad, dim=-1) for master in masters]
        _clip_within_step(optimizer, [torch.linalg.vector_norm(each).cpu() for each in rows])
        optimizer.step()
        optimizer.zero_grad()

    return System(model, backward, update)


def _zero_3(case: Case, home: str, folder: str) -> dict[str, Any]:
    """The weights stay whole on the GPU. Only this stage has CPU Adam clip and round as it goes."""
    offload: dict[str, Any] = {"device": "cpu", "pin_memory": True}
    if home == "disk":
        offload |= {"device": "nvme", "nvme_path": folder, "buffer_count": 16}
        offload |= {"pipeline_read": True, "pipeline_write": True}
    return {
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": offload,
            "overlap_comm": True,
            "sub_group_size": case.llama.largest_tensor // 2,
            "reduce_bucket_size": case.llama.largest_tensor,
            "stage3_param_persistence_threshold": case.llama.largest_tensor,
            "stage3_max_live_parameters": case.llama.parameters,
        },
        "aio": {"block_size": MIB, "queue_depth": 32, "intra_op_parallelism": 4},
    }


def _deepspeed(case: Case, home: str, folder: str) -> System:
    import deepspeed  # Only here: importing it starts CUDA.

    _join_as_only_rank(folder)
    model = models.build(case)
    trained, config = models.trained_parameters(model), _engine_config(case)
    if home == "gpu":
        del config["optimizer"]  # its own fused Adam would take a minute to compile
        config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": case.trained}
        given = {"optimizer": torch.optim.AdamW(trained, **case.adamw, fused=True)}
    else:
        config |= _zero_3(case, home, folder)
        given = {"model_parameters": trained}
    engine, *_ = deepspeed.initialize(model=model, config=config, **given)
    return _of_engine(engine)


BUILDERS: dict[str, Callable[[Case, str, str], System]] = {
    "overspill": _overspill,
    "pytorch": _pytorch,
    "fsdp2": _fsdp2,
    "deepspeed": _deepspeed,
}
