"""Triton's interpreter follows each argument's `data_ptr()`, as a compiled kernel does. Left alone
it would work on copies."""

from triton.runtime.interpreter import GridExecutor

from fake_cuda import native


def _check_pointers(_, arguments, keywords):
    for argument in (*arguments, *keywords.values()):
        address = argument.data_ptr() if hasattr(argument, "data_ptr") else 0
        if address and not native.launch_on(address):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return arguments, keywords


def install():
    GridExecutor._init_args_hst = _check_pointers
    GridExecutor._restore_args_dev = lambda *_: None
