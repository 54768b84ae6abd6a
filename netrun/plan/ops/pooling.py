"""Pooling over the last two axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun import randomness
from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.windows import Windows


@dataclass(frozen=True)
class _Pooling(Op):
    windows: Windows


class MaxPool(_Pooling):
    """Each window's largest value, and the number of the first tap that holds it. A NaN counts as largest."""

    def compute(self, xp: Any, x: Array) -> tuple[Array, Array]:
        taps = xp.stack(list(self.windows.gather(xp, x, -xp.inf)))
        return taps.max(0), taps.argmax(0)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], MaxPoolGradient(self.windows), dy, node.outputs[1])


class MaxPoolGradient(_Pooling):
    def compute(self, xp: Any, dy: Array, winners: Array) -> Array:
        return self.windows.scatter(xp, lambda tap: xp.where(winners == tap, dy, 0))


class MaxPoolPositions(_Pooling):
    """Where the winning taps lie in their input plane, as row * width + column."""

    def compute(self, xp: Any, winners: Array) -> Array:
        w = self.windows
        rows = xp.arange(w.outputs[0])[:, None] * w.stride[0] - w.pad[0] + winners.astype(int) // w.kernel[1]
        columns = xp.arange(w.outputs[1]) * w.stride[1] - w.pad[1] + winners.astype(int) % w.kernel[1]
        return rows * w.inputs[1] + columns


class _Averaging(_Pooling):
    def shares(self) -> Array:
        """One over each window's area. Padding counts as area; what juts out beyond the padding does not."""
        w = self.windows
        axes = zip(w.inputs, w.outputs, w.kernel, w.stride, w.pad, strict=True)
        return 1 / np.outer(*(np.minimum(k, size + 2 * pad - step * np.arange(n)) for size, n, k, step, pad in axes))


class AveragePool(_Averaging):
    def compute(self, xp: Any, x: Array) -> Array:
        return sum(self.windows.gather(xp, x)) * xp.asarray(self.shares(), x.dtype)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], AveragePoolGradient(self.windows), dy)


class AveragePoolGradient(_Averaging):
    def compute(self, xp: Any, dy: Array) -> Array:
        part = dy * xp.asarray(self.shares(), dy.dtype)
        return self.windows.scatter(xp, lambda _: part)


class StochasticPool(_Pooling):
    """A tap of each window, drawn with odds in proportion to its value, and its number. Keys are as Dropout's."""

    def compute(self, xp: Any, x: Array, keys: Array) -> tuple[Array, Array]:
        taps = xp.stack(list(self.windows.gather(xp, x)))
        sums = xp.cumsum(taps, 0)
        draws = randomness.draw(keys[:, None], xp.arange(sums[0].size // len(keys), dtype="uint32"))
        winners = (sums >= sums[-1] * ((draws.reshape(sums[0].shape) + 0.5) / 2**32)).argmax(0)
        return xp.take_along_axis(taps, winners[None], 0), winners

    differentiate = MaxPool.differentiate


class ExpectedPool(_Pooling):
    """What StochasticPool gives on average: each window's sum of squares over its sum."""

    def compute(self, xp: Any, x: Array) -> Array:
        return sum(self.windows.gather(xp, x * x)) / (sum(self.windows.gather(xp, x)) + float(np.finfo("f").tiny))
