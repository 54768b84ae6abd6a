"""The rectifier whose slopes are learned."""

import math
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.functions import Clip
from netrun.plan.ops.normalization import ChannelSums


class PReLU(Op):
    """y = x where x is positive, else x times its channel's slope. A gradient goes by the `sign` of another value."""

    def compute(self, xp: Any, x: Array, slopes: Array, sign: Array | None = None) -> Array:
        return xp.where((x if sign is None else sign) > 0, x, x * slopes.reshape(-1, *[1] * (x.ndim - 2)))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, slopes = node.inputs
        negative, total, weighted = x.like(), slopes.like(), slopes.like()
        tape.emit(Clip(-math.inf, 0), [x], negative)
        tape.emit(ChannelSums(), (dy, negative, None, None), total, weighted)
        tape.pass_on(slopes, weighted)
        tape.send(x, self, dy, slopes, x)
