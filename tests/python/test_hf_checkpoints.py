"""The Trainer's saves and resumes, on one rank."""

import json
import os
import runpy
import shutil
from pathlib import Path

import hf_support
import peft
import pytest
import support
import torch
import transformers
from hf_support import (
    assert_close_weights,
    assert_same_log,
    assert_saved_whole,
    checkpoints_in,
    our_trainer,
    rows,
    stock_trainer,
    tensors_in,
    trained,
)
from support import tiny

import overspill
from overspill.core.checkpoint import model_state

SAVING = {"save_strategy": "steps", "save_steps": 2}
SCHEDULE = {"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": "auto"}}}
OVERFLOWING = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
@pytest.mark.parametrize(
    ("name", "config", "changes"),
    [
        ("gpt2", SCHEDULE, {"bf16": True}),
        ("llama", OVERFLOWING, {"fp16": True}),
        ("lora", None, {"bf16": True}),
        ("llama", None, {"optim": "adafactor"}),
    ],
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(tmp_path, name, config, changes):
    whole = our_trainer(tmp_path, tiny(name), config, **SAVING, **changes)
    expected = trained(whole)
    resumed = our_trainer(tmp_path, tiny(name), config, **SAVING, **changes)
    log = trained(resumed, tmp_path / "ours/checkpoint-2")
    torch.testing.assert_close(log, expected, rtol=0, atol=0, equal_nan=True)
    support.assert_identical(support.weights(resumed.model), support.weights(whole.model))


def test_it_resumes_from_the_stock_trainers_checkpoint(tmp_path):
    stock = stock_trainer(tmp_path, tiny("gpt2"), **SAVING)
    expected = trained(stock)
    ours = our_trainer(tmp_path, tiny("gpt2", seed=5))
    assert_same_log(trained(ours, str(tmp_path / "stock/checkpoint-4")), expected)
    assert_close_weights(ours.model, stock.model)


@hf_support.counts_shifted_labels
def test_it_resumes_from_a_checkpoint_of_the_trainer_on_deepspeed(tmp_path, monkeypatch):
    recorded = Path(__file__).parents[1] / "data/deepspeed-trainer"
    make = runpy.run_path(str(recorded / "make.py"))["trainer"]
    log = json.loads((recorded / "log.json").read_text())
    keys = ("loss", "grad_norm")
    expected = torch.tensor([[entry[key] for key in keys] for entry in log], dtype=torch.float64)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shutil.copytree(recorded / "checkpoint-3", tmp_path / "out/checkpoint-3")

    class StopAfterOneStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = True

    first = make(overspill.hf, str(tmp_path / "out"))
    first.add_callback(StopAfterOneStep)
    assert_same_log(trained(first, True, keys=keys), expected[:4])
    second = make(overspill.hf, str(tmp_path / "out"))
    assert_same_log(trained(second, True, keys=keys), expected)
    assert sorted(os.listdir(tmp_path / "out/checkpoint-3")) == sorted(
        os.listdir(recorded / "checkpoint-3")
    )


@pytest.mark.parametrize("name", ["t5", "mixtral"])
def test_a_checkpoint_of_weights_only_resumes_and_says_so(tmp_path, name):
    first = our_trainer(tmp_path, tiny(name), save_only_model=True, **SAVING, max_steps=2)
    first.train()
    second = our_trainer(tmp_path, tiny(name, seed=5), learning_rate=0, max_steps=3)
    with pytest.warns(UserWarning, match="weights only"):
        second.train(True)
    support.assert_identical(support.weights(second.model), support.weights(first.model))
    assert second.state.global_step == 3


def test_weights_of_another_model_are_refused(tmp_path):
    our_trainer(tmp_path, tiny("llama"), save_only_model=True, **SAVING, max_steps=2).train()
    deeper = our_trainer(tmp_path, tiny("llama", num_hidden_layers=3))
    before = support.weights(deeper.model)
    with pytest.raises(overspill.CheckpointError, match="lacks model.layers.2"):
        deeper.train(True)
    support.assert_identical(support.weights(deeper.model), before)


@pytest.mark.parametrize("save_only_model", [False, True])
@pytest.mark.parametrize("name", ["llama", "lora"])
def test_the_best_model_is_kept_and_restored(tmp_path, name, save_only_model):
    scores, snapshots = iter([2, 1, 3, 4]), []
    model = tiny(name)

    def metrics(_):
        snapshots.append(support.weights(model))
        return {"score": next(scores)}

    trainer = our_trainer(
        tmp_path,
        model,
        keywords={"eval_dataset": rows(2), "compute_metrics": metrics},
        **{**SAVING, "save_steps": 1, "max_steps": 4, "eval_strategy": "steps"},
        metric_for_best_model="score",
        greater_is_better=False,
        bf16=True,
        load_best_model_at_end=True,
        save_total_limit=2,
        save_only_model=save_only_model,
    )
    trainer.train()
    assert checkpoints_in(tmp_path / "ours") == ["checkpoint-2", "checkpoint-4"]
    support.assert_identical(support.weights(model), snapshots[1])
    assert any(not torch.equal(snapshots[3][key], snapshots[1][key]) for key in snapshots[1])


def test_each_checkpoint_loads_in_stock_transformers(tmp_path):
    trainer = our_trainer(tmp_path, tiny("t5"), **SAVING, max_steps=2)
    trainer.train()
    assert_saved_whole(tmp_path / "ours/checkpoint-2", trainer.model)


def test_a_plain_module_is_saved_whole(tmp_path):
    model = support.mlp()
    expected = support.weights(model)
    our_trainer(tmp_path, model).save_model()
    support.assert_identical(tensors_in(tmp_path / "ours/model.safetensors"), expected)


def test_resume_passes_over_what_is_unfinished_or_damaged(tmp_path):
    expected = trained(our_trainer(tmp_path, tiny("llama"), **SAVING))
    (tmp_path / "ours/checkpoint-6/trainer_state.json").unlink()
    damaged = max((tmp_path / "ours/checkpoint-4/global_step4").iterdir(), key=os.path.getsize)
    os.truncate(damaged, damaged.stat().st_size - 8)
    resumed = our_trainer(tmp_path, tiny("llama", seed=5), **SAVING)
    with pytest.raises(overspill.CheckpointError, match=damaged.name):
        resumed.train(tmp_path / "ours/checkpoint-4")
    with pytest.warns(UserWarning, match="Resuming from .*checkpoint-2") as caught:
        support.assert_identical(trained(resumed, True), expected)
    notes = " ".join(str(each.message) for each in caught)
    assert "checkpoint-6 is not a finished" in notes and damaged.name in notes


def test_the_unfinished_folder_that_get_last_checkpoint_picks_is_passed_over(tmp_path):
    expected = trained(our_trainer(tmp_path, tiny("llama"), **SAVING, max_steps=4))
    (tmp_path / "ours/checkpoint-4/trainer_state.json").unlink()
    last = transformers.trainer_utils.get_last_checkpoint(tmp_path / "ours")
    with pytest.warns(UserWarning, match="Resuming from .*checkpoint-2"):
        log = trained(our_trainer(tmp_path, tiny("llama"), max_steps=4), last)
    support.assert_identical(log, expected)
    with pytest.raises(
        overspill.CheckpointError, match=r"checkpoint-2 does not fit.* as before\.$"
    ):
        our_trainer(tmp_path, tiny("llama", num_hidden_layers=3)).train(
            tmp_path / "ours/checkpoint-2"
        )


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ["prefix", "grown embedding", "frozen weights unlisted"])
def test_other_adapters_resume(tmp_path, monkeypatch, kind):
    tiny("llama").save_pretrained(tmp_path / "base")

    def model(seed):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        if kind == "prefix":
            options = {"num_virtual_tokens": 4, "prefix_projection": True, "task_type": "CAUSAL_LM"}
            return peft.get_peft_model(base, peft.PrefixTuningConfig(**options))
        if kind == "grown embedding":
            base.resize_token_embeddings(support.VOCABULARY + 64, mean_resizing=False)
        return support.with_lora(base)

    if kind == "frozen weights unlisted":  # as in what DeepSpeed saves
        collect = model_state.collect
        monkeypatch.setattr(
            model_state, "collect", lambda *a, **k: {**collect(*a, **k), "excluded": []}
        )
    expected = trained(our_trainer(tmp_path, model(0), **SAVING, max_steps=3))
    resumed = our_trainer(tmp_path, model(1), max_steps=3)
    support.assert_identical(trained(resumed, tmp_path / "ours/checkpoint-2"), expected)


def test_no_checkpoint_is_an_error_that_scripts_catch(tmp_path):
    for source in (True, str(tmp_path / "missing")):
        with pytest.raises(overspill.CheckpointError) as error:
            our_trainer(tmp_path, tiny("llama")).train(source)
        assert isinstance(error.value, ValueError)


def test_a_checkpoint_is_durable_before_an_older_one_goes(tmp_path, monkeypatch):
    synced, fsync, rmtree, checked = set(), os.fsync, shutil.rmtree, []

    def record(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def check(path, **options):
        if Path(path).name.startswith("checkpoint-"):  # and not the trial before the first step
            newest = tmp_path / "ours/checkpoint-4"
            files = [newest, *(each for each in newest.iterdir() if each.is_file())]
            assert [file.name for file in files if file.stat().st_ino not in synced] == []
            checked.append(Path(path).name)
        rmtree(path, **options)

    monkeypatch.setattr(os, "fsync", record)
    monkeypatch.setattr(shutil, "rmtree", check)
    our_trainer(tmp_path, tiny("llama"), **SAVING, max_steps=4, save_total_limit=1).train()
    assert checked == ["checkpoint-2"]


def test_a_failed_save_is_named_and_costs_no_checkpoint(tmp_path):
    class Obstruct(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            (tmp_path / "ours/checkpoint-4/generation_config.json").mkdir(parents=True)

    keywords = {"callbacks": [Obstruct]}
    trainer = our_trainer(tmp_path, tiny("llama"), None, keywords, **SAVING, save_total_limit=1)
    with pytest.raises(overspill.CheckpointError, match="Cannot save in .*checkpoint-4"):
        trainer.train()
    with pytest.warns(UserWarning, match="Resuming from .*checkpoint-2"):
        assert len(trained(our_trainer(tmp_path, tiny("llama")), True)) == 6


def test_an_earlier_run_in_the_same_folder_leaves_no_state_behind(tmp_path):
    our_trainer(tmp_path, tiny("llama"), **SAVING, max_steps=2).train()
    second = our_trainer(tmp_path, tiny("llama", 5), **SAVING, max_steps=2, save_only_model=True)
    second.train()
    third = our_trainer(tmp_path, tiny("llama", 6), max_steps=2)
    with pytest.warns(UserWarning, match="weights only"):
        third.train(True)
    support.assert_identical(support.weights(third.model), support.weights(second.model))


def test_a_trainer_that_has_run_resumes_at_the_schedules_rates(tmp_path):
    trainer = our_trainer(tmp_path, tiny("llama"), SCHEDULE, **SAVING)
    expected = trained(trainer)
    support.assert_identical(trained(trainer, tmp_path / "ours/checkpoint-2"), expected)
    support.assert_identical(trained(trainer)[:, 2], expected[:, 2])


def test_an_inactive_adapter_is_resumed_too(tmp_path):
    def trainer(seed):
        model = tiny("lora")
        torch.manual_seed(seed)
        model.add_adapter("other", model.peft_config["default"])
        return our_trainer(tmp_path, model, **SAVING, max_steps=3)

    first, second = trainer(0), trainer(1)
    first.train()
    second.train(tmp_path / "ours/checkpoint-2")
    support.assert_identical(support.weights(second.model), support.weights(first.model))
