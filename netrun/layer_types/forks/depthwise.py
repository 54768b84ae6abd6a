"""The names under which the MobileNet forks have their depthwise convolutions."""

from netrun.errors import require
from netrun.layer_types.convolution import Convolution


class DepthwiseConvolution(Convolution):
    """Another name for Convolution."""


class ConvolutionDepthwise(Convolution):
    """A Convolution with one filter for each channel, whatever num_output and group say."""

    def filters(self, channels: int) -> tuple[int, int]:
        require(channels, "the bottom has no channels")
        return channels, channels
