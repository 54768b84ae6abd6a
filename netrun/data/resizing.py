"""Resizes images by the rules of OpenCV's `resize`, which Caffe and its forks call."""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from netrun.formats.datasets.images import Image

Interpolation = Literal["nearest", "linear", "area", "cubic", "lanczos"]

_TAPS = {"linear": 2, "area": 2, "cubic": 4, "lanczos": 8}
_ONE = 2048  # OpenCV rounds the weights for 8-bit pixels to fractions of this
_CUBIC_SLOPE = -0.75


def resize(image: Image, height: int, width: int, method: Interpolation = "linear") -> Image:
    """Returns a uint8 or float32 image at another size. "nearest" takes any type. 0 x 0 leaves the image as it is."""
    channels, old_height, old_width = image.shape
    if not height or (height, width) == (old_height, old_width):
        return image
    if method == "nearest":
        return image.take(_nearest(old_height, height), 1).take(_nearest(old_width, width), 2)
    real = image.dtype != np.uint8
    if method == "area" and height <= old_height and width <= old_width:
        if (2 * height, 2 * width) == (old_height, old_width):  # the same mean, but OpenCV rounds its halves up
            return resize(image, height, width)
        taps = math.ceil(max(old_height / height, old_width / width)) + 1
        rows, columns = _areas(old_height, height, taps), _areas(old_width, width, taps)
    else:
        rows, columns = _taps(old_height, height, method, real, False), _taps(old_width, width, method, real, True)
    source = image.astype(np.float32, copy=False) if real else image
    target = np.empty((channels, height, width), source.dtype)
    scratch = np.empty((2 + len(rows.sources) * channels, width), np.float32)
    steps = [stride // source.itemsize for stride in source.strides]
    tables = len(rows.sources), *rows.addresses, *columns.addresses
    fields = source.ctypes.data, *steps, target.ctypes.data, *target.shape, *tables, scratch.ctypes.data
    arguments = array("q", fields)  # the kernels' `Arguments`
    _kernel(real, rows.weights.dtype == np.int32)(arguments.buffer_info()[0] // 8)
    return target


def with_shorter_side(size: Sequence[int], side: int) -> tuple[int, ...]:
    """A height and width, scaled until the lesser is `side`."""
    return tuple(round(length * side / min(size)) for length in size)


@functools.cache
def _kernel(real: bool, fixed_point: bool) -> Callable[[int], None]:
    from netrun.backends.cpu import image_resizing  # late, as Numba is slow to import

    return (image_resizing.fixed_point if fixed_point else image_resizing.floating_point(real)).call


class _Taps:
    """For each new pixel along an axis, the old ones that make it, and their weights. Each is taps x pixels."""

    def __init__(self, sources: NDArray[Any], weights: NDArray[Any], old: int) -> None:
        self.sources, self.weights = sources.clip(0, old - 1).astype(np.int32), weights
        self.addresses = self.sources.ctypes.data, weights.ctypes.data


def _nearest(old: int, new: int) -> NDArray[np.intp]:
    return np.minimum(np.arange(new) * (1 / (new / old)), old - 1).astype(np.intp)


@functools.lru_cache(2048)
def _taps(old: int, new: int, method: str, real: bool, along_row: bool) -> _Taps:
    places, step, taps = np.arange(new), 1 / (new / old), _TAPS[method]
    if method == "area":  # when enlarging, only a pixel that lies across two old ones is a blend
        before = np.floor(places * step)
        past = np.maximum(places + 1 - (before + 1) * (new / old), 0).astype(np.float32) % 1
    else:
        before, past = np.divmod(((places + 0.5) * step - 0.5).astype(np.float32), 1)
    if taps == 2 and along_row:
        past[(before < 0) | (before >= old - 1)] = 0
    offsets = np.arange(taps, dtype=np.float32)[:, None] - (taps // 2 - 1)
    distance = abs(past - offsets)
    if method == "cubic":
        near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance**2 + 1
        weights = np.where(distance <= 1, near, _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2)
    elif method == "lanczos":
        weights = np.sinc(distance) * np.sinc(distance / 4)
        weights /= weights.sum(0)
    else:
        weights = np.stack([1 - past, past])
    if not real:
        weights = np.rint(weights * _ONE).astype(np.int32) if taps == 2 else np.rint(weights * _ONE) / _ONE
    return _Taps(before + offsets, weights, old)


@functools.lru_cache(256)
def _areas(old: int, new: int, taps: int) -> _Taps:
    """The taps by which a new pixel is the mean of the old ones that it covers."""
    edges = np.arange(new + 1) * old / new
    sources = np.floor(edges[:-1]) + np.arange(taps)[:, None]
    covered = (np.minimum(sources + 1, edges[1:]) - np.maximum(sources, edges[:-1])).clip(0)
    return _Taps(sources, (covered * new / old).astype(np.float32), old)
