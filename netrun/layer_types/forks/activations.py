"""The activations that the forks for mobile nets and YOLO add."""

import math

from netrun.layer_types.base import Builder, LayerType
from netrun.plan import ops
from netrun.plan.graph import Value


class ReLU6(LayerType):
    """y = x, limited to between 0 and 6"""

    options = ("relu6_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Clip(-math.inf, 6), net.apply(ops.ReLU(0.0), x))  # unlike Clip, it passes no gradient at 0


class Mish(LayerType):
    """y = x * tanh(log(1 + exp(x)))"""

    options = ("mish_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Product(), x, net.apply(ops.TanH(), net.apply(ops.Softplus(), x)))
