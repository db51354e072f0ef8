"""The Trainer with a DeepSpeed config:  python examples/trainer.py [MODEL]"""

import sys
from pathlib import Path

from reports import reports
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from overspill.hf import AutoModelForCausalLM, Trainer, TrainingArguments

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
# As with DeepSpeed, the arguments come first, so that the model loads straight into the store.
args = TrainingArguments(
    output_dir="tuned",
    deepspeed=Path(__file__).with_name("zero3.json"),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=3e-4,
    max_steps=6,
    logging_steps=1,
    save_steps=3,
    save_total_limit=1,
)
model = AutoModelForCausalLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token

trainer = Trainer(
    model=model,
    args=args,
    train_dataset=[tokenizer(row["report"]) for row in reports()],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()
trainer.save_model()
