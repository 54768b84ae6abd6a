"""Pooling over the last two axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun import randomness
from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.scatter import add_to_rows
from netrun.plan.ops.spatial.windows import Windows


@dataclass(frozen=True)
class _Pooling(Op):
    """Where they can, definitions take the rows and then the columns, so that a large window costs its side."""

    windows: Windows

    def output_shape(self, *inputs: Value) -> Shape:
        return inputs[0].shape[:2] + self.windows.outputs

    def sums(self, xp: Any, x: Array) -> Array:
        for windows in self.windows.separated():
            x = sum(windows.gather(xp, x))
        return x

    def places(self, xp: Any, taps: Array) -> tuple[Array, Array]:
        """The row and the column in the input of one tap of each window."""
        w, taps = self.windows, taps.astype(int)
        rows = xp.arange(w.outputs[0])[:, None] * w.stride[0] - w.pad[0] + taps // w.kernel[1] * w.dilation[0]
        return rows, xp.arange(w.outputs[1]) * w.stride[1] - w.pad[1] + taps % w.kernel[1] * w.dilation[1]


class MaxPool(_Pooling):
    """Each window's largest value, and the number of the first tap that holds it. A NaN counts as largest."""

    def further_outputs(self, first: Value) -> tuple[Value, ...]:
        return (Value(first.shape, "uint8" if self.windows.taps <= 256 else "int32"),)

    def compute(self, xp: Any, x: Array) -> tuple[Array, Array]:
        winners = xp.zeros(x.shape, "int32")
        for windows, step in zip(self.windows.separated(), (1, self.windows.kernel[1]), strict=True):
            taps = zip(windows.gather(xp, x, -xp.inf), windows.gather(xp, winners, -1), strict=True)
            x, winners = next(taps)
            for tap, (values, within) in enumerate(taps, 1):
                better = (~(values <= x) & (x == x)) | ((winners < 0) & (within >= 0))  # anything beats padding
                x, winners = xp.where(better, values, x), xp.where(better, within + tap * step, winners)
        return x, winners

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], MaxPoolGradient(self.windows), dy, node.outputs[1])


class MaxPoolGradient(_Pooling):
    def compute(self, xp: Any, dy: Array, winners: Array) -> Array:
        (rows, columns), (height, width) = self.places(xp, winners), self.windows.inputs
        planes = xp.arange(dy.shape[0] * dy.shape[1]).reshape(*dy.shape[:2], 1, 1)
        dx = xp.zeros(planes.size * height * width, dy.dtype)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = ((planes * height + rows) * width + columns) * inside
        add_to_rows(xp, dx, places.ravel(), xp.where(inside, dy, 0).ravel())
        return dx


class MaxPoolPositions(_Pooling):
    """Where the winning taps lie in their input plane, as row * width + column."""

    def compute(self, xp: Any, winners: Array) -> Array:
        rows, columns = self.places(xp, winners)
        return rows * self.windows.inputs[1] + columns


class _Averaging(_Pooling):
    def shares(self) -> Array:
        """One over each window's area. Padding counts as area; what juts out beyond the padding does not."""
        w = self.windows
        axes = zip(w.inputs, w.outputs, w.kernel, w.stride, w.pad, strict=True)
        return 1 / np.outer(*(np.minimum(k, size + 2 * pad - step * np.arange(n)) for size, n, k, step, pad in axes))


class AveragePool(_Averaging):
    def compute(self, xp: Any, x: Array) -> Array:
        return self.sums(xp, x) * xp.asarray(self.shares(), x.dtype)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], AveragePoolGradient(self.windows), dy)


class AveragePoolGradient(_Averaging):
    def compute(self, xp: Any, dy: Array) -> Array:
        (across, down), parts = self.windows.separated(), dy * xp.asarray(self.shares(), dy.dtype)
        rows = down.scatter(xp, lambda _: parts)
        return across.scatter(xp, lambda _: rows)


class StochasticPool(_Pooling):
    """A tap of each window, drawn with odds in proportion to its value, and its number. Keys are as Dropout's."""

    def compute(self, xp: Any, x: Array, keys: Array) -> tuple[Array, Array]:
        totals: Array = sum(self.windows.gather(xp, x))
        draws = randomness.draw(keys[:, None], xp.arange(totals.size // len(keys), dtype="uint32"))
        goals, taps = totals * ((draws.reshape(totals.shape) + 0.5) / 2**32), self.windows.gather(xp, x)
        y = sums = next(taps)
        winners, drawn = xp.zeros(y.shape, "int32"), sums >= goals
        for tap, values in enumerate(taps, 1):
            sums = sums + values
            now = (sums >= goals) & ~drawn
            y, winners, drawn = xp.where(now, values, y), xp.where(now, tap, winners), drawn | now
        return y, winners

    differentiate, further_outputs = MaxPool.differentiate, MaxPool.further_outputs


class ExpectedPool(_Pooling):
    """What StochasticPool gives on average: each window's sum of squares over its sum."""

    def compute(self, xp: Any, x: Array) -> Array:
        return self.sums(xp, x * x) / (self.sums(xp, x) + float(np.finfo("f").tiny))
