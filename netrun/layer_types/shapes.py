"""Layers that rearrange, select or repeat values."""

import itertools
import math

from netrun.errors import require, shape_text
from netrun.layer_types.base import ANY, Builder, LayerType, axis_of, reshaped
from netrun.plan import ops
from netrun.plan.graph import Value


class Flatten(LayerType):
    """Joins the axes from `axis` to `end_axis` into one."""

    options = ("flatten_param",)
    shares_values = True

    def emit(self, net: Builder, x: Value) -> Value:
        first, last = axis_of(x, self.param.axis), axis_of(x, self.param.end_axis)
        require(first <= last + 1, f"axis ({first}) comes after end_axis ({last})")
        return net.apply(
            ops.Copy(), x, shape=(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
        )


class Reshape(LayerType):
    """Replaces num_axes axes, from `axis` on, by `shape`, in which 0 copies a size and -1 takes what is left."""

    options = ("reshape_param",)
    shares_values = True

    def emit(self, net: Builder, x: Value) -> Value:
        p, axes, asked = self.param, len(x.shape), list(self.param.shape.dim)
        start = p.axis if p.axis >= 0 else axes + p.axis + 1
        stop = axes if p.num_axes == -1 else start + p.num_axes
        require(0 <= start <= stop <= axes, f"axis and num_axes do not fit a bottom of {shape_text(x.shape)}")
        require(asked.count(-1) <= 1 and min(asked, default=0) >= -1, "only one size can be -1, and none less")
        require(0 not in asked[axes - start :], f"a size of 0 copies an axis that {shape_text(x.shape)} does not have")
        shape = [*x.shape[:start], *(size or x.shape[axis] for axis, size in enumerate(asked, start)), *x.shape[stop:]]
        if -1 in shape:
            shape[shape.index(-1)] = x.size // max(-math.prod(shape), 1)
        require(math.prod(shape) == x.size, f"a bottom of {shape_text(x.shape)} cannot take the shape {asked}")
        return net.apply(ops.Copy(), x, shape=tuple(shape))


class Slice(LayerType):
    """Cuts the bottom along `axis`, at each slice_point or else evenly."""

    tops = (1, ANY)
    options = ("slice_param",)

    def emit(self, net: Builder, x: Value) -> list[Value]:
        p, count, old = self.param, len(self.definition.top), self.param.HasField("slice_dim")
        require(not (old and p.HasField("axis")), "give either axis or slice_dim, not both")
        axis = axis_of(x, p.slice_dim if old else p.axis)
        size = x.shape[axis]
        if p.slice_point:
            require(len(p.slice_point) == count - 1, f"{count} tops need {count - 1} slice points")
            rising = all(a < b for a, b in itertools.pairwise([0, *p.slice_point])) and p.slice_point[-1] <= size
            require(rising, f"the slice points must increase, from above 0 to at most {size}")
        else:
            require(size % count == 0, f"axis {axis} has a size of {size}, which does not divide among {count} tops")
        points = [0, *(p.slice_point or (size // count * i for i in range(1, count))), size]
        return [net.apply(ops.Slice(axis, start, stop), x) for start, stop in itertools.pairwise(points)]


class Crop(LayerType):
    """Cuts the first bottom to the sizes of the second, from `axis` on, starting at `offset`."""

    bottoms = (2, 2)
    options = ("crop_param",)

    def emit(self, net: Builder, x: Value, model: Value) -> Value:
        shapes = f"{shape_text(x.shape)} to {shape_text(model.shape)}"
        require(len(x.shape) <= len(model.shape), f"cannot crop {shapes}: the numbers of axes differ")
        axes, offsets = range(axis_of(x, self.param.axis), len(x.shape)), list(self.param.offset) or [0]
        require(len(offsets) in (1, len(axes)), f"give one offset, or one for each of the {len(axes)} cropped axes")
        for axis, offset in zip(axes, itertools.cycle(offsets)):
            require(offset + model.shape[axis] <= x.shape[axis], f"cannot crop {shapes} at an offset of {offset}")
            x = net.apply(ops.Slice(axis, offset, offset + model.shape[axis]), x)
        return x


class Tile(LayerType):
    """Repeats the bottom `tiles` times along `axis`."""

    options = ("tile_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require(self.param.tiles >= 1, "tiles must be at least 1")
        return net.apply(ops.Repeat(axis_of(x, self.param.axis), self.param.tiles), x)


class Split(LayerType):
    """Copies the bottom to each top."""

    tops = (1, ANY)
    shares_values = True

    def emit(self, net: Builder, x: Value) -> list[Value]:
        return [net.apply(ops.Copy(), x) for _ in self.definition.top]


class Silence(LayerType):
    """Reads its bottoms, so that they are not outputs."""

    bottoms, tops = (1, ANY), (0, 0)
    discards = True

    def emit(self, net: Builder, *bottoms: Value) -> list[Value]:
        return []


class BatchReindex(LayerType):
    """y[i] = x[indices[i]]"""

    bottoms = (2, 2)

    def emit(self, net: Builder, x: Value, indices: Value) -> Value:
        require(x.shape and len(indices.shape) == 1, "the first bottom needs an axis, and the second exactly one")
        require(x.shape[0] or not indices.size, "the first bottom has no samples to pick from")
        return net.apply(ops.Gather(0, None), x, indices)


class ArgMax(LayerType):
    """The places of the top_k values along `axis`, or with out_max_val the values. Later places win ties.

    Without `axis` it ranks each sample's values, and out_max_val gives the places and then the values.
    """

    options = ("argmax_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        p, k, flat = self.param, self.param.top_k, not self.param.HasField("axis")
        require(x.shape or not flat, "the bottom must have at least one axis")
        axis = 2 if flat else axis_of(x, p.axis)
        rows = reshaped(net, x, (x.shape[0], 1, math.prod(x.shape[1:]))) if flat else x
        require(1 <= k <= rows.shape[axis], f"top_k must be from 1 to {rows.shape[axis]}, not {k}")
        op = ops.TopK(axis, k)
        net.emit(op, [rows], places := Value(op.output_shape(rows)), values := places.like())
        if not flat:
            return values if p.out_max_val else places
        y = net.apply(ops.Concat(1), places, values) if p.out_max_val else places
        return reshaped(net, y, (*y.shape, *[1] * (len(x.shape) - 3)))
