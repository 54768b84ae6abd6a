from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, require_axes
from netrun.layer_types.windows import per_axis
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


class Pooling(LayerType):
    """The maximum or average of each window. A second top of MAX tells where in its plane each maximum was.

    An axis of size n gives (n + 2 * pad - kernel_size) / stride + 1 outputs, rounded up unless round_mode is FLOOR.
    """

    tops = (1, 2)
    options = ("pooling_param",)

    def setup(self) -> None:
        self.method = schema.enum_name(self.param, "pool")
        require(self.method != "STOCHASTIC", "netrun does not have STOCHASTIC pooling yet")
        require(self.method == "MAX" or len(self.definition.top) == 1, "only MAX pooling has a second top")

    def emit(self, net: Builder, x: Value) -> list[Value]:
        require_axes(x, 4)
        windows = self._windows(x.shape[2:])
        y = Value(x.shape[:2] + windows.outputs)
        if self.method == "AVE":
            net.emit(ops.AveragePool(windows), [x], y)
            return [y]
        winners = Value(y.shape, "uint8" if windows.taps <= 256 else "int32")
        net.emit(ops.MaxPool(windows), [x], y, winners)
        return [y, net.apply(ops.MaxPoolPositions(windows), winners)]

    def _windows(self, sides: Shape) -> ops.Windows:
        p = self.param
        stride, pad = per_axis(p, "stride", 2, 1), per_axis(p, "pad", 2, 0)
        if p.global_pooling:
            sized = any(map(p.HasField, ("kernel_size", "kernel_h", "kernel_w")))
            require(not sized and stride == (1, 1) and pad == (0, 0), "global_pooling takes no kernel, stride or pad")
        kernel = sides if p.global_pooling else per_axis(p, "kernel_size", 2, None)
        outputs = []
        for side, k, step, margin in zip(sides, kernel, stride, pad, strict=True):
            require(margin < k, f"pad ({margin}) must be less than the kernel size ({k})")
            count = (
                side + 2 * margin - k + (step - 1 if schema.enum_name(p, "round_mode") == "CEIL" else 0)
            ) // step + 1
            require(count > 0, f"the kernel is {shape_text(kernel)}, but the bottom is only {shape_text(sides)}")
            if (count - 1) * step >= side + margin:
                require(
                    any(pad), f"with a stride of {step}, the last window lies outside the {shape_text(sides)} bottom"
                )
                count -= 1
            outputs.append(count)
        return ops.Windows(sides, tuple(outputs), kernel, stride, pad, (1, 1))
