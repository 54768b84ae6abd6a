"""Images as a row for each pixel. That is how the tuned backends store them, so the change of view is cheap."""

import math

from netrun.layer_types.base import Builder, reshaped
from netrun.plan import ops
from netrun.plan.graph import Order, Shape, Value
from netrun.plan.layout import channels_last, plain


def transposed(net: Builder, x: Value, order: Order) -> Value:
    if order == plain(x.shape):
        return x
    return net.apply(ops.Transpose(order), x, shape=tuple(x.shape[axis] for axis in order))


def as_pixels(net: Builder, x: Value) -> Value:
    count, channels, *sides = x.shape
    return reshaped(net, transposed(net, x, channels_last(x.shape)), (count * math.prod(sides), channels))


def as_images(net: Builder, pixels: Value, shape: Shape) -> Value:
    order = channels_last(shape)
    return transposed(net, reshaped(net, pixels, tuple(shape[axis] for axis in order)), ops.Transpose(order).inverse)
