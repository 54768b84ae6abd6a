"""The training loop, its update, schedules and snapshots."""

from netrun.solver.events import Listener, Score, Scores
from netrun.solver.solver import SGDSolver, get_solver

__all__ = ["Listener", "SGDSolver", "Score", "Scores", "get_solver"]
