"""Writes checkpoint-3 and log.json here, with transformers' Trainer on real DeepSpeed.

DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 1 make.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

CONFIG = {
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    )


def trainer(library, folder):
    model = new_model()
    args = library.TrainingArguments(
        folder,
        deepspeed=CONFIG,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        weight_decay=0.5,
        warmup_steps=2,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        disable_tqdm=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (24, 8))]
    return library.Trainer(model, args, train_dataset=data)


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        made = trainer(transformers, scratch)
        made.train()
        unwanted = shutil.ignore_patterns("*.py", "training_args.bin")
        shutil.copytree(Path(scratch, "checkpoint-3"), here / "checkpoint-3", ignore=unwanted)
    steps = [entry for entry in made.state.log_history if "loss" in entry]
    (here / "log.json").write_text(json.dumps(steps, indent=1) + "\n")
