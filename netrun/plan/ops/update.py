"""The solver's ops. They work on the flat buffers that hold all the parameters."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from netrun.plan.graph import Array, Op


class SumOfSquares(Op):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.square(x, dtype="float64").sum()


class Rule(IntEnum):
    """Named as a solver's `type`."""

    SGD = 0
    Nesterov = 1
    AdaGrad = 2
    RMSProp = 3
    AdaDelta = 4
    Adam = 5

    @property
    def histories(self) -> int:
        return 2 if self in (Rule.AdaDelta, Rule.Adam) else 1


def apply_rule(
    rule: int, sqrt: Any, g: Array, step: Any, first: Array, second: Array, m: float, m2: float, delta: float
) -> tuple[Array, Array, Array]:
    """The update, and the two histories after it. Adam's correction of its moments is part of the step.

    The CPU's kernel compiles this very function for its vectors, which must come first in a product or a sum.
    """
    if rule == Rule.SGD or rule == Rule.Nesterov:
        velocity = first * m + g * step
        return velocity if rule == Rule.SGD else velocity * (1 + m) - first * m, velocity, second
    if rule == Rule.AdaGrad or rule == Rule.RMSProp:
        first = first + g * g if rule == Rule.AdaGrad else first * m + g * g * (1 - m)
        return g * step / (sqrt(first) + delta), first, second
    if rule == Rule.AdaDelta:
        first = first * m + g * g * (1 - m)
        move = g * sqrt((second + delta) / (first + delta))
        return move * step, first, second * m + move * move * (1 - m)
    if rule == Rule.Adam:
        first, second = first * m + g * (1 - m), second * m2 + g * g * (1 - m2)
        return first * step / (sqrt(second) + delta), first, second
    raise ValueError("unknown update rule")


@dataclass(frozen=True)
class Update(Op):
    """weights -= the rule's update, from g = gradient * factor + decay * weights and a step of rate * lr_mult.

    The buffers are cut into equal blocks, and `multipliers` has each one's (lr_mult, decay). Nothing changes in a block
    whose lr_mult is 0, or anywhere if the loss is not finite. Given the gradient's sum of `squares`, its norm is first
    cut to `clip`. With `l1` the decay multiplies the weights' signs. With `leave_update` the gradient ends up holding
    the update, as in Caffe. An output, if the node has one, is a copy of the weights that follows their changes.
    """

    rule: Rule
    factor: float
    clip: float
    l1: bool
    momentum: float  # the first history's decay; rms_decay for RMSProp
    momentum2: float
    delta: float
    leave_update: bool
    changes_inputs = True

    def __post_init__(self) -> None:
        apply_rule(self.rule, math.sqrt, 0, 0, 0, 0, 0, 0, 1)  # a kernel could not report an unknown rule

    def compute(
        self, xp: Any, rate: Array, loss: Array, squares: Array | None, multipliers: Array, *buffers: Array
    ) -> Any:
        weights, gradient, *histories = (
            buffer.reshape(len(multipliers), -1) for buffer in buffers if buffer is not None
        )
        lr_mult, decay = multipliers[:, :1], multipliers[:, 1:]
        factor = self.factor
        if squares is not None:
            factor = xp.where(xp.sqrt(squares) > self.clip, factor * self.clip / xp.sqrt(squares), factor)
        g = gradient * factor + decay * (xp.sign(weights) if self.l1 else weights)
        settings = self.momentum, self.momentum2, self.delta
        update, *later = apply_rule(self.rule, xp.sqrt, g, rate * lr_mult, histories[0], histories[-1], *settings)
        active = (lr_mult != 0) & xp.isfinite(loss)
        for history, values in zip(histories, later, strict=False):
            history[...] = xp.where(active, values, history)
        weights -= xp.where(active, update, 0)
        if self.leave_update:
            gradient[...] = xp.where(active, update, gradient)
        return weights
