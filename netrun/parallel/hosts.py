"""Shares a host's cores among the ranks on it."""

import socket
from typing import NamedTuple

from netrun import system
from netrun.parallel.team import Team


class Seat(NamedTuple):
    local_rank: int  # among those on its host
    sharers: int  # the ranks that were given the same cores, itself included
    turn: int  # among those
    cores: list[int]


def find_seat(team: Team) -> Seat:
    own = socket.gethostname(), system.allowed_cores()
    everyone = team.gather(own)
    earlier = everyone[: team.rank]
    local_rank = sum(host == own[0] for host, _ in earlier)
    return Seat(local_rank, everyone.count(own), earlier.count(own), own[1])


def take_cores(seat: Seat) -> None:
    """Keep to this rank's part of the cores."""
    first, stop = (len(seat.cores) * turn // seat.sharers for turn in (seat.turn, seat.turn + 1))
    system.keep_to_cores(seat.cores[first:stop])
