"""Starts ranks on this host, and sees that they end together. The process that calls `launch` is none of them."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait

from netrun.parallel.failures import cause_of, cause_of_exit
from netrun.parallel.local import LocalTeam, new_uid
from netrun.parallel.signals import EFFECTS, RELAYED, handled
from netrun.parallel.team import RankError, RankLostError, Team

GRACE_SECONDS = 3  # after one rank fails, for the others to tidy up and say what they know
PR_SET_PDEATHSIG = 1


def launch(work: Callable[[Team], None], size: int, effects: Mapping[int, str] = EFFECTS) -> None:
    """Run `work`, which must pickle, in each of `size` new processes. The first failure ends all, and is raised.

    A terminal signals all these processes and `kill` only one. So the ranks ignore the terminal's signals, and get
    their `effects` from here, as those of RELAYED.
    """
    context, uid = multiprocessing.get_context("spawn"), new_uid()  # CUDA does not survive a fork
    pipes = [context.Pipe(duplex=False) for _ in range(size)]
    ranks = [
        context.Process(target=_run, args=(work, uid, rank, size, sender, os.getpid()))
        for rank, (_, sender) in enumerate(pipes)
    ]

    relayed: set[str] = set()

    def relay(effect: str) -> None:
        relayed.add(effect)
        number = next(number for number in RELAYED if RELAYED[number] == effect)
        for process in ranks if effect == "stop" else ranks[:1]:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    resource_tracker.ensure_running()  # starting it would unblock signals
    try:
        with handled(effects, relay):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [*EFFECTS, *RELAYED])
            try:
                for process in ranks:
                    process.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            _supervise(ranks, [receiver for receiver, _ in pipes])
    except RankError:
        if "stop" in relayed and any(process.exitcode == -signal.SIGTERM for process in ranks):
            raise KeyboardInterrupt from None  # it came before the training began
        raise
    finally:
        for process in ranks:
            if process.pid:
                process.kill()
                process.join()


def _supervise(ranks: list[multiprocessing.context.SpawnProcess], pipes: list[Connection]) -> None:
    causes: dict[int, tuple[bool, str]] = {}  # by rank: whether it only followed another, and its message
    running, deadline = set(range(len(ranks))), float("inf")
    while running and time.monotonic() < deadline:
        # It needs a timeout, as a rank's own children keep its sentinel open.
        wait([*(ranks[rank].sentinel for rank in running), *pipes], 0.2)
        for rank in list(running):
            code = ranks[rank].exitcode
            if pipes[rank].poll():
                causes[rank] = pipes[rank].recv()
            if code is not None:
                running.remove(rank)
            if code:
                causes.setdefault(rank, (False, cause_of_exit(code)))
        if causes:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if causes:
        rank = min(causes, key=lambda rank: (causes[rank][0], rank))
        alike = list(causes.values()) == [causes[rank]] * len(ranks)
        raise RankError(f"rank {rank}: " * (not alike) + causes[rank][1])


def _run(work: Callable[[Team], None], uid: str, rank: int, size: int, pipe: Connection, parent: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before that
        return
    for number in {*EFFECTS, *RELAYED} - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        work(LocalTeam(uid, rank, size))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except BaseException as error:
        pipe.send((isinstance(error, RankLostError), cause_of(error)))
        sys.exit(1)
