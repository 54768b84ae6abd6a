"""Products, broadcasts, reductions and repeats that name axes, and take their sizes from their operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from netrun.errors import require, shape_text
from netrun.plan.compounds import Compound, Expansion
from netrun.plan.graph import Order, Shape, Value
from netrun.plan.ops.elementwise import Sum
from netrun.plan.ops.indexing import Tile
from netrun.plan.ops.linear import BroadcastScale, MatrixProduct, ProductSum, around
from netrun.plan.ops.movement import Concat, Copy, with_size
from netrun.plan.ops.normalization import ChannelAffine
from netrun.plan.ops.rectifier import PReLU
from netrun.plan.ops.spatial.resampling import Interpolate
from netrun.plan.ops.transposition import Transpose

FEW_TILES = 16  # up to this many, a Repeat is a Concat, which is tuned but makes a pass for each


@dataclass(frozen=True)
class Linear(Compound):
    """y = x W' + bias, with the axes of x from `axis` on taken as one. With `transposed`, W' is what is given."""

    axis: int
    transposed: bool = False

    def expand(self, net: Expansion, x: Value, weights: Value, bias: Value | None = None) -> Value:
        (rows, depth, _), outputs = around(x.shape, self.axis, len(x.shape)), weights.shape[self.transposed]
        require(weights.size == depth * outputs, f"{shape_text(weights.shape)} cannot multiply rows of {depth} values")
        product = MatrixProduct(rows, depth, outputs, transposed_b=not self.transposed)
        return net.apply(product, x, weights, bias, shape=(*x.shape[: self.axis], outputs))


@dataclass(frozen=True)
class Scale(Compound):
    """y = x * scale + bias. Either may be None. They match x's axes from `axis` on, and repeat along a size of 1."""

    axis: int

    def expand(self, net: Expansion, x: Value, scale: Value | None, bias: Value | None = None) -> Value:
        given = next(value.shape for value in (scale, bias) if value)
        axes = [axis for axis, size in enumerate(given, self.axis) if x.shape[axis : axis + 1] == (size,)]
        shape = tuple(x.shape[axis] for axis in axes)
        require(
            len(x.shape) >= self.axis + len(given) and math.prod(shape) == math.prod(given),
            f"{shape_text(given)} does not fit a bottom of {shape_text(x.shape)} from axis {self.axis} on",
        )
        if axes == [0, 1] and x.shape[0] == 1:  # a lone sample's channels, which need no other storage order
            axes, shape = [1], shape[1:]
        scale, bias = (value and _reshaped(net, value, shape) for value in (scale, bias))
        if axes == [1]:
            return net.apply(ChannelAffine(), x, None, None, scale, bias)
        if sizes := _sizes_around(x, axes):
            return net.apply(BroadcastScale(sizes), x, scale, bias)
        rows = _as_rows(net, x, axes)
        return _from_rows(net, net.apply(BroadcastScale(around(rows.shape, 0, 1)), rows, scale, bias), x.shape, axes)


@dataclass(frozen=True)
class Reduce(Compound):
    """`coefficient` times the sum or the mean over `axes` of x, or of x * factor. `keep` leaves them, with size 1."""

    axes: Order
    mean: bool = False
    keep: bool = False
    coefficient: float = 1.0

    def expand(self, net: Expansion, x: Value, factor: Value | None = None) -> Value:
        kept = [axis for axis in range(len(x.shape)) if axis not in self.axes]
        shape = tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape) if self.keep or axis in kept)
        if not (sizes := _sizes_around(x, kept)):
            rows = _as_rows(net, x, kept)
            x, factor = rows, rows if factor is x else factor and _as_rows(net, factor, kept)
            sizes = around(rows.shape, 0, 1)
        total = net.apply(ProductSum(sizes), x, factor, shape=shape)
        gain = self.coefficient / (max(sizes[0] * sizes[2], 1) if self.mean else 1)
        return total if gain == 1 else net.apply(Sum((gain,)), total)


@dataclass(frozen=True)
class Rectify(Compound):
    """y = x where x > 0, else slope * x, with a slope for each channel or a scalar for all."""

    def expand(self, net: Expansion, x: Value, slope: Value) -> Value:
        if not slope.shape:  # one for each channel; the gradient adds up
            slope = net.apply(BroadcastScale((x.shape[1], 1, 1)), None, slope, None, shape=x.shape[1:2])
        return net.apply(PReLU(), x, slope)


@dataclass(frozen=True)
class Repeat(Compound):
    """`count` copies of x, one after another along `axis`."""

    axis: int
    count: int

    def expand(self, net: Expansion, x: Value) -> Value:
        if self.count <= FEW_TILES:
            return net.apply(Concat(self.axis), *[x] * self.count)
        outer, inner, _ = around(x.shape, self.axis, len(x.shape))
        shape = with_size(x.shape, self.axis, self.count * x.shape[self.axis])
        return net.apply(Tile((outer, self.count, inner)), x, shape=shape)


@dataclass(frozen=True)
class RepeatPixels(Compound):
    """Each pixel of an image becomes a block of `factors`, its height and width."""

    factors: Shape

    def expand(self, net: Expansion, x: Value) -> Value:
        (count, channels, height, width), (down, across) = x.shape, self.factors
        pixels = net.apply(Repeat(1, across), _as_rows(net, x, (0, 2, 3)))
        lines = net.apply(Repeat(1, down), _reshaped(net, pixels, (count * height, width * across * channels)))
        return _from_rows(net, lines, (count, channels, height * down, width * across), (0, 2, 3))


@dataclass(frozen=True)
class Resize(Compound):
    """An image with the height and width `sides`, interpolated bilinearly with the corner pixels aligned."""

    sides: Shape

    def expand(self, net: Expansion, x: Value) -> Value:
        for axis, side in (3, self.sides[1]), (2, self.sides[0]):
            x = net.apply(Interpolate(axis, x.shape[axis], side), x, shape=with_size(x.shape, axis, side))
        return x


@dataclass(frozen=True)
class InterleaveChannels(Compound):
    """Takes a channel from each of `groups` equal runs in turn: with two, 0 1 2 3 4 5 becomes 0 3 1 4 2 5."""

    groups: int

    def expand(self, net: Expansion, x: Value) -> Value:
        others = 0, *range(2, len(x.shape))
        pixels = _as_rows(net, x, others)
        runs = _reshaped(net, pixels, (pixels.shape[0], self.groups, x.shape[1] // self.groups))
        return _from_rows(net, net.apply(Transpose((0, 2, 1)), runs), x.shape, others)


def _sizes_around(x: Value, axes: Sequence[int]) -> tuple[int, int, int] | None:
    """The numbers of values before, along and after these axes, unless others lie between them."""
    start, stop = (axes[0], axes[-1] + 1) if axes else (len(x.shape),) * 2
    return around(x.shape, start, stop) if stop - start == len(axes) else None


def _reshaped(net: Expansion, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else net.apply(Copy(), x, shape=shape)


def _transposed(net: Expansion, x: Value, order: Order) -> Value:
    return x if list(order) == sorted(order) else net.apply(Transpose(order), x)


def _first(axes: Sequence[int], shape: Shape) -> Order:
    return *axes, *(axis for axis in range(len(shape)) if axis not in axes)


def _as_rows(net: Expansion, x: Value, axes: Sequence[int]) -> Value:
    """A matrix with a row for each place along `axes`. For pixels that is only a view: backends store images so."""
    y = _transposed(net, x, _first(axes, x.shape))
    return _reshaped(net, y, around(y.shape, len(axes), len(y.shape))[:2])


def _from_rows(net: Expansion, rows: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """The inverse of `_as_rows`."""
    order = _first(axes, shape)
    return _transposed(net, _reshaped(net, rows, tuple(shape[axis] for axis in order)), Transpose(order).inverse)
