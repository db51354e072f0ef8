"""The frameworks' own releases under `overspill run`, each in its own environment with no
DeepSpeed. Each job is held against the same command in RAM, and then resumed."""

import json
import sys

import pytest
import safetensors.torch
import torch
import transformers
from installing import ROOT, Environment, run, same_torch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MAKE_MODEL = """
import sys, torch, transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

pieces = ["<end>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = decoders.ByteLevel()
template = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", chat_template=template
).save_pretrained(sys.argv[1])
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=len(pieces), hidden_size=128, intermediate_size=512, num_hidden_layers=6,
    num_attention_heads=2, eos_token_id=0, pad_token_id=1, bos_token_id=None,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""
AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
ZERO_3 = {
    **dict.fromkeys((*AUTO, "gradient_accumulation_steps"), "auto"),
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
}
TRAINING = {
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,
    "lr_scheduler_type": "cosine",
    "report_to": "none",
    "bf16": False,
    "fp16": False,
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "USE_HF": "1"}


def environment_with(*packages):
    @pytest.fixture(scope="module")
    def environment(checkout_wheel, tmp_path_factory):
        found = Environment(tmp_path_factory.mktemp("env"))
        found.install(f"{checkout_wheel}[hf,lora]", *packages, same_torch())
        assert not list(found.packages.glob("deepspeed*"))
        # PyPI's builds of these do not load beside PyTorch's CPU build, and text needs neither.
        run(sys.executable, "-m", "pip", "--python", found.python, "uninstall", "-y", "torchvision")
        for library in found.packages.glob("torchaudio/lib/*.so"):
            library.unlink()
        return found

    return environment


llamafactory = environment_with("llamafactory==0.9.5")
swift = environment_with("ms-swift==4.6.0")
trl = environment_with("trl==1.21.0")
loops = environment_with("diffusers==0.44.0", "lightning==2.6.6")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    run(sys.executable, "-c", MAKE_MODEL, folder / "model")
    (folder / "ds.json").write_text(json.dumps(ZERO_3))
    rows = {"chats": [], "pairs": [], "alpaca": []}
    for n in range(16):
        question, good, bad = f"What is {n} + {n}?", f"It is {2 * n}.", "No idea" + "!" * n
        asked = [{"role": "user", "content": question}]
        chosen, rejected = ([{"role": "assistant", "content": x}] for x in (good, bad))
        rows["chats"].append({"messages": asked + chosen})
        rows["pairs"].append({"prompt": asked, "chosen": chosen, "rejected": rejected})
        rows["alpaca"].append({"asked": question, "good": good, "bad": bad})
    for name, records in rows.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
    answers = {"prompt": "asked", "query": None, "response": "good"}
    pairs = {"prompt": "asked", "query": None, "chosen": "good", "rejected": "bad"}
    known = {
        "answers": {"file_name": "train.jsonl", "columns": answers},
        "pairs": {"file_name": "train.jsonl", "columns": pairs, "ranking": True},
    }
    (folder / "alpaca/dataset_info.json").write_text(json.dumps(known))
    return folder


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def compare(environment, files, folder, command, *, paged_command=None, rel=1e-4, **changes):
    """`command(settings)` gives the words that train with those arguments of the Trainer's."""

    def train(name, under, words, **more):
        settings = {**TRAINING, **changes, "output_dir": folder / name, **more}
        caches = {"HF_HOME": str(folder / "hf"), "MODELSCOPE_CACHE": str(folder / "modelscope")}
        result = environment.run(*under, *words(settings), variables=OFFLINE | caches)
        assert "took a training step" not in result.stderr
        last = folder / name / "checkpoint-4"
        history = json.loads((last / "trainer_state.json").read_text())["log_history"]
        (weights,) = last.glob("*model.safetensors")
        return [x["loss"] for x in history if "loss" in x], safetensors.torch.load_file(weights)

    under = ("overspill", "run", "--memory", "11MiB", "--path", folder, "--")
    paging = (under, paged_command or command)
    config, second = files / "ds.json", folder / "paged/checkpoint-2"
    plain = train("plain", (), command, use_cpu=True)
    paged = train("paged", *paging, deepspeed=config)
    resumed = train("resumed", *paging, deepspeed=config, resume_from_checkpoint=second)
    assert (second / "global_step2/manifest.json").exists()
    assert len(set(plain[0])) == 4 and paged[0] == pytest.approx(plain[0], rel=rel)
    if not changes.get("bf16"):
        torch.testing.assert_close(paged[1], plain[1], rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(resumed, paged, rtol=0, atol=0)


def factory_settings(files, **settings):
    places = {"model_name_or_path": files / "model", "dataset_dir": files / "alpaca"}
    return {**places, "template": "default", "do_train": True, **settings}


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_llamafactory(kind, llamafactory, files, tmp_path):
    own = factory_settings(files, stage="sft", dataset="answers", finetuning_type=kind)

    def command(settings):
        (tmp_path / "job.yaml").write_text(json.dumps(own | settings, default=str))
        return ["llamafactory-cli", "train", tmp_path / "job.yaml"]

    compare(llamafactory, files, tmp_path, command)


def test_llamafactorys_dpo_under_the_deepspeed_launcher(llamafactory, files, tmp_path):
    lora = {"finetuning_type": "lora", "lora_rank": 128, "lora_target": "all"}
    own = factory_settings(files, stage="dpo", dataset="pairs", neftune_noise_alpha=5, **lora)
    script = llamafactory.packages / "llamafactory/launcher.py"
    compare(
        *(llamafactory, files, tmp_path),
        lambda settings: ["python", script, *flags(own | settings)],
        paged_command=lambda settings: [
            "deepspeed",
            "--num_gpus=1",
            script,
            *flags(own | settings),
        ],
        rel=0.05,  # the adapters are in bf16, where stock keeps them in fp32
        bf16=True,
        gradient_accumulation_steps=32,
        learning_rate=1e-4,
    )


@pytest.mark.parametrize(("kind", "data"), [("sft", "chats"), ("dpo", "pairs")])
def test_trl(kind, data, trl, files, tmp_path):
    own = {"model_name_or_path": files / "model", "dataset_name": files / data}
    compare(trl, files, tmp_path, lambda settings: ["trl", kind, *flags(own | settings)])


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_swift(kind, swift, files, tmp_path):
    own = {"model": files / "model", "dataset": files / "chats/train.jsonl", "tuner_type": kind}
    own |= {"model_type": "llama", "template": "default", "torch_dtype": "float32"}
    own |= {"check_model": False, "add_version": False, "dataloader_num_workers": 0}
    compare(swift, files, tmp_path, lambda settings: ["swift", "sft", *flags(own | settings)])


def test_a_seq2seq_script_with_a_posted_config(trl, tmp_path):
    posted = ROOT.parent / "shared/cases/c.json"
    if not posted.exists():
        pytest.skip("The folder `shared` is not beside the checkout.")
    sizes = {"d_model": 128, "d_ff": 512, "num_layers": 4, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    (tmp_path / "ds.json").write_bytes(posted.read_bytes())
    script = ["python", ROOT / "tests/python/programs/seq2seq.py", tmp_path / "t5"]
    changes = {"lr_scheduler_type": "constant"}
    compare(trl, tmp_path, tmp_path, lambda settings: [*script, *flags(settings)], **changes)


@pytest.mark.parametrize("kind", ["diffusers", "lightning"])
def test_other_loops_need_only_a_paged_model(kind, loops, tmp_path):
    loops.run("python", ROOT / "tests/python/programs/other_loops.py", kind, tmp_path)
