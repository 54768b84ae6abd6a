"""Memory, and each op bound to a call."""

from netrun.backends.reference import Backend
from netrun.errors import require

__all__ = ["Backend", "default_backend", "set_mode_cpu", "set_threads"]

_threads: int | None = None


def set_mode_cpu() -> None:
    """Run on the CPU. That is the only device so far, so this exists for the scripts that call it."""


def set_threads(count: int | None) -> None:
    """How many threads the nets built from now on use. None, the default, means every core that is allowed."""
    global _threads
    require(count is None or count >= 1, f"the number of threads must be at least 1, not {count}")
    _threads = count


def default_backend() -> Backend:
    from netrun.backends.cpu import CpuBackend  # Numba is slow to import

    return CpuBackend(_threads)
