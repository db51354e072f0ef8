"""Installs Overspill or a carried package into a folder: python -m kit.install NAME KIT FOLDER."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit.workspace import copy_folder


def install_wheels(source: Path, site: Path) -> None:
    wheels = sorted(source.glob("*.whl"))
    if not wheels:
        sys.exit(f"{source} has no wheel. Write the kit again, and copy all of it.")
    flags = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--quiet"]
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check"]
    # The machine's own settings may name an index, or constrain versions.
    variables = os.environ | {"PIP_CONFIG_FILE": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}
    if subprocess.call([*pip, "install", *flags, "--target", site, *wheels], env=variables):
        sys.exit(f"pip cannot install {source} for Python {sys.version.split()[0]}.")
    importlib.invalidate_caches()


def lay_python_over(source: Path, site: Path) -> None:
    """The wheel's Python files may be older, and some may have been deleted since."""
    for file in (site / "overspill").rglob("*.py"):
        file.unlink()
    copy_folder(source, site)


def compile_deepspeed() -> None:
    """DeepSpeed would do it on first use, in the benchmark's time and one operator at a time."""
    os.nice(10)  # the GPU tests run beside this
    builders = importlib.import_module("deepspeed.ops.op_builder")
    names = ("AsyncIOBuilder", "CPUAdamBuilder", "PinMemoryBuilder")
    assert all(hasattr(builders, name) for name in names)

    def build(name: str) -> int:
        # Unlike load(), jit_load() does not first wait for another operator.
        code = f"from deepspeed.ops.op_builder import {name}; {name}().jit_load()"
        return subprocess.call([sys.executable, "-c", code])

    with ThreadPoolExecutor() as pool:
        list(pool.map(build, names))
    # This raises what went wrong above, and shows that another process can load them.
    for name in names:
        getattr(builders, name)().load()


def main(name: str, kit: Path, site: Path) -> None:
    install_wheels(kit / "wheel" if name == "overspill" else kit / "carried" / name, site)
    # transformers imports these if they are there, so a broken one must be found and left out.
    if name == "overspill":
        lay_python_over(kit / "python", site)
    elif name == "liger":
        importlib.import_module("liger_kernel.transformers.rms_norm")
    elif name == "trl":
        importlib.import_module("datasets").Dataset.from_dict({"text": ["a"]}).map(dict)
        importlib.import_module("trl.trainer.sft_trainer")
    elif name == "deepspeed":
        compile_deepspeed()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
