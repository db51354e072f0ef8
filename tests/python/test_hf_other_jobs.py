"""Trainers and models other than those of causal language modelling, against stock."""

import hf_support
import pytest
import torch
import transformers
import trl
import trl_support
from hf_support import assert_close_weights, assert_same_log, our_trainer, stock_trainer, trained
from interleaving_support import llama

import overspill
from overspill import hf


@pytest.mark.parametrize("kind", ["KTO", "Reward"])
def test_trls_other_trainers(kind, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    pairs = trl_support.inputs("DPO")["train_dataset"]
    if kind == "KTO":
        unpaired = pairs.rename_column("chosen", "completion").remove_columns("rejected")
        pairs = unpaired.add_column("label", [n % 3 > 0 for n in range(len(pairs))])

    def run(library, **own):
        hf_support.reset_accelerate()
        transformers.set_seed(0)
        base, data = str(tmp_path / "base"), {"train_dataset": pairs}
        made = trl_support.trainer(library, kind, tmp_path, base, data, adam_epsilon=1e-5, **own)
        return made.model, trained(made)

    (stock, expected), (ours, log) = run(trl), run(hf, deepspeed=hf_support.on_disk(tmp_path))
    assert_same_log(log, expected, rtol=1e-3)
    assert_close_weights(ours, stock)
    assert overspill.stats(ours)["bytes_written"] > 0


def test_every_trainer_of_trls_is_exported():
    for name in (each for each in trl.__all__ if each.endswith("Trainer")):
        for each, mixin in (
            (name, hf.TrainerMixin),
            (name.replace("Trainer", "Config"), hf.TrainingArgumentsMixin),
        ):
            assert getattr(hf, each).__bases__[:2] == (mixin, getattr(trl, each))
    assert not hasattr(hf, "ModelConfig") and not hasattr(hf, "MadeUpTrainer")


def vision_and_language():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=64),
        image_token_index=63,
    )
    text = torch.cat([torch.full((12, 4), 63), torch.randint(63, (12, 8))], 1)
    columns = {"pixel_values": torch.randn(12, 3, 16, 16), "input_ids": text, "labels": text}
    return transformers.LlavaForConditionalGeneration(config), columns


def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 64}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(**sizes, **tokens, decoder_start_token_id=1)
    columns = {"input_features": torch.randn(12, 8, 20), "labels": torch.randint(64, (12, 8))}
    return transformers.WhisperForConditionalGeneration(config), columns


@pytest.mark.parametrize("make", [vision_and_language, whisper])
def test_the_trainer_on_images_and_on_speech(make, tmp_path):
    def run(make_trainer):
        hf_support.reset_accelerate()
        torch.manual_seed(0)
        model, columns = make()
        rows = [{name: values[n] for name, values in columns.items()} for n in range(12)]
        made = make_trainer(tmp_path, model, keywords={"train_dataset": rows}, adam_epsilon=1e-5)
        return model, trained(made)

    (stock, expected), (ours, log) = run(stock_trainer), run(our_trainer)
    assert_same_log(log, expected, rtol=1e-4)
    assert_close_weights(ours, stock)
