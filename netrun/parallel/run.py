"""Runs a command's work on each of its ranks: this process, new ones on this host, or those of an MPI launcher.

Importing this loads no NumPy, so that a rank can choose its cores first.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from netrun import system
from netrun.errors import require
from netrun.logs import log
from netrun.parallel.hosts import Seat, find_seat, take_cores
from netrun.parallel.launch import RANK_EFFECTS, launch
from netrun.parallel.mpi import MpiTeam, announced_ranks
from netrun.parallel.signals import EFFECTS
from netrun.parallel.team import Team, set_solver_count, set_solver_rank


class Devices(NamedTuple):
    """What to train on. With neither `gpus` nor `workers`, the solver's solver_mode decides."""

    gpus: Sequence[int] = ()
    workers: int | None = None
    threads: int | None = None  # of each rank
    precision: str | None = None


class Rank(NamedTuple):
    team: Team
    local_rank: int
    gpu: int | None
    cpu: bool  # whether solver_mode is overruled
    effects: Mapping[int, str]  # of the signals that it is to handle


def on_ranks(work: Callable[[Rank], None], devices: Devices, effects: Mapping[int, str] = EFFECTS) -> None:
    """Run `work`, which must pickle, on each rank."""
    gpus, workers = devices.gpus, devices.workers
    require(not (gpus and workers), "give --gpu or --workers, not both")
    require(len(set(gpus)) == len(gpus), "--gpu names a GPU twice")
    if announced_ranks() > 1:
        require(not workers, "the MPI launcher starts the ranks, so leave out --workers")
        MpiTeam().run(functools.partial(_work, work, devices, effects))
    elif (size := workers or len(gpus)) > 1:
        launch(functools.partial(_work, work, devices, RANK_EFFECTS), size, effects)
    else:
        _work(work, devices, effects, Team())


def _work(work: Callable[[Rank], None], devices: Devices, effects: Mapping[int, str], team: Team) -> None:
    seat, threads = find_seat(team), devices.threads
    if team.rank:
        log.setLevel(logging.ERROR)
    if seat.sharers > 1 and not devices.gpus:
        threads = _share_cores(seat, threads)
    from netrun.backends import set_precision, set_threads

    if threads:
        set_threads(threads)
    if devices.precision:
        set_precision(devices.precision)
    set_solver_count(team.size)
    set_solver_rank(team.rank)
    # A launcher that shows each rank only its own GPU calls it 0 in all of them.
    gpu = devices.gpus[seat.local_rank % len(devices.gpus)] if devices.gpus else None
    work(Rank(team, seat.local_rank, gpu, bool(devices.workers), effects))


def _share_cores(seat: Seat, threads: int | None) -> int:
    """Returns the number of threads to use."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads or max(len(seat.cores) // seat.sharers, 1)))  # for BLAS
    threads = threads or max(system.usable_cores() // seat.sharers, 1)
    if threads * seat.sharers <= len(seat.cores):
        take_cores(seat)
    return threads
