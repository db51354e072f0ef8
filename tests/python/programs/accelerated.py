"""A stock Accelerate loop. Takes a model's folder."""

import json
import sys

import torch
from accelerate import Accelerator, PartialState
from transformers import T5ForConditionalGeneration

PartialState().wait_for_everyone()
accelerator = Accelerator()
model = T5ForConditionalGeneration.from_pretrained(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)
model, optimizer = accelerator.prepare(model, optimizer)
tokens, losses = torch.arange(1, 9)[None], []
for _ in range(3):
    accelerator.backward(loss := model(input_ids=tokens, labels=tokens).loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
accelerator.print(json.dumps(losses))
