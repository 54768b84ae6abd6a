"""The training loop, its update, schedules and snapshots."""

from netrun.solver.events import Listener, Score, Scores
from netrun.solver.solver import Solver
from netrun.solver.types import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)

__all__ = [
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Listener",
    "NesterovSolver",
    "RMSPropSolver",
    "SGDSolver",
    "Score",
    "Scores",
    "Solver",
    "get_solver",
]
