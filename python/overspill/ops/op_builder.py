"""Scripts call these to compile DeepSpeed's optimizers ahead of time. Ours come compiled."""

from __future__ import annotations


class _OptimizerBuilder:
    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> None:
        """There is no module of kernels to call: use the optimizers in `overspill.ops`."""


CPUAdamBuilder = FusedAdamBuilder = CPUAdagradBuilder = _OptimizerBuilder
CPULionBuilder = FusedLionBuilder = _OptimizerBuilder
