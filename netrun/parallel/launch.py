"""Starts ranks on this host, and sees that they end together. The process that calls `launch` is none of them."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

from netrun import system
from netrun.parallel.failures import cause_of, cause_of_exit
from netrun.parallel.local import LocalTeam, new_uid
from netrun.parallel.signals import EFFECTS, deliver, handled
from netrun.parallel.team import RankError, RankLostError, Team

GRACE_SECONDS = 3  # after one rank fails, for the others to tidy up and say what they know
TICK_SECONDS = 0.05
STOPPED_EARLY = 75  # the exit status of a rank that was asked to stop before it had begun to train
RANK_EFFECTS: Mapping[int, str] = dict.fromkeys(system.STOP_SIGNALS, "stop")  # of the signals that a rank gets itself


def launch(work: Callable[[Team], None], size: int, effects: Mapping[int, str] = EFFECTS) -> None:
    """Run `work`, which must pickle, in each of `size` new processes. The first failure ends all, and is raised.

    A terminal signals all these processes and `kill` only one. So the ranks ignore the terminal's signals, and get
    the `effects` from here, through a pipe each. A rank ends when its pipe closes, so none outlives this process.
    """
    context, uid = multiprocessing.get_context("spawn"), new_uid()  # CUDA does not survive a fork
    pipes, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
    ranks = [context.Process(target=_run, args=(work, uid, rank, size, end)) for rank, end in enumerate(ends)]

    relayed: set[str] = set()

    def relay(effect: str) -> None:
        relayed.add(effect)
        for pipe in pipes if effect == "stop" else pipes[:1]:
            pipe.send(effect)

    try:
        with handled(effects, relay):
            with system.shielding_children(list(EFFECTS)):
                for process in ranks:
                    process.start()
            _supervise(ranks, list(pipes))
    except RankError:
        early = STOPPED_EARLY, *(-number for number in RANK_EFFECTS)
        if "stop" in relayed and any(process.exitcode in early for process in ranks):
            raise KeyboardInterrupt from None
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
        time.sleep(TICK_SECONDS)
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


def _run(work: Callable[[Team], None], uid: str, rank: int, size: int, pipe: Connection) -> None:
    for number in EFFECTS.keys() - RANK_EFFECTS.keys():
        signal.signal(number, signal.SIG_IGN)
    system.unshield()
    system.write_utf8()
    finished = threading.Event()
    threading.Thread(target=_listen, args=(pipe, finished), name="netrun-launcher", daemon=True).start()
    try:
        work(LocalTeam(uid, rank, size))
    except BaseException as error:
        pipe.send((isinstance(error, RankLostError), cause_of(error)))
        sys.exit(1)
    finally:
        finished.set()
        for number in RANK_EFFECTS:
            signal.signal(number, signal.SIG_IGN)


def _listen(pipe: Connection, finished: threading.Event) -> None:
    with suppress(EOFError, OSError):
        while True:
            effect = pipe.recv()
            if not deliver(effect) and effect == "stop" and not finished.is_set():
                os._exit(STOPPED_EARLY)
    os._exit(1)
