"""Memory, and each op bound to a call."""

from netrun.backends.mode import (
    backend_on,
    default_backend,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
    set_threads,
    use_gpu,
)
from netrun.backends.reference import Backend

__all__ = [
    "Backend",
    "backend_on",
    "default_backend",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_precision",
    "set_threads",
    "use_gpu",
]
