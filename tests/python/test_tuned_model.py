"""What `overspill finetune` saves: the whole base model, and all that was learned."""

import json
import shutil
import warnings

import architectures
import peft
import pytest
import safetensors.torch
import support
import torch
import transformers
from test_finetune import WORDS, Job, llama, save_model, text_tokens
from test_finetune_ranks import run_on_ranks
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from overspill import ConfigError, spill
from overspill.core.optim import masters
from overspill.core.paging import PagedTensor
from overspill.finetune.model import base_files, base_model, lora, merging, rounding, towers
from overspill.finetune.model.base_model import adapted, find_model
from overspill.finetune.model.tuned_model import TunedModel
from overspill.finetune.options import parse_options
from overspill.finetune.training import Training

TEXT = {
    "vocab_size": len(WORDS) + 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": None,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MULTIMODAL = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION},
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["full_attention"] * 2, "head_dim": 32},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 16},
    },
    "mllama": {
        "text_config": TEXT | {"cross_attention_layers": [1]},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        | {"num_global_layers": 1, "attention_heads": 2, "image_size": 28, "vision_output_dim": 32},
    },
}
ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSEEK = ROUTING | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
EXPERTS = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": DEEPSEEK | {"first_k_dense_replace": 1, "num_hidden_layers": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": ROUTING | {"num_experts": 4},
    "qwen2_moe": ROUTING | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "granitemoe": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 16},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "phimoe": {"num_local_experts": 4},
}


def slow_but(quick, kinds):
    return [k if k in quick else pytest.param(k, marks=pytest.mark.slow) for k in kinds]


def build(kind):
    torch.manual_seed(0)
    if kind in MULTIMODAL:
        config = AutoConfig.for_model(kind, **json.loads(json.dumps(MULTIMODAL[kind])))
        return transformers.AutoModelForImageTextToText.from_config(config)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TEXT | EXPERTS[kind]))


@pytest.fixture
def job_on(tmp_path, monkeypatch):
    # For a Qwen, AutoTokenizer would take the tests' words for byte pairs.
    monkeypatch.setattr(base_model, "AutoTokenizer", transformers.PreTrainedTokenizerFast)
    (tmp_path / "job").mkdir()
    return lambda model: Job(tmp_path / "job", save_model(tmp_path / "base", model))


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def changed(job):
    before, after = stored(job.model), stored(job.output)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def options(flags):
    return parse_options(f"model --data data --output tuned {flags}".split())


def write(folder, base, model, stop_tokens=()):
    tuned = TunedModel(model, base, has_adapters=False, stop_tokens=set(stop_tokens), seed=0)
    tuned.write(folder)
    return tuned


@torch.no_grad()
def assert_adapter_matches_merged(job, kind):
    base, merged = kind.from_pretrained(job.model), kind.from_pretrained(job.output)
    before = base(text_tokens()).logits
    expected = peft.PeftModel.from_pretrained(base, job.output / "adapter")(text_tokens()).logits
    assert (expected - before).abs().max() > 1e-3
    torch.testing.assert_close(merged(text_tokens()).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (None, [2, 4]),
        ({"eos_token_id": 4}, [4, 2]),
        ({"eos_token_id": [7, 2], "temperature": 0.9, "top_p": 0.6}, [7, 2, 4]),
        ({"eos_token_id": 2, "_from_model_config": True}, [2, 4]),
        ({"max_new_tokens": 9}, [2, 4]),
    ],
)
def test_stop_tokens_join_those_that_were_there(tmp_path, settings, expected):
    file = save_model(tmp_path / "base", llama()) / "generation_config.json"
    file.write_text(json.dumps(settings)) if settings else file.unlink()
    model = AutoModelForCausalLM.from_pretrained(file.parent)
    tuned = write(tmp_path / "tuned", find_model(str(file.parent)), model, {2, 4})
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").generation_config
    assert saved.eos_token_id == expected and repr(WORDS[expected[-1]]) in tuned.notes()[0]
    for key in ("temperature", "top_p", "max_new_tokens"):
        assert getattr(saved, key) == (settings or {}).get(key)


def test_damaged_generation_settings_are_refused_before_training(job_on, monkeypatch):
    job = job_on(llama())
    (job.model / "generation_config.json").write_text("{")
    monkeypatch.setattr(Training, "run", lambda *_: pytest.fail("it trains"))
    with pytest.raises(ConfigError, match="generation_config.json of"):
        job.run()


@pytest.mark.parametrize("flags", ["--weight-decay 0.1", "--lora 2"])
@pytest.mark.parametrize("kind", slow_but({"qwen3_5"}, MULTIMODAL))
def test_a_multimodal_model_stays_whole(job_on, kind, flags):
    model = build(kind)
    job = job_on(model)
    loss = model(text_tokens(), labels=text_tokens()).loss
    loss.backward()
    unreached = {name for name, each in model.named_parameters() if each.grad is None}
    assert towers.tensor_names(model) == unreached
    trained = adapted(find_model(str(job.model)).skeleton(torch.float32), options(flags))
    names = [name for name, each in trained.named_parameters() if each.requires_grad]
    assert names and not any("vis" in name or "cross_attn" in name for name in names)

    assert job.run(f"--steps 2 --lr 1e-2 {flags}").losses[0] == pytest.approx(loss.item(), abs=1e-5)
    assert changed(job) and not any("vis" in name or "proje" in name for name in changed(job))
    before, after = (json.loads((f / "config.json").read_text()) for f in (job.model, job.output))
    for config in (after, *after.values()):
        if isinstance(config, dict) and config is not after:
            config.pop("dtype", None)
    assert after == before
    if "--lora" in flags:
        assert_adapter_matches_merged(job, type(model))


def test_towers_and_unloaded_tensors_keep_their_bits_in_another_precision(job_on, monkeypatch):
    job = job_on(build("qwen3_5"))
    tensors = stored(job.model) | {"mtp.fc.weight": torch.randn(64, 32)}
    safetensors.torch.save_file(tensors, job.model / "model.safetensors")
    assert find_model(str(job.model)).files.extra_bytes() > tensors["mtp.fc.weight"].nbytes
    run = Training.run
    monkeypatch.setattr(Training, "run", lambda *a, **k: (shutil.rmtree(job.model), run(*a, **k)))
    job.run("--steps 1 --dtype bf16")
    kept = {name: each for name, each in stored(job.output).items() if each.dtype is torch.float32}
    expected = {name: tensors[name] for name in tensors if "visual" in name or "mtp" in name}
    support.assert_identical(kept, expected)


def test_a_pickled_base_leaves_no_stale_copy_of_a_tied_or_renamed_weight(job_on):
    config = transformers.GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    job = job_on(model)
    expected = {*stored(job.model), "head.weight"}
    (job.model / "model.safetensors").unlink()
    state = {k.removeprefix("transformer."): v for k, v in model.state_dict().items()}
    torch.save(state | {"head.weight": state["wte.weight"][:2]}, job.model / "pytorch_model.bin")
    job.run("--steps 2 --lr 1e-2 --lora 2")
    assert set(stored(job.output)) == expected and not list(job.output.glob("*.bin"))
    assert_adapter_matches_merged(job, type(model))


CARRIED = """LICENSE README.md preprocessor_config.json processor_config.json chat_template.json
    tokenizer.model LICENSES/MIT.txt qformer_tokenizer/vocab.txt NOTICE USE_POLICY.md
    LICENSE-MODEL README_zh.md modeling_phi3.py additional_chat_templates/tools.jinja""".split()  # noqa: SIM905
LEFT = """tf_model.h5 model.gguf consolidated.safetensors params.json training_args.bin loss.png
    finetune.json trainer_state.json train.jsonl .gitattributes onnx/config.json
    original/params.json adapter/adapter_config.json checkpoint-5/config.json NOTICE.pdf""".split()  # noqa: SIM905
PRIVATE = """chats.json corpus.txt notes.md license_plates.txt notices.json tokenizer_corpus.txt
    data run_config.json train.py my_tokenizer/corpus.txt licenses/customers.txt""".split()  # noqa: SIM905


def test_small_files_are_carried_but_not_weights_or_traces_of_training(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "base", llama())
    plain = {file.name for file in folder.iterdir()}
    base, model = find_model(str(folder)), AutoModelForCausalLM.from_pretrained(folder)
    monkeypatch.setattr(base_files, "_LARGEST_SMALL_BYTES", 10_000)
    for name in CARRIED + LEFT + PRIVATE:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name * (2000 if name == "NOTICE.pdf" else 1))
    tuned = write(output := tmp_path / "tuned", base, model)
    files = {str(file.relative_to(output)) for file in output.rglob("*") if file.is_file()}
    assert files == plain | set(CARRIED) and "NOTICE.pdf" in tuned.notes()[0]
    assert set(base.files.foreign) == {
        *PRIVATE,
        "train.jsonl",
        "onnx/",
        "original/",
        "checkpoint-5/",
    }
    assert "'chats.json'" in tuned.notes()[1] and "and 5 more" in tuned.notes()[1]
    assert all((output / name).read_text() == name for name in CARRIED)


def test_the_processors_template_serves_a_tokenizer_that_has_none(tmp_path):
    folder = save_model(tmp_path, build("llava"))
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert find_model(str(folder)).tokenizer.chat_template == "{{ messages }}"


def test_a_mistyped_folder_is_called_missing(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no connection")

    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AutoConfig, "from_pretrained", unreachable)
    for name, message in {
        "lama": r"no such folder \(did you mean 'llama'\?\), .* no connection",
        "org/other": "no such folder, .* no connection",
    }.items():
        with pytest.raises(ConfigError, match=message):
            find_model(name)


def test_adapting_tied_or_transposed_weights_gives_no_advice_that_no_flag_follows():
    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for model, names in (
            (llama(tie_word_embeddings=True), ["all-linear", "embed_tokens"]),
            (transformers.GPT2LMHeadModel(config), ["all-linear", "lm_head"]),
        ):
            assert merging.adapts_tied_weight(lora.add_adapters(model, 2, names=names))


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    transformers.PaliGemmaConfig().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="does not generate text from text"):
        find_model(str(tmp_path))


def test_the_old_layout_trains_the_text_class_and_still_saves_the_whole(job_on):
    job = job_on(build("qwen3_5"))
    base = find_model(str(job.model), old_layout=True)
    model = base.auto_class.from_pretrained(job.model)
    assert type(model) is transformers.Qwen3_5ForCausalLM
    write(job.output, base, model)
    assert not changed(job)
    assert AutoConfig.from_pretrained(job.output).architectures == base.config.architectures


@pytest.mark.parametrize("kind", slow_but({"gpt_oss", "glm4_moe"}, EXPERTS))
def test_lora_reaches_experts_and_not_routers(job_on, kind):
    model = build(kind)
    job = job_on(model)
    job.run("--steps 2 --lr 1e-2 --lora 2 --gradient-checkpointing")
    after = type(model).from_pretrained(job.output).state_dict()
    for name, before in model.state_dict().items():
        is_frozen = any(word in name for word in ("embed", "lm_head", "bias", "router", ".gate."))
        assert torch.equal(before, after[name]) == (is_frozen or before.dim() == 1), name
    assert_adapter_matches_merged(job, type(model))


def test_lora_leaves_out_block_diagonal_layers(job_on):
    model = architectures.shrunk("deepseek_v4", AutoModelForCausalLM)
    job = job_on(model)
    job.run("--steps 2 --lr 1e-2 --lora 2")
    before, after = model.state_dict(), type(model).from_pretrained(job.output).state_dict()
    for layer, is_frozen in (("o_a_proj", True), ("o_b_proj", False)):
        name = f"model.layers.0.self_attn.{layer}.weight"
        assert torch.equal(before[name], after[name]) == is_frozen
    assert_adapter_matches_merged(job, type(model))


def test_saving_copies_no_expert_into_memory(job_on, monkeypatch):
    save, kinds = transformers.modeling_utils.safe_save_file, {}

    def spy(tensors, *arguments, **keywords):
        kinds.update({name: isinstance(each, PagedTensor) for name, each in tensors.items()})
        save(tensors, *arguments, **keywords)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", spy)
    job_on(build("mixtral")).run("--steps 1")
    assert {is_paged for name, is_paged in kinds.items() if "experts" in name} == {True}


def test_no_adapted_copy_of_the_experts_waits_for_the_backward_pass(tmp_path):
    def gradients_and_stacks(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: shapes.append(type(x) is torch.Tensor and x.untyped_storage().nbytes()) or x,
            lambda x: x,
        ):
            loss = model(text_tokens()[:, :3], labels=text_tokens()[:, :3]).loss
        loss.backward()
        stack = model.get_base_model().model.layers[0].mlp.experts.get_base_layer().gate_up_proj
        return [p.grad for p in model.parameters() if p.requires_grad], shapes.count(stack.nbytes)

    expected, stacks = gradients_and_stacks(lora.add_adapters(build("mixtral"), 2))
    assert stacks > 0
    paged = spill(build("mixtral"), {"overspill": {"paths": [tmp_path]}})
    gradients, stacks = gradients_and_stacks(adapted(paged, options("--lora 2")))
    assert stacks == 0
    torch.testing.assert_close(gradients, expected)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora 2"])
def test_rank_0_rounds_and_merges_alone(job_on, flags):
    job = job_on(build("gpt_oss").bfloat16())
    job.write_records([{"prompt": "the", "completion": " cat sat"}] * 2)
    job.run(f"--steps 2 --lr 1e-3 --accumulate 2 {flags}")
    before, expected = stored(job.model), stored(job.output)
    assert run_on_ranks(job, f"--steps 2 --lr 1e-3 --overwrite {flags}").statuses == [0, 0]
    after = stored(job.output)
    errors, updates = (
        sum((each[name].float() - expected[name].float()).abs().sum() for name in expected)
        for each in (after, before)
    )
    assert errors < 0.05 * updates


@pytest.mark.parametrize("targets", ["experts.down_proj", "up_proj gate_proj"])
def test_targets_among_experts(job_on, targets):
    job = job_on(build("glm4_moe"))
    job.run(f"--steps 2 --lr 1e-2 --lora 2 --lora-targets {targets}")
    assert {".experts." in name for name in changed(job)} == {"experts" in targets}
    assert_adapter_matches_merged(job, AutoModelForCausalLM)


def test_alpha_and_targets(job_on):
    job = job_on(llama())
    job.run("--steps 2 --lr 1e-2 --lora 2 --lora-alpha 7.5 --lora-targets q_proj 1.mlp.up_proj")
    layers = ("0.self_attn.q_proj", "1.self_attn.q_proj", "1.mlp.up_proj")
    assert changed(job) == {f"model.layers.{name}.weight" for name in layers}
    assert peft.LoraConfig.from_pretrained(job.output / "adapter").lora_alpha == 7.5
    assert_adapter_matches_merged(job, AutoModelForCausalLM)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "targets", slow_but({"embed_tokens"}, ["embed_tokens", "all-linear lm_head"])
)
def test_an_adapter_on_a_tied_weight_unties_it(job_on, targets):
    job = job_on(llama(tie_word_embeddings=True))
    job.run(f"--steps 2 --lr 1e-2 --lora 2 --lora-targets {targets}")
    assert not AutoConfig.from_pretrained(job.output).tie_word_embeddings
    assert_adapter_matches_merged(job, AutoModelForCausalLM)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora 2 --lora-targets q_proj query", "'query'.*down_proj embed_tokens .* v_proj"),
        ("--lora 2 --lora-targets proj", "'proj'"),
        ("--lora-targets q_proj", "--lora-targets has no effect without --lora"),
        ("--lora-alpha 4", "--lora-alpha has no effect without --lora"),
    ],
)
def test_bad_lora_flags(flags, message):
    with pytest.raises(ConfigError, match=message):
        adapted(llama(), options(flags))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_picks_a_neighbour_without_bias(dtype):
    low = torch.tensor([1.0, -2.0, 0.0, 3e-7, 0.3, -700.0]).to(dtype)
    high = torch.nextafter(low, torch.full_like(low, torch.inf))
    for share in (0, 0.05, 0.5, 0.9):
        exact = torch.lerp(low.float(), high.float(), share).expand(20_000, -1)
        rounded = torch.empty(exact.shape, dtype=dtype)
        rounding.Rounder(0, "weight").store(rounded, exact)
        assert ((rounded == low) | (rounded == high)).all()
        errors = (rounded == high).float().mean(0) - share
        assert errors.abs().max() <= (0.015 if share else 0)


@pytest.mark.parametrize("flags", ["--lr 2e-5 --lora 2", "--lr 2e-6"])
def test_small_updates_survive_a_16_bit_save(job_on, flags, monkeypatch):
    job = job_on(llama(hidden_size=128, intermediate_size=512).bfloat16())
    monkeypatch.setattr(rounding, "_BLOCK_ELEMENTS", 5000)
    exact, round_masters = {}, rounding.round_masters

    def read_masters(model, seed):
        exact.update({name: masters.read(each) for name, each in model.named_parameters()})
        round_masters(model, seed)

    def load(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    monkeypatch.setattr(rounding, "round_masters", read_masters)
    job.run(f"--steps 3 {flags}")
    if "--lora" in flags:
        model = peft.PeftModel.from_pretrained(load(job.model), job.output / "adapter")
        exact = model.merge_and_unload().state_dict()
    before = load(job.model).state_dict()

    def share_kept(after):
        updates = {name: exact[name] - before[name] for name in exact}
        along = sum(((after[name] - before[name]) * each).sum() for name, each in updates.items())
        return (along / sum(each.square().sum() for each in updates.values())).item()

    assert share_kept({name: each.bfloat16() for name, each in exact.items()}) < 0.6
    assert share_kept(stored(job.output)) == pytest.approx(1, abs=0.03)
    first = (job.output / "model.safetensors").read_bytes()
    job.run(f"--steps 3 {flags} --overwrite")
    assert (job.output / "model.safetensors").read_bytes() == first


@pytest.mark.slow
def test_a_model_on_the_hub_keeps_its_files(tmp_path):
    base = find_model("distilbert/distilgpt2")
    write(tmp_path, base, AutoModelForCausalLM.from_pretrained(base.name))
    assert {"README.md", "merges.txt", "vocab.json"} < {file.name for file in tmp_path.iterdir()}
    assert "transformer.h.0.attn.bias" in stored(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == 50256
