"""Layers that reduce each window of an image to one value."""

import math

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.window_options import has_kernel, per_axis
from netrun.layer_types.base import Builder, Drawing, require_axes, reshaped
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


def pooling_windows(sides: Shape, kernel: Shape, stride: Shape, pad: Shape, round_up: bool = True) -> ops.Windows:
    """Caffe's pooling windows over an image of this height and width."""
    outputs = []
    for side, k, step, margin in zip(sides, kernel, stride, pad, strict=True):
        require(margin < k, f"pad ({margin}) must be less than the kernel size ({k})")
        count = (side + 2 * margin - k + (step - 1) * round_up) // step + 1
        require(count > 0, f"the kernel is {shape_text(kernel)}, but the bottom is only {shape_text(sides)}")
        if (count - 1) * step >= side + margin:
            require(any(pad), f"with a stride of {step}, the last window lies outside the {shape_text(sides)} bottom")
            count -= 1
        outputs.append(count)
    return (ops.RoundedUpWindows if round_up else ops.Windows)(sides, tuple(outputs), kernel, stride, pad, (1, 1))


class Pooled(Drawing, abstract=True):
    def pool(self, net: Builder, x: Value, windows: ops.Windows) -> list[Value]:
        method, y = schema.enum_name(self.param, "pool"), Value(x.shape[:2] + windows.outputs)
        require(method == "MAX" or len(self.definition.top) == 1, "only MAX pooling has a second top")
        require(method != "STOCHASTIC" or not any(windows.pad), "STOCHASTIC pooling cannot be padded")
        if method == "MAX":
            op = ops.MaxPool(windows)
            net.emit(op, [x], y, *(winners := op.further_outputs(y)))
            return [y, net.apply(ops.MaxPoolPositions(windows), *winners)]
        if method == "STOCHASTIC" and self.training:
            return [net.apply(ops.StochasticPool(windows), x, self.keys(net, x))]
        return [net.apply((ops.AveragePool if method == "AVE" else ops.ExpectedPool)(windows), x)]


class Pooling(Pooled):
    """The maximum, the average or a STOCHASTIC pick of each window. MAX's second top tells where each maximum was.

    An axis of size n gives (n + 2 * pad - kernel_size) / stride + 1 outputs, rounded up unless round_mode is FLOOR
    or ceil_mode is false. A bottom of five axes is pooled along its last three.
    """

    tops = (1, 2)
    options = ("pooling_param",)

    def setup(self) -> None:
        p = self.param
        require(not (p.HasField("round_mode") and p.HasField("ceil_mode")), "give round_mode or ceil_mode, not both")
        self.rounds_up = p.ceil_mode and schema.enum_name(p, "round_mode") == "CEIL"

    def emit(self, net: Builder, x: Value) -> list[Value]:
        if len(x.shape) != 5:
            require_axes(x, 4)
        p, sides = self.param, x.shape[2:]
        stride, pad = per_axis(p, "stride", len(sides), 1), per_axis(p, "pad", len(sides), 0)
        if p.global_pooling:
            plain = not has_kernel(p) and max(stride) == 1 and not any(pad)
            require(plain, "global_pooling takes no kernel, stride or pad")
        kernel = sides if p.global_pooling else per_axis(p, "kernel_size", len(sides), None)
        windows = pooling_windows(sides[-2:], kernel[-2:], stride[-2:], pad[-2:], self.rounds_up)
        if len(sides) == 2:
            return self.pool(net, x, windows)
        require(p.pool != p.STOCHASTIC and len(self.definition.top) == 1, "five axes allow MAX or AVE, and one top")
        # First within each frame, and then across the frames.
        samples, channels, frames = x.shape[:3]
        y = self.pool(net, reshaped(net, x, (samples, channels * frames, *sides[1:])), windows)[0]
        if (kernel[0], stride[0], pad[0]) != (1, 1, 0):
            columns = frames, math.prod(windows.outputs)
            across = pooling_windows(columns, (kernel[0], 1), (stride[0], 1), (pad[0], 0), self.rounds_up)
            y, frames = self.pool(net, reshaped(net, y, (samples, channels, *columns)), across)[0], across.outputs[0]
        return [reshaped(net, y, (samples, channels, frames, *windows.outputs))]


class SPP(Pooled):
    """Pools over grids of 1, 2 x 2, 4 x 4... bins, pyramid_height of them, and joins the flattened results."""

    options = ("spp_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require_axes(x, 4)
        require(1 <= self.param.pyramid_height <= 16, "pyramid_height must be from 1 to 16")
        levels, sides = [], x.shape[2:]
        for bins in (2**level for level in range(self.param.pyramid_height)):
            kernel = tuple(-(-side // bins) for side in sides)
            pad = tuple((k * bins - side + 1) // 2 for k, side in zip(kernel, sides, strict=True))
            levels.append(self.pool(net, x, pooling_windows(sides, kernel, kernel, pad))[0])
        if len(levels) == 1:
            return levels[0]
        rows = [reshaped(net, y, (y.shape[0], math.prod(y.shape[1:]))) for y in levels]
        return net.apply(ops.Concat(1), *rows)
