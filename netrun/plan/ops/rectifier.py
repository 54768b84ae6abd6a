"""The rectifier whose slopes are learned."""

import math
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.functions import Clip
from netrun.plan.ops.normalization import ChannelSums


class PReLU(Op):
    """y = x where `sign` is positive, else x times its channel's slope. Only a gradient has a sign that is not x."""

    def compute(self, xp: Any, x: Array, sign: Array, slopes: Array) -> Array:
        return xp.where(sign > 0, x, x * slopes.reshape(-1, *[1] * (x.ndim - 2)))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, _, slopes = node.inputs
        negative, total, weighted = x.like(), slopes.like(), slopes.like()
        tape.emit(Clip(-math.inf, 0), [x], negative)
        tape.emit(ChannelSums(), (dy, negative, None, None), total, weighted)
        tape.pass_on(slopes, weighted)
        tape.send(x, self, dy, x, slopes)
