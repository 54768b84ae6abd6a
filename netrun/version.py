"""The version of netrun."""

__version__ = "0.1.0"
