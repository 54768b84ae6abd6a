"""Layers that join several bottoms, or the values of one."""

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.layer_types.base import ANY, Builder, LayerType, axis_of
from netrun.plan import ops
from netrun.plan.graph import Value


def _mismatch(layer: LayerType, bottoms: tuple[Value, ...], index: int) -> str:
    return " and ".join(f"{layer.definition.bottom[i]!r} is {shape_text(bottoms[i].shape)}" for i in (0, index))


class Eltwise(LayerType):
    """The weighted sum, the product or the maximum of bottoms of one shape."""

    bottoms = (2, ANY)
    options = ("eltwise_param",)

    def setup(self) -> None:
        self.operation = schema.enum_name(self.param, "operation")
        given, count = len(self.param.coeff), len(self.definition.bottom)
        require(given in (0, count), f"expected a coeff for each of the {count} bottoms, but got {given}")
        require(not given or self.operation != "PROD", "coeff applies only to the operation SUM")

    def emit(self, net: Builder, *bottoms: Value) -> Value:
        weights = self.param.coeff or [1.0] * len(bottoms)
        y = bottoms[0]
        for index, x in enumerate(bottoms[1:], 1):
            require(x.shape == y.shape, f"the bottoms must have one shape, but {_mismatch(self, bottoms, index)}")
            if self.operation == "SUM":
                y = net.apply(ops.Sum((weights[0] if index == 1 else 1.0, weights[index])), y, x)
            elif self.operation == "PROD":
                y = net.apply(ops.Product(), y, x)
            else:  # in a tie the second bottom beats the first, and later ones lose
                y = net.apply(ops.Maximum(), *((x, y) if index == 1 else (y, x)))
        return y


class Concat(LayerType):
    """Joins the bottoms along `axis`."""

    bottoms = (1, ANY)
    options = ("concat_param",)

    def emit(self, net: Builder, *bottoms: Value) -> Value:
        old = self.param.HasField("concat_dim")
        require(not (old and self.param.HasField("axis")), "give either axis or concat_dim, not both")
        axis = axis_of(bottoms[0], self.param.concat_dim if old else self.param.axis)
        before, after = bottoms[0].shape[:axis], bottoms[0].shape[axis + 1 :]
        for index, x in enumerate(bottoms):
            fits = len(x.shape) > axis and (x.shape[:axis], x.shape[axis + 1 :]) == (before, after)
            require(fits, f"the bottoms may differ only along axis {axis}, but {_mismatch(self, bottoms, index)}")
        return net.apply(ops.Concat(axis), *bottoms)


class Reduction(LayerType):
    """coeff times the SUM, ASUM, SUMSQ or MEAN of the axes from `axis` on."""

    options = ("reduction_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        axes, operation = range(axis_of(x, self.param.axis), len(x.shape)), schema.enum_name(self.param, "operation")
        op = ops.Reduce(tuple(axes), mean=operation == "MEAN", coefficient=self.param.coeff)
        return net.apply(op, net.apply(ops.Abs(), x) if operation == "ASUM" else x, x if operation == "SUMSQ" else None)
