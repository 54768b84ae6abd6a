"""pycaffe's solver class for each update rule, such as SGDSolver."""

from collections.abc import Collection

from netrun.formats.definitions.prototxt import read_solver
from netrun.formats.files import PathLike
from netrun.plan.ops import Rule
from netrun.solver import settings
from netrun.solver.solver import Solver


class SGDSolver(Solver):
    own_rule = Rule.SGD


class NesterovSolver(Solver):
    own_rule = Rule.Nesterov


class AdaGradSolver(Solver):
    own_rule = Rule.AdaGrad


class RMSPropSolver(Solver):
    own_rule = Rule.RMSProp


class AdaDeltaSolver(Solver):
    own_rule = Rule.AdaDelta


class AdamSolver(Solver):
    own_rule = Rule.Adam


class AdamWSolver(Solver):
    own_rule = Rule.AdamW


def get_solver(solver_file: PathLike, *, keep: Collection[str] | None = None) -> Solver:
    """The solver of the type that the file asks for."""
    definition = read_solver(solver_file)
    rule = settings.rule_of(definition)
    return next(kind for kind in Solver.__subclasses__() if kind.own_rule == rule)(definition, keep=keep)
