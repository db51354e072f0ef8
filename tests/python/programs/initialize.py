"""A script for DeepSpeed's own API. It goes on from its last checkpoint, for two steps."""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
arguments = parser.parse_args()
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))
optimizer = DeepSpeedCPUAdam(model.parameters(), lr=1e-3, weight_decay=0)
engine, *_ = deepspeed.initialize(args=arguments, model=model, optimizer=optimizer)
if Path("saved").exists():
    engine.load_checkpoint("saved")
for _ in range(2):
    engine.backward(loss := engine(torch.ones(1, 256)).square().mean())
    engine.step()
    if deepspeed.comm.get_rank() == 0:
        print(json.dumps({"loss": loss.item(), **deepspeed.stats(model)}))
engine.save_checkpoint("saved")
