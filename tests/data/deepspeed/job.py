"""The training jobs behind the checkpoints in this folder. It imports without DeepSpeed.

A job trains on batches 0 to SAVED_AT - 1, saves, and trains on FURTHER_STEPS more. Beside each
checkpoint's `latest` is `expected.safetensors`, taken from the running DeepSpeed engine:

    weights/NAME, exp_avg/NAME, exp_avg_sq/NAME   trainable tensors at the save, in fp32
    frozen/NAME, buffers/NAME                     the others at the save, in the model's dtype
    losses                                        each further step's mean over the global batch
    lrs                                           [further step, group]: the rates that it used
    final/NAME                                    the masters after the further steps
"""

import argparse
from dataclasses import dataclass, field

import torch

SAVED_AT = 4
FURTHER_STEPS = 3
GLOBAL_BATCH = 12
ACCUMULATION = 2
WIDTH = 7  # odd sizes leave padding in the last rank's shards


@dataclass(frozen=True)
class Job:
    ranks: int
    dtype: torch.dtype = torch.float32
    zero: dict = field(default_factory=dict)  # added to zero_optimization
    vocabulary: int = 23
    hidden: int = 13
    saved_at: int = SAVED_AT
    exclude_frozen: bool = False


_CPU_ADAM = {"offload_optimizer": {"device": "cpu"}}
_NVME = {"device": "nvme", "nvme_path": "swap"}
_PIPELINED = {**_NVME, "pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
_SWAPPED_WEIGHTS = {**_NVME, "max_in_cpu": 0, "buffer_size": 1 << 22, "buffer_count": 8}

COMMITTED = {
    "fp32_two_ranks": Job(2),
    "bf16_three_ranks": Job(3, torch.bfloat16, _CPU_ADAM),
}
# DeepSpeed swaps only shards of 1 MiB or more, which are too large to commit.
ON_DEMAND = {
    "nvme_three_ranks": Job(3, zero={"offload_optimizer": _NVME}, vocabulary=120_001),
    "nvme_pipelined": Job(
        1,
        torch.bfloat16,
        {"offload_optimizer": _PIPELINED, "offload_param": _SWAPPED_WEIGHTS},
        vocabulary=80_001,
        hidden=270_001,  # several swapped sub-groups, which take turns in the buffers
    ),
    "nvme_untrained": Job(1, zero={"offload_optimizer": _NVME}, vocabulary=40_001, saved_at=0),
    "frozen_excluded": Job(1, exclude_frozen=True),
    "stage_two": Job(1, zero={"stage": 2}),
}
JOBS = COMMITTED | ON_DEMAND


class Model(torch.nn.Module):
    """Maps rows of tokens to the loss of predicting each next token."""

    def __init__(self, vocabulary=23, hidden=13):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))  # fewer elements than ranks
        self.register_buffer("shift", torch.linspace(-0.5, 0.5, WIDTH))
        self.embed = torch.nn.Embedding(vocabulary, WIDTH)
        self.frozen = torch.nn.Embedding(vocabulary, WIDTH).requires_grad_(False)
        self.up = torch.nn.Linear(WIDTH, hidden)
        self.down = torch.nn.Linear(hidden, WIDTH)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.head = torch.nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.uniform_(-0.8, 0.8, generator=generator)

    def forward(self, tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        hidden = self.embed(inputs) + self.frozen(inputs) + self.shift
        hidden = hidden + self.gain * self.down(torch.tanh(self.up(hidden)))
        logits = self.head(self.norm(hidden)).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def parameter_groups(model):
    """Matrices decay and vectors do not."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if p.dim() > 1]},
        {"params": [p for p in trainable if p.dim() == 1], "weight_decay": 0.0},
    ]


def batch(step):
    """The global batch of the update `step`, counted from 0."""
    rows = torch.arange(GLOBAL_BATCH)[:, None] + step * GLOBAL_BATCH
    return (rows * 5 + torch.arange(6) * (rows % 3 + 1)) % 23


def client_state():
    return {
        "epoch": 1,
        "history": {"losses": [2.5, 2.25], "best": (3, None)},
        "args": argparse.Namespace(name="café", seed=7),
        "order": torch.arange(6).reshape(2, 3),
    }


def config(name):
    """It leaves the micro-batch size out, so that it suits any number of ranks."""
    job = JOBS[name]
    adam = {"lr": 0.02, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}
    if "offload_optimizer" not in job.zero:
        adam["torch_adam"] = True
    warmup = {"warmup_min_lr": 0.002, "warmup_max_lr": 0.02, "warmup_num_steps": 10}
    settings = {
        "train_batch_size": GLOBAL_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": "WarmupLR", "params": warmup},
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 50,
            "reduce_bucket_size": 1 << 20,
            **job.zero,
        },
    }
    if job.dtype == torch.bfloat16:
        settings["bf16"] = {"enabled": True}
    return settings
