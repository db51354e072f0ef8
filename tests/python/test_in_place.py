"""Weights that are read where they lie, in the model's files."""

import contextlib
import os
import shutil

import peft
import pytest
import ranks_support
import support
import torch
import transformers
from base_support import EXPERTS, config, gradients, small_tiles, tiled_names, with_adapters
from support import assert_identical, language_loss, settled_stats, tiny, train, weights

import overspill
from overspill.core.model import in_place

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "use_cache": False}


def saved(folder, name="llama", seed=0, **options):
    tiny(name, seed, **WIDE).save_pretrained(folder / f"base{seed}", **options)
    return folder / f"base{seed}"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("tiles", [False, True])
def test_loading_reads_and_writes_no_weight(name, tiles, tmp_path):
    base = saved(tmp_path, name, max_shard_size="3MB")
    with small_tiles(300 << 10, 200 << 10) if tiles else contextlib.nullcontext():
        model = overspill.from_pretrained(base, config(tmp_path, "24MiB"))
    assert bool(tiled_names(model)) == tiles
    stats = settled_stats(model)
    assert (stats["bytes_read"], stats["bytes_written"], stats["disk_bytes"]) == (0, 0, 0)
    assert_identical(weights(model), weights(stock(base)))
    assert settled_stats(model)["bytes_written"] == 0


@pytest.mark.parametrize("experts", ["grouped_mm", "eager", "batched_mm"])
@pytest.mark.parametrize("tiles", [False, True])
def test_adapters_on_experts_get_stock_gradients(experts, tiles, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    options = {"experts_implementation": experts}
    with small_tiles() if tiles else contextlib.nullcontext():
        paged = overspill.from_pretrained(tmp_path, config(tmp_path), **options)
    models = [with_adapters(each, **EXPERTS) for each in (paged, stock(tmp_path, **options))]
    for model in models:
        language_loss(model, 0).backward()
    torch.testing.assert_close(*map(gradients, models))
    assert settled_stats(paged)["bytes_written"] == 0


def test_lora_takes_no_space_for_its_base(tmp_path):
    base = saved(tmp_path)
    plain = with_adapters(stock(base), target_modules=["q_proj"])
    paged = overspill.from_pretrained(base, config(tmp_path))
    paged = with_adapters(paged, target_modules=["q_proj"])
    expected = train(plain, torch.optim.AdamW(plain.parameters()))
    torch.testing.assert_close(train(paged, overspill.AdamW(paged.parameters())), expected)
    stats, size_bytes = settled_stats(paged), (base / "model.safetensors").stat().st_size
    assert stats["bytes_read"] > 4 * size_bytes > 20 * stats["bytes_written"]
    assert stats["disk_bytes"] < size_bytes / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_full_training_leaves_the_files_as_they_were(dtype, tmp_path):
    base = saved(tmp_path)
    before, results = contents(base), []
    for model in (
        overspill.from_pretrained(base, config(tmp_path), dtype=dtype),
        overspill.spill(stock(base, dtype=dtype), config(tmp_path)),
    ):
        model.lm_head.weight.detach()[3].zero_()
        train(model, overspill.AdamW(model.parameters()))
        results.append(weights(model))
    assert_identical(*results)
    assert contents(base) == before


def _cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


def _change_quietly(file):
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(status.st_size // 2)
        stream.write(b"\x55" * 16)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def _overwrite(file):
    shutil.copyfile(saved(file.parents[1], seed=1) / file.name, file)


@pytest.mark.parametrize(
    ("harm", "was_read"),
    [(_cut_short, False), (_cut_short, True), (_overwrite, False), (_change_quietly, True)],
)
def test_a_file_that_changes_is_named(harm, was_read, tmp_path):
    base = saved(tmp_path)
    model = overspill.from_pretrained(base, config(tmp_path))
    if was_read:
        language_loss(model, 0)
        settled_stats(model)
    harm(base / "model.safetensors")
    with pytest.raises(overspill.StorageError, match=r"base0/model\.safetensors has been changed"):
        language_loss(model, 0)


def test_adapters_outlive_a_change_of_the_base(tmp_path):
    base = saved(tmp_path)
    model = with_adapters(overspill.from_pretrained(base, config(tmp_path)))
    train(model, overspill.AdamW(model.parameters()))
    trained = {name: x.clone() for name, x in model.named_parameters() if x.requires_grad}
    with torch.no_grad():
        loss = language_loss(model, 0)
    whole = (base / "model.safetensors").read_bytes()
    _cut_short(base / "model.safetensors")
    with pytest.raises(overspill.StorageError, match="has been changed"):
        language_loss(model, 0)
    model.save_pretrained(tmp_path / "rescued")
    overspill.save_checkpoint(tmp_path / "run", model, exclude_frozen_parameters=True)
    assert_identical({name: model.get_parameter(name).clone() for name in trained}, trained)
    (base / "model.safetensors").write_bytes(whole)
    reloaded = peft.PeftModel.from_pretrained(stock(base), tmp_path / "rescued")
    torch.testing.assert_close(language_loss(reloaded, 0), loss)


@pytest.mark.parametrize("action", ["delete", "save over", "touch"])
def test_what_leaves_the_bytes_alone_does_no_harm(action, tmp_path):
    base = saved(tmp_path)
    expected = weights(stock(base))
    model = overspill.from_pretrained(base, config(tmp_path))
    if action == "delete":
        shutil.rmtree(base)
    elif action == "save over":
        model.save_pretrained(base)
        assert_identical(weights(stock(base)), expected)
    else:
        weights(model)
        (base / "model.safetensors").touch()
    assert_identical(weights(model), expected)


def test_a_file_on_a_slow_drive_is_copied(tmp_path, monkeypatch):
    base = saved(tmp_path)
    expected = weights(stock(base))
    monkeypatch.setattr(in_place, "_are_good", lambda *_: False)
    model = overspill.from_pretrained(base, config(tmp_path))
    _cut_short(base / "model.safetensors")
    assert_identical(weights(model), expected)


def _adapter_engine(base, folder, **options):
    settings = {**config(folder), "optimizer": {"type": "AdamW"}, "train_batch_size": 1}
    model = with_adapters(overspill.from_pretrained(base, settings, **options))
    return overspill.initialize(model=model, config=settings)[0]


def test_a_checkpoint_of_adapters_refuses_another_base(tmp_path):
    first = _adapter_engine(saved(tmp_path), tmp_path)
    support.run_engine(first, steps=1)
    first.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    other = _adapter_engine(saved(tmp_path, seed=1), tmp_path)
    before = weights(other.module)
    with pytest.raises(overspill.CheckpointError, match="another base model"):
        other.load_checkpoint(tmp_path / "run")
    assert_identical(weights(other.module), before)
    moved = (tmp_path / "base0").rename(tmp_path / "moved")
    same = _adapter_engine(moved, tmp_path, dtype=torch.bfloat16)
    same.load_checkpoint(tmp_path / "run")
    assert same.global_steps == 1


def _on_ranks(bases, folder):
    base = bases[ranks_support.rank()]
    model = overspill.from_pretrained(base, ranks_support.config(folder, 12))
    loaded = settled_stats(model)
    model = with_adapters(model)
    history = train(model, overspill.AdamW(model.parameters()), ranks_support.language_loss)
    return loaded["bytes_read"] + loaded["bytes_written"], history


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_each_rank_reads_its_shard_in_place_unless_the_files_differ(seeds, tmp_path):
    bases = [saved(tmp_path, seed=seed) for seed in seeds]
    plain = with_adapters(stock(bases[0]))
    expected = train(plain, torch.optim.AdamW(plain.parameters()), ranks_support.language_loss)
    moved, histories = zip(*ranks_support.on_ranks(2, _on_ranks, bases, tmp_path), strict=True)
    assert any(moved) == (seeds[0] != seeds[1])
    torch.testing.assert_close(ranks_support.mean_history(histories), expected, rtol=1e-4, atol=0)
