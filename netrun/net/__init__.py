"""Wiring by phase and stage; `Net` and `Blob`."""

from netrun.net.net import Net
from netrun.net.runtime.blob import Blob

__all__ = ["Blob", "Net"]
