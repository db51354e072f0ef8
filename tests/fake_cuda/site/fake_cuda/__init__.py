"""A `cuda` device for a PyTorch that has no GPU. ../../machine.h says how it behaves.

It takes the place of PyTorch's native CUDA layer, so `torch.cuda` itself is the real one. Nothing
is loaded until the program imports PyTorch.
"""

import importlib
import importlib.abc
import os
import sys

# For each module, the functions of this package that run before it and after it.
_STEPS = {
    "torch._C": ("native.install_hooks", "bindings.install"),
    "torch.distributed.constants": ("nccl.install", None),
    "torch": (None, "kernels.install"),
    "triton": (None, "triton_launch.install"),
}


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    sys.meta_path.insert(0, _Watcher())


def _run(step):
    if step is not None:
        module, function = step.split(".")
        getattr(importlib.import_module(f"{__name__}.{module}"), function)()


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _STEPS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            before, after = _STEPS[name]
            create, execute = spec.loader.create_module, spec.loader.exec_module
            spec.loader.create_module = lambda spec: _run(before) or create(spec)
            spec.loader.exec_module = lambda module: execute(module) or _run(after)
        return spec
