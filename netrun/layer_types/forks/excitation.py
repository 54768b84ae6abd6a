"""SENet's layer that scales each channel and adds a shortcut."""

import math

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, LayerType, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value


class Axpy(LayerType):
    """a * x + y, where the first bottom, a, has one value for each sample and channel"""

    bottoms = (3, 3)

    def emit(self, net: Builder, a: Value, x: Value, y: Value) -> Value:
        require(
            len(x.shape) >= 2 and x.shape == y.shape and a.shape[:2] == x.shape[:2] and math.prod(a.shape[2:]) == 1,
            "the last two bottoms must have one shape, and the first their samples and channels, but they are "
            + ", ".join(shape_text(value.shape) for value in (a, x, y)),
        )
        a = reshaped(net, a, a.shape[: len(x.shape)])
        return net.apply(ops.Sum((1.0, 1.0)), net.apply(ops.Scale(0), x, a), y)
