"""The training loop, its update, schedules and snapshots."""

# ruff: noqa: F401
# mypy: implicit-reexport

from netrun.solver.events import Listener, Score, Scores
from netrun.solver.solver import Solver
from netrun.solver.types import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    AdamWSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)
