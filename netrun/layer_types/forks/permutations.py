"""The forks' layers that reorder axes, channels or pixels."""

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, LayerType, axis_of, require_axes, reshaped
from netrun.plan import ops
from netrun.plan.graph import Order, Value


class Permute(LayerType):
    """Puts the axes in `order`. Those that it leaves out follow as they were."""

    options = ("permute_param",)
    field = "order"

    def order(self, axes: int) -> Order:
        given = list(getattr(self.param, self.field))
        distinct = len(set(given)) == len(given) and set(given) <= set(range(axes))
        require(distinct, f"{self.field} must name different axes, each below {axes}, but it is {given}")
        return *given, *(axis for axis in range(axes) if axis not in given)

    def emit(self, net: Builder, x: Value) -> Value:
        order = self.order(len(x.shape))
        return net.apply(ops.Copy() if list(order) == sorted(order) else ops.Transpose(order), x)


class Transpose(Permute):
    """Another name for Permute, with the order in `dim`."""

    options = ("transpose_param",)
    field = "dim"


class Reverse(LayerType):
    """Reverses the order along `axis`."""

    options = ("reverse_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        return net.apply(ops.Reverse(axis_of(x, self.param.axis)), x)


class Flip(LayerType):
    """Mirrors an image: left to right with flip_width, and upside down with flip_height."""

    options = ("flip_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require_axes(x, 4)
        x = net.apply(ops.Reverse(2), x) if self.param.flip_height else x
        return net.apply(ops.Reverse(3) if self.param.flip_width else ops.Copy(), x)


class Reorg(LayerType):
    """YOLOv2's move of stride x stride pixels into channels, in Darknet's own order, or with `reverse` out of them."""

    options = ("reorg_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require_axes(x, 4)
        (samples, channels, height, width), step = x.shape, self.param.stride
        require(step, "stride is missing or zero")
        fits = channels % step**2 == 0 and (self.param.reverse or height % step == width % step == 0)
        require(fits, f"a bottom of {shape_text(x.shape)} does not divide by a stride of {step}")
        few = channels // step**2
        if self.param.reverse:
            parts, order = (step, step, few, height, width), (0, 3, 4, 1, 5, 2)
            shape = samples, few, height * step, width * step
        else:
            parts, order = (few, height, step, width, step), (0, 3, 5, 1, 2, 4)
            shape = samples, channels * step**2, height // step, width // step
        return reshaped(net, net.apply(ops.Transpose(order), reshaped(net, x, (samples, *parts))), shape)


class ShuffleChannel(LayerType):
    """Interleaves `group` equal runs of channels: with two, 0 1 2 3 4 5 becomes 0 3 1 4 2 5."""

    options = ("shuffle_channel_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        groups, channels = self.param.group, x.shape[axis_of(x, 1)]
        require(
            groups and channels % groups == 0, f"group ({groups}) must divide the channels of {shape_text(x.shape)}"
        )
        return net.apply(ops.InterleaveChannels(groups), x)
