"""Data and arguments for Hugging Face's trainers, and the stock ones to compare with."""

import json
from pathlib import Path

import pytest
import ranks_support
import safetensors.torch
import support
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from packaging.version import Version

import overspill.hf

SHARED = Path(__file__).parents[3] / "shared"
LOGGED = ("loss", "grad_norm", "learning_rate")


counts_shifted_labels = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.17"),
    reason="the expected losses are of a Trainer that leaves a row's first label out of its count",
)


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip("other people's config files are kept outside the repository")
    return SHARED / name


def reset_accelerate():
    """It keeps its settings in singletons."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def rows(count=20, seed=0):
    """With unequal numbers of labels, which accumulation must weigh."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, support.VOCABULARY, (count, 16), generator=generator)
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.3, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def options(folder, **changes):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 6,
        "learning_rate": 3e-3,
        "weight_decay": 0.5,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **changes,
    }


def on_disk(folder):
    """So little memory that the training state of a tiny model stays on disk."""
    return ranks_support.config(folder)


def stock_trainer(folder, model, keywords=None, **changes):
    changes = {"use_cpu": True, **changes}
    args = transformers.TrainingArguments(**options(folder / "stock", **changes))
    args._n_gpu = min(args.n_gpu, 1)  # or it would use DataParallel
    return transformers.Trainer(model, args, **{"train_dataset": rows(), **(keywords or {})})


def our_trainer(folder, model, config=None, keywords=None, **changes):
    config = {**on_disk(folder), **(config or {})}
    args = overspill.hf.TrainingArguments(**options(folder / "ours", deepspeed=config, **changes))
    return overspill.hf.Trainer(model, args, **{"train_dataset": rows(), **(keywords or {})})


def trained(trainer, *resume, keys=LOGGED):
    """A row for each logged step."""
    trainer.train(*resume)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return torch.tensor([[entry[key] for key in keys] for entry in steps], dtype=torch.float64)


def assert_same_log(actual, expected, rtol=2e-5):
    assert len(expected) > 1
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-9)


def assert_close_weights(model, reference):
    # Adam magnifies the rounding of a gradient that is near zero.
    support.assert_same_weights(model, reference, rtol=0, atol=2e-4)


def assert_saved_whole(folder, model):
    """Stock transformers loads it, with every weight as it is in the model."""
    loaded, report = type(model).from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    # Loading gives a buffer the weights' type, and Overspill leaves buffers alone.
    torch.testing.assert_close(
        support.weights(loaded), support.weights(model), rtol=0, atol=0, check_dtype=False
    )
    assert loaded.dtype is model.dtype


def tensors_in(file):
    return safetensors.torch.load_file(file)


def checkpoints_in(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def written(file, config):
    file.write_text(json.dumps(config, indent=2))
    return str(file)


def tokenizer(words=tuple(f"w{number}" for number in range(3, support.VOCABULARY))):
    """One token for each word."""
    words = ["<pad>", "<unk>", "</s>", *words]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    )
