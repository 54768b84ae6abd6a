"""Nets: what follows from their definitions, how they run, and the `Net` and `Blob` that programs use."""

from netrun.net.net import Net
from netrun.net.runtime.blob import Blob

__all__ = ["Blob", "Net"]
