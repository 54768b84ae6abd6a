"""The geometry that convolution and pooling share."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Shape


@dataclass(frozen=True)
class Windows:
    """A grid of windows over the last axes of an array. Each field has one entry per axis.

    Tap `t` of window `o` lies at `o * stride + t * dilation - pad`; taps outside the input are padding.
    """

    inputs: Shape
    outputs: Shape
    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def padded(self) -> Shape:
        """The size of the input with as much padding as the windows reach."""
        axes = zip(self.inputs, self.outputs, self.kernel, self.stride, self.pad, self.dilation, strict=True)
        return tuple(max(size + pad, (n - 1) * step + (k - 1) * gap + 1) for size, n, k, step, pad, gap in axes)

    def separated(self) -> tuple["Windows", "Windows"]:
        """Two-dimensional windows as windows along each row, and windows down each column of what those give."""
        middle, settings = (self.inputs[0], self.outputs[1]), (self.kernel, self.stride, self.pad, self.dilation)
        pairs = list(zip(settings, (1, 1, 0, 1), strict=True))
        across = Windows(self.inputs, middle, *((neutral, sizes[1]) for sizes, neutral in pairs))
        return across, Windows(middle, self.outputs, *((sizes[0], neutral) for sizes, neutral in pairs))

    def gather(self, xp: Any, x: Array, padding: float = 0) -> Iterator[Array]:
        """For each tap, in C order, its value in every window."""
        padded = xp.full(x.shape[: x.ndim - len(self.inputs)] + self.padded, padding, x.dtype)
        padded[self._inside()] = x
        return (padded[index] for index in self._tap_indices())

    def scatter(self, xp: Any, of_tap: Callable[[int], Array]) -> Array:
        """The transpose of `gather`: adds up, at each place in the input, what the taps there are given."""
        padded = None
        for tap, index in enumerate(self._tap_indices()):
            part = of_tap(tap)
            if padded is None:
                padded = xp.zeros(part.shape[: part.ndim - len(self.inputs)] + self.padded, part.dtype)
            padded[index] += part
        assert padded is not None
        return padded[self._inside()]

    def _inside(self) -> tuple[Any, ...]:
        return (..., *(slice(pad, pad + size) for pad, size in zip(self.pad, self.inputs, strict=True)))

    def _tap_indices(self) -> Iterator[tuple[Any, ...]]:
        axes = zip(self.outputs, self.kernel, self.stride, self.dilation, strict=True)
        slices = [
            [slice(tap * gap, tap * gap + (n - 1) * step + 1, step) for tap in range(k)] for n, k, step, gap in axes
        ]
        return ((..., *index) for index in itertools.product(*slices))


class RoundedUpWindows(Windows):
    """Windows whose number is rounded up at every size, as in Caffe's pooling, so that the last may jut out."""
