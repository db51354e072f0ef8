"""Teaches t5-small to write headlines, from disk:  python examples/summarise.py [MODEL]"""

import sys
from pathlib import Path

from reports import reports
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, EvalPrediction

import overspill
from overspill.hf import AutoModelForSeq2SeqLM, Seq2SeqTrainer, Seq2SeqTrainingArguments

name = sys.argv[1] if len(sys.argv) > 1 else "google-t5/t5-small"
args = Seq2SeqTrainingArguments(
    output_dir="tuned",
    deepspeed=Path(__file__).with_name("zero3.json"),
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    max_steps=12,
    logging_steps=4,
    save_strategy="no",
    predict_with_generate=True,
    generation_max_length=12,
)
model = AutoModelForSeq2SeqLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
rows = [tokenizer("summarize: " + row["report"], text_target=row["headline"]) for row in reports()]


def exact_matches(result: EvalPrediction) -> dict[str, float]:
    written, wanted = (
        tokenizer.batch_decode(tokens.clip(min=0), skip_special_tokens=True)
        for tokens in (result.predictions, result.label_ids)
    )
    return {"exact": sum(a == b for a, b in zip(written, wanted, strict=True)) / len(wanted)}


trainer = Seq2SeqTrainer(
    model=model,
    args=args,
    train_dataset=rows[8:],
    eval_dataset=rows[:8],
    data_collator=DataCollatorForSeq2Seq(tokenizer, model),
    compute_metrics=exact_matches,
)
before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()
trainer.save_model()
print(f"Exact headlines: {before['eval_exact']:.0%} before, and {after['eval_exact']:.0%} after.")
print(f"{overspill.stats(model)['bytes_written'] / 1e9:.1f} GB were written to the scratch files.")
