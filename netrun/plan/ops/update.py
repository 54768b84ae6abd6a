"""The solver's ops. They work on the flat buffers that hold all the parameters."""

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
        update, *later = self.apply_rule(xp, g, rate * lr_mult, histories[0], histories[-1])
        active = (lr_mult != 0) & xp.isfinite(loss)
        for history, values in zip(histories, later, strict=True):
            history[...] = xp.where(active, values, history)
        weights -= xp.where(active, update, 0)
        if self.leave_update:
            gradient[...] = xp.where(active, update, gradient)
        return weights

    def apply_rule(self, xp: Any, g: Array, step: Array, first: Array, second: Array) -> tuple[Array, ...]:
        """The update, then the new histories. Adam's correction of its moments is part of the rate."""
        m, delta = self.momentum, self.delta
        if self.rule in (Rule.SGD, Rule.Nesterov):
            velocity = m * first + step * g
            return velocity if self.rule == Rule.SGD else (1 + m) * velocity - m * first, velocity
        if self.rule == Rule.Adam:
            first, second = m * first + (1 - m) * g, self.momentum2 * second + (1 - self.momentum2) * g * g
            return step * first / (xp.sqrt(second) + delta), first, second
        first = first + g * g if self.rule == Rule.AdaGrad else m * first + (1 - m) * g * g
        if self.rule == Rule.AdaDelta:
            move = g * xp.sqrt((second + delta) / (first + delta))
            return step * move, first, m * second + (1 - m) * move * move
        return step * g / (xp.sqrt(first) + delta), first
