"""Plain PyTorch, DeepSpeed and Overspill, each set up to train the same model in the same way."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.initialization import no_init_weights
from workloads import ADAMW, CLIP_NORM, Workload

MIB = 1 << 20


@dataclass
class System:
    parameters: int
    forward: Callable[..., Any]
    backward: Callable[[torch.Tensor], Any]
    step: Callable[[], None]  # after each micro-batch
    stats: Callable[[], dict[str, Any]] = field(default=dict)
    optimizer: Any = None
    set_micro_steps: Callable[[int], None] = lambda _: None
    accumulate: Callable[..., list[torch.Tensor]] | None = None  # in place of the loop
    reference: Any = None  # a frozen copy, for DPO


def import_for(system: str) -> None:
    """Done before memory is measured."""
    if system.startswith("deepspeed"):
        import deepspeed.ops.adam  # noqa: F401
    elif system == "overspill":
        from overspill import initialize  # noqa: F401  # the bare package imports next to nothing


def _llama(workload: Workload) -> torch.nn.Module:
    with no_init_weights():
        model = LlamaForCausalLM(LlamaConfig(**workload.sizes, use_cache=False))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.fill_(1)
            else:
                parameter.uniform_(-0.03, 0.03, generator=generator)
    if workload.checkpointing:
        model.gradient_checkpointing_enable()
    return model.train()


def _count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _common_config(workload: Workload) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": workload.micro_steps,
        "gradient_clipping": CLIP_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "bf16": {"enabled": workload.dtype == "bfloat16"},
    }


def _join(workload: Workload) -> None:
    rendezvous, rank = f"file://{workload.folder}/rendezvous", int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=workload.ranks)


def _pytorch(workload: Workload) -> System:
    assert workload.dtype == "float32"
    model = _llama(workload)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()

    def accumulate(loss_of: Callable[..., Any], batches: torch.Tensor) -> list[torch.Tensor]:
        for batch in batches:
            loss = loss_of(batch)
            (loss / len(batches)).backward()
        step()
        return [loss]

    backward = torch.Tensor.backward
    return System(_count(model), model, backward, step, optimizer=optimizer, accumulate=accumulate)


def _overspill(workload: Workload) -> System:
    import overspill

    section = {
        "memory": workload.memory,
        "paths": [workload.folder],
        "activations": workload.activations,
        **(workload.tuning or {}),
    }
    if workload.ranks > 1:
        _join(workload)
    config = {**_common_config(workload), "overspill": section}
    if workload.optimizer != "AdamW":
        config["optimizer"] = {"type": workload.optimizer, "params": {"lr": ADAMW["lr"]}}
    if workload.saved:
        model = overspill.from_pretrained(workload.saved, config=config).train()
        if workload.checkpointing:
            model.gradient_checkpointing_enable()
    else:
        with overspill.zero.Init(config_dict_or_path=config):
            model = _llama(workload)
    if workload.lora:
        from overspill.finetune.model.lora import add_adapters

        model = add_adapters(model, workload.lora)
    engine, *_ = overspill.initialize(model=model, config=config)
    for group in engine.optimizer.param_groups:
        group.update(workload.group_settings or {})
    system = _of_engine(engine, _count(model), workload)
    system.stats, system.accumulate = lambda: overspill.stats(model), engine.accumulate
    if workload.dpo:
        with overspill.zero.Init(config_dict_or_path=config):
            system.reference = _llama(workload).requires_grad_(False)
    return system


def _of_engine(engine: Any, parameters: int, workload: Workload) -> System:
    def set_micro_steps(count: int) -> None:
        if count != engine.gradient_accumulation_steps():
            engine.set_train_batch_size(count * workload.ranks)
            engine.micro_steps = 0

    return System(parameters, engine, engine.backward, engine.step, set_micro_steps=set_micro_steps)


def _zero_config(workload: Workload, fastest: bool) -> dict[str, Any]:
    """The best settings found for the 0.2B model, with sizes that follow the largest tensor."""
    unit = workload.largest_tensor
    nvme = {"device": "nvme", "nvme_path": workload.folder}
    return {
        "zero_optimization": {
            "stage": 3,
            "offload_param": {
                **nvme,
                "max_in_cpu": 0,
                "buffer_size": unit + MIB // 4,
                "buffer_count": 12 if fastest else 10,
            },
            "offload_optimizer": {
                **nvme,
                "pipeline_read": fastest,
                "pipeline_write": fastest,
                "buffer_count": 16 if fastest else 4,
            },
            "sub_group_size": int(2e7) if fastest else int(8e6),
            "reduce_bucket_size": unit + MIB // 4,
            "stage3_prefetch_bucket_size": unit if fastest else unit // 2,
            "stage3_max_live_parameters": unit * 5 // 2 if fastest else unit * 5 // 4,
            "stage3_max_reuse_distance": 0,
        },
        "aio": {"block_size": MIB, "queue_depth": 64 if fastest else 32, "intra_op_parallelism": 1},
    }


def _deepspeed(workload: Workload) -> System:
    import deepspeed

    _join(workload)
    deepspeed.init_distributed("gloo")
    fastest = workload.system == "deepspeed-fastest"
    config = {**_common_config(workload), **_zero_config(workload, fastest)}
    model = _llama(workload)
    count = _count(model)
    deepspeed.zero.Init(module=model, config_dict_or_path=config)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    return _of_engine(engine, count, workload)


BUILDERS: dict[str, Callable[[Workload], System]] = {
    "pytorch": _pytorch,
    "overspill": _overspill,
    "deepspeed-fastest": _deepspeed,
    "deepspeed-leanest": _deepspeed,
}
