"""DeepSpeed's `ops`. Nothing here compiles at run time."""

from typing import Any

from overspill import unsupported
from overspill.ops import adagrad, adam, lion

__all__ = ["adagrad", "adam", "lion"]


def __getattr__(name: str) -> Any:
    return unsupported.attribute(__name__, name)
