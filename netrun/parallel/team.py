"""The ranks that train one net together, and which of them this process is. Importing this loads no NumPy."""

from dataclasses import dataclass
from typing import Any, TypeVar

from netrun.errors import NetrunError, require

Item = TypeVar("Item")


class RankError(NetrunError):
    """A rank has failed."""


class RankLostError(RankError):
    """Another rank has gone, for a reason that this one does not know."""


class Team:
    """The communicator interface, and the team of one. Every rank must make the same calls in the same order."""

    rank, size = 0, 1
    killed_without_warning = False  # by its launcher, when that gets a signal

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in the order of the ranks. Items are pickled."""
        return [item]

    def add(self, array: Any, weight: float) -> None:
        """Replace a flat NumPy array by the sum of weight * array over the ranks. All get the same bits."""
        array *= weight

    def abandon(self, cause: str) -> None:
        """Another thread has found the network broken. End the job, if this team's own calls might now hang."""

    def first(self, item: Item | None) -> Item:
        """The item that rank 0 gives."""
        return self.gather(None if self.rank else item)[0]  # type: ignore[return-value]


@dataclass
class Position:
    """This process's place among the ranks, for the solvers built from now on and for Python layers to ask."""

    rank: int = 0
    count: int = 1


position = Position()


def set_solver_count(count: int) -> None:
    require(count >= 1, f"the solver count must be at least 1, not {count}")
    position.count = count


def set_solver_rank(rank: int) -> None:
    require(rank >= 0, f"the solver rank must be at least 0, not {rank}")
    position.rank = rank


def solver_count() -> int:
    return position.count


def solver_rank() -> int:
    return position.rank
