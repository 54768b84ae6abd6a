"""How much memory the host has. Its allocations succeed beyond that, and the process is killed when it uses them."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from netrun.errors import DeviceError


@functools.cache
def host_memory() -> int:
    """In bytes: the machine's, or its container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):  # no such cgroup version, or a limit of "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def require_memory(size: int, advice: str = "lower batch_size, and raise iter_size") -> None:
    if size > host_memory():
        raise DeviceError(
            f"out of memory: the net needs at least {size / 2**30:,.1f} GiB, "
            f"but this machine has {host_memory() / 2**30:,.1f}; {advice}"
        )
