"""A scratch folder that holds all that a run installs and writes, and the parts' environment."""

import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

KIT = Path(__file__).resolve().parents[1]

_IN_RAM = {"tmpfs", "ramfs", "devtmpfs"}


def roomiest_folder() -> Path:
    """Of the usual places for scratch files, that on a disk with the most room."""
    usual = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.getcwd()]
    usable = [Path(name).resolve() for name in usual if is_usable(Path(name))]
    if not usable:
        raise OSError(f"None of {', '.join(usual)} can hold programs. Name a --scratch folder.")
    # Whole GiB, so that of two on one disk the first wins.
    return max(usable, key=lambda it: (not is_in_ram(it), shutil.disk_usage(it).free >> 30))


def is_usable(folder: Path) -> bool:
    writable = folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)
    return writable and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def is_in_ram(folder: Path) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[it] for it in (folder, *folder.parents) if it in mounts), "") in _IN_RAM


class Workspace:
    def __init__(self, parent: Path) -> None:
        # Short, because the paths of Unix sockets in it are limited to 107 bytes.
        self.root = Path(tempfile.mkdtemp(prefix="kit", dir=parent.resolve()))
        self.tree = self.root / "tree"  # the parts' working folder: a copy that they may write to
        self._has_bytecode = _has_bytecode()
        for name in ("benchmarks", "kit", "tests"):
            copy_folder(KIT / name, self.tree / name)
        for name in ("README.md", "pyproject.toml"):
            shutil.copyfile(KIT / name, self.tree / name)

    def site(self, name: str) -> Path:
        """Where Overspill, or a carried package with its needs, is installed."""
        return self.root / "site" / name

    def scratch(self, part: str) -> Path:
        """Goes when the part ends."""
        return self.root / part

    def environment(self, part: str, packages: Sequence[str]) -> dict[str, str]:
        """`packages` names the carried ones that the part may import."""
        caches, sites = self.root / "caches", [self.site(name) for name in ("overspill", *packages)]
        caches.mkdir(exist_ok=True)
        variables = {
            # Without a network, each look at the hub or at a host's name would wait and retry.
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(_hub_cache()),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "RES_OPTIONS": "timeout:1 attempts:1",
            **os.environ,
            "TMPDIR": str(self.scratch(part)),
            "XDG_CACHE_HOME": str(caches),
            "HF_HOME": str(caches / "huggingface"),
            "CUDA_CACHE_PATH": str(caches / "cuda"),
            "TORCH_EXTENSIONS_DIR": str(caches / "extensions"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
        }

        def prepend(name: str, folders: Sequence[Path]) -> None:
            variables[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))

        prepend("PYTHONPATH", sites)
        prepend("PATH", [self.site("overspill") / "bin", Path(sys.executable).parent])
        if "deepspeed" in packages:
            for name in ("CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH"):
                prepend(name, [KIT / "carried/deepspeed/libaio"])
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        if not self._has_bytecode:
            # Else each of dozens of processes would compile PyTorch and transformers anew.
            variables["PYTHONPYCACHEPREFIX"] = str(caches / "bytecode")
        return variables

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def copy_folder(source: Path, target: Path) -> None:
    """Without the modes, which may be read-only."""
    for file in source.rglob("*"):
        if file.is_file():
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _hub_cache() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")))
    return Path(os.environ.get("HF_HOME", cache / "huggingface")) / "hub"


def _has_bytecode() -> bool:
    """uv installs none. A bare `import transformers` would not have written this file's."""
    package = importlib.util.find_spec("transformers")
    assert package and package.origin
    module = Path(package.origin).with_name("trainer.py")
    return os.path.exists(importlib.util.cache_from_source(module))
