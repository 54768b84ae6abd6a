"""The backends, which hold memory and bind each op to a call: the reference, the CPU and the GPU."""

# ruff: noqa: F401
# mypy: implicit-reexport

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
