"""Models that are loaded or built straight into the store, for a GPU."""

import contextlib

import pytest
import safetensors.torch
import support
import torch
import transformers
from gpu_support import assert_all_paged_on_gpu, assert_close, assert_trains_alike, from_the_hub
from support import assert_identical, language_loss, roomy, tiny, weights

import overspill
import overspill.hf


def saved(name, folder, **options):
    model = tiny(name, **options)
    model.save_pretrained(folder / "model")
    return model.eval().cuda()


def with_auto_class(folder, config, **options):
    keep = overspill.hf.HfDeepSpeedConfig(config)  # noqa: F841
    return overspill.hf.AutoModelForCausalLM.from_pretrained(folder, **options)


def under_zero_init(folder, config, **options):
    with overspill.zero.Init(config_dict_or_path=config):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("load", [overspill.from_pretrained, with_auto_class, under_zero_init])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"device_map": "auto", "max_memory": {0: "230KB", "cpu": "1GB"}},
        {"device_map": {"model": 0, "lm_head": "disk"}, "offload_folder": "unused"},
        {"device_map": "cuda"},
    ],
    ids=["no map", "auto", "disk", "cuda"],
)
def test_every_weight_trains_whatever_the_device_map(load, options, tmp_path):
    plain = saved("llama", tmp_path)
    model = load(tmp_path / "model", roomy(tmp_path), **options)
    assert_all_paged_on_gpu(model)
    assert overspill.stats(model)["device"] == "cuda:0"
    before = weights(model)
    assert_trains_alike(plain, model)
    assert not [name for name, new in weights(model).items() if torch.equal(new, before[name])]


@pytest.mark.parametrize(
    "context", [contextlib.nullcontext(), torch.device("cuda")], ids=["plain", "default device"]
)
def test_loading_puts_no_weight_on_the_gpu(context, tmp_path):
    size_bytes = sum(p.nbytes for p in saved("llama", tmp_path, num_hidden_layers=40).parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with context:
        overspill.from_pretrained(tmp_path / "model", roomy(tmp_path, device_memory="2MiB"))
    assert torch.cuda.max_memory_allocated() - before < size_bytes / 2


def test_a_model_that_accelerate_has_offloaded_is_refused(tmp_path):
    saved("llama", tmp_path)
    limits = {"device_map": "auto", "max_memory": {0: "230KB", "cpu": "1GB"}}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **limits)
    with pytest.raises(overspill.Error, match="meta device.*device_map"):
        overspill.spill(model, roomy(tmp_path))
    with pytest.raises(overspill.Error, match="meta device.*device_map"):
        support.train(model, overspill.AdamW(model.parameters()))


def test_a_load_that_leaves_a_parameter_with_no_values_is_refused(tmp_path):
    class Forgetful(transformers.LlamaForCausalLM):
        def eval(self):
            self.spare = torch.nn.Parameter(torch.empty(3, device="meta"))
            return super().eval()

    saved("llama", tmp_path)
    with pytest.raises(overspill.Error, match="1 parameter.* on the meta device.* spare"):
        overspill.from_pretrained(tmp_path / "model", roomy(tmp_path), model_class=Forgetful)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("name", ["gpt2", "t5", "led", "mamba"])
def test_a_file_with_both_copies_of_a_tied_weight(name, file, tmp_path):
    plain, folder = saved(name, tmp_path), tmp_path / "model"
    (folder / "model.safetensors").unlink()
    save = torch.save if file.endswith("bin") else safetensors.torch.save_file
    save({name: value.cpu() for name, value in weights(plain).items()}, folder / file)
    model = overspill.from_pretrained(folder, roomy(tmp_path))
    assert_all_paged_on_gpu(model)
    assert_identical(weights(model), weights(plain))
    assert len(list(model.parameters())) == len(list(plain.parameters()))


def test_the_real_flan_t5_loads(tmp_path):
    folder = from_the_hub("google/flan-t5-small") or pytest.skip("the hub cannot be reached")
    model = overspill.from_pretrained(folder, roomy(tmp_path))
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).cuda()
    assert_all_paged_on_gpu(model)
    assert_close(language_loss(model, 0), language_loss(plain, 0))


def test_a_new_head_gets_the_values_that_transformers_gives_it(tmp_path):
    saved("llama", tmp_path)
    kind = transformers.LlamaForSequenceClassification
    torch.manual_seed(0)
    model = overspill.from_pretrained(tmp_path / "model", roomy(tmp_path), model_class=kind)
    torch.manual_seed(0)
    assert_identical(weights(model), weights(kind.from_pretrained(tmp_path / "model").cuda()))


class Fussy(torch.nn.Module):
    """Its constructor mixes parameters and buffers, runs layers, and has a generator."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (torch.nn.Linear(8, 8) for _ in range(3))
        self.register_buffer("scale", torch.rand(8))
        generator = torch.Generator(self.scale.device).manual_seed(1)
        with torch.no_grad():
            self.third.weight.add_(self.first.weight * self.scale)
            self.first.bias.normal_(generator=generator)
            self.second.weight.div_(self.second(self.first(torch.rand(4, 8))).std())
        self.rows = torch.nn.Parameter(self.first.weight.data[:2])

    def forward(self, x):
        return self.third(self.second(self.first(x))) * self.scale * self.rows.sum()


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
@pytest.mark.parametrize("make", [Fussy, lambda: tiny("gpt2")], ids=["fussy", "gpt2"])
def test_a_constructor_gives_what_it_gives_in_pytorch(make, default_device, tmp_path):
    with torch.device(default_device):
        torch.manual_seed(0)
        plain = make().cuda()
        torch.manual_seed(0)
        with overspill.zero.Init(config_dict_or_path=roomy(tmp_path)):
            model = make()
    assert_all_paged_on_gpu(model)
    assert_close(weights(model), weights(plain))


class Aliasing(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("at_first", self.weight.detach())
        self.frozen = torch.nn.Parameter(self.weight.data, requires_grad=False)


def built(make, folder):
    with overspill.zero.Init(config_dict_or_path=roomy(folder)):
        return make()


@pytest.mark.parametrize(
    "page", [built, lambda make, folder: overspill.spill(make(), roomy(folder))]
)
def test_aliases_part_ways_as_under_cuda(page, tmp_path):
    torch.manual_seed(0)
    plain = Aliasing().cuda()
    torch.manual_seed(0)
    model = page(Aliasing, tmp_path)
    assert_trains_alike(plain, model, support.mlp_loss)
    assert_close(weights(model), weights(plain))
    assert not torch.equal(model.frozen, model.weight)


def test_parameters_that_skip_their_initialisation_are_paged(tmp_path):
    model = built(lambda: torch.nn.utils.skip_init(torch.nn.Linear, 8, 8), tmp_path)
    assert_all_paged_on_gpu(model)
