"""TRL's trainers on made-up text, with Overspill and without."""

import random
import shutil

import datasets
import hf_support
import peft
import pytest
import support
import transformers
import trl

from overspill import hf
from overspill.core.paging import PagedTensor, storage_of

METRICS = {"SFT": "mean_token_accuracy", "DPO": "logps/chosen"}


def inputs(kind, count=12):
    dice = random.Random(0)

    def text():
        return "".join(
            f" w{dice.randrange(3, support.VOCABULARY)}" for _ in range(dice.randint(3, 9))
        )

    columns = ("text",) if kind == "SFT" else ("prompt", "chosen", "rejected")
    data = datasets.Dataset.from_dict({name: [text() for _ in range(count)] for name in columns})
    return {"train_dataset": data, "processing_class": hf_support.tokenizer()}


def trainer(library, kind, folder, model, keywords=None, **changes):
    changes = {"use_cpu": library is trl, "bf16": False, "max_steps": 4, **changes}
    args = getattr(library, f"{kind}Config")(
        **hf_support.options(folder / library.__name__, **changes)
    )
    transformers.set_seed(0)  # older releases make the adapters before they seed
    make = getattr(library, f"{kind}Trainer")
    return make(model, args=args, **{**inputs(kind), **(keywords or {})})


def check_against_stock(folder, kind, lora, **changes):
    """The model in `folder/base` is given by name. The run is also resumed half way."""

    def run(library, *resume, **own):
        keywords = {"peft_config": peft.LoraConfig(target_modules="all-linear")} if lora else {}
        made = trainer(library, kind, folder, str(folder / "base"), keywords, **changes, **own)
        return made, hf_support.trained(made, *resume, keys=(*hf_support.LOGGED, METRICS[kind]))

    stock, expected = run(trl)
    config = hf_support.on_disk(folder)
    ours, log = run(hf, deepspeed=config, save_strategy="steps", save_steps=2)
    hf_support.assert_same_log(log, expected, rtol=1e-4)
    hf_support.assert_close_weights(ours.model, stock.model)
    models = filter(None, (ours.model, getattr(ours, "ref_model", None)))
    parameters = [parameter for model in models for parameter in model.parameters()]
    assert {type(parameter) for parameter in parameters} == {PagedTensor}
    assert len({storage_of(parameter).runtime.engine for parameter in parameters}) == 1
    checkpoint = folder / "overspill.hf/checkpoint-2"
    again, resumed = run(hf, checkpoint, deepspeed=config)
    support.assert_identical(resumed, log)
    assert (checkpoint / "ref_model").exists() == bool(changes.get("sync_ref_model"))
    if changes.get("sync_ref_model"):
        support.assert_identical(support.weights(again.ref_model), support.weights(ours.ref_model))
        shutil.rmtree(checkpoint / "ref_model")
        with pytest.warns(UserWarning, match="lacks the reference model"):
            _, resumed = run(hf, checkpoint, deepspeed=config)
        assert resumed.shape == log.shape and not resumed.equal(log)
