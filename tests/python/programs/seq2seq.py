"""A stock Trainer script. Takes a model's folder and the Trainer's flags."""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers import HfArgumentParser, Seq2SeqTrainer, Seq2SeqTrainingArguments

(arguments,) = HfArgumentParser(Seq2SeqTrainingArguments).parse_args_into_dataclasses(sys.argv[2:])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
kind_at_load = type(model.shared.weight).__name__
rows = torch.randint(1, 64, (32, 8), generator=torch.Generator().manual_seed(0))
trainer = Seq2SeqTrainer(
    model=model, args=arguments, train_dataset=[{"input_ids": x, "labels": x} for x in rows]
)
trainer.train(arguments.resume_from_checkpoint)
trainer.save_model()
if trainer.is_world_process_zero():
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    report = {"losses": losses, "kind_at_load": kind_at_load}
    Path(arguments.output_dir, "report.json").write_text(json.dumps(report))
