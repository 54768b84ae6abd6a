"""Pooling over a grid of bins in each of some regions of a batch of images.

The bins along one axis are an int32 array, 2 x regions x bins, of starts and stops that lie inside the image.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.objectives.scores import Labelled
from netrun.plan.ops.scatter import add_to_rows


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


@dataclass(frozen=True)
class GridTaps(Op):
    """The four pixels around each corner of each region's bins, and their weights in a bilinear interpolation.

    Both are regions x (rows + 1) x (columns + 1) x 4. Pixels are counted through the batch. A corner outside the image
    has no weight, and nor has an empty region.
    """

    sides: Shape
    bins: Shape
    scale: float

    def compute(self, xp: Any, regions: Array) -> tuple[Array, Array]:
        corners, axes = regions.reshape(-1, 5, 1, 1) * self.scale - 0.5, []
        for side, bins, column in zip(self.sides, self.bins, (2, 1), strict=True):
            first, last = corners[:, column], corners[:, column + 2]
            places = first + xp.arange(bins + 1, dtype=regions.dtype)[:, None] * ((last - first) / bins)
            inside = (last > first) & (places >= -0.5) & (places <= side - 0.5)
            places = xp.where(inside, xp.clip(places, 0, side - 1), 0)
            pixels = xp.floor(places) + xp.arange(2)
            axes.append((xp.minimum(pixels, side - 1), (1 - abs(pixels - places)) * inside))
        (rows, down), (columns, across) = axes
        rows = (rows + regions.reshape(-1, 5, 1, 1)[:, 0] * self.sides[0]) * self.sides[1]
        return rows[:, :, None, :, None] + columns[:, None, :, None], down[:, :, None, :, None] * across[
            :, None, :, None
        ]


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
        tape.send(node.inputs[0], RegionMaxGradient(node.inputs[0].shape), dy, node.outputs[2], *node.inputs[1:])


@dataclass(frozen=True)
class RegionMaxGradient(Op):
    shape: Shape

    def compute(self, xp: Any, dy: Array, winners: Array, rows: Array, columns: Array, images: Array) -> Array:
        count, channels, height, width = self.shape
        dx = xp.zeros((1 + count * height * width) * channels, dy.dtype)  # empty bins add to a spare first pixel
        places = (winners.astype(int) + 1) * channels + xp.arange(channels)[:, None, None]
        add_to_rows(xp, dx, places.ravel(), dy.ravel())
        return dx[channels:].reshape(count, height, width, channels).transpose(0, 3, 1, 2)


def _shares(xp: Any, bins: Array, side: int, like: Array) -> Array:
    """Each place's share in each bin along one axis, as bins x side x regions."""
    (starts, stops), places = bins.swapaxes(1, 2)[:, :, None], xp.arange(side)[:, None]
    return (((places >= starts) & (places < stops)) / xp.maximum(stops - starts, 1)).astype(like.dtype)


class RegionMean(_RegionPool):
    """Each bin's mean, in a channel of its own: x has a channel for every output channel and bin."""

    def compute(self, xp: Any, x: Array, rows: Array, columns: Array, images: Array) -> tuple[Array, Array]:
        image, _, fault = self.classes(xp, images, len(x))
        down, across = _shares(xp, rows, x.shape[2], x)[:, None], _shares(xp, columns, x.shape[3], x)
        planes = x.reshape(len(x), -1, len(down), len(across), *x.shape[2:])
        y: Array = sum(xp.where(image == n, ((planes[n] @ across) * down).sum(3), 0) for n in range(len(x)))
        return y.transpose(3, 0, 1, 2), fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], RegionMeanGradient(node.inputs[0].shape), dy, *node.inputs[1:])


@dataclass(frozen=True)
class RegionMeanGradient(Op):
    shape: Shape

    def compute(self, xp: Any, dy: Array, rows: Array, columns: Array, images: Array) -> Array:
        count, _, height, width = self.shape
        image = Labelled(0, None).classes(xp, images, count)[0]
        down, across = _shares(xp, rows, height, dy)[:, None], _shares(xp, columns, width, dy).swapaxes(1, 2)
        bins = dy.transpose(1, 2, 3, 0)[..., None, :]
        return xp.stack([(xp.where(image == n, bins, 0) * down) @ across for n in range(count)])
