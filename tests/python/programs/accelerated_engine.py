"""An Accelerate loop that takes its model for DeepSpeed's engine. Takes a model's folder, and
"steps" if it calls the optimizer."""

import copy
import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import T5ForConditionalGeneration

plugin = DeepSpeedPlugin(zero_stage=3, gradient_accumulation_steps=1)
accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision="fp16")
model = T5ForConditionalGeneration.from_pretrained(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
loader = torch.utils.data.DataLoader(torch.arange(1, 49).view(6, 8), batch_size=2)
model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
assert plugin.deepspeed_config["train_batch_size"] == 2
assert plugin.deepspeed_config["train_micro_batch_size_per_gpu"] == 2


def epoch():
    losses = []
    for tokens in loader:
        accelerator.backward(loss := model(input_ids=tokens, labels=tokens).loss)
        if "steps" in sys.argv:
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


first = epoch()
model.save_checkpoint("run", "one", {"epoch": 1})
expected = epoch() + epoch()
_, client_state = model.load_checkpoint("run", tag="one", load_optimizer_states=True)
assert client_state["epoch"] == 1
assert epoch() + epoch() == expected
assert expected[-1] < first[-1]
model.save_16bit_model("export")
assert torch.load("export/pytorch_model.bin")["shared.weight"].equal(model.shared.weight)
assert copy.deepcopy(model).save_checkpoint is None
