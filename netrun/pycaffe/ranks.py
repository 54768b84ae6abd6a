"""What scripts in the manner of Caffe's python/train.py use to train in several processes on one host."""

import time

from netrun.backends.mode import synchronize
from netrun.errors import require
from netrun.net.runtime.executor import GradientSum
from netrun.parallel.local import LocalTeam, new_uid
from netrun.parallel.team import set_solver_count, set_solver_rank, solver_count, solver_rank
from netrun.solver import Solver

__all__ = [
    "NCCL",
    "Timer",
    "has_nccl",
    "set_multiprocess",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
]


class NCCL(GradientSum):
    """Joins a solver to the others that are given this `uid`, and waits for them. On the CPU it uses shared memory."""

    @staticmethod
    def new_uid() -> bytes:
        return new_uid().encode()

    def __init__(self, solver: Solver, uid: bytes | str) -> None:
        uid = uid.decode(errors="replace") if isinstance(uid, bytes) else uid
        require(isinstance(uid, str) and "-" in uid, "the uid must be what NCCL.new_uid() returned")
        self._solver = solver
        solver.join(LocalTeam(uid, solver_rank(), solver_count()))

    def bcast(self) -> None:
        """Give every rank the weights of rank 0."""
        self._solver.take_first_weights()


class Timer:
    """A stopwatch that waits for the GPU, if one is in use, when it starts and stops."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._ms = 0.0

    def start(self) -> None:
        if self._started is None:
            synchronize()
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            synchronize()
            self._ms, self._started = 1000 * (time.perf_counter() - self._started), None

    @property
    def ms(self) -> float:
        """From the last start to its stop. Reading it stops the timer."""
        self.stop()
        return self._ms


def has_nccl() -> bool:
    """Whether the class NCCL works, which it always does."""
    return True


def set_multiprocess(value: bool) -> None:
    """Does nothing: each rank is always a process."""
