"""Layers that keep their bottom's shape and have no parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.errors import require
from netrun.layer_types.base import Builder, LayerType, axis_of
from netrun.plan import ops
from netrun.plan.graph import Value


class ReLU(LayerType):
    """y = x where x > 0, else negative_slope * x"""

    options = ("relu_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.ReLU(self.param.negative_slope), x)


class Sigmoid(LayerType):
    """y = 1 / (1 + exp(-x))"""

    options = ("sigmoid_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Sigmoid(), x)


class TanH(LayerType):
    """y = tanh(x)"""

    options = ("tanh_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.TanH(), x)


class Power(LayerType):
    """y = (shift + scale * x) ** power"""

    options = ("power_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Power(self.param.power, self.param.scale, self.param.shift), x)


class Softmax(LayerType):
    """y = exp(x) / the sum of exp(x) along `axis`"""

    options = ("softmax_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Softmax(axis_of(x, self.param.axis)), x)


class Dropout(LayerType):
    """In training, zeroes each value with probability dropout_ratio and divides the rest by 1 - dropout_ratio."""

    options = ("dropout_param",)

    def setup(self) -> None:
        ratio = self.param.dropout_ratio
        require(0 <= ratio < 1, f"dropout_ratio must be at least 0 and less than 1, not {ratio:g}")

    def emit(self, net: Builder, x: Value) -> Value:
        if self.training:
            return net.apply(ops.Dropout(self.param.dropout_ratio), x, net.feed(x.shape[:1] or (1,), "uint32"))
        return x if self.definition.top == self.definition.bottom else net.apply(ops.Copy(), x)

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        key = np.uint32(randomness.derive(self.context.seed, *moment) % 2**32)
        return [randomness.draw(key, np.arange(values[0].size, dtype=np.uint32))]
