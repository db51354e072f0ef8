"""Packages that only some jobs need."""

import importlib.util

from overspill import _native

_EXTRAS = {"accelerate": "hf", "bitsandbytes": "qlora", "peft": "lora", "trl": "trl"}


class MissingExtraError(_native.ConfigError, ImportError):
    """Also an ImportError, which is what scripts that can do without it catch."""


def require(package: str, user: str) -> None:
    """Raises unless the package is installed. Does not import it."""
    if importlib.util.find_spec(package) is None:
        raise MissingExtraError(
            f"{user} needs {package}, which is not installed. Run `pip install {package}`, or "
            f"install Overspill with its extra `{_EXTRAS[package]}`.",
        )
