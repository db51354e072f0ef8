"""What the fork server imports once, so that no rank has to."""

import atexit
import gc
import importlib
import sys

MODULES = (
    "ranks_support",
    "overspill.pytorch",
    "overspill.zero",
    "overspill.deepspeed.initializing",
    "overspill.hf.trainer",
    "peft",
    "transformers.generation",
    "transformers.models.llama.modeling_llama",
)

# The benchmarks install torchao, whose import touches the GPU. No fork could use one after that.
sys.modules["torchao"] = None
gc.disable()
for module in MODULES:
    importlib.import_module(module)
# A rank's collector would otherwise walk all these objects, and so copy their pages.
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
gc.enable()
