"""The learning rate of each iteration, by a solver's lr_policy."""

import math
from collections.abc import Callable

from netrun.formats.schema import Message

# base_lr's factor, from the solver's definition, the iteration and the number of steps taken.
POLICIES: dict[str, Callable[[Message, int, int], float]] = {
    "fixed": lambda p, iteration, steps: 1,
    "step": lambda p, iteration, steps: p.gamma**steps,
    "multistep": lambda p, iteration, steps: p.gamma**steps,
    "exp": lambda p, iteration, steps: p.gamma**iteration,
    "inv": lambda p, iteration, steps: (1 + p.gamma * iteration) ** -p.power,
    "poly": lambda p, iteration, steps: max(1 - iteration / p.max_iter, 0) ** p.power,
    "sigmoid": lambda p, iteration, steps: 1 / (1 + math.exp(min(-p.gamma * (iteration - p.stepsize), 700))),
}


class Schedule:
    def __init__(self, param: Message) -> None:
        self._param = param
        self.steps = 0  # a solverstate's current_step

    def advance(self, iteration: int) -> float:
        """Returns the rate for this iteration. Call it once for each: "multistep" takes at most one step a call."""
        factor, self.steps = self.factor(iteration), self._steps_at(iteration)
        return self._param.base_lr * factor

    def factor(self, iteration: int) -> float:
        """Returns what base_lr is multiplied by in this iteration, if that is the next."""
        try:
            return POLICIES[self._param.lr_policy](self._param, iteration, self._steps_at(iteration))
        except (OverflowError, ZeroDivisionError):
            return math.inf

    def jump(self, iteration: int) -> None:
        """Takes the steps that the iterations before this one would have."""
        self.steps = sum(value < iteration for value in self._param.stepvalue)

    def _steps_at(self, iteration: int) -> int:
        p = self._param
        if p.lr_policy == "step":
            return iteration // p.stepsize
        due = p.lr_policy == "multistep" and self.steps < len(p.stepvalue) and iteration >= p.stepvalue[self.steps]
        return self.steps + due
