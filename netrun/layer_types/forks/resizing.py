"""The forks' layers that change an image's size."""

import math

from netrun.errors import require, shape_text
from netrun.formats.definitions.window_options import per_axis
from netrun.layer_types.base import Builder, LayerType, require_axes
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


def _unpooled(net: Builder, x: Value, mask: Value, sides: Shape) -> Value:
    require(all(side > 0 for side in sides), f"the top cannot be {shape_text(sides)}")
    y = Value(x.shape[:2] + sides)
    require(mask.shape == x.shape, f"the mask is {shape_text(mask.shape)}, but the bottom is {shape_text(x.shape)}")
    blank = net.apply(ops.Fill(0.0, y.size), shape=(math.prod(y.shape[:2]), math.prod(y.shape[2:])))
    net.emit(ops.Unpool(1, None), [blank, x, mask], y, Value((2,)))
    return y


def _cropped(net: Builder, x: Value, start: int, end: int) -> Value:
    """The image without its first `start` and its last `end` rows and columns."""
    require(all(side > start + end for side in x.shape[2:]), f"nothing is left of a bottom of {shape_text(x.shape)}")
    for axis in (2, 3) if start + end else ():
        x = net.apply(ops.Slice(axis, start, x.shape[axis] - end), x)
    return x


class Upsample(LayerType):
    """With one bottom, repeats each pixel `scale` times in both directions, as YOLO does.

    With a MAX Pooling's second top as its second bottom, puts each value back at that position among zeros, as
    SegNet does. The top is then upsample_h x upsample_w, or else `scale` times the bottom, less pad_out.
    """

    bottoms = (1, 2)
    options = ("upsample_param",)

    def setup(self) -> None:
        p, self.unpools = self.param, len(self.definition.bottom) == 2
        others = [field.name for field, _ in p.ListFields() if field.name != "scale"]
        require(self.unpools or not others, f"{' and '.join(others)} would need a second bottom, the pooling's mask")
        require(p.HasField("upsample_h") == p.HasField("upsample_w"), "give both upsample_h and upsample_w")
        self.scales = per_axis(p, "scale", 2, 2 if self.unpools else 1)

    def sides(self, sides: Shape) -> Shape:
        """The top's height and width."""
        p = self.param
        if p.HasField("upsample_h"):
            require(p.upsample_h and p.upsample_w, "upsample_h and upsample_w must be at least 1")
            return p.upsample_h, p.upsample_w
        return sides[0] * self.scales[0] - p.pad_out_h, sides[1] * self.scales[1] - p.pad_out_w

    def emit(self, net: Builder, x: Value, mask: Value | None = None) -> Value:
        require_axes(x, 4)
        if mask is None:
            return net.apply(ops.RepeatPixels(self.scales), x)
        return _unpooled(net, x, mask, self.sides(x.shape[2:]))


class Unpooling(LayerType):
    """Puts each value back among zeros, at the position that the second bottom, a MAX Pooling's second top, gives.

    The top's size is DeconvNet's unpool_size, or FuseNet's output_h x output_w, or `scale` times the bottom's.
    """

    bottoms = (2, 2)
    options = ("unpooling_param",)

    def emit(self, net: Builder, x: Value, mask: Value) -> Value:
        require_axes(x, 4)
        p = self.param
        if p.HasField("scale") and not p.HasField("output_h"):
            return _unpooled(net, x, mask, tuple(p.scale * side for side in x.shape[2:]))
        return _unpooled(net, x, mask, per_axis(p, "output" if p.HasField("output_h") else "unpool_size", 2, None))


class Padding(LayerType):
    """Puts pad_beg rows and columns of zeros before an image, and pad_end after it. Negative numbers crop it."""

    options = ("padding_param",)

    def emit(self, net: Builder, x: Value) -> Value:
        require_axes(x, 4)
        margins = self.param.pad_beg, self.param.pad_end
        x = _cropped(net, x, *(max(-margin, 0) for margin in margins))
        for axis in 2, 3:
            shapes = [(*x.shape[:axis], max(margin, 0), *x.shape[axis + 1 :]) for margin in margins]
            before, after = ([net.apply(ops.Fill(0.0, math.prod(s)), shape=s)] if s[axis] else [] for s in shapes)
            x = net.apply(ops.Concat(axis), *before, x, *after)
        return x


class Interp(LayerType):
    """Resizes bilinearly, with the corner pixels aligned, after cropping by a negative pad_beg and pad_end.

    The top is height x width, or as large as a second bottom, or else a side n becomes
    (n - 1) // shrink_factor * zoom_factor + 1.
    """

    bottoms = (1, 2)
    options = ("interp_param",)

    def setup(self) -> None:
        p = self.param
        require(p.pad_beg <= 0 and p.pad_end <= 0, "pad_beg and pad_end cannot be above 0")
        require(p.zoom_factor >= 1 and p.shrink_factor >= 1, "zoom_factor and shrink_factor must be at least 1")
        factors, sized = sum(map(p.HasField, ("zoom_factor", "shrink_factor"))), p.HasField("height")
        require(sized == p.HasField("width"), "give both height and width")
        require(
            bool(factors or sized) != (len(self.definition.bottom) == 2),
            "give either height and width, a zoom_factor or shrink_factor, or a second bottom",
        )
        self.sized = sized and factors != 1  # as in PSPNet, a lone factor beats the size, but two do not

    def sides(self, cropped: Shape) -> Shape:
        """The top's height and width, where there is no second bottom."""
        p = self.param
        return (
            (p.height, p.width)
            if self.sized
            else tuple((n - 1) // p.shrink_factor * p.zoom_factor + 1 for n in cropped)
        )

    def emit(self, net: Builder, x: Value, model: Value | None = None) -> Value:
        require_axes(x, 4)
        require_axes(model or x, 4)
        x = _cropped(net, x, -self.param.pad_beg, -self.param.pad_end)
        sides = model.shape[2:] if model else self.sides(x.shape[2:])
        require(all(side > 0 for side in sides), f"the top cannot be {shape_text(sides)}")
        return net.apply(ops.Resize(sides), x)
