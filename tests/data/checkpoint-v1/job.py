"""The job behind the checkpoint of format version 1 in this folder.

It was saved in the middle of a batch, so that it has gradients too. `expected.safetensors` is what
`observe` gave for the engine that saved it. Neither may change: every release must open them.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import overspill

CLIENT_STATE = {"epoch": 1, "best": (0.5, None), 2: {"café"}, "data": b"\x00", "big": 2**80}
CLIENT_TENSOR = torch.arange(6).reshape(2, 3)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(11, 5)
        self.frozen = torch.nn.Linear(5, 5, bias=False).requires_grad_(False)
        self.up = torch.nn.Linear(5, 5, bias=False)
        self.head = torch.nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens):
        self.calls += 1
        hidden = torch.nn.functional.dropout(self.up(self.frozen(self.embed(tokens))), 0.1)
        return torch.nn.functional.cross_entropy(self.head(hidden).float(), (tokens + 1) % 11)


def build(storage, seed=0):
    torch.manual_seed(seed)
    config = {
        **storage,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-6 * (1 + seed)}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_num_steps": 8, "warmup_type": "linear"},
        },
    }
    return overspill.initialize(model=Model(), config=config, training_data=torch.arange(11))[0]


def observe(engine):
    """All that was saved, with no arithmetic that could differ between machines."""
    found = dict(engine.module.state_dict())
    found |= {f"{name} grad": p.grad for name, p in engine.named_parameters() if p.requires_grad}
    for index, state in engine.optimizer.state_dict()["state"].items():
        found |= {f"{index} {key}": value for key, value in state.items()}
    group = engine.optimizer.param_groups[0]
    numbers = [group["lr"], group["eps"], engine.lr_scheduler.last_batch_iteration]
    numbers += [engine.training_dataloader.state_dict()["batches"], random.random()]
    found["numbers"] = torch.tensor([*numbers, np.random.rand()], dtype=torch.float64)
    found["random"] = torch.randint(1 << 20, (4,))
    return {name: value.detach().clone() for name, value in found.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        engine = build({"overspill": {"memory": "64MiB", "paths": [scratch]}})
        for _, batch in zip(range(7), engine.training_dataloader, strict=False):
            engine.backward(engine(batch))
            engine.step()
        client_state = {**CLIENT_STATE, "tensor": CLIENT_TENSOR}
        engine.save_checkpoint(folder / "saved", client_state=client_state)
        save_file(observe(engine), folder / "expected.safetensors")
