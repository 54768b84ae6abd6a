"""The solver's ops. They work on flat stretches of the parameter buffers."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Op


class SumOfSquares(Op):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.square(x, dtype="float64").sum()


@dataclass(frozen=True)
class MomentumUpdate(Op):
    """history = momentum * history + rate * lr_mult * (gradient * factor + decay * weights); weights -= history

    `step` holds (rate, factor), which change from one iteration to the next. With `l1` the decay multiplies the
    weights' signs. With `leave_update` the gradient ends up holding the update, as in Caffe.
    """

    lr_mult: float
    decay: float
    l1: bool
    momentum: float
    leave_update: bool
    changes_inputs = True

    def compute(self, xp: Any, step: Array, weights: Array, gradient: Array, history: Array) -> Any:
        total = gradient * step[1] + self.decay * (xp.sign(weights) if self.l1 else weights)
        history[...] = self.momentum * history + step[0] * self.lr_mult * total
        weights -= history
        if self.leave_update:
            gradient[...] = history
        return ()
