"""The names under which the forks for video have convolution and pooling, and their layer for several ranks."""

from netrun.errors import require
from netrun.formats.definitions.window_options import has_kernel
from netrun.layer_types.base import ANY, Builder, LayerType
from netrun.layer_types.convolution import Convolution
from netrun.layer_types.pooling import Pooling
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


class NdConvolution(Convolution):
    """Another name for Convolution."""


class NdPooling(Pooling):
    """Another name for Pooling."""


class PoolingND(Pooling):
    """Another name for Pooling."""

    options = ("pooling_nd_param",)


class Convolution3D(Convolution):
    """A Convolution with kernel_depth, temporal_stride and temporal_pad, whose bias is 1 x 1 x 1 x 1 x outputs."""

    options = ("convolution3d_param",)
    bias_axes: Shape = (1, 1, 1, 1)

    def setup(self) -> None:
        super().setup()
        require(self.param.kernel_depth, "kernel_depth is missing or zero")


class Pooling3D(Pooling):
    """A Pooling with kernel_depth and temporal_stride, or with kernel_l, stride_l and pad_l."""

    options = ("pooling3d_param",)

    def setup(self) -> None:
        super().setup()
        p = self.param
        require(p.kernel_depth or p.kernel_l or not has_kernel(p), "kernel_depth is missing or zero")


class Gather(LayerType):
    """Copies each bottom to its top. Its fork collects the ranks' samples here; netrun's ranks keep their own."""

    bottoms = tops = (1, ANY)

    def emit(self, net: Builder, *bottoms: Value) -> list[Value]:
        require(len(self.definition.top) == len(bottoms), "give one top for each bottom")
        return [net.apply(ops.Copy(), x) for x in bottoms]
