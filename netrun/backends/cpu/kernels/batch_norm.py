"""Per-channel statistics and scaling: BatchNorm, Scale and the gradients of biases.

Data is a matrix with a few pixels in each row, so that its rows are whole vectors however few the channels are.
Where an operand is part of a wider image, a row is one pixel.
A sum over rows is made in parts, one per task, which a second launch adds up in order.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, gcd, round_up, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import AHEAD, LANES, LINE
from netrun.backends.cpu.jit.short import is_mixed
from netrun.backends.cpu.jit.simd import (
    Output,
    Vector,
    claim,
    finish,
    finish_channels,
    get,
    load,
    load_blob,
    load_doubles,
    narrow,
    prefetch,
    put,
    repeated,
    splat,
    sqrt,
    store,
    store_doubles,
    stream,
    to_fetch,
    where,
    widen,
)
from netrun.backends.cpu.matmul.gemm import launch_total, sum_of_parts
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import (
    has_channels,
    sums_apply,
)
from netrun.plan import ops
from netrun.plan.graph import Node, Value
from netrun.plan.ops.normalization import RectifiedNorm, RectifiedNormGradient, RectifiedSums
from netrun.plan.ops.rectifier import PReLU

FEWEST_ROWS, MOST_ROWS = 16, 2048  # in a task: enough to outweigh its set-up, few enough to keep a sum's rounding low
HELD_ROWS = 8  # rows summed in registers before the part in memory is updated
NARROWEST = 4 * LANES  # floats in a row


class _Matrix(NamedTuple):
    channels: int
    width: int
    rows: int
    each: int  # rows in a task
    x_step: int  # between rows
    dy_step: int
    y_step: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.each)


def _matrix(binder: Binder, size: int, channels: int, steps: Sequence[int] = ()) -> _Matrix:
    """`steps` lie between the pixels of x, dy and y, if any of those is a part."""
    pixels = LANES // math.gcd(channels, LANES) if channels < 8 * NARROWEST else 1
    while pixels * channels < NARROWEST:
        pixels *= 2
    width = channels if steps else gcd(pixels, size // channels) * channels
    binder.need_scratch(5 * (width + LANES))
    each = min(max(binder.share(size // width, width)[0], FEWEST_ROWS), MOST_ROWS)
    return _Matrix(channels, width, size // width, each, *(steps or (width,) * 3))


def _matrix_of(binder: Binder, x: Value, dy: Value | None = None, y: Value | None = None) -> _Matrix:
    steps = [*map(binder.step, (x, dy, y))] if any(map(binder.is_part, (x, dy, y))) else ()
    return _matrix(binder, x.size, x.shape[1], steps)


def _images(node: Node) -> list[int]:
    """The slots of a node's images, if their pixels fill a vector."""
    values = enumerate((*node.inputs, *node.outputs))
    return [slot for slot, value in values if value and value.shape == node.inputs[0].shape and value.shape[1] >= LANES]


class _Settings(NamedTuple):
    """y = (x - mean) / sqrt(variance + eps) * scale + bias. Each of the four is optional."""

    x: int = 0
    mean: int = 0
    variance: int = 0
    scale: int = 0
    bias: int = 0
    eps: float = 0.0
    rectified: int = 0  # whether y is zero, and passes no gradient, where it would be negative


@inline
def _optional(operand: int, c: int, count: int) -> Vector:
    return load(operand + c, count) if operand else splat(0)


@inline
def _inverse_deviation(s: _Settings, c: int, count: int) -> Vector:
    return 1 / sqrt(load(s.variance + c, count) + s.eps) if s.variance else splat(1)


@inline
def _repeat(m: _Matrix, row: int, c: int, value: Vector) -> None:
    """Put a vector of channels in each pixel of a row."""
    for at in range(row + c, row + m.width, m.channels):
        store(at, value, m.channels - c)


@inline
def _coefficients(m: _Matrix, s: _Settings, room: int) -> tuple[int, int, int]:
    """Rows of the mean, gain and bias in y = (x - mean) * gain + bias. Each is followed by room for a vector."""
    mean, gain, bias = room, room + m.width + LANES, room + 2 * (m.width + LANES)
    for c in range(0, m.channels, LANES):
        count = m.channels - c
        inverse = _inverse_deviation(s, c, count)
        _repeat(m, mean, c, _optional(s.mean, c, count))
        _repeat(m, gain, c, inverse * load(s.scale + c, count) if s.scale else inverse)
        _repeat(m, bias, c, _optional(s.bias, c, count))
    return mean, gain, bias


class _Totals(NamedTuple):
    """A second launch's share of the channels."""

    parts: int
    each: int
    first: int
    second: int


def _launch_totals(binder: Binder, kernel: Kernel, parts: Any, first: int, second: int) -> Launch:
    count = parts.m.tasks * parts.m.width // parts.m.channels
    each, tasks = binder.share(ceil_div(parts.m.channels, LINE), 4 * LINE * count)
    return Launch(kernel, parts._replace(totals=_Totals(count, each * LINE, first, second)), tasks)


class _Sums(NamedTuple):
    m: _Matrix
    dy: int
    s: _Settings
    sums: int
    products: int
    totals: _Totals = _Totals(0, 0, 0, 0)


def _parts(binder: Binder, m: _Matrix, dy: int, settings: _Settings) -> _Sums:
    return _Sums(m, dy, settings, binder.temporary(m.tasks * m.width), binder.temporary(m.tasks * m.width))


@tuned(ops.ChannelSums, RectifiedSums, applies=sums_apply, parts=_images)
def channel_sums(op: ops.ChannelSums, binder: Binder) -> Launches:
    node, (dy, *inputs) = binder.node, binder.inputs
    if len(node.outputs) == 1 or not (node.outputs[1] or isinstance(op, RectifiedSums)):
        return _launch_sums(binder, _matrix_of(binder, node.inputs[0], node.inputs[0]), dy, 0, binder.output)
    m = _matrix_of(binder, node.inputs[1] or node.inputs[0], node.inputs[0])
    parts = _parts(binder, m, dy, _Settings(*inputs)._replace(eps=op.eps, rectified=isinstance(op, RectifiedSums)))
    totals = (binder.at(value) or binder.temporary(m.channels) for value in node.outputs)
    return Launch(_sums, parts, m.tasks), _launch_totals(binder, _combine_sums, parts, *totals)


def column_sums(binder: Binder, rows: int, channels: int, factor: int = 0, matrix: int = 0) -> Launches:
    """Of a matrix in the node's first input, times a factor if there is one, into that row of its output."""
    start, m = matrix * rows * channels, _matrix(binder, rows * channels, channels)
    y = binder.output.moved(matrix * channels)
    return _launch_sums(binder, m, binder.inputs[0] + start, factor and factor + start, y)


def _launch_sums(binder: Binder, m: _Matrix, dy: int, factor: int, y: Output) -> Launches:
    parts, count = _parts(binder, m, dy, _Settings(factor)), m.tasks * m.width // m.channels
    total = launch_total(binder, parts.products if factor else parts.sums, count, m.channels, y)
    return Launch(_sums, parts, m.tasks), total


@Kernel
def _sums(arguments: int, task: int, scratch: int) -> None:
    """Parts of the sums of dy and of dy * (x - mean)."""
    p = unpack(_Sums, arguments)
    m, x = p.m, p.s.x or p.dy
    start, stop, ahead = task * m.each, min((task + 1) * m.each, m.rows), max(HELD_ROWS, AHEAD // m.width)
    means, gains, biases = _coefficients(m, p.s, scratch)
    for first in range(start, stop, HELD_ROWS):
        for c in range(0, m.width, LANES):
            count, part, total, products = m.width - c, task * m.width + c, splat(0), splat(0)
            mean, gain, bias = load(means + c, count), load(gains + c, count), load(biases + c, count)
            for row in range(first, min(first + HELD_ROWS, stop)):
                x_at, dy_at = x + row * m.x_step + c, p.dy + row * m.dy_step + c
                centred, dy = load(x_at, count) - mean, load(dy_at, count)
                if p.s.rectified:
                    dy = where(centred * gain + bias > 0, dy, splat(0))
                prefetch(dy_at + ahead * m.dy_step)
                prefetch(x_at + ahead * m.x_step)
                total += dy
                products += dy * centred
            if first > start:
                total += load(p.sums + part, count)
                products += load(p.products + part, count)
            store(p.sums + part, total, count)
            store(p.products + part, products, count)


@Kernel
def _combine_sums(arguments: int, task: int, _: int) -> None:
    p = unpack(_Sums, arguments)
    t, channels = p.totals, p.m.channels
    for c in range(task * t.each, min((task + 1) * t.each, channels), LANES):
        count = channels - c
        store(t.first + c, sum_of_parts(p.sums + c, t.parts, channels, count), count)
        products = sum_of_parts(p.products + c, t.parts, channels, count)
        store(t.second + c, products * _inverse_deviation(p.s, c, count), count)


class _Moments(NamedTuple):
    m: _Matrix
    x: int
    sums: int  # for each part: a row of doubles of the sums, and one of the sums of squares
    step: int  # between those rows
    totals: _Totals = _Totals(0, 0, 0, 0)


@tuned(ops.Moments, applies=has_channels, epilogue=False, parts=_images)
def moments(op: ops.Moments, binder: Binder) -> Launches:
    m = _matrix_of(binder, binder.node.inputs[0])
    mean, variance = (binder.at(value) or binder.temporary(m.channels) for value in binder.node.outputs)
    step = 2 * round_up(m.width, LANES)
    parts = _Moments(m, binder.inputs[0], binder.temporary(2 * m.tasks * step + 2 * LANES), step)
    return Launch(_moments, parts, m.tasks), _launch_totals(binder, _combine_moments, parts, mean, variance)


@Kernel
def _moments(arguments: int, task: int, origins: int) -> None:
    """Parts of the sums of x less its first pixel, and of the squares of that.

    Taking off the first pixel copes with any offset, and summing in doubles with a first pixel that is an outlier.
    """
    p = unpack(_Moments, arguments)
    m, zero = p.m, widen(splat(0))
    start, stop, ahead = task * m.each, min((task + 1) * m.each, m.rows), max(HELD_ROWS, AHEAD // m.width)
    for c in range(0, m.channels, LANES):
        _repeat(m, origins, c, load(p.x + c, m.channels - c))
    for first in range(start, stop, HELD_ROWS):
        for c in range(0, m.width, LANES):
            count, part = m.width - c, p.sums + 2 * (task * p.step + c)
            origin, total, squares = widen(load(origins + c, count)), zero, zero
            if first > start:
                total, squares = load_doubles(part), load_doubles(part + p.step)
            for row in range(first, min(first + HELD_ROWS, stop)):
                at = p.x + row * m.x_step + c
                x = widen(load(at, count)) - origin
                prefetch(at + ahead * m.x_step)
                total += x
                squares += x * x
            store_doubles(part, total)
            store_doubles(part + p.step, squares)


@Kernel
def _combine_moments(arguments: int, task: int, _: int) -> None:
    p = unpack(_Moments, arguments)
    m, t = p.m, p.totals
    pixels = m.width // m.channels
    for c in range(task * t.each, min((task + 1) * t.each, m.channels), LANES):
        count, total, squares = m.channels - c, widen(splat(0)), widen(splat(0))
        for row in range(p.sums, p.sums + 2 * p.step * (t.parts // pixels), 2 * p.step):
            for part in range(row + 2 * c, row + 2 * m.width, 2 * m.channels):
                total += load_doubles(part)
                squares += load_doubles(part + p.step)
        shift = total / (m.rows * pixels)
        store(t.first + c, narrow(widen(load(p.x + c, count)) + shift), count)
        store(t.second + c, narrow(squares / (m.rows * pixels) - shift * shift), count)


class _Affine(NamedTuple):
    m: _Matrix
    s: _Settings
    y: Output
    dy: int = 0  # for a gradient, with its sums from ChannelSums
    total: int = 0
    weighted: int = 0


@tuned(
    ops.ChannelAffine,
    RectifiedNorm,
    applies=has_channels,
    activations=lambda node: True,
    parts=_images,
    short=lambda node: (0, 5),
)
def channel_affine(op: ops.ChannelAffine | RectifiedNorm, binder: Binder) -> Launches:
    m, settings = _matrix_of(binder, binder.node.inputs[0], y=binder.node.output), _Settings(*binder.inputs)
    settings = settings._replace(eps=op.eps, rectified=isinstance(op, RectifiedNorm))
    y = binder.output
    yield Launch(_affine(is_mixed(settings.x, y.address, y.addend)), _Affine(m, settings, y), m.tasks)


@functools.cache
def _affine(mixed: int) -> Kernel:
    def affine(arguments: int, task: int, scratch: int) -> None:
        p = unpack(_Affine, arguments)
        m, (mean, gain, bias) = p.m, _coefficients(p.m, p.s, scratch)
        slopes = repeated(p.y.slopes, m.channels, m.width, bias + m.width + LANES)
        output = Output(p.y.address, p.y.addend, p.y.relu, p.y.gate, slopes)
        ahead = -(-AHEAD // m.width)
        for row in range(task * m.each, min((task + 1) * m.each, m.rows)):
            for c in range(0, m.width, LANES):
                x, at, count = p.s.x + row * m.x_step + c, row * m.y_step + c, m.width - c
                y = (load_blob(mixed, x, count) - load(mean + c, LANES)) * load(gain + c, LANES) + load(bias + c, LANES)
                prefetch(to_fetch(mixed, x + ahead * m.x_step))
                claim(to_fetch(mixed, output.address + at + ahead * m.y_step))
                finish_channels(mixed, output, at, where(y < 0, splat(0), y) if p.s.rectified else y, count, c)

    return Kernel(affine, mixed)


@tuned(ops.ChannelAffineGradient, RectifiedNormGradient, applies=has_channels, parts=lambda node: _images(node)[:2])
def channel_affine_gradient(op: ops.ChannelAffineGradient, binder: Binder) -> Launches:
    m, (dy, *inputs, total, weighted) = _matrix_of(binder, *binder.node.inputs[1::-1]), binder.inputs
    settings = _Settings(*inputs)._replace(eps=op.eps, rectified=isinstance(op, RectifiedNormGradient))
    yield Launch(_affine_gradient, _Affine(m, settings, binder.output, dy, total, weighted), m.tasks)


@Kernel
def _affine_gradient(arguments: int, task: int, scratch: int) -> None:
    """dx = ((x - mean) * slope + shift + dy) * gain"""
    p = unpack(_Affine, arguments)
    m, (mean, gain, bias) = p.m, _coefficients(p.m, p.s, scratch)
    slope, shift, pixels = bias + m.width + LANES, bias + 2 * (m.width + LANES), m.rows * m.width // m.channels
    for c in range(0, m.channels, LANES):
        count = m.channels - c
        _repeat(m, slope, c, _inverse_deviation(p.s, c, count) * load(p.weighted + c, count) / -pixels)
        _repeat(m, shift, c, load(p.total + c, count) / -pixels)
    ahead = -(-AHEAD // m.width)
    for row in range(task * m.each, min((task + 1) * m.each, m.rows)):
        for c in range(0, m.width, LANES):
            at, count, factor = row * m.width + c, m.width - c, load(gain + c, LANES)
            x_at, dy_at = p.s.x + row * m.x_step + c, p.dy + row * m.dy_step + c
            centred, dy = load(x_at, count) - load(mean + c, LANES), load(dy_at, count)
            prefetch(x_at + ahead * m.x_step)
            prefetch(dy_at + ahead * m.dy_step)
            if p.s.rectified:
                dy = where(centred * factor + load(bias + c, LANES) > 0, dy, splat(0))
            finish(p.y, at, (centred * load(slope + c, LANES) + load(shift + c, LANES) + dy) * factor, count)


class _Slopes(NamedTuple):
    x: int
    sign: int
    slopes: int
    y: Output
    rows: int
    channels: int
    each: int


@tuned(PReLU)
def prelu(op: PReLU, binder: Binder) -> Launches:
    (x, slopes, sign, *_), channels = binder.inputs * 2, binder.node.output.shape[1]
    rows = binder.node.output.size // channels
    each, tasks = binder.share(rows, channels)
    yield Launch(_prelu, _Slopes(x, sign, slopes, binder.output, rows, channels, each), tasks)


@Kernel
def _prelu(arguments: int, task: int, _: int) -> None:
    p = unpack(_Slopes, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        for c in range(0, p.channels, LANES):
            at, count = row * p.channels + c, p.channels - c
            x = stream(p.x + at, count)
            finish(p.y, at, where(load(p.sign + at, count) > 0, x, x * load(p.slopes + c, count)), count)


class _Stored(NamedTuple):
    means: int
    variances: int
    weight: int
    mean: int
    variance: int
    channels: int
    decay: float
    correction: float


@tuned(ops.StoredMoments, epilogue=False)
def stored_moments(op: ops.StoredMoments, binder: Binder) -> Launches:
    means, variances, weight, mean, variance = *binder.inputs, *map(binder.at, binder.node.outputs)
    yield Launch(_read_stored, _Stored(means, variances, weight, mean, variance, binder.node.output.size, 0, 0), 1)


@Kernel
def _read_stored(arguments: int, _: int, __: int) -> None:
    p = unpack(_Stored, arguments)
    share = 1 / get(p.weight) if get(p.weight) else 0
    for c in range(0, p.channels, LANES):
        count = p.channels - c
        store(p.mean + c, load(p.means + c, count) * share, count)
        store(p.variance + c, load(p.variances + c, count) * share, count)


@tuned(ops.UpdateMoments, epilogue=False)
def update_moments(op: ops.UpdateMoments, binder: Binder) -> Launches:
    means, variances, weight, mean, variance = binder.inputs
    channels = binder.node.inputs[0].size
    yield Launch(
        _update_stored, _Stored(means, variances, weight, mean, variance, channels, op.decay, op.correction), 1
    )


@Kernel
def _update_stored(arguments: int, _: int, __: int) -> None:
    p = unpack(_Stored, arguments)
    put(p.weight, get(p.weight) * p.decay + 1)
    for c in range(0, p.channels, LANES):
        count = p.channels - c
        store(p.means + c, load(p.means + c, count) * p.decay + load(p.mean + c, count), count)
        store(
            p.variances + c, load(p.variances + c, count) * p.decay + load(p.variance + c, count) * p.correction, count
        )
