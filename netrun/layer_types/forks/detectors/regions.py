"""The R-CNN forks' layers that pool regions of an image."""

from netrun.errors import require, shape_text
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder, LayerType, require_axes, reshaped
from netrun.plan import ops
from netrun.plan.graph import Shape, Value
from netrun.plan.ops.spatial.regions import GridTaps


class RegionPooling(LayerType, abstract=True):
    bottoms = (2, 2)

    def rows(self, net: Builder, x: Value, regions: Value, margin: float = 0) -> Value:
        """The regions as a matrix, with a margin on each side that is this share of their size."""
        require_axes(x, 4)
        require(x.size, f"the first bottom, of {shape_text(x.shape)}, is empty")
        require(self.param.spatial_scale > 0, "spatial_scale must be above 0")
        count = regions.size // 5
        require(
            regions.shape[:1] == (count,) and regions.size == 5 * count,
            f"expected rows of (image, left, top, right, bottom), but the regions are {shape_text(regions.shape)}",
        )
        regions = reshaped(net, regions, (count, 5))
        if not margin:
            return regions
        image, first, last = (net.apply(ops.Slice(1, *span), regions) for span in ((0, 1), (1, 3), (3, 5)))
        extra = net.apply(ops.Power(scale=margin, shift=margin, power=1), net.apply(ops.Sum((1.0, -1.0)), last, first))
        corners = (net.apply(ops.Sum((1.0, sign)), corner, extra) for sign, corner in ((-1.0, first), (1.0, last)))
        return net.apply(ops.Concat(1), image, *corners)

    def operands(self, net: Builder, x: Value, regions: Value, bins: Shape, fractional: bool) -> list[Value]:
        count = regions.shape[0]
        rows, columns = (Value((2, count, n), "int32") for n in bins)
        net.emit(ops.RegionBins(x.shape[2:], bins, self.param.spatial_scale, fractional), [regions], rows, columns)
        return [x, rows, columns, net.apply(ops.Slice(1, 0, 1), regions)]


def _bins(param: Message) -> Shape:
    require(param.pooled_h and param.pooled_w, "pooled_h and pooled_w must be at least 1")
    return param.pooled_h, param.pooled_w


class ROIPooling(RegionPooling):
    """The maximum of each of pooled_h x pooled_w bins of each region.

    The second bottom has a row of (image, left, top, right, bottom) for each, which spatial_scale maps to the first.
    """

    options = ("roi_pooling_param",)

    def emit(self, net: Builder, x: Value, regions: Value) -> Value:
        bins = _bins(self.param)
        operands = self.operands(net, x, self.rows(net, x, regions, self.param.pad_ratio), bins, fractional=False)
        y = Value((regions.shape[0], x.shape[1], *bins))
        net.emit(ops.RegionMax(0, None), operands, y, Value((2,)), Value(y.shape, "int32"))
        return y


class ROIAlign(RegionPooling):
    """Cascade R-CNN's: the image interpolated at the corners of ROIPooling's bins, so with one more row and column."""

    options = ("roi_pooling_param",)

    def emit(self, net: Builder, x: Value, regions: Value) -> Value:
        p, regions = self.param, self.rows(net, x, regions, self.param.pad_ratio)
        pixels, weights = (Value((regions.shape[0], p.pooled_h + 1, p.pooled_w + 1, 4)) for _ in range(2))
        net.emit(GridTaps(x.shape[2:], _bins(p), p.spatial_scale), [regions], pixels, weights)
        require(x.size // x.shape[1] <= 1 << 24, "the first bottom has too many pixels; use a smaller batch")
        table = reshaped(net, net.apply(ops.Transpose((0, 2, 3, 1)), x), (x.size // x.shape[1], x.shape[1]))
        taps = net.apply(ops.Scale(0), net.apply(ops.Gather(0, None), table, pixels), weights)
        return net.apply(ops.Transpose((0, 3, 1, 2)), net.apply(ops.Reduce((3,)), taps))


class PSROIPooling(RegionPooling):
    """The mean of each of group_size x group_size bins of each region, every bin in output_dim channels of its own."""

    options = ("psroi_pooling_param",)

    def emit(self, net: Builder, x: Value, regions: Value) -> Value:
        outputs, side = self.param.output_dim, self.param.group_size
        require(outputs > 0 and side > 0, "output_dim and group_size must be at least 1")
        operands = self.operands(net, x, self.rows(net, x, regions), (side, side), fractional=True)
        channels = outputs * side**2
        require(x.shape[1] == channels, f"output_dim and group_size need {channels} channels, not {x.shape[1]}")
        y = Value((regions.shape[0], outputs, side, side))
        net.emit(ops.RegionMean(0, None), operands, y, Value((2,)))
        return y
