"""PyTorch's own loop:  python examples/pytorch_loop.py [MODEL]"""

import sys

import torch
from reports import reports
from transformers import AutoTokenizer

import overspill

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = overspill.from_pretrained(name, config={"overspill": {"memory": "512MiB"}})
optimizer = overspill.AdamW(model.parameters(), lr=3e-4)

for row in reports()[:8]:
    tokens = tokenizer(row["report"], return_tensors="pt").input_ids.to(model.device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")

model.save_pretrained("tuned")
