"""New environments outside the checkout, and a small job to run in them."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import tomllib
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/release"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

MAKE_MODEL = """
import sys, torch, transformers
from tokenizers import Tokenizer, models, pre_tokenizers

folder, text = sys.argv[1:]
words = ["<end>", "<unknown>", *sorted(set(text.split()))]
tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
tokenizer.save_pretrained(folder)
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=len(words), hidden_size=128, intermediate_size=512, num_hidden_layers=4,
    num_attention_heads=2, max_position_embeddings=32,
)
transformers.LlamaForCausalLM(config).save_pretrained(folder)
"""


def run(*command, fails=False, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    return result


def same_torch():
    return f"torch=={metadata.version('torch').partition('+')[0]}"


def make_job(folder):
    """A Llama with 16 MiB of training state, and a text for it."""
    text = "the cat sat on the mat and the dog sat on the cat"
    run(sys.executable, "-c", MAKE_MODEL, folder / "model", text)
    (folder / "text.txt").write_text(text)
    return folder


def build_wheel(folder):
    """From the objects in build/release."""
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    run(*pip_wheel, "--wheel-dir", folder, ROOT, env=os.environ | {"SKBUILD_BUILD_DIR": str(BUILD)})
    (wheel,) = folder.glob("*.whl")
    return wheel


def needed_distributions(*others):
    """Those of this environment that Overspill's dependencies and the others bring in."""
    found = {}
    wanted = [(line, "") for line in (*PROJECT["dependencies"], *others)]
    for line, extra in wanted:
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        distribution = metadata.distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                wanted += [(line, extra) for line in distribution.requires or []]
    return found.values()


class Environment:
    """A virtual environment, whose programs run with no compiler on PATH."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        run(python, "-m", "venv", "--without-pip", folder)
        self.bin, self.python = folder / "bin", folder / "bin/python"
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def borrow_dependencies(self, *others):
        """Links them, which saves installing PyTorch again. What is not declared stays out."""
        for distribution in needed_distributions(*others):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(distribution.locate_file(name))
        return self

    def install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        run(*pip, "install", "--no-compile", *arguments, cwd=self.folder)
        return self

    def run(self, *command, variables=None, **options):
        hidden = {"PYTHONPATH", "LD_LIBRARY_PATH"}
        variables = {k: v for k, v in os.environ.items() if k not in hidden} | (variables or {})
        variables |= {"PATH": str(self.bin), "OVERSPILL_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
        return run(*command, cwd=self.folder, env=variables, **options)

    def evaluate(self, code):
        return self.run(self.python, "-c", code).stdout.strip()

    def finetune(self, job, folder, *flags, program=("overspill", "finetune"), **options):
        """Trains in less memory than the state takes, and returns the report."""
        files = [job / "model", "--data", job / "text.txt", "--output", folder / "tuned"]
        settings = ["--path", folder, "--memory", "12MiB", "--steps", 6, "--lr", 1e-3, "--json"]
        report = json.loads(self.run(*program, *files, *settings, *flags, **options).stdout)
        assert report["losses"][-1] < report["losses"][0] - 0.1
        assert (folder / "tuned/model.safetensors").exists()
        return report


def rehearse(machine, kit, results, *arguments, python=sys.executable):
    """What a tiny run of the GPU kit prints. The fake device is built for `python`'s PyTorch."""
    on_fake = [ROOT / "tests/fake_cuda/run", python, "--", machine.python]
    variables = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    # The kit's own limits are for 16 cores, which compile DeepSpeed's operators in a minute.
    flags = ["--tiny", "--seconds", 3000, *arguments]
    return run(*on_fake, kit / "run", results, *flags, env=variables).stdout
