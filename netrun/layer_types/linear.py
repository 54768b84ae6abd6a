"""Layers that multiply by, add or look up a learned blob."""

import math

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, axis_of, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value


def unit_rows(net: Builder, weights: Value, eps: float, stored: bool) -> Value:
    """The weights with rows of length 1. If `stored`, every pass leaves them so, as the forks for faces do."""
    return net.apply((ops.StoredUnitRows if stored else ops.UnitRows)(eps), weights)


class InnerProduct(LayerType):
    """y = x W' + b, with the axes of x from `axis` on taken as one. With `transpose`, W' is what is stored.

    With `normalize`, each pass first scales the stored rows to a length of 1. A second bottom takes the place of W.
    """

    bottoms = (1, 2)
    options = ("inner_product_param",)

    def emit(self, net: Builder, x: Value, given: Value | None = None) -> Value:
        p, axis = self.param, axis_of(x, self.param.axis)
        depth, outputs = math.prod(x.shape[axis:]), given.shape[axis_of(given, 0)] if given else p.num_output
        require(outputs, "num_output is missing or zero")
        require(not (p.transpose and (given or p.normalize)), "transpose rules out normalize and a second bottom")
        if given:
            require(given.size == outputs * depth, f"the second bottom's rows must have {depth} values, like x's")
            weights = reshaped(net, given, (outputs, depth))
        else:
            weights = net.parameter((depth, outputs) if p.transpose else (outputs, depth), p.weight_filler)
            weights = unit_rows(net, weights, 1e-6, self.training) if p.normalize else weights
        bias = net.parameter((outputs,), p.bias_filler) if p.bias_term else None
        return net.apply(ops.Linear(axis, p.transpose), x, weights, bias)


class Embed(LayerType):
    """y = W[x] + b: each of x's whole numbers, below input_dim, picks a row of num_output values."""

    options = ("embed_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        p = self.param
        require(p.num_output and p.input_dim, "num_output and input_dim must be at least 1")
        y = net.apply(ops.Gather(0, None), net.parameter((p.input_dim, p.num_output), p.weight_filler), x)
        if p.bias_term:
            return net.apply(ops.Scale(len(x.shape)), y, None, net.parameter((p.num_output,), p.bias_filler))
        return y


class Broadcasting(LayerType, abstract=True):
    """Its operand is a second bottom or else is learned, and matches x's axes from `axis` on."""

    bottoms = (1, 2)

    def operand(self, net: Builder, x: Value, given: Value | None, default: float) -> tuple[int, Value]:
        p = self.param
        axis = 0 if given and not given.shape else axis_of(x, p.axis)
        if given is None:
            require(
                -1 <= p.num_axes <= len(x.shape) - axis, f"num_axes {p.num_axes} does not fit {shape_text(x.shape)}"
            )
            shape = x.shape[axis:] if p.num_axes == -1 else x.shape[axis : axis + p.num_axes]
            given = net.parameter(shape, p.filler if p.HasField("filler") else schema.FillerParameter(value=default))
        require(
            x.shape[axis : axis + len(given.shape)] == given.shape,
            f"{shape_text(given.shape)} does not fit a bottom of {shape_text(x.shape)} from axis {axis} on",
        )
        return axis, given


class Scale(Broadcasting):
    """y = x * scale + bias. The scale is learned or is a second bottom, and matches x's axes from `axis` on."""

    options = ("scale_param",)

    def emit(self, net: Builder, x: Value, scale: Value | None = None) -> Value:
        axis, scale = self.operand(net, x, scale, 1)
        bias = net.parameter(scale.shape, self.param.bias_filler) if self.param.bias_term else None
        return net.apply(ops.Scale(axis), x, scale, bias)


class Bias(Broadcasting):
    """y = x + bias. The bias is learned or is a second bottom, and matches x's axes from `axis` on."""

    options = ("bias_param",)

    def emit(self, net: Builder, x: Value, bias: Value | None = None) -> Value:
        axis, bias = self.operand(net, x, bias, 0)
        return net.apply(ops.Scale(axis), x, None, bias)


class PReLU(LayerType):
    """y = x where x > 0, else slope * x, with a learned slope for each channel or, with channel_shared, for all."""

    options = ("prelu_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require(len(x.shape) >= 2, "the bottom must have at least 2 axes")
        p, filler = self.param, schema.optional(self.param, "filler") or schema.FillerParameter(value=0.25)
        return net.apply(ops.Rectify(), x, net.parameter(() if p.channel_shared else x.shape[1:2], filler))


class Parameter(LayerType):
    """A learned blob as a top."""

    bottoms = (0, 0)
    options = ("parameter_param",)

    def emit(self, net: Builder) -> Value:
        return net.apply(
            ops.Copy(), net.parameter(tuple(self.param.shape.dim), schema.optional(self.param, "blob_filler"))
        )
