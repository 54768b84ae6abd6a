"""Pooling over a grid of bins in each of some regions of a batch of images.

The bins along one axis are an int32 array, 2 x regions x bins, of starts and stops that lie inside the image.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.scatter import add_to_rows
from netrun.plan.ops.scores import Labelled


def _rounded(xp: Any, x: Array) -> Array:
    """Halves go away from zero."""
    return xp.trunc(x) + xp.trunc(2 * (x - xp.trunc(x)))


@dataclass(frozen=True)
class RegionBins(Op):
    """The bins of the rows and of the columns, from regions of (image, left, top, right, bottom) in pixels.

    The arithmetic is in float32, because its rounding decides where bins end. Fast R-CNN rounds the corners
    after scaling them, and R-FCN (`fractional`) before.
    """

    sides: Shape
    bins: Shape
    scale: float
    fractional: bool

    def compute(self, xp: Any, regions: Array) -> tuple[Array, ...]:
        corners, scale, found = regions.reshape(-1, 5, 1).astype("float32"), np.float32(self.scale), []
        for side, bins, column in zip(self.sides, self.bins, (2, 1), strict=True):
            first, last, steps = corners[:, column], corners[:, column + 2], xp.arange(bins + 1, dtype="float32")
            if self.fractional:
                first, stop = _rounded(xp, first) * scale, (_rounded(xp, last) + 1) * scale
                edges, shift = steps * (xp.maximum(stop - first, np.float32(0.1)) / bins) + first, 0
            else:
                shift = _rounded(xp, first * scale)
                edges = steps * (xp.maximum(_rounded(xp, last * scale) - shift + 1, 1) / bins)
            bounds = xp.stack([xp.floor(edges[:, :-1]), xp.ceil(edges[:, 1:])]) + shift
            found.append(xp.clip(xp.nan_to_num(bounds), 0, side))
        return tuple(found)


class _RegionPool(Labelled):
    """Its inputs are x, the bins of the rows and of the columns, and each region's image. Empty bins give zero."""

    nouns = "image index", "images"


class RegionMax(_RegionPool):
    """Each bin's largest value. A third output has the pixel of the batch that first holds it, or -1."""

    def compute(self, xp: Any, x: Array, rows: Array, columns: Array, images: Array) -> tuple[Array, Array, Array]:
        count, channels, height, width = x.shape
        image, valid, fault = self.classes(xp, images, count)
        pixels = x.transpose(0, 2, 3, 1).reshape(-1, channels)
        (top, bottom), (left, right) = rows[..., None], columns[:, :, None]
        corner = (image[:, None, None] * height + top) * width + left
        best, winners = xp.zeros((*corner.shape, channels), x.dtype), xp.full((*corner.shape, channels), -1, "int32")
        for down, across in itertools.product(range(int((bottom - top).max())), range(int((right - left).max()))):
            inside = valid[:, None, None] & (top + down < bottom) & (left + across < right)
            at = corner[inside] + down * width + across
            better = (pixels[at] > best[inside]) | (down + across == 0)
            best[inside] = xp.where(better, pixels[at], best[inside])
            winners[inside] = xp.where(better, at[:, None], winners[inside])
        return best.transpose(0, 3, 1, 2), fault, winners.transpose(0, 3, 1, 2)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], RegionMaxGradient(node.inputs[0].shape), dy, node.outputs[2])


@dataclass(frozen=True)
class RegionMaxGradient(Op):
    shape: Shape

    def compute(self, xp: Any, dy: Array, winners: Array) -> Array:
        count, channels, height, width = self.shape
        dx = xp.zeros((1 + count * height * width) * channels, dy.dtype)  # empty bins add to a spare first pixel
        places = (winners.astype(int) + 1) * channels + xp.arange(channels)[:, None, None]
        add_to_rows(xp, dx, places.ravel(), dy.ravel())
        return dx[channels:].reshape(count, height, width, channels).transpose(0, 3, 1, 2)


def _corners(xp: Any, shape: Shape, rows: Array, columns: Array, image: Array) -> list[tuple[Any, Array]]:
    """Where each output's corners lie in a table of x's running sums, with their weights in its mean."""
    bins = rows.shape[2], columns.shape[2]
    rows, columns = rows[:, :, None, :, None], columns[:, :, None, None, :]
    area = xp.maximum(rows[1] - rows[0], 0) * xp.maximum(columns[1] - columns[0], 0)
    share, channel = (area > 0) / xp.maximum(area, 1), xp.arange(shape[1]).reshape(-1, *bins)
    return [
        ((image[:, None, None, None], channel, rows[i], columns[j]), share if i == j else -share)
        for i, j in itertools.product((0, 1), (0, 1))
    ]


class RegionMean(_RegionPool):
    """Each bin's mean, in a channel of its own: x has a channel for every output channel and bin."""

    def compute(self, xp: Any, x: Array, rows: Array, columns: Array, images: Array) -> tuple[Array, Array]:
        image, _, fault = self.classes(xp, images, len(x))
        sums = xp.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)]).cumsum(2, "float64").cumsum(3)
        return sum(sums[at] * weight for at, weight in _corners(xp, x.shape, rows, columns, image)), fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], RegionMeanGradient(node.inputs[0].shape), dy, *node.inputs[1:])


@dataclass(frozen=True)
class RegionMeanGradient(Op):
    shape: Shape

    def compute(self, xp: Any, dy: Array, rows: Array, columns: Array, images: Array) -> Array:
        count, channels, height, width = self.shape
        steps, image = xp.zeros((count, channels, height + 1, width + 1)), Labelled(0, None).classes(xp, images, count)
        for (n, c, row, column), weight in _corners(xp, self.shape, rows, columns, image[0]):
            places = ((n.astype(int) * channels + c) * (height + 1) + row) * (width + 1) + column
            add_to_rows(xp, steps.ravel(), places.ravel(), (dy * weight).ravel())
        return steps.cumsum(2).cumsum(3)[..., :-1, :-1]
