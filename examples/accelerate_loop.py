"""A hand-written Accelerate loop:  python examples/accelerate_loop.py [MODEL]"""

import sys

import torch
from reports import reports
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from overspill.hf import Accelerator, AutoModelForCausalLM

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
accelerator = Accelerator(
    gradient_accumulation_steps=2, overspill={"overspill": {"memory": "1GiB"}}
)
model = AutoModelForCausalLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
loader = torch.utils.data.DataLoader(
    [tokenizer(row["report"]) for row in reports()[:48]],
    batch_size=4,
    collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}")

if accelerator.is_main_process:
    model.save_pretrained("tuned")
