"""Overspill's Adam, under DeepSpeed's names and with their arguments."""

from overspill.ops.adam.cpu_adam import DeepSpeedCPUAdam
from overspill.ops.adam.fused_adam import FusedAdam

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
