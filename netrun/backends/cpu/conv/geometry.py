"""The sizes of a convolution, in the form that the CPU's methods read."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

from netrun.backends.cpu.conv.narrow_groups import merged_together
from netrun.backends.cpu.jit.machine import LANES
from netrun.plan.graph import Value
from netrun.plan.ops import Windows


def _tightened(w: Windows) -> Windows:
    """Windows that see the same values with less padding, where all but the middle taps reach beyond the image."""
    pad, dilation = list(w.pad), list(w.dilation)
    for axis, (side, count, size, step) in enumerate(zip(w.inputs, w.outputs, w.kernel, w.stride, strict=True)):
        if dilation[axis] > side > (count - 1) * step and pad[axis] == size // 2 * dilation[axis]:
            pad[axis], dilation[axis] = size // 2 * side, side
    return w if tuple(dilation) == w.dilation else replace(w, pad=tuple(pad), dilation=tuple(dilation))


@dataclass(frozen=True)
class Geometry:
    windows: Windows
    images: int
    inputs: int  # channels
    outputs: int
    groups: int
    x_step: int  # between pixels
    y_step: int

    @classmethod
    def of(cls, op: Any, x: Value, y: Value, step: Callable[[Value], int] = lambda value: value.shape[1]) -> Self:
        """Fewer than two axes are filled up to two."""
        windows = op.windows
        if (missing := 2 - len(windows.kernel)) > 0:
            fields = zip((1, 1, 1, 1, 0, 1), astuple(windows), strict=True)
            windows = Windows(*((neutral,) * missing + sizes for neutral, sizes in fields))
        return cls(_tightened(windows), x.shape[0], x.shape[1], y.shape[1], op.groups, step(x), step(y))

    @property
    def group_inputs(self) -> int:
        return self.inputs // self.groups

    @property
    def group_outputs(self) -> int:
        return self.outputs // self.groups

    @property
    def is_stencil(self) -> bool:
        """Whether it is depthwise, or has groups so narrow that several of them share a vector exactly."""
        width = self.group_inputs
        widest = min(LANES // 2, 4 if self.windows.stride == (1, 1) else 8)  # Winograd's method is better for 8
        return self.groups > 1 and self.inputs == self.outputs and width <= widest and LANES % width == 0

    def merged(self) -> Self:
        """With narrow groups taken several at a time."""
        together = 1 if self.is_stencil else merged_together(self.groups, self.group_outputs)
        return replace(self, groups=self.groups // together) if together > 1 else self

    def transposed(self) -> Self:
        """With a stride of 1: the convolution that, with flipped weights, gives this one's input gradient."""
        w = self.windows
        pad = tuple((k - 1) * gap - pad for k, gap, pad in zip(w.kernel, w.dilation, w.pad, strict=True))
        windows = replace(w, inputs=w.outputs, outputs=w.inputs, pad=pad)
        return type(self)(windows, self.images, self.outputs, self.inputs, self.groups, self.y_step, self.x_step)
