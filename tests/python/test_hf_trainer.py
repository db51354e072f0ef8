"""overspill.hf.Trainer against the stock one, on one rank."""

import copy
import dataclasses
import inspect
import json
import pickle
import sys
import warnings

import accelerate
import hf_support
import pytest
import support
import torch
import transformers
from hf_support import (
    assert_close_weights,
    assert_same_log,
    assert_saved_whole,
    on_disk,
    options,
    our_trainer,
    rows,
    shared_file,
    stock_trainer,
    trained,
    written,
)
from support import tiny

import overspill
from overspill import hf
from overspill.core.paging import PagedTensor

AUTO = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
SCHEDULE = {
    "type": "WarmupDecayLR",
    "params": {
        "warmup_type": "linear",
        **dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
}


@pytest.mark.parametrize(
    ("name", "config", "changes"),
    [
        ("llama", None, {}),
        ("gpt2", AUTO, {"adam_beta2": 0.9, "adam_epsilon": 1e-6, "max_grad_norm": 0.3}),
        ("t5", {"optimizer": {"type": "Adam"}}, {"max_grad_norm": 0, "adam_beta1": 0.8}),
        ("mixtral", None, {"gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine"}),
        ("lora", AUTO, {"gradient_checkpointing": True, "neftune_noise_alpha": 5}),
        ("llama", None, {"optim": "sgd"}),
        ("llama", None, {"optim": "adafactor"}),
    ],
)
def test_logs_what_the_stock_trainer_logs(tmp_path, name, config, changes):
    stock = stock_trainer(tmp_path, tiny(name), **changes)
    expected = trained(stock)
    ours = our_trainer(tmp_path, tiny(name), config, **changes)
    assert_same_log(trained(ours), expected)
    assert_close_weights(ours.model, stock.model)
    assert all(isinstance(parameter, PagedTensor) for parameter in ours.model.parameters())
    assert overspill.stats(ours.model)["bytes_written"] > 0
    assert ours.model_wrapped is ours.model


def test_takes_stock_arguments_and_a_file(tmp_path):
    expected = trained(stock_trainer(tmp_path, tiny("llama")))
    file = written(tmp_path / "ds.json", {**AUTO, **on_disk(tmp_path)})
    args = transformers.TrainingArguments(**options(tmp_path))
    trainer = hf.Trainer(model=tiny("llama"), args=args, train_dataset=rows(), overspill=file)
    assert_same_log(trained(trainer), expected)
    assert isinstance(trainer.optimizer.optimizer, overspill.AdamW)


def test_the_constructor_shows_the_stock_keywords():
    stock = inspect.signature(transformers.Trainer.__init__).parameters
    assert list(inspect.signature(hf.Trainer.__init__).parameters) == [*stock, "overspill"]


def test_a_step_moves_no_more_bytes_than_in_pytorchs_loop(tmp_path):
    model = overspill.spill(tiny("llama"), on_disk(tmp_path))
    support.train(model, overspill.AdamW(model.parameters()), steps=6, micro_steps=2)
    expected = support.settled_stats(model)
    del model
    trainer = our_trainer(tmp_path, tiny("llama"), keywords={"train_dataset": rows(24)})
    trainer.train()
    stats = support.settled_stats(trainer.model)
    for name in ("bytes_read", "bytes_written"):
        assert 0 < stats[name] <= 1.1 * expected[name]


def test_the_keyword_is_laid_over_the_arguments_config(tmp_path):
    keywords = {"overspill": {"overspill": {"memory": "32MiB"}}}
    trainer = our_trainer(tmp_path, tiny("llama"), {"optimizer": {"type": "SGD"}}, keywords)
    assert isinstance(trainer.create_optimizer(), overspill.SGD)
    assert overspill.stats(trainer.model)["memory_budget_bytes"] == 32 << 20
    assert overspill.stats(trainer.model)["drives"][0]["path"] == str(tmp_path)


def test_a_paged_model_keeps_its_settings_without_a_config(tmp_path):
    model = overspill.spill(tiny("llama"), on_disk(tmp_path))
    engine = next(model.parameters())._paged_storage.runtime.engine
    hf.Trainer(model, hf.TrainingArguments(**options(tmp_path)), train_dataset=rows()).train()
    assert all(p._paged_storage.runtime.engine is engine for p in model.parameters())


@pytest.mark.parametrize("params", [SCHEDULE["params"], {"warmup_type": "linear"}])
def test_the_schedule_block_is_filled(tmp_path, params):
    config = {"scheduler": {**SCHEDULE, "params": params}}
    trainer = our_trainer(tmp_path, tiny("llama"), config, warmup_steps=0.3)
    rates = trained(trainer)[:, 2] / 3e-3
    assert rates.tolist() == pytest.approx([0, 0, 0.5, 1, 0.75, 0.5])


def test_every_mismatch_is_named_before_the_model_is_touched(tmp_path):
    config = copy.deepcopy(AUTO) | {"train_batch_size": 64, "gradient_clipping": 0.5}
    config["optimizer"]["params"]["lr"] = 0.1
    config["bf16"]["enabled"] = True
    args = hf.TrainingArguments(**options(tmp_path, deepspeed=written(tmp_path / "c.json", config)))
    model = tiny("llama")
    with pytest.raises(overspill.ConfigError) as error:
        hf.Trainer(model, args, train_dataset=rows())
    assert isinstance(error.value, ValueError)
    for word in ("c.json, line 3", "bf16.enabled", "optimizer.params.lr", "learning_rate", "0.003"):
        assert word in str(error.value)
    for word in ("gradient_clipping", "max_grad_norm", "train_batch_size", "64"):
        assert word in str(error.value)
    assert {(type(p), p.dtype) for p in model.parameters()} == {(torch.nn.Parameter, torch.float32)}


def test_a_wrong_number_of_steps_is_named(tmp_path):
    schedule = {**SCHEDULE, "params": {**SCHEDULE["params"], "total_num_steps": 1000}}
    with pytest.raises(overspill.ConfigError, match="total_num_steps is 1000.* 6"):
        our_trainer(tmp_path, tiny("llama"), {"scheduler": schedule}).train()


def masters_reference(dtype, loss_scale=1):
    """Four steps of plain PyTorch on one batch, with explicit fp32 masters."""
    model = tiny("llama").train()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    optimizer = support.Masters(model, torch.optim.AdamW, loss_scale, lr=3e-3, weight_decay=0)
    batch = torch.utils.data.default_collate(rows(1) * 2)
    history = support.train(model, optimizer, lambda m, _: m(**batch).loss * loss_scale, steps=4)
    return history / torch.tensor([loss_scale, 1])


CONSTANT = {
    "max_steps": 4,
    "gradient_accumulation_steps": 1,
    "weight_decay": 0,
    "lr_scheduler_type": "constant",
}


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@hf_support.counts_shifted_labels
def test_16_bits_mean_weights_over_masters(tmp_path, name, dtype):
    config = {"fp16": {"enabled": "auto", "initial_scale_power": 8}}
    keywords = {"train_dataset": rows(1) * 8}
    trainer = our_trainer(tmp_path, tiny("llama"), config, keywords, **CONSTANT, **{name: True})
    log = trained(trainer, keys=("loss", "grad_norm"))
    assert_same_log(log, masters_reference(dtype, 256 if name == "fp16" else 1), rtol=2e-3)
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {dtype}


def test_an_overflow_skips_the_update_and_the_schedule(tmp_path):
    config = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}}
    trainer = our_trainer(tmp_path, tiny("llama"), config, fp16=True, max_steps=10)
    with pytest.warns(RuntimeWarning, match="skipped.*loss scale"):
        log = trained(trainer)
    skipped = int((~log[:, 1].isfinite()).sum())
    assert 0 < skipped < 8
    assert trainer.accelerator.scaler.get_scale() == 2 ** (22 - skipped)
    assert (
        trainer.lr_scheduler.last_epoch == trainer.optimizer.optimizer.steps_taken == 10 - skipped
    )
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


@pytest.mark.filterwarnings("ignore:A gradient is not finite")
def test_an_optimizer_from_an_earlier_trainer_takes_the_new_loss_scale(tmp_path):
    config = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}
    first = our_trainer(tmp_path, tiny("llama"), config, fp16=True, max_steps=1)
    first.train()
    keywords = {"optimizers": (first.optimizer, None)}
    second = our_trainer(tmp_path, first.model, config, keywords, fp16=True)
    norms = trained(second)[:, 1]
    assert not norms[0].isfinite() and norms[-1].isfinite()


def test_fp32_adapters_on_a_bf16_base_match_the_stock_autocast(tmp_path):
    def model():
        return support.with_lora(tiny("llama").to(torch.bfloat16))

    expected = trained(stock_trainer(tmp_path, model(), bf16=True))
    ours = our_trainer(tmp_path, model(), AUTO, bf16=True)
    assert_same_log(trained(ours), expected, rtol=2e-3)
    assert {p.dtype for p in ours.model.parameters() if p.requires_grad} == {torch.float32}


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = support.mlp(8, 2)

    def forward(self, x, labels, num_items_in_batch=None, **_):
        self.count = num_items_in_batch
        return {"loss": (self.layers(x) - labels).float().pow(2).sum() / num_items_in_batch}


def test_float_inputs_take_the_weights_type_and_counts_stay_exact(tmp_path):
    data = [{"x": x, "labels": x.sin()} for x in torch.randn(257, 8)]
    changes = {"per_device_train_batch_size": 257, "gradient_accumulation_steps": 1, "bf16": True}
    trainer = our_trainer(tmp_path, Regressor(), None, {"train_dataset": data}, **changes)
    losses = trained(trainer)[:, 0]
    assert losses[-1] < losses[0]
    assert trainer.model.count.item() == 257 * 8  # bf16 has no such number


def test_callbacks_evaluation_and_prediction(tmp_path):
    class Recorder(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            self.seen.append(model.lm_head.weight.grad.norm().item())

        def on_evaluate(self, args, state, control, metrics, **_):
            self.seen.append(metrics["eval_loss"])

    results = []
    for make in (stock_trainer, our_trainer):
        recorder = Recorder()
        keywords = {"eval_dataset": rows(5, seed=1), "callbacks": [recorder]}
        changes = {"eval_strategy": "steps", "eval_steps": 2}
        trainer = make(tmp_path, tiny("llama"), keywords=keywords, **changes)
        trainer.evaluate()
        trainer.train()
        results.append((recorder.seen, torch.tensor(trainer.predict(rows(3)).predictions)))
    assert len(results[0][0]) == 10
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def test_the_users_own_optimizer_and_scheduler_go_on(tmp_path):
    def keywords(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=0.1)
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))}

    first, second = tiny("llama"), tiny("llama")
    expected = trained(stock_trainer(tmp_path, first, keywords(first)))
    ours = our_trainer(tmp_path, second, None, keywords(second))
    assert_same_log(trained(ours), expected)
    assert isinstance(ours.optimizer.optimizer, overspill.Adam)


def test_model_init_and_a_second_run(tmp_path):
    keywords = {"model_init": lambda: tiny("llama")}
    expected = trained(stock_trainer(tmp_path, None, keywords))
    ours = our_trainer(tmp_path, None, AUTO, keywords)
    assert_same_log(trained(ours), expected)
    ours.args.learning_rate = 1e-3
    assert trained(ours)[:, 2].max() == 1e-3


def test_an_optimizer_without_masters_is_refused_for_16_bits(tmp_path):
    with pytest.raises(overspill.ConfigError, match="RMSprop"):
        our_trainer(tmp_path, tiny("llama"), bf16=True, optim="rmsprop").train()


def test_arguments_need_no_deepspeed_and_stay_plain_data(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    file = tmp_path / "ds.json"
    file.write_text('{\n// no trailing comma is needed\n"bf16": {"enabled": "auto"},\n}')
    parser = transformers.HfArgumentParser(hf.Seq2SeqTrainingArguments)
    flags = ["--output_dir", str(tmp_path), "--deepspeed", str(file), "--bf16", "--local_rank", "0"]
    (args,) = parser.parse_args_into_dataclasses(flags)
    assert json.loads(args.to_json_string())["deepspeed"] == args.deepspeed == str(file)
    for twin in (dataclasses.replace(args), copy.deepcopy(args), pickle.loads(pickle.dumps(args))):
        model = hf.Seq2SeqTrainer(tiny("t5"), twin, overspill=on_disk(tmp_path)).model
        assert twin.overspill_config.written("bf16.enabled") == '"auto"'
        assert model.dtype is torch.bfloat16


def test_the_stock_trainer_warns_that_it_ignores_the_config(tmp_path):
    args = hf.TrainingArguments(**options(tmp_path, deepspeed=AUTO))
    with pytest.warns(UserWarning, match="Import the trainer from overspill.hf"):
        transformers.Trainer(tiny("llama"), args)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        hf.Trainer(tiny("llama"), args, overspill=on_disk(tmp_path))


def test_a_loader_refuses_to_run_under_deepspeed(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.is_deepspeed_zero3_enabled", lambda: True)
    with pytest.raises(overspill.ConfigError, match="Import TrainingArguments"):
        overspill.from_pretrained(tmp_path, on_disk(tmp_path))


def test_a_script_may_claim_that_deepspeed_is_on(tmp_path):
    args = hf.TrainingArguments(**options(tmp_path, deepspeed=on_disk(tmp_path), max_steps=2))
    args.distributed_state.distributed_type = accelerate.DistributedType.DEEPSPEED
    assert len(trained(hf.Trainer(tiny("llama"), args, train_dataset=rows()))) == 2


def test_the_config_of_accelerate_launch_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr("overspill.core.ranks.job._job.launchers_plugin", None)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "nvme")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH", str(tmp_path))
    trainer = hf.Trainer(tiny("llama"), hf.TrainingArguments(**options(tmp_path / "out")))
    assert overspill.stats(trainer.model)["drives"][0]["path"] == str(tmp_path)


def test_auto_classes_load_with_the_arguments_config(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    args = hf.TrainingArguments(**options(tmp_path, deepspeed=on_disk(tmp_path), bf16=True))
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    built = hf.AutoModelForCausalLM.from_config(loaded.config)
    for model in (loaded, built):
        assert type(model) is transformers.LlamaForCausalLM
        assert {(type(p), p.dtype) for p in model.parameters()} == {(PagedTensor, torch.bfloat16)}
        assert overspill.stats(model)["memory_budget_bytes"] == 8 << 20
    storage = loaded.lm_head.weight._paged_storage
    hf.Trainer(loaded, args)
    assert loaded.lm_head.weight._paged_storage is storage


@pytest.mark.parametrize("gathers", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_save_model_writes_every_weight(tmp_path, name, gathers):
    config = {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": gathers}}
    trainer = our_trainer(tmp_path, tiny(name), config, bf16=True, max_steps=3)
    trainer.train()
    trainer.save_model()
    assert_saved_whole(tmp_path / "ours", trainer.model)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("transformers_ds_config_zero3.json", {}),
        ("flan-t5_ds_flan_t5_z3_offload_bf16.json", {"bf16": True}),
        ("stanford_alpaca_default_offload_opt_param.json", {"bf16": True}),
        ("trl_accelerate_deepspeed_zero3.yaml", {"gradient_accumulation_steps": 1}),
    ],
)
def test_published_configs_for_the_trainer(tmp_path, name, changes):
    file = shared_file(f"configs/{name}")
    args = hf.TrainingArguments(**options(tmp_path, deepspeed=file, **changes))
    trainer = hf.Trainer(tiny("llama"), args, train_dataset=rows(4), overspill=on_disk(tmp_path))
    losses = trained(trainer)[:, 0]
    assert losses[-1] < losses[0] - 0.2
