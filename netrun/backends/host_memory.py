"""How much memory the host has. Its allocations succeed beyond that, and the process is killed when it uses them."""

import functools

from netrun import system
from netrun.errors import DeviceError

host_memory = functools.cache(system.usable_memory)


def require_memory(size: int, advice: str = "lower batch_size, and raise iter_size") -> None:
    if size > host_memory():
        raise DeviceError(
            f"out of memory: the net needs at least {size / 2**30:,.1f} GiB, "
            f"but this machine has {host_memory() / 2**30:,.1f}; {advice}"
        )
