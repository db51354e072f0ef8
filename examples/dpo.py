"""TRL's DPO, whose reference model shares the budget:  python examples/dpo.py [MODEL]"""

import sys
from pathlib import Path

from datasets import Dataset
from reports import reports

from overspill.hf import DPOConfig, DPOTrainer

rows = [
    {"prompt": row["report"], "chosen": " " + row["headline"], "rejected": " Council meets"}
    for row in reports()
]
trainer = DPOTrainer(
    model=sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2",
    args=DPOConfig(
        output_dir="tuned",
        deepspeed=Path(__file__).with_name("zero3.json"),
        bf16=False,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        max_steps=4,
        logging_steps=1,
        save_strategy="no",
    ),
    train_dataset=Dataset.from_list(rows),
)
trainer.train()
trainer.save_model()
