"""DeepSpeed's training loop, and the calls that save and load a run of either loop."""

from overspill.engine.loop import Engine

__all__ = ["Engine"]
