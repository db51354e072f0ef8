"""Building and loading straight into the store."""

import json

import pytest
import support
import torch
import transformers
from support import assert_identical, assert_same_weights, tight, tiny

import overspill
from overspill.core.paging import PagedTensor

MODELS = ["llama", "gpt2", "t5", "led", "mixtral", "mamba"]


def all_paged(model):
    return all(isinstance(parameter, PagedTensor) for parameter in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_a_constructor_gives_the_weights_that_it_always_does(name, tmp_path):
    plain = tiny(name)
    with overspill.zero.Init(config_dict_or_path=tight(plain, tmp_path)):
        paged = tiny(name)
    assert all_paged(paged)
    assert_same_weights(paged, plain, rtol=0, atol=0)
    assert len(list(paged.parameters())) == len(list(plain.parameters()))  # ties


class LateInitialiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        values = torch.empty(2, 8)
        self.first = torch.nn.Parameter(values[0])
        self.second = torch.nn.Parameter(values[1])
        self.other = torch.nn.Linear(8, 8)
        values.fill_(3)


def test_a_constructor_may_initialise_through_an_alias(tmp_path):
    with overspill.zero.Init(
        config_dict_or_path={**support.roomy(tmp_path), "bf16": {"enabled": True}}
    ):
        model = LateInitialiser()
    assert all_paged(model)
    assert_identical(model.first + model.second, torch.full((8,), 6, dtype=torch.bfloat16))
    assert torch.get_default_dtype() == torch.float32
    assert not all_paged(LateInitialiser())
    with overspill.zero.Init(enabled=False):
        assert not all_paged(LateInitialiser())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", ["ours", "under Init"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_equals_transformers(name, way, dtype, tmp_path):
    saved = tiny(name)
    saved.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    plain = type(saved).from_pretrained(tmp_path / "model", dtype=dtype)
    config = tight(saved, tmp_path)
    if way == "ours":
        paged = overspill.from_pretrained(tmp_path / "model", config=config, dtype=dtype)
    else:
        with overspill.zero.Init(config_dict_or_path=config):
            paged = type(saved).from_pretrained(tmp_path / "model", dtype=dtype)
    assert type(paged) is type(saved)
    assert all_paged(paged)
    assert_same_weights(paged, plain, rtol=0, atol=0)
    assert_identical(support.language_loss(paged, 0), support.language_loss(plain, 0))


def test_another_class_gets_its_new_head_initialised(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    plain = kind.from_pretrained(tmp_path, num_labels=3)
    torch.manual_seed(0)
    paged = overspill.from_pretrained(
        tmp_path, tight(plain, tmp_path), model_class=kind, num_labels=3
    )
    assert_same_weights(paged, plain, rtol=0, atol=0)


def test_a_later_config_moves_the_model(tmp_path):
    plain = tiny("gpt2")
    plain.save_pretrained(tmp_path)
    paged = overspill.from_pretrained(tmp_path, support.roomy(tmp_path))
    config = {**tight(plain, tmp_path), "bf16": {"enabled": True}}
    overspill.initialize(model=paged, config=config)
    assert overspill.stats(paged)["memory_budget_bytes"] == config["overspill"]["memory"]
    assert_same_weights(paged, plain.bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["spill", "constructor", "from_pretrained"])
@pytest.mark.parametrize("memory", ["1KiB", "5MiB"])
def test_a_small_budget_is_refused_with_the_least_that_works(way, memory, tmp_path):
    def build(memory):
        config = {"overspill": {"memory": memory, "paths": [str(tmp_path)]}}
        if way == "from_pretrained":
            return overspill.from_pretrained(tmp_path, config)
        with overspill.zero.Init(config_dict_or_path=config, enabled=way == "constructor"):
            model = tiny("llama", intermediate_size=8192)  # its largest tensor is not its first
        return overspill.spill(model, config)

    tiny("llama", intermediate_size=8192).save_pretrained(tmp_path)
    with pytest.raises(overspill.ConfigError, match="at least 12MiB") as refusal:
        build(memory)
    minimum = support.named_minimum(refusal.value)
    with pytest.raises(overspill.ConfigError, match="at least 12MiB"):
        build(minimum - 1)
    model = build(minimum)
    assert support.train(model, overspill.AdamW(model.parameters())).isfinite().all()


def test_models_that_cannot_be_loaded(tmp_path):
    config = support.roomy(tmp_path)
    with pytest.raises(overspill.ConfigError, match=r"Cannot find the model .*config\.json"):
        overspill.from_pretrained(tmp_path / "nothing", config)
    tiny("llama").save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(overspill.ConfigError, match="Cannot read the weights"):
        overspill.from_pretrained(tmp_path, config)
    described = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**described, "architectures": None}))
    with pytest.raises(overspill.ConfigError, match="model_class"):
        overspill.from_pretrained(tmp_path, config)


MEASURED = """
    import sys, torch, overspill
    from transformers import LlamaForCausalLM, MixtralForCausalLM, AutoConfig

    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

    folder = sys.argv[1]
    config = {"overspill": {"memory": "24MiB", "paths": [folder]}}
    before = peak()
    model = overspill.from_pretrained(folder, config)
    with overspill.zero.Init(config_dict_or_path=config):
        cast = type(model).from_pretrained(folder, dtype=torch.bfloat16)
        built = type(model)(AutoConfig.from_pretrained(folder))
    print(peak() - before)
"""


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.slow), "mixtral"])
def test_no_way_in_holds_the_model_in_ram(name, tmp_path):
    sizes = {"hidden_size": 256, "num_hidden_layers": 64}
    model = tiny(name, **sizes, intermediate_size=1536 if name == "llama" else 384)
    model.save_pretrained(tmp_path)
    model_bytes = (tmp_path / "model.safetensors").stat().st_size
    assert int(support.run_python(MEASURED, tmp_path).stdout) < model_bytes / 3
