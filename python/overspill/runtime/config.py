from typing import Any

from overspill import unsupported
from overspill._core import ConfigError

DeepSpeedConfigError = ConfigError


def __getattr__(name: str) -> Any:
    return unsupported.attribute(__name__, name)
