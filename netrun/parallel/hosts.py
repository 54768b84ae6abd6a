"""Shares a host's cores among the ranks on it."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from netrun.parallel.team import Team


class Seat(NamedTuple):
    local_rank: int  # among those on its host
    sharers: int  # the ranks that were given the same cores, itself included
    turn: int  # among those
    cores: list[int]


def find_seat(team: Team) -> Seat:
    own = socket.gethostname(), os.sched_getaffinity(0)
    everyone = team.gather(own)
    earlier = everyone[: team.rank]
    local_rank = sum(host == own[0] for host, _ in earlier)
    return Seat(local_rank, everyone.count(own), earlier.count(own), sorted(own[1], key=_hardware_order))


def take_cores(seat: Seat) -> None:
    """Keep to this rank's part of the cores."""
    first, stop = (len(seat.cores) * turn // seat.sharers for turn in (seat.turn, seat.turn + 1))
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), seat.cores[first:stop])


def _hardware_order(core: int) -> tuple[int, ...]:
    """Puts the threads of one core, and the cores of one socket, side by side."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    with suppress(OSError):
        return *(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), core
    return (core,)
