"""One kernel for every op in which a pixel combines, channel by channel, a few pixels of another image.

Pooling, depthwise convolution, their gradients and padding differ only in which pixels those are, which a table
for each axis tells, and in how they are combined.
"""

import functools
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Table
from netrun.backends.cpu.compiler import Kernel, unpack
from netrun.backends.cpu.machine import AHEAD, LANES
from netrun.backends.cpu.pool import Launch
from netrun.backends.cpu.simd import Output, entry, finish, get, load, load_bytes, prefetch, splat, store_bytes, where
from netrun.plan.ops import Windows

SUM = 0  # of the sources
AVERAGE = 1  # the sum, each times its window's share; `extra` has one for each window
MAXIMUM = 2  # `extra`, if given, takes the winning tap of each result
ROUTE = 3  # the sum of the sources whose winning tap, in `extra`, is this pixel
FILTER = 4  # the sum, each times its tap's weight for the channel, from `extra`


@functools.lru_cache(maxsize=512)
def _links(w: Windows, axis: int, backward: bool, pixel_step: int, tap_step: int) -> Table:
    """For each place along an axis: how many sources it has, then each one's (offset, tap, window)."""
    taps = np.arange(w.kernel[axis])
    reach = taps * w.dilation[axis] - w.pad[axis]
    if backward:
        sources, remainder = np.divmod(np.arange(w.inputs[axis])[:, None] - reach, w.stride[axis])
        present, windows = (remainder == 0) & (sources >= 0) & (sources < w.outputs[axis]), sources
    else:
        windows = np.arange(w.outputs[axis])[:, None]
        sources = windows * w.stride[axis] + reach
        present = (sources >= 0) & (sources < w.inputs[axis])
    if axis == 0:
        taps, windows = taps * w.kernel[1], windows * w.outputs[1]
    links = np.stack(np.broadcast_arrays(sources * pixel_step + taps * tap_step, taps, windows), -1)
    links = np.take_along_axis(links, np.argsort(~present, 1, kind="stable")[..., None], 1)
    return np.ascontiguousarray(np.column_stack([present.sum(1), links.reshape(len(links), -1)]))


class _Arguments(NamedTuple):
    x: int
    x_image: int
    ahead: int
    extra: int
    bias: int
    y: Output
    channels: int
    height: int
    width: int
    rows: int
    each: int
    row_links: int
    row_step: int
    column_links: int
    column_step: int


def launch_stencil(
    binder: Binder,
    mode: int,
    windows: Windows,
    images: int,
    channels: int,
    x: int,
    y: Output,
    *,
    backward: bool = False,
    per_tap: bool = False,
    extra: int = 0,
    bias: int = 0,
) -> Launch:
    """From the windows' inputs to their outputs, or `backward`. With `per_tap`, a source pixel has a value for each."""
    source, (height, width) = (windows.outputs, windows.inputs) if backward else (windows.inputs, windows.outputs)
    pixel, tap = (channels * windows.taps, channels) if per_tap else (channels, 0)
    rows, columns = _links(windows, 0, backward, source[1] * pixel, tap), _links(windows, 1, backward, pixel, tap)
    each, tasks = binder.share(images * height, width * channels * windows.taps)
    arguments = _Arguments(
        *(x, source[0] * source[1] * pixel, max(AHEAD, 4 * pixel), extra, bias, y),
        *(channels, height, width, images * height, each),
        *(binder.keep(rows), rows.shape[1], binder.keep(columns), columns.shape[1]),
    )
    return Launch(_kernel(mode), arguments, tasks)


@functools.cache
def _kernel(mode: int) -> Kernel:
    def stencil(arguments: int, task: int, _: int) -> None:
        p = unpack(_Arguments, arguments)
        for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
            image, down = row // p.height * p.x_image, p.row_links + row % p.height * p.row_step
            for column in range(p.width):
                across, at = p.column_links + column * p.column_step, (row * p.width + column) * p.channels
                tall, wide = entry(down), entry(across)
                for c in range(0, p.channels, LANES):
                    count = p.channels - c
                    result, winner = load(p.bias + c, count) if p.bias else splat(0), splat(0)
                    if mode == MAXIMUM:
                        result, winner = splat(-np.inf), splat(entry(down + 2) + entry(across + 2))
                    for i in range(down + 1, down + 1 + 3 * tall, 3):
                        for j in range(across + 1, across + 1 + 3 * wide, 3):
                            source, tap = image + entry(i) + entry(j) + c, entry(i + 1) + entry(j + 1)
                            value = load(p.x + source, count)
                            prefetch(p.x + source + p.ahead)
                            if mode == MAXIMUM:
                                winner = where(value > result, splat(tap), winner)
                                result = where(value > result, value, where(value == value, result, value))
                            elif mode == ROUTE:
                                result = where(load_bytes(p.extra + source, count) == tap, result + value, result)
                            elif mode == AVERAGE:
                                result += value * get(p.extra + entry(i + 2) + entry(j + 2))
                            elif mode == FILTER:
                                result += value * load(p.extra + tap * p.channels + c, count)
                            else:
                                result += value
                    finish(p.y, at + c, result, count)
                    if mode == MAXIMUM and p.extra:
                        store_bytes(p.extra + at + c, winner, count)

    return Kernel(stencil, mode)
