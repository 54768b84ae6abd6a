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
    AdamW = 6

    @property
    def histories(self) -> int:
        return 2 if self in (Rule.AdaDelta, Rule.Adam, Rule.AdamW) else 1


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
    if rule == Rule.Adam or rule == Rule.AdamW:
        first, second = first * m + g * (1 - m), second * m2 + g * g * (1 - m2)
        return first * step / (sqrt(second) + delta), first, second
    raise ValueError("unknown update rule")


@dataclass(frozen=True)
class Update(Op):
    """weights -= the rule's update, from g = gradient * factor + decay * weights and a step of rate * lr_mult.

    `rates` holds the rate, a rate of decay, and a factor of delta. AdamW leaves the decay out of g, and adds it to the
    update at that second rate. Any `average` of the weights then moves this `share` of the way to them.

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
    share: float = 0
    changes_inputs = True

    def __post_init__(self) -> None:
        apply_rule(self.rule, math.sqrt, 0, 0, 0, 0, 0, 0, 1)  # a kernel could not report an unknown rule

    def compute(
        self, xp: Any, rates: Array, loss: Array, squares: Array | None, multipliers: Array, *buffers: Array
    ) -> Any:
        blocks: list[Any] = [buffer if buffer is None else buffer.reshape(len(multipliers), -1) for buffer in buffers]
        weights, gradient, first, second, average = blocks
        histories = [first] if second is None else [first, second]
        lr_mult, decay = multipliers[:, :1], multipliers[:, 1:]
        factor = self.factor
        if squares is not None:
            factor = xp.where(xp.sqrt(squares) > self.clip, factor * self.clip / xp.sqrt(squares), factor)
        decayed = decay * (xp.sign(weights) if self.l1 else weights)
        g = gradient * factor + (0 if self.rule == Rule.AdamW else decayed)
        settings = self.momentum, self.momentum2, self.delta * rates[2]
        update, *later = apply_rule(self.rule, xp.sqrt, g, rates[0] * lr_mult, first, histories[-1], *settings)
        if self.rule == Rule.AdamW:
            update += decayed * (rates[1] * lr_mult)
        active = (lr_mult != 0) & xp.isfinite(loss)
        for history, values in zip(histories, later, strict=False):
            history[...] = xp.where(active, values, history)
        weights -= xp.where(active, update, 0)
        if average is not None:
            average += xp.where(active, (weights - average) * self.share, 0)
        if self.leave_update:
            gradient[...] = xp.where(active, update, gradient)
        return weights
