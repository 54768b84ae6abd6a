import math

from netrun.errors import require, shape_text
from netrun.layer_types.base import ANY, Builder, LayerType, axis_of
from netrun.layer_types.windows import per_axis
from netrun.plan import ops
from netrun.plan.graph import Value


class Convolution(LayerType):
    """Slides num_output filters over the axes after `axis`. Several bottoms share the filters, one top each.

    An axis of size n gives (n + 2 * pad - dilation * (kernel_size - 1) - 1) // stride + 1 outputs.
    """

    bottoms = tops = (1, ANY)
    options = ("convolution_param",)

    def setup(self) -> None:
        outputs, groups = self.param.num_output, self.param.group
        require(outputs, "num_output is missing or zero")
        require(groups and outputs % groups == 0, f"group ({groups}) must divide num_output ({outputs})")
        require(len(self.definition.top) == len(self.definition.bottom), "give one top for each bottom")

    def emit(self, net: Builder, *bottoms: Value) -> list[Value]:
        p, shape = self.param, bottoms[0].shape
        require(all(x.shape == shape for x in bottoms), "the bottoms must have one shape")
        axis = axis_of(bottoms[0], p.axis)
        batch, channels, windows = shape[:axis], shape[axis], self._windows(shape[axis + 1 :])
        require(channels % p.group == 0, f"group ({p.group}) must divide the bottom's {channels} channels")
        weights = net.parameter((p.num_output, channels // p.group, *windows.kernel), p.weight_filler)
        bias = net.parameter((p.num_output,), p.bias_filler) if p.bias_term else None

        def reshaped(value: Value, shape: tuple[int, ...]) -> Value:
            return value if value.shape == shape else net.apply(ops.Copy(), value, shape=shape)

        def convolve(x: Value) -> Value:
            x, result = reshaped(x, (math.prod(batch), *shape[axis:])), (p.num_output, *windows.outputs)
            y = net.apply(ops.Convolution(windows, p.group), x, weights, bias, shape=(x.shape[0], *result))
            return reshaped(y, batch + result)

        return [convolve(x) for x in bottoms]

    def _windows(self, sides: tuple[int, ...]) -> ops.Windows:
        defaults = {"kernel_size": None, "stride": 1, "pad": 0, "dilation": 1}
        kernel, stride, pad, dilation = (
            per_axis(self.param, name, len(sides), value) for name, value in defaults.items()
        )
        spans = [gap * (k - 1) + 1 for k, gap in zip(kernel, dilation, strict=True)]
        padded = [side + 2 * margin for side, margin in zip(sides, pad, strict=True)]
        outputs = tuple((side - span) // step + 1 for side, span, step in zip(padded, spans, stride, strict=True))
        require(
            min(outputs, default=1) > 0,
            f"the kernel spans {shape_text(spans)}, but the bottom, with padding, is only {shape_text(padded)}",
        )
        return ops.Windows(sides, outputs, kernel, stride, pad, dilation)
