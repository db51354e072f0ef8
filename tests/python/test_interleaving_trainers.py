"""The Trainer and TRL's trainers interleave with no change to the script, and log what they did."""

import hf_support
import peft
import pytest
import support
import transformers
import trl
import trl_support
from hf_support import assert_close_weights, assert_same_log, our_trainer, stock_trainer, trained
from interleaving_support import llama

import overspill
from overspill import hf

SMALL_BATCHES = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 4}


def order_of(trainer):
    stats = overspill.stats(trainer.model)
    return stats["accumulation_reason"] or stats["accumulation"]


def check_against_stock(
    folder, make_model=llama, make_keywords=dict, change=lambda each: each, **more
):
    stock = change(stock_trainer(folder, make_model(), make_keywords(), **SMALL_BATCHES, **more))
    expected = trained(stock)
    hf_support.reset_accelerate()
    ours = change(our_trainer(folder, make_model(), None, make_keywords(), **SMALL_BATCHES, **more))
    assert_same_log(trained(ours), expected)
    assert_close_weights(ours.model, stock.model)
    return order_of(ours)


@pytest.mark.parametrize(
    "make_model", [llama, lambda: support.tiny("gpt2")], ids=["llama", "dropout"]
)
def test_the_trainer_interleaves(make_model, tmp_path):
    assert check_against_stock(tmp_path, make_model, gradient_checkpointing=True) == "interleaved"


def test_fp16_gradients_keep_their_scale_until_the_last_pass_has_ended(tmp_path):
    def log(order):
        config = hf_support.on_disk(tmp_path)
        config["overspill"]["accumulation"] = order
        config["fp16"] = {"enabled": True, "initial_scale_power": 10}
        hf_support.reset_accelerate()
        return trained(our_trainer(tmp_path, llama(), config, fp16=True, **SMALL_BATCHES))

    assert_same_log(log("interleaved"), log("sequential"), rtol=5e-3)


def test_a_callback_between_micro_batches_sees_only_the_gradients_so_far(tmp_path):
    seen = []

    class Looks(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            seen.append(model.lm_head.weight.grad.norm().item())

    order = check_against_stock(tmp_path, make_keywords=lambda: {"callbacks": [Looks()]})
    assert "Looks handles on_substep_end" in order
    assert seen[12:] == pytest.approx(seen[:12], rel=1e-3)


class CountsSteps:
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.model.lm_head.weight.grad.mul_(0.5)
        return loss


class CountsLosses:
    calls = 0

    def compute_loss(self, *args, **kwargs):
        weight = 1 + self.calls
        loss = super().compute_loss(*args, **kwargs) * weight
        self.calls += 1
        return loss


@pytest.mark.parametrize(
    ("mixin", "reason"), [(CountsSteps, "overrides training_step"), (CountsLosses, "trainer.calls")]
)
def test_a_subclass_that_depends_on_the_order_keeps_it(mixin, reason, tmp_path):
    def mix_in(trainer):
        trainer.__class__ = type("Own", (mixin, type(trainer)), {})
        return trainer

    assert reason in check_against_stock(tmp_path, change=mix_in)


@pytest.mark.parametrize(("kind", "lora"), [("SFT", False), ("DPO", False), ("DPO", True)])
def test_trls_trainers_interleave(kind, lora, tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def run(library, **own):
        keywords = {"peft_config": peft.LoraConfig(target_modules="all-linear")} if lora else {}
        hf_support.reset_accelerate()
        transformers.set_seed(0)
        base = str(tmp_path / "base")
        made = trl_support.trainer(library, kind, tmp_path, base, keywords, **SMALL_BATCHES, **own)
        return made, trained(
            made, keys=(*hf_support.LOGGED, trl_support.METRICS[kind], "num_tokens")
        )

    (_, expected), (ours, log) = run(trl), run(hf, deepspeed=hf_support.on_disk(tmp_path))
    assert_same_log(log, expected, rtol=1e-4)
    assert order_of(ours) == "interleaved"


def reward(completions, **_):
    return [float(sum(map(ord, each)) % 7) for each in completions]


@pytest.mark.parametrize(
    ("kind", "options", "order"),
    [
        ("GRPO", {"beta": 0.1}, "interleaved"),
        ("GRPO", {"num_iterations": 2}, "interleaved"),
        ("GRPO", {"steps_per_generation": 2}, "generates between"),
        pytest.param("RLOO", {}, "interleaved", marks=pytest.mark.slow),
    ],
)
def test_trainers_that_generate_interleave(kind, options, order, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    prompts = trl_support.inputs("DPO")["train_dataset"].select_columns("prompt")
    config, trainer = getattr(trl, f"{kind}Config"), getattr(trl, f"{kind}Trainer")

    def run(config, trainer, **own):
        hf_support.reset_accelerate()
        own |= {"num_generations": 2, "max_completion_length": 4, "bf16": False, **options}
        args = config(**hf_support.options(tmp_path / config.__module__, **SMALL_BATCHES, **own))
        made = trainer(
            str(tmp_path / "base"),
            reward_funcs=reward,
            args=args,
            train_dataset=prompts,
            processing_class=hf_support.tokenizer(),
        )
        return made, trained(made, keys=(*hf_support.LOGGED, "entropy"))

    stock, expected = run(config, trainer, use_cpu=True)
    ours, log = run(
        getattr(hf, config.__name__),
        getattr(hf, trainer.__name__),
        deepspeed=hf_support.on_disk(tmp_path),
    )
    assert_same_log(log, expected, rtol=1e-3)
    assert_close_weights(ours.model, stock.model)
    assert [set(each) for each in ours.state.log_history] == [
        set(each) for each in stock.state.log_history
    ]
    assert order in order_of(ours)
