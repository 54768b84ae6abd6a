"""Ranks that an MPI launcher has started, on any number of hosts."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from netrun.extras import extra
from netrun.parallel.failures import cause_of
from netrun.parallel.team import Item, RankError, Team


def announced_ranks() -> int:
    """How many ranks the launcher of this process has started, if there is one."""
    # MPICH and its relatives, and `srun --mpi=pmi2`; Open MPI; `srun --mpi=pmix`.
    names = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", *["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ)
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)


class MpiTeam(Team):
    killed_without_warning = True

    def __init__(self) -> None:
        try:
            self._mpi = extra("mpi4py.MPI")
        except RuntimeError as error:  # it lists the files that it has tried
            raise RankError(
                f"mpi4py finds no MPI library ({str(error).splitlines()[-1]}); load the launcher's own, "
                "as with `module load`, or name it in MPI4PY_LIBMPI"
            ) from None
        self._world, self._ending = self._mpi.COMM_WORLD, threading.Lock()
        self.rank, self.size = self._world.rank, self._world.size
        if self.size != announced_ranks():
            raise RankError(
                f"the launcher started {announced_ranks()} ranks, but mpi4py finds {self.size}; "
                f"use the launcher of the library that it loads, {self._mpi.get_vendor()[0]}"
            )

    def gather(self, item: Item) -> list[Item]:
        return self._world.allgather(item)

    def add(self, array: Any, weight: float) -> None:
        array *= weight
        self._world.Allreduce(self._mpi.IN_PLACE, array)

    def run(self, work: Callable[[Team], None]) -> None:
        """Do the work as one of MPI's ranks.

        If this rank fails, it says why and has MPI end the job: the others would wait for it for ever.
        """
        try:
            work(self)
        except BaseException as error:
            self.abandon(cause_of(error))

    def abandon(self, cause: str) -> None:
        with self._ending:
            time.sleep(1 if self.rank else 0)  # where all fail alike, rank 0 speaks for them
            print(f"netrun: error: rank {self.rank}: {cause}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # the launcher drops what it has not yet passed on
            self._world.Abort(1)
