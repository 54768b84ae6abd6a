"""Learning rates."""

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
        """The rate for this iteration. Call it once for each: "multistep" takes at most one step a call."""
        p = self._param
        if p.lr_policy == "step":
            self.steps = iteration // p.stepsize
        elif p.lr_policy == "multistep" and self.steps < len(p.stepvalue) and iteration >= p.stepvalue[self.steps]:
            self.steps += 1
        try:
            return p.base_lr * POLICIES[p.lr_policy](p, iteration, self.steps)
        except (OverflowError, ZeroDivisionError):
            return math.inf
