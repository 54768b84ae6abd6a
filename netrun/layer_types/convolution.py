"""Layers that slide filters over their bottoms."""

import math

from netrun.errors import require, shape_text
from netrun.formats.definitions.window_options import WINDOW_DEFAULTS, per_axis
from netrun.formats.schema import Message
from netrun.layer_types.base import ANY, Builder, LayerType, axis_of, reshaped
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


def _settings(param: Message, axes: int) -> tuple[Shape, Shape, Shape, Shape, list[int]]:
    """The kernel, stride, pad and dilation, and how far the kernel spans."""
    kernel, stride, pad, dilation = (per_axis(param, name, axes, value) for name, value in WINDOW_DEFAULTS.items())
    return kernel, stride, pad, dilation, [gap * (k - 1) + 1 for k, gap in zip(kernel, dilation, strict=True)]


def _windows(param: Message, sides: Shape) -> ops.Windows:
    kernel, stride, pad, dilation, spans = _settings(param, len(sides))
    padded = [side + 2 * margin for side, margin in zip(sides, pad, strict=True)]
    outputs = tuple((side - span) // step + 1 for side, span, step in zip(padded, spans, stride, strict=True))
    require(
        all(side > 0 for side in outputs),
        f"the kernel spans {shape_text(spans)}, but the bottom, with padding, is only {shape_text(padded)}",
    )
    return ops.Windows(sides, outputs, kernel, stride, pad, dilation)


class Convolution(LayerType):
    """Slides num_output filters over the axes after `axis`. Several bottoms share the filters, one top each.

    An axis of size n gives (n + 2 * pad - dilation * (kernel_size - 1) - 1) // stride + 1 outputs.
    """

    bottoms = tops = (1, ANY)
    options = ("convolution_param",)
    bias_axes: Shape = ()  # those before the outputs, in the stored bias

    def setup(self) -> None:
        require(len(self.definition.top) == len(self.definition.bottom), "give one top for each bottom")

    def filters(self, channels: int) -> tuple[int, int]:
        """The numbers of outputs and of groups."""
        outputs, groups = self.param.num_output, self.param.group
        require(outputs, "num_output is missing or zero")
        require(groups and outputs % groups == 0, f"group ({groups}) must divide num_output ({outputs})")
        require(channels % groups == 0, f"group ({groups}) must divide the bottom's {channels} channels")
        return outputs, groups

    def emit(self, net: Builder, *bottoms: Value) -> list[Value]:
        p, shape = self.param, bottoms[0].shape
        require(all(x.shape == shape for x in bottoms), "the bottoms must have one shape")
        axis = axis_of(bottoms[0], p.axis)
        images = [reshaped(net, x, (math.prod(shape[:axis]), *shape[axis:])) for x in bottoms]
        return [reshaped(net, y, shape[:axis] + y.shape[1:]) for y in self.filter(net, images)]

    def filter(self, net: Builder, images: list[Value]) -> list[Value]:
        p, (_, channels, *sides) = self.param, images[0].shape
        (outputs, groups), windows = self.filters(channels), _windows(p, tuple(sides))
        weights = net.parameter((outputs, channels // groups, *windows.kernel), p.weight_filler)
        bias = net.parameter((*self.bias_axes, outputs), p.bias_filler) if p.bias_term else None
        bias = bias and reshaped(net, bias, (outputs,))
        return [net.apply(ops.Convolution(windows, groups), x, weights, bias) for x in images]


class Deconvolution(Convolution):
    """The transpose of Convolution. Its weights are inputs x outputs/group x kernel.

    An axis of size n gives stride * (n - 1) + dilation * (kernel_size - 1) + 1 - 2 * pad outputs.
    """

    def filter(self, net: Builder, images: list[Value]) -> list[Value]:
        p, (_, channels, *sides) = self.param, images[0].shape
        (outputs, groups), (_, stride, pad, _, spans) = self.filters(channels), _settings(p, len(sides))
        grown = tuple(
            step * (n - 1) + span - 2 * margin for n, step, margin, span in zip(sides, stride, pad, spans, strict=True)
        )
        require(
            all(side > 0 for side in (*grown, *sides)), f"the padding leaves nothing of a bottom of {shape_text(sides)}"
        )
        op = ops.ConvolutionInputGradient(_windows(p, grown), groups)
        weights = net.parameter((channels, outputs // groups, *op.windows.kernel), p.weight_filler)
        results = [net.apply(op, x, weights) for x in images]
        if p.bias_term:
            bias = net.parameter((outputs,), p.bias_filler)
            return [net.apply(ops.ChannelAffine(), y, None, None, None, bias) for y in results]
        return results


class Im2col(LayerType):
    """Lays out the windows that a Convolution would see: each channel becomes one for each place in the kernel."""

    options = ("convolution_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        axis = axis_of(x, self.param.axis)
        windows = _windows(self.param, x.shape[axis + 1 :])
        return net.apply(
            ops.Unfold(windows), x, shape=(*x.shape[:axis], x.shape[axis] * windows.taps, *windows.outputs)
        )
