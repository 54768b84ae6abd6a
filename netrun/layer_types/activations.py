"""Layers that keep their bottom's shape and have no parameters."""

import math

from netrun.errors import require
from netrun.layer_types.base import Builder, Drawing, LayerType, axis_of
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
        return net.apply(ops.Power(self.param.scale, self.param.shift, self.param.power), x)


class AbsVal(LayerType):
    """y = abs(x)"""

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Abs(), x)


class BNLL(LayerType):
    """y = log(1 + exp(x))"""

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Softplus(), x)


class ELU(LayerType):
    """y = x where x > 0, else alpha * (exp(x) - 1)"""

    options = ("elu_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.ELU(self.param.alpha), x)


class Swish(LayerType):
    """y = x * sigmoid(beta * x)"""

    options = ("swish_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Swish(self.param.beta), x)


class Clip(LayerType):
    """y = x, limited to between min and max"""

    options = ("clip_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require(
            self.param.IsInitialized() and self.param.min <= self.param.max, "give a min, and a max that is no less"
        )
        return net.apply(ops.Clip(self.param.min, self.param.max), x)


class Threshold(LayerType):
    """y = 1 where x > threshold, else 0"""

    options = ("threshold_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Threshold(self.param.threshold), x)


def _natural_log(base: float) -> float:
    require(base == -1 or base > 0, f"base must be above 0, or -1 for e, not {base:g}")
    return 1 if base == -1 else math.log(base)


class Exp(LayerType):
    """y = base ** (shift + scale * x)"""

    options = ("exp_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        factor = _natural_log(self.param.base)
        return net.apply(ops.Exp(factor * self.param.scale, factor * self.param.shift), x)


class Log(LayerType):
    """y = the logarithm of shift + scale * x, to `base`"""

    options = ("log_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require(self.param.base != 1, "base cannot be 1")
        return net.apply(ops.Log(self.param.scale, self.param.shift, 1 / _natural_log(self.param.base)), x)


class Softmax(LayerType):
    """y = exp(x) / the sum of exp(x) along `axis`"""

    options = ("softmax_param",)
    gives_probabilities = True

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Softmax(axis_of(x, self.param.axis)), x)


class Dropout(Drawing):
    """In training, zeroes each value with probability dropout_ratio and divides the rest by 1 - dropout_ratio.

    With scale_train false, both phases give 1 - dropout_ratio times as much. sample_weights_test drops in tests too.
    """

    options = ("dropout_param",)

    def setup(self) -> None:
        ratio = self.param.dropout_ratio
        self.drops = self.training or self.param.sample_weights_test
        unused = not self.drops and self.param.scale_train
        require(unused or 0 <= ratio < 1, f"dropout_ratio must be at least 0 and less than 1, not {ratio:g}")
        self.gain = 1.0 if self.param.scale_train else 1 - ratio

    def emit(self, net: Builder, x: Value) -> Value:
        y = net.apply(ops.Dropout(self.param.dropout_ratio), x, self.keys(net, x)) if self.drops else x
        y = y if self.gain == 1 else net.apply(ops.Sum((self.gain,)), y)
        return net.apply(ops.Copy(), x) if y is x and self.definition.top != self.definition.bottom else y
