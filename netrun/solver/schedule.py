"""The learning rate of each iteration, by a solver's lr_policy."""

import math
from collections.abc import Callable
from typing import NamedTuple

from netrun.formats.schema import Message

# base_lr's factor, from the solver's definition, the iteration and the number of steps taken.
POLICIES: dict[str, Callable[[Message, int, int], float]] = {
    "fixed": lambda p, iteration, steps: 1,
    "step": lambda p, iteration, steps: p.gamma**steps,
    "multistep": lambda p, iteration, steps: p.gamma**steps,
    "plateau": lambda p, iteration, steps: p.gamma**steps,
    "cosine": lambda p, iteration, steps: _cosine(iteration - p.rampup_interval, p.max_iter - p.rampup_interval),
    "exp": lambda p, iteration, steps: p.gamma**iteration,
    "inv": lambda p, iteration, steps: (1 + p.gamma * iteration) ** -p.power,
    "poly": lambda p, iteration, steps: max(1 - iteration / p.max_iter, 0) ** p.power,
    "sigmoid": lambda p, iteration, steps: 1 / (1 + math.exp(min(-p.gamma * (iteration - p.stepsize), 700))),
}


def _cosine(done: int, length: int) -> float:
    return (1 + math.cos(math.pi * done / length)) / 2 if done < length else 0


class Plateau(NamedTuple):
    """The least loss so far, and the iteration of that or of a later step of the rate."""

    least_loss: float = math.inf
    since: int = 0


class Schedule:
    """A solver's rates: the warm-up, then the policy, and never less than min_lr."""

    def __init__(self, param: Message) -> None:
        self._param = param
        self.steps = 0  # a solverstate's current_step
        self.plateau = Plateau()

    def observe(self, iteration: int, loss: float) -> None:
        """Takes an iteration's loss, before its `advance` if a plateau is due to end, and else at any later time."""
        if self._param.lr_policy == "plateau" and loss < self.plateau.least_loss:
            self.plateau = Plateau(loss, iteration)

    def plateau_ends(self, iteration: int) -> bool:
        """Whether the rate takes a step in this iteration, unless a loss that is yet to be observed is the least."""
        p = self._param
        waiting = p.lr_policy == "plateau" and self.steps < len(p.plateau_winsize)
        return waiting and iteration >= max(self.plateau.since + p.plateau_winsize[self.steps], p.rampup_interval)

    def advance(self, iteration: int) -> float:
        """Returns the rate for this iteration. Call it once for each: "multistep" takes at most one step a call."""
        rate, steps = self.rate(iteration), self._steps_at(iteration)
        if self.plateau_ends(iteration):
            self.plateau = self.plateau._replace(since=iteration)
        self.steps = steps
        return rate

    def rate(self, iteration: int) -> float:
        """Returns the rate of this iteration, if that is the next."""
        factor, start = self.line(iteration)
        rate = start + (self._param.base_lr - start) * factor
        return max(rate, self._param.min_lr) if self._param.min_lr else rate

    def line(self, iteration: int) -> tuple[float, float]:
        """Returns how far this iteration's rate is on the way to base_lr, and the rate at which that way starts."""
        p = self._param
        if iteration < p.rampup_interval:
            return (iteration / p.rampup_interval) ** p.rampup_power, p.rampup_lr
        try:
            factor = POLICIES[p.lr_policy](p, iteration, self._steps_at(iteration))
        except (OverflowError, ZeroDivisionError):
            factor = math.inf
        return factor, p.min_lr if p.lr_policy in ("poly", "cosine") else 0

    def jump(self, iteration: int) -> None:
        """Takes the steps that the iterations before this one would have."""
        if self._param.lr_policy != "plateau":
            self.steps = sum(value < iteration for value in self._param.stepvalue)
        self.plateau = self.plateau._replace(since=iteration)

    def _steps_at(self, iteration: int) -> int:
        p = self._param
        if p.lr_policy == "step":
            return iteration // p.stepsize
        due = p.lr_policy == "multistep" and self.steps < len(p.stepvalue) and iteration >= p.stepvalue[self.steps]
        return self.steps + (due or self.plateau_ends(iteration))
