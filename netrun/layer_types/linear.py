"""Layers that multiply by a learned blob."""

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, axis_of
from netrun.plan import ops
from netrun.plan.graph import Value
from netrun.plan.ops.linear import around


class InnerProduct(LayerType):
    """y = x W' + b, with the axes of x from `axis` on taken as one. With `transpose`, W' is what is stored."""

    options = ("inner_product_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        p, axis = self.param, axis_of(x, self.param.axis)
        require(p.num_output, "num_output is missing or zero")
        rows, depth, _ = around(x.shape, axis, len(x.shape))
        weights = net.parameter((depth, p.num_output) if p.transpose else (p.num_output, depth), p.weight_filler)
        bias = net.parameter((p.num_output,), p.bias_filler) if p.bias_term else None
        product = ops.MatrixProduct(rows, depth, p.num_output, transposed_b=not p.transpose)
        return net.apply(product, x, weights, bias, shape=(*x.shape[:axis], p.num_output))


class Scale(LayerType):
    """y = x * scale + bias. The scale is learned or is a second bottom, and matches x's axes from `axis` on."""

    bottoms = (1, 2)
    options = ("scale_param",)

    def emit(self, net: Builder, x: Value, scale: Value | None = None) -> Value:
        p = self.param
        axis = 0 if scale and not scale.shape else axis_of(x, p.axis)
        if scale is None:
            require(
                -1 <= p.num_axes <= len(x.shape) - axis, f"num_axes {p.num_axes} does not fit {shape_text(x.shape)}"
            )
            shape = x.shape[axis:] if p.num_axes == -1 else x.shape[axis : axis + p.num_axes]
            scale = net.parameter(shape, p.filler if p.HasField("filler") else schema.FillerParameter(value=1))
        stop = axis + len(scale.shape)
        require(
            x.shape[axis:stop] == scale.shape,
            f"a scale of {shape_text(scale.shape)} does not fit a bottom of {shape_text(x.shape)} from axis {axis} on",
        )
        bias = net.parameter(scale.shape, p.bias_filler) if p.bias_term else None
        if (axis, stop) == (1, 2):
            return net.apply(ops.ChannelAffine(), x, None, None, scale, bias)
        return net.apply(ops.BroadcastScale(around(x.shape, axis, stop)), x, scale, bias)
