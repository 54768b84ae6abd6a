"""Words why a rank ended."""

import signal
import traceback

from netrun import system
from netrun.errors import NetrunError


def cause_of(error: BaseException) -> str:
    """netrun's own errors explain themselves. Any other, as from a Python layer, needs its traceback."""
    if isinstance(error, NetrunError):
        return str(error)
    if isinstance(error, MemoryError | KeyboardInterrupt):
        return "out of memory" if isinstance(error, MemoryError) else "interrupted"
    return "".join(traceback.format_exception(error)).rstrip()


def cause_of_exit(code: int) -> str:
    """Why a process ended, from its exit code as multiprocessing gives it."""
    if code >= 0:
        return f"it exited with status {code}"
    hint = ", as happens when the host runs out of memory" * (-code in system.KILL_SIGNALS)
    return f"it was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
