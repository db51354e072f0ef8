import torch

from overspill.zero import GatheredParameters, Init, ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus"]


def register_external_parameter(module: torch.nn.Module, parameter: torch.Tensor) -> None:
    """Needless: any module may use any parameter."""


unregister_external_parameter = register_external_parameter
