"""Depthwise 3 x 3 convolution. Its weights, or their gradients, stay in registers while a window walks along the rows.

Two rows are done at once. The stencil, which takes any window, takes up to twice as long over a pixel.
"""

import functools
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, ceil_div
from netrun.backends.cpu.conv.geometry import Geometry
from netrun.backends.cpu.jit.compiler import Kernel, inline, specialized, unpack
from netrun.backends.cpu.jit.machine import LANES, LINE
from netrun.backends.cpu.jit.short import is_mixed
from netrun.backends.cpu.jit.simd import (
    Output,
    Vector,
    claim,
    finish_channels,
    load,
    load_blob,
    prefetch,
    splat,
    store,
    to_fetch,
)
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.backends.cpu.offset_tables import Table, shared
from netrun.backends.cpu.pooling.stencil import takes_whole_vectors
from netrun.backends.cpu.thread_pool import Launch

MOST_PIXELS = 2048  # in a task, or else two rows: few enough to keep a weight gradient's rounding low

Column = tuple[Vector, Vector, Vector]  # of a window or of the filter, from the top
Pair = tuple[Vector, Vector]  # of results, in an upper and a lower row


def suits(g: Geometry) -> bool:
    w = g.windows
    return (
        g.is_stencil
        and g.group_inputs == 1
        and w.kernel == (3, 3)
        and w.dilation == (1, 1)
        and w.stride in ((1, 1), (2, 2))
    )


class _Arguments(NamedTuple):
    x: int
    x_height: int
    x_width: int
    top: int  # the padding
    left: int
    zeros: int  # a row of it
    weights: int
    tap_step: int
    bias: int
    y: Output
    height: int
    width: int
    channels: int
    rows: int
    parts: int  # of the rows: one for each thread, as in the layers before and after
    tasks: int  # in a part
    each: int  # rows in a task


@shared
def _zeros(count: int) -> Table:
    return np.zeros(count, np.float32)


def _arguments(binder: Binder, g: Geometry, x: int, weights: int, bias: int, y: Output) -> _Arguments:
    w, channels = g.windows, g.inputs
    rows = g.images * w.outputs[0]
    pairs, tasks = binder.share(ceil_div(rows, 2), 4 * w.outputs[1] * channels)
    parts, each = min(tasks, binder.threads), 2 * min(pairs, ceil_div(MOST_PIXELS, 2 * w.outputs[1]))
    source = x, w.inputs[0], w.inputs[1], w.pad[0], w.pad[1], binder.keep(_zeros(w.inputs[1] * channels))
    division = rows, parts, ceil_div(rows, parts * each), each
    return _Arguments(*source, weights, channels, bias, y, w.outputs[0], w.outputs[1], channels, *division)


def _launch(p: _Arguments, stride: int, summing: bool) -> Launch:
    whole = takes_whole_vectors(p.channels, p.y, summing)
    plain = not (p.y.addend or p.y.gate or p.y.slopes)
    return Launch(_kernel(stride, summing, whole, plain, is_mixed(p.x, p.y.address, p.y.addend)), p, p.parts * p.tasks)


def forward(binder: Binder, g: Geometry, x: int, weights: int, bias: int, y: Output) -> Launch:
    return _launch(_arguments(binder, g, x, weights, bias, y), g.windows.stride[0], False)


def input_gradient(binder: Binder, g: Geometry, dy: int, weights: int, bias: int, dx: Output) -> Launch:
    """For a stride of 1, where it is a convolution with the taps in reverse."""
    p = _arguments(binder, g.transposed(), dy, weights + 8 * g.inputs, bias, dx)
    return _launch(p._replace(tap_step=-g.inputs), 1, False)


def weight_gradient(binder: Binder, g: Geometry, x: int, dy: int, dw: Output, db: Output | None) -> Launches:
    p = _arguments(binder, g, x, 0, 0, Output(dy))
    tasks, size = p.parts * p.tasks, 9 * p.channels
    p = p._replace(weights=binder.temporary(tasks * size), bias=binder.temporary(tasks * p.channels))
    yield _launch(p, g.windows.stride[0], True)
    yield launch_total(binder, p.weights, tasks, size, dw)
    if db:
        yield launch_total(binder, p.bias, tasks, p.channels, db)


@inline
def _load_taps(at: int, step: int, count: int) -> Column:
    return load(at, count), load(at + 3 * step, count), load(at + 6 * step, count)


@inline
def _store_taps(at: int, step: int, taps: Column, count: int) -> None:
    store(at, taps[0], count)
    store(at + 3 * step, taps[1], count)
    store(at + 6 * step, taps[2], count)


@inline
def _row(p: _Arguments, image: int, row: int) -> int:
    return p.x + (image * p.x_height + row) * p.x_width * p.channels if 0 <= row < p.x_height else p.zeros


@inline
def _five_rows(p: _Arguments, image: int, r: int) -> tuple[int, ...]:
    """The addresses of those that two rows of windows may read."""
    return _row(p, image, r), _row(p, image, r + 1), _row(p, image, r + 2), _row(p, image, r + 3), _row(p, image, r + 4)


@specialized
def _pixels(rows: tuple[int, ...], stride: int, mixed: int, at: int, end: int, count: int) -> tuple[Column, Column]:
    """A column of the upper window, and the same of the lower one."""
    a = b = c = d = e = splat(0)
    if 0 <= at < end:
        a, b, c, d = (
            load_blob(mixed, rows[0] + at, count),
            load_blob(mixed, rows[1] + at, count),
            load_blob(mixed, rows[2] + at, count),
            load_blob(mixed, rows[3] + at, count),
        )
        e = load_blob(mixed, rows[4] + at, count) if stride == 2 else e
    return (a, b, c), (c, d, e) if stride == 2 else (b, c, d)


@inline
def _filtered(sums: Pair, pixels: tuple[Column, Column], taps: Column) -> Pair:
    (a, b, c), (d, e, f) = pixels
    return sums[0] + a * taps[0] + b * taps[1] + c * taps[2], sums[1] + d * taps[0] + e * taps[1] + f * taps[2]


@inline
def _correlated(sums: Column, pixels: tuple[Column, Column], dy: Pair) -> Column:
    (a, b, c), (d, e, f) = pixels
    return sums[0] + a * dy[0] + d * dy[1], sums[1] + b * dy[0] + e * dy[1], sums[2] + c * dy[0] + f * dy[1]


@functools.cache
def _kernel(stride: int, summing: bool, whole: bool, plain: bool, mixed: int) -> Kernel:
    """Each column of x is loaded once, and serves the `older`, `newer` and `newest` windows that it lies in.

    Those hold sums so far. If `summing`, they hold the given y, whose products with x each task's `weights` add up,
    as its `bias` does y itself.
    With `whole`, only whole vectors are loaded and stored. A `plain` epilogue has at most a ReLU.
    """
    lag = 3 - stride  # steps from a window's first column to its last

    def walk(arguments: int, task: int, _: int) -> None:
        p = unpack(_Arguments, arguments)
        channels, step, end, below = p.channels, p.tap_step, p.x_width * p.channels, p.width * p.channels
        weights, nothing = p.weights + task * 9 * channels if summing else p.weights, (splat(0), splat(0))
        y = Output(p.y.address, 0, p.y.relu, 0, 0) if plain else p.y
        biases = p.bias + task * channels if summing else p.bias
        for i in range(0, 9 * channels if summing else 0, LANES):
            store(weights + i, splat(0), 9 * channels - i)
        for i in range(0, channels if summing else 0, LANES):
            store(biases + i, splat(0), channels - i)
        part, first = divmod(task, p.tasks)
        row, part_stop = part * p.rows // p.parts + first * p.each, (part + 1) * p.rows // p.parts
        stop = min(row + p.each, part_stop)
        while row < stop:
            image, top = divmod(row, p.height)
            r, both, start = top * stride - p.top, top + 1 < p.height and row + 1 < stop, row * below
            rows, row = _five_rows(p, image, r), row + 1 + both
            ahead = 2 * (row + 1 < part_stop)  # rows; those of another thread are left in its cache
            x_ahead = p.x + (image * p.x_height + r + 3 + (ahead - 1) * stride) * end
            y_ahead = start + ahead * below
            for channel in range(0, channels, LANES):
                c, count = (min(channel, channels - LANES), LANES) if whole else (channel, channels - channel)
                left = _load_taps(weights + c, step, count)
                middle = _load_taps(weights + c + step, step, count)
                right = _load_taps(weights + c + 2 * step, step, count)
                bias = load(biases + c, count) if biases and not summing else splat(0)
                at, place, newer, older = c - p.left * channels, start + c, nothing, nothing
                for window in range(p.width + lag):
                    pixels = _pixels(rows, stride, mixed, at, end, count)
                    between = _pixels(rows, stride, mixed, at + channels, end, count) if stride == 2 else pixels
                    if summing:
                        newest = nothing
                        if window < p.width:
                            dy = y.address + place
                            newest = load(dy, count), load(dy + below, count) if both else splat(0)
                        bias += newest[0] + newest[1]
                        left, right = _correlated(left, pixels, newest), _correlated(right, pixels, older)
                        middle = _correlated(middle, between, newest if stride == 2 else newer)
                        older, newer = newest if stride == 2 else newer, newest
                    else:
                        if window >= lag:
                            upper, lower = _filtered(older, pixels, right)
                            finish_channels(mixed, y, place - lag * channels, upper + bias, count, c)
                            if both:
                                finish_channels(mixed, y, place - lag * channels + below, lower + bias, count, c)
                        newest = _filtered(nothing, pixels, left)
                        older, newer = _filtered(newest if stride == 2 else newer, between, middle), newest
                    at, place = at + stride * channels, place + channels
                    for line in range(0, 2 * stride * stride * LANES, LINE):
                        prefetch(to_fetch(mixed, x_ahead + line))
                    for line in range(0, 2 * LANES, LINE):
                        if not summing:
                            claim(to_fetch(mixed, y.address + y_ahead + line))
                        if summing or not plain:
                            prefetch(to_fetch(mixed, (y.gate or y.addend or y.address) + y_ahead + line))
                    x_ahead, y_ahead = x_ahead + 2 * stride * stride * LANES, y_ahead + 2 * LANES
                if summing:
                    store(biases + c, load(biases + c, count) + bias, count)
                    _store_taps(weights + c, step, left, count)
                    _store_taps(weights + c + step, step, middle, count)
                    _store_taps(weights + c + 2 * step, step, right, count)

    return Kernel(walk, f"{stride}{summing:d}{whole:d}{plain:d}{mixed}")
