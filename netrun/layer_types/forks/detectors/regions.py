"""The R-CNN forks' layers that pool regions of an image."""

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, LayerType, require_axes, reshaped
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


class RegionPooling(LayerType, abstract=True):
    bottoms = (2, 2)

    def operands(self, net: Builder, x: Value, regions: Value, bins: Shape, fractional: bool) -> list[Value]:
        require_axes(x, 4)
        require(x.size, f"the first bottom, of {shape_text(x.shape)}, is empty")
        require(self.param.spatial_scale > 0, "spatial_scale must be above 0")
        count = regions.size // 5
        require(
            regions.shape[:1] == (count,) and regions.size == 5 * count,
            f"expected rows of (image, left, top, right, bottom), but the regions are {shape_text(regions.shape)}",
        )
        rows, columns = (Value((2, count, n), "int32") for n in bins)
        net.emit(ops.RegionBins(x.shape[2:], bins, self.param.spatial_scale, fractional), [regions], rows, columns)
        return [x, rows, columns, net.apply(ops.Slice(1, 0, 1), reshaped(net, regions, (count, 5)))]


class ROIPooling(RegionPooling):
    """The maximum of each of pooled_h x pooled_w bins of each region.

    The second bottom has a row of (image, left, top, right, bottom) for each, which spatial_scale maps to the first.
    """

    options = ("roi_pooling_param",)

    def emit(self, net: Builder, x: Value, regions: Value) -> Value:
        bins = self.param.pooled_h, self.param.pooled_w
        require(all(bins), "pooled_h and pooled_w must be at least 1")
        operands = self.operands(net, x, regions, bins, fractional=False)
        y = Value((regions.shape[0], x.shape[1], *bins))
        net.emit(ops.RegionMax(0, None), operands, y, Value((2,)), Value(y.shape, "int32"))
        return y


class PSROIPooling(RegionPooling):
    """The mean of each of group_size x group_size bins of each region, every bin in output_dim channels of its own."""

    options = ("psroi_pooling_param",)

    def emit(self, net: Builder, x: Value, regions: Value) -> Value:
        outputs, side = self.param.output_dim, self.param.group_size
        require(outputs > 0 and side > 0, "output_dim and group_size must be at least 1")
        operands = self.operands(net, x, regions, (side, side), fractional=True)
        channels = outputs * side**2
        require(x.shape[1] == channels, f"output_dim and group_size need {channels} channels, not {x.shape[1]}")
        y = Value((regions.shape[0], outputs, side, side))
        net.emit(ops.RegionMean(0, None), operands, y, Value((2,)))
        return y
