"""TRL's SFT with LoRA, merged at the end:  python examples/sft_lora.py [MODEL]"""

import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from reports import reports

from overspill.hf import SFTConfig, SFTTrainer

rows = [{"prompt": row["report"], "completion": " " + row["headline"]} for row in reports()]
trainer = SFTTrainer(
    model=sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2",
    args=SFTConfig(
        output_dir="adapter",
        deepspeed=Path(__file__).with_name("zero3.json"),
        bf16=False,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        max_steps=6,
        logging_steps=1,
    ),
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    trainer.model.merge_and_unload().save_pretrained("tuned")
