"""One optimizer class for each kernel in src/optim/kernels, with torch.optim's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.optimizer import ParamsT

from overspill import _native
from overspill.core.optim import hyperparameters
from overspill.core.optim.base import PagedOptimizer

CLASSES: dict[str, type[Any]] = {}


def _make_class(kernel: _native.Kernel) -> type[Any]:
    signature, defaults = hyperparameters.signature_of(kernel), hyperparameters.defaults_of(kernel)
    base = CLASSES.get(kernel.family, PagedOptimizer)  # as in torch.optim, AdamW is an Adam

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        chosen = {name: given.get(name, default) for name, default in defaults.items()}
        PagedOptimizer.__init__(self, given["params"], chosen, given.get("implementation", {}))

    vars(__init__)["__signature__"] = signature
    members: dict[str, Any] = {
        "__init__": __init__,
        "__doc__": kernel.summary,
        "__module__": __name__,
    }
    members |= {"kernel": kernel, "family": kernel.family, "counts_steps": kernel.counts_steps}
    return type(
        kernel.name, (base,), {**members, "state_names": tuple(x.name for x in kernel.state)}
    )


for _kernel in _native.kernels():
    globals()[_kernel.name] = CLASSES[_kernel.name] = _make_class(_kernel)

if TYPE_CHECKING:  # for the classes that other modules name

    class Adam(PagedOptimizer):
        def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None: ...

    AdamW = Adam
    SGD = Adam
    Lion = Adam
    Adagrad = Adam


class AdamW8bit(AdamW):
    """AdamW with 8-bit moments, and for bf16 weights masters of 24 bits."""

    has_8bit_state = True
