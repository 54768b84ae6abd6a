"""Finds a run's best test, by the solver's best_output, and tells when to stop waiting for a better one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from netrun.errors import located, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import SolverDefinition
from netrun.formats.schema import Message
from netrun.net import Net
from netrun.solver.events import Score


class Best(NamedTuple):
    """A test that no other of the run has beaten."""

    iteration: int
    output: str
    value: float
    loss: float  # of the same test, which breaks ties

    def __str__(self) -> str:
        return f"{self.output} = {self.value:g}, at iteration {self.iteration}"


def check_best_output(solver: SolverDefinition, test_nets: Sequence[Net]) -> None:
    if name := solver.message.best_output:
        outputs = test_nets[0].outputs
        with located(solver.place("best_output")):
            require(name in outputs, f"the test net has no output {name!r}{suggestion(name, outputs, listing=True)}")


def better_of(best: Best | None, param: Message, iteration: int, scores: Sequence[Score]) -> Best | None:
    """Returns the earlier best, unless this test beats it. Of an output with several values, the last counts."""
    score = {score.name: score for score in scores}.get(param.best_output)
    if score is None or math.isnan(score.value):
        return best
    goal = schema.enum_name(param, "best_goal") if param.HasField("best_goal") else None
    sign = 1 if goal == "LOWEST" or (goal is None and score.loss_weight) else -1
    loss = sum(each.value * each.loss_weight for each in scores if each.loss_weight)
    if best and not (sign * score.value, loss) < (sign * best.value, best.loss):
        return best
    return Best(iteration, score.name, score.value, loss)


def out_of_patience(best: Best | None, param: Message, iteration: int) -> bool:
    """Whether `patience` tests have gone by since the best."""
    return best is not None and 0 < param.patience * param.test_interval <= iteration - best.iteration
