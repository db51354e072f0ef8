"""Triton's interpreter follows each argument's `data_ptr()`, as a compiled kernel does. Left alone
it would work on copies."""

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, TensorHandle

from fake_cuda import native


def _check_pointers(_, arguments, keywords):
    for argument in (*arguments, *keywords.values()):
        address = argument.data_ptr() if hasattr(argument, "data_ptr") else 0
        if address and not native.launch_on(address):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return arguments, keywords


def _interpreted(function):
    return lambda x: tl.tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 takes an array of one element for an index, which NumPy 2.5 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def install():
    interpreter._patch_lang_tensor = _patch_tensor
    # The interpreter lacks these of CUDA's library, which Liger and TRL call.
    libdevice.rsqrt = _interpreted(lambda x: 1 / np.sqrt(x))
    libdevice.expm1, libdevice.tanh = _interpreted(np.expm1), _interpreted(np.tanh)
    GridExecutor._init_args_hst = _check_pointers
    GridExecutor._restore_args_dev = lambda *_: None
