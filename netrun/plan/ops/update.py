"""The solver's ops. They work on the flat buffers that hold all the parameters."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Op


class SumOfSquares(Op):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.square(x, dtype="float64").sum()


@dataclass(frozen=True)
class MomentumUpdate(Op):
    """history = momentum * history + rate * lr_mult * (gradient * factor + decay * weights); weights -= history

    The buffers are cut into equal blocks, and `multipliers` has each one's (lr_mult, decay). Nothing changes in a block
    whose lr_mult is 0, or anywhere if the loss is not finite. Given the gradient's sum of `squares`, its norm is first
    cut to `clip`. With `l1` the decay multiplies the weights' signs. With `leave_update` the gradient ends up holding
    the update, as in Caffe.
    """

    factor: float
    clip: float
    l1: bool
    momentum: float
    leave_update: bool
    changes_inputs = True

    def compute(
        self, xp: Any, rate: Array, loss: Array, squares: Array | None, multipliers: Array, *buffers: Array
    ) -> Any:
        weights, gradient, history = (buffer.reshape(len(multipliers), -1) for buffer in buffers)
        lr_mult, decay = multipliers[:, :1], multipliers[:, 1:]
        factor = self.factor
        if squares is not None:
            factor = xp.where(xp.sqrt(squares) > self.clip, factor * self.clip / xp.sqrt(squares), factor)
        total = gradient * factor + decay * (xp.sign(weights) if self.l1 else weights)
        active = (lr_mult != 0) & xp.isfinite(loss)
        history[...] = xp.where(active, self.momentum * history + rate * lr_mult * total, history)
        weights -= xp.where(active, history, 0)
        if self.leave_update:
            gradient[...] = xp.where(active, history, gradient)
        return ()
