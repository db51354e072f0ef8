"""Shows that Overspill loads and the GPU computes: python -m kit.device SITE RESULTS_FILE."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import torch

import overspill
from kit.results import DEVICE_VARIABLE, append_record

_PACKAGES = ("torch", "transformers", "accelerate", "peft", "triton", "pyarrow", "pytest")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def main(site: Path, file: Path) -> None:
    if not Path(overspill.__file__).is_relative_to(site):
        sys.exit(
            f"{sys.executable} imports {overspill.__file__} in place of the kit's Overspill. "
            "Start the kit with a Python that has no editable install of it."
        )
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU, so there is nothing to test.")
    gpu = torch.cuda.get_device_properties(0)
    os.environ[DEVICE_VARIABLE] = gpu.name
    facts = {
        "gpus": torch.cuda.device_count(),
        "gpu_bytes": gpu.total_memory,
        "cuda": torch.version.cuda,
        "kernel": platform.release(),
        "python": platform.python_version(),
        "packages": {package: _version(package) for package in _PACKAGES},
    }
    append_record(file, {"name": "device", **facts})
    if (total := torch.ones(8, device="cuda").sum().item()) != 8:
        sys.exit(f"On {gpu.name}, eight ones add up to {total}.")
    # The first import from a cold disk is slow, and should not count against a measurement.
    from transformers import LlamaForCausalLM  # noqa: F401


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
