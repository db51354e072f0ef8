"""Whole models in the store: building, loading, spilling, and keeping the ranks' alike."""

from overspill.model import ddp

ddp.install()
