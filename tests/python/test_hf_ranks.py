"""Hugging Face's trainers and Accelerate's loop on several ranks, against the stock ones on DDP."""

import json
import os
import warnings

import pytest
import ranks_support
import support
import torch
import transformers
from hf_support import (
    assert_close_weights,
    assert_same_log,
    assert_saved_whole,
    checkpoints_in,
    on_disk,
    options,
    our_trainer,
    reset_accelerate,
    rows,
    shared_file,
    stock_trainer,
    tensors_in,
    trained,
    written,
)
from ranks_support import on_ranks
from support import tiny

import overspill
from overspill import hf

SAVING = {"save_strategy": "steps", "save_steps": 2}


def assert_stores_its_part_only(model):
    assert all(p._paged_storage.stored.shard_id is not None for p in model.parameters())


def with_a_running_mean(model):
    """A buffer that the forward pass updates from its own rank's batch, and reads."""

    def centre(module, _, output):
        module.centre.lerp_(output.detach().mean((0, 1)), 0.5)
        return output - module.centre

    model.transformer.ln_f.register_buffer("centre", torch.zeros(model.config.hidden_size))
    model.transformer.ln_f.register_forward_hook(centre)
    return model


def buffers_against_stock(folder):
    changes = {"gradient_accumulation_steps": 2, "max_steps": 3}
    args = transformers.TrainingArguments(**options(folder / "ours", **changes))
    model, plain = (with_a_running_mean(tiny("gpt2")) for _ in range(2))
    log = trained(hf.Trainer(model, args, train_dataset=rows(), overspill=on_disk(folder)))
    assert_same_log(log, trained(stock_trainer(folder, plain, **changes)))


def test_buffers_follow_rank_0_as_under_ddp(tmp_path):
    on_ranks(2, buffers_against_stock, tmp_path)


def trainer_against_stock(folder):
    # Stock arguments, which do not know of the other rank unless they are told to use the CPU.
    args = transformers.TrainingArguments(**options(folder / "ours", **SAVING))
    ours = hf.Trainer(tiny("gpt2"), args, train_dataset=rows(), overspill=on_disk(folder))
    log = trained(ours)
    stock = stock_trainer(folder, tiny("gpt2"))
    assert_same_log(log, trained(stock))
    assert_close_weights(ours.model, stock.model)
    assert isinstance(stock.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert ours.model_wrapped is ours.model
    assert_stores_its_part_only(ours.model)

    resumed = our_trainer(folder, tiny("gpt2", seed=5))
    support.assert_identical(trained(resumed, folder / "ours/checkpoint-4"), log)
    resumed.save_model(folder / "all")
    assert_saved_whole(folder / "all", ours.model)
    if resumed.is_world_process_zero():
        resumed.save_model(folder / "alone")
    resumed.accelerator.wait_for_everyone()
    assert_saved_whole(folder / "alone", ours.model)
    with pytest.raises(overspill.CheckpointError, match="Cannot save in"):
        resumed.save_model(folder / "all/config.json/below")

    stock, ours = (
        make(folder, tiny("lora", modules_to_save=["lm_head"]), max_steps=3)
        for make in (stock_trainer, our_trainer)
    )
    assert_same_log(trained(ours), trained(stock))
    assert_stores_its_part_only(ours.model)
    ours.save_model(folder / "adapter")
    saved = tensors_in(folder / "adapter/adapter_model.safetensors")
    head = ours.model.lm_head.modules_to_save.default.weight
    support.assert_identical(saved["base_model.model.lm_head.weight"], head.detach().clone())

    return trained(
        our_trainer(folder, tiny("llama"), **SAVING, max_steps=4, output_dir=str(folder))
    )


def accelerate_loop(folder):
    reset_accelerate()
    accelerator = hf.Accelerator(gradient_accumulation_steps=2, overspill=on_disk(folder))
    model = support.mlp()
    data = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters()),
        torch.utils.data.DataLoader(data, batch_size=4 // accelerator.num_processes),
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(batch) - batch).pow(2).mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    if accelerator.is_main_process:
        with warnings.catch_warnings(action="ignore"):  # that it saves alone
            accelerator.save_state(folder / "alone state")
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "alone state")
    accelerator.save_state(folder / "state")
    expected = support.weights(model)
    model[0].weight.data.zero_()
    accelerator.load_state(folder / "state")
    support.assert_identical(support.weights(model), expected)
    assert type(model) is torch.nn.Sequential
    return expected


def both_ways_in(folder):
    return trainer_against_stock(folder), accelerate_loop(folder)


def test_two_ranks_match_ddp_and_resume_on_one(tmp_path):
    (log, weights), _ = on_ranks(2, both_ways_in, tmp_path)
    alone = our_trainer(tmp_path, tiny("llama"), per_device_train_batch_size=4, max_steps=4)
    # Two ranks fill an epoch's last batch up, so only the steps of the first epoch are alike.
    assert_same_log(trained(alone, tmp_path / "checkpoint-2")[:3], log[:3])
    (tmp_path / "one").mkdir()
    torch.testing.assert_close(weights, accelerate_loop(tmp_path / "one"))


def load_with_a_stray_alias(folder):
    aliases = []

    def keep_the_first(module, name, parameter):
        if torch.distributed.get_rank() == 0 and not parameter.is_meta and not aliases:
            aliases.append(parameter.detach())

    with torch.nn.modules.module.register_module_parameter_registration_hook(keep_the_first):
        return support.weights(overspill.from_pretrained(folder / "base", on_disk(folder)))


def test_an_alias_on_one_rank_does_not_upset_the_loading(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path / "base")
    for weights in on_ranks(2, load_with_a_stray_alias, tmp_path):
        support.assert_identical(weights, support.weights(model))


def trl_against_stock(folder):
    import trl_support

    trl_support.check_against_stock(folder, "SFT", lora=True)
    trl_support.check_against_stock(folder, "DPO", lora=False)


def test_sft_and_dpo_on_two_ranks(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    on_ranks(2, trl_against_stock, tmp_path)


def summarise(folder, config):
    os.chdir(folder / "runs/led")  # the config's `nvme_path` is relative

    def trainer(output, seed=0, **changes):
        scores = iter([3, 2, 1] if seed == 0 else [0] * 3)

        def metrics(result):
            assert (len(result.predictions), result.predictions.dtype.kind) == (8, "i")
            snapshots.append(support.weights(model))
            return {"score": next(scores)}

        args = hf.Seq2SeqTrainingArguments(
            **options(folder / output, deepspeed=config, bf16=True, max_steps=3, **changes)
            | {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"},
            predict_with_generate=True,
            generation_max_length=6,
            per_device_eval_batch_size=2,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            save_total_limit=3,
        )
        model = tiny("led", seed=seed)
        data = {"train_dataset": rows(48), "eval_dataset": rows(8, seed=1)}
        memory = {"overspill": {"memory": f"{8 * ranks_support.size()}MiB"}}
        return hf.Seq2SeqTrainer(model, args, **data, compute_metrics=metrics, overspill=memory)

    snapshots = []
    first = trainer("out")
    log = trained(first)
    assert overspill.stats(first.model)["drives"][0]["path"].endswith("workspace")
    assert checkpoints_in(folder / "out") == [f"checkpoint-{step}" for step in (1, 2, 3)]
    support.assert_identical(support.weights(first.model), snapshots[0])
    first.save_model(folder / "best")
    assert_saved_whole(folder / "best", first.model)
    assert first.model.dtype is torch.bfloat16

    support.assert_identical(trained(trainer("again", seed=5), folder / "out/checkpoint-2"), log)
    support.assert_identical(snapshots[3], snapshots[2])

    if ranks_support.rank() == 0:
        (folder / "out/checkpoint-2/global_step2").rename(folder / "moved")
    first.accelerator.wait_for_everyone()
    with warnings.catch_warnings(record=True, action="always") as caught:
        afresh = trained(trainer("afresh", seed=5), folder / "out/checkpoint-2")
    assert any("weights only" in str(each.message) for each in caught)
    support.assert_identical(afresh[:, :2], log[:, :2])


def own_config_for_case_c():
    offload = {"device": "nvme", "nvme_path": "../../workspace"}
    warmup = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {**warmup, "warmup_min_lr": 1e-3}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": offload,
            "offload_param": {**offload, "max_in_cpu": 99_999_999},
        },
        "train_batch_size": "auto",
    }


@pytest.mark.slow
@pytest.mark.parametrize("source", ["own", "posted"])
def test_case_c_summarises_on_four_ranks(tmp_path, source):
    config = own_config_for_case_c()
    if source == "posted":
        config = json.loads(shared_file("cases/c.json").read_text())
    (tmp_path / "runs/led").mkdir(parents=True)
    on_ranks(4, summarise, tmp_path, written(tmp_path / "c.json", config), seconds=240)


class InThisRanksOrder(set):
    """Each process has a hash seed of its own, except when they are forked."""

    def __sub__(self, other):
        return sorted(set(self) - set(other), reverse=ranks_support.rank() == 1)


def load_with_new_weights(folder):
    stock = transformers.PreTrainedModel._move_missing_keys_from_meta_to_device
    transformers.PreTrainedModel._move_missing_keys_from_meta_to_device = (
        lambda model, keys, *rest: stock(model, InThisRanksOrder(keys), *rest)
    )
    loaded = []
    announced = hf.HfDeepSpeedConfig(on_disk(folder))
    for library in (hf, transformers):
        torch.manual_seed(0)
        loaded.append(
            library.AutoModelForCausalLM.from_pretrained(
                folder / "base", num_hidden_layers=6, vocab_size=99, ignore_mismatched_sizes=True
            )
        )
    assert_stores_its_part_only(loaded[0])
    support.assert_identical(*map(support.weights, loaded))

    announced = hf.HfDeepSpeedConfig({"zero_optimization": {"stage": 2}})  # noqa: F841
    if ranks_support.rank() == 0:
        alone = hf.AutoModelForCausalLM.from_pretrained(folder / "base")
        support.assert_identical(support.weights(alone), support.weights(tiny("llama")))


def test_ranks_load_a_model_whose_files_lack_weights(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    on_ranks(2, load_with_new_weights, tmp_path)
