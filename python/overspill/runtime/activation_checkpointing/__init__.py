from overspill.runtime.activation_checkpointing import checkpointing

__all__ = ["checkpointing"]
