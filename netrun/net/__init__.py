"""Wiring by phase and stage; `Net` and `Blob`."""

from netrun.net.blob import Blob
from netrun.net.net import Net

__all__ = ["Blob", "Net"]
