"""The tuned CPU backend: Numba kernels on channels-last data."""

from netrun.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
