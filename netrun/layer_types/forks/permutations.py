"""The forks' layers that reorder axes or channels."""

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, LayerType, axis_of
from netrun.plan import ops
from netrun.plan.graph import Order, Value


class Permute(LayerType):
    """Puts the axes in `order`. Those that it leaves out follow as they were."""

    options = ("permute_param",)

    def order(self, axes: int) -> Order:
        given = list(self.param.order)
        distinct = len(set(given)) == len(given) and max(given, default=-1) < axes
        require(distinct, f"order must name different axes, each below {axes}, but it is {given}")
        return *given, *(axis for axis in range(axes) if axis not in given)

    def emit(self, net: Builder, x: Value) -> Value:
        order = self.order(len(x.shape))
        return net.apply(ops.Copy() if list(order) == sorted(order) else ops.Transpose(order), x)


class ShuffleChannel(LayerType):
    """Interleaves `group` equal runs of channels: with two, 0 1 2 3 4 5 becomes 0 3 1 4 2 5."""

    options = ("shuffle_channel_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        groups, channels = self.param.group, x.shape[axis_of(x, 1)]
        require(
            groups and channels % groups == 0, f"group ({groups}) must divide the channels of {shape_text(x.shape)}"
        )
        return net.apply(ops.InterleaveChannels(groups), x)
