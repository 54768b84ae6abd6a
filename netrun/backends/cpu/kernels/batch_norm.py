"""Per-channel statistics and scaling: BatchNorm, Scale and the gradients of biases.

Data is rows x channels. A sum over rows is made in parts, one per task, which a second launch adds up in order.
"""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, round_up, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import AHEAD, LANES
from netrun.backends.cpu.jit.simd import (
    Output,
    Vector,
    finish,
    get,
    load,
    load_doubles,
    narrow,
    prefetch,
    put,
    splat,
    sqrt,
    store,
    store_doubles,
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
from netrun.plan.graph import Value
from netrun.plan.ops.rectifier import PReLU

FEWEST_ROWS, MOST_ROWS = 32, 2048  # in a part: enough to outweigh adding it up, few enough to keep rounding low
HELD_ROWS = 4  # rows summed in registers before the part in memory is updated


def _matrix(value: Value) -> tuple[int, int]:
    return value.size // value.shape[1], value.shape[1]


class _Sums(NamedTuple):
    dy: int
    x: int
    mean: int
    sums: int
    products: int
    rows: int
    channels: int
    each: int


def _parts(binder: Binder, rows: int, channels: int) -> tuple[int, int]:
    """The rows in a part, and the number of parts."""
    each = min(max(binder.share(rows, channels)[0], FEWEST_ROWS), MOST_ROWS)
    return each, ceil_div(rows, each)


def _launch_sums(binder: Binder, rows: int, channels: int, dy: int, x: int, mean: int) -> tuple[Launch, _Sums]:
    each, parts = _parts(binder, rows, channels)
    sums = _Sums(
        dy, x, mean, binder.temporary(parts * channels), binder.temporary(parts * channels), rows, channels, each
    )
    return Launch(_sums, sums, parts), sums


@Kernel
def _sums(arguments: int, task: int, _: int) -> None:
    """Parts of the sums of dy and of dy * (x - mean)."""
    p = unpack(_Sums, arguments)
    start, stop = task * p.each, min((task + 1) * p.each, p.rows)
    ahead = max(HELD_ROWS * p.channels, AHEAD)
    for first in range(start, stop, HELD_ROWS):
        for c in range(0, p.channels, LANES):
            count, part = p.channels - c, task * p.channels + c
            total, products, mean = splat(0), splat(0), load(p.mean + c, count) if p.mean else splat(0)
            for row in range(first, min(first + HELD_ROWS, stop)):
                at = row * p.channels + c
                x = load(p.x + at, count) - mean if p.x else mean
                dy = load(p.dy + at, count)
                prefetch(p.dy + at + ahead)
                prefetch((p.x or p.dy) + at + ahead)
                total += dy
                products += dy * x
            if first > start:
                total += load(p.sums + part, count)
                products += load(p.products + part, count)
            store(p.sums + part, total, count)
            store(p.products + part, products, count)


class _Combine(NamedTuple):
    sums: _Sums
    parts: int
    variance: int
    eps: float
    first: int
    second: int


@inline
def _inverse_deviation(variance: int, eps: float, c: int, count: int) -> Vector:
    return 1 / sqrt(load(variance + c, count) + eps) if variance else splat(1)


class _Moments(NamedTuple):
    x: int
    sums: int  # for each part and vector of channels: doubles of the sum, and of the sum of squares
    part_step: int
    mean: int
    variance: int
    rows: int
    channels: int
    parts: int
    each: int


@tuned(ops.Moments, applies=has_channels, epilogue=False)
def moments(op: ops.Moments, binder: Binder) -> Launches:
    rows, channels = _matrix(binder.node.inputs[0])
    (each, parts), step = _parts(binder, rows, channels), 4 * round_up(channels, LANES)
    mean, variance = (binder.at(value) or binder.temporary(channels) for value in binder.node.outputs)
    p = _Moments(binder.inputs[0], binder.temporary(parts * step), step, mean, variance, rows, channels, parts, each)
    return Launch(_moments, p, parts), Launch(_combine_moments, p, 1)


@Kernel
def _moments(arguments: int, task: int, _: int) -> None:
    """Parts of the sums of x less its first row, and of the squares of that.

    Taking off the first row copes with any offset, and summing in doubles with a first row that is an outlier.
    """
    p = unpack(_Moments, arguments)
    start, stop = task * p.each, min((task + 1) * p.each, p.rows)
    ahead, zero = max(HELD_ROWS * p.channels, AHEAD), widen(splat(0))
    for first in range(start, stop, HELD_ROWS):
        for c in range(0, p.channels, LANES):
            count, part = p.channels - c, p.sums + task * p.part_step + 4 * c
            origin, total, squares = widen(load(p.x + c, count)), zero, zero
            if first > start:
                total, squares = load_doubles(part), load_doubles(part + 2 * LANES)
            for row in range(first, min(first + HELD_ROWS, stop)):
                at = p.x + row * p.channels + c
                x = widen(load(at, count)) - origin
                prefetch(at + ahead)
                total += x
                squares += x * x
            store_doubles(part, total)
            store_doubles(part + 2 * LANES, squares)


@Kernel
def _combine_moments(arguments: int, _: int, __: int) -> None:
    p = unpack(_Moments, arguments)
    for c in range(0, p.channels, LANES):
        count, total, squares = p.channels - c, widen(splat(0)), widen(splat(0))
        for part in range(p.sums + 4 * c, p.sums + p.parts * p.part_step, p.part_step):
            total += load_doubles(part)
            squares += load_doubles(part + 2 * LANES)
        shift = total / p.rows
        store(p.mean + c, narrow(widen(load(p.x + c, count)) + shift), count)
        store(p.variance + c, narrow(squares / p.rows - shift * shift), count)


@tuned(ops.ChannelSums, applies=sums_apply)
def channel_sums(op: ops.ChannelSums, binder: Binder) -> Launches:
    node, (dy, x, mean, variance) = binder.node, binder.inputs
    if len(node.outputs) == 1 or not node.outputs[1]:
        yield from column_sums(binder, *_matrix(node.inputs[0]))
        return
    launch, sums = _launch_sums(binder, *_matrix(node.inputs[0]), dy, x, mean)
    total, weighted = map(binder.at, node.outputs)
    yield launch
    yield Launch(_combine_sums, _Combine(sums, launch.tasks, variance, op.eps, total, weighted), 1)


def column_sums(binder: Binder, rows: int, channels: int, factor: int = 0, matrix: int = 0) -> Launches:
    """Of a matrix in the node's first input, times a factor if there is one, into that row of its output."""
    start = matrix * rows * channels
    launch, sums = _launch_sums(binder, rows, channels, binder.inputs[0] + start, factor and factor + start, 0)
    y = binder.output.moved(matrix * channels)
    return launch, launch_total(binder, sums.products if factor else sums.sums, launch.tasks, channels, y)


@Kernel
def _combine_sums(arguments: int, _: int, __: int) -> None:
    p = unpack(_Combine, arguments)
    s = p.sums
    for c in range(0, s.channels, LANES):
        count = s.channels - c
        store(p.first + c, sum_of_parts(s.sums + c, p.parts, s.channels, count), count)
        products = sum_of_parts(s.products + c, p.parts, s.channels, count)
        store(p.second + c, products * _inverse_deviation(p.variance, p.eps, c, count), count)


class _Affine(NamedTuple):
    """y = (x - mean) * slope + shift; a gradient is (y + dy) * gain. The coefficients are worked out first."""

    dy: int
    x: int
    mean: int
    variance: int
    scale: int
    bias: int  # for a gradient, the sum of dy
    weighted: int
    eps: float
    coefficients: int
    y: Output
    rows: int
    channels: int
    each: int


@tuned(ops.ChannelAffine, ops.ChannelAffineGradient, applies=has_channels)
def channel_affine(op: ops.ChannelAffine | ops.ChannelAffineGradient, binder: Binder) -> Launches:
    rows, channels = _matrix(binder.node.output)
    each, tasks = binder.share(rows, channels)
    dy, x, mean, variance, scale, bias, weighted = (
        [0, *binder.inputs, 0] if isinstance(op, ops.ChannelAffine) else binder.inputs
    )
    coefficients = binder.temporary(4 * channels)
    affine = _Affine(
        dy, x, mean, variance, scale, bias, weighted, op.eps, coefficients, binder.output, rows, channels, each
    )
    return Launch(_coefficients, affine, 1), Launch(_affine, affine, tasks)


@Kernel
def _coefficients(arguments: int, _: int, __: int) -> None:
    p = unpack(_Affine, arguments)
    for c in range(0, p.channels, LANES):
        count = p.channels - c
        inverse = _inverse_deviation(p.variance, p.eps, c, count)
        gain = inverse * load(p.scale + c, count) if p.scale else inverse
        slope, shift = gain, load(p.bias + c, count) if p.bias else splat(0)
        if p.dy:
            slope, shift = inverse * load(p.weighted + c, count) / -p.rows, shift / -p.rows
        store(p.coefficients + c, load(p.mean + c, count) if p.mean else splat(0), count)
        store(p.coefficients + p.channels + c, slope, count)
        store(p.coefficients + 2 * p.channels + c, shift, count)
        store(p.coefficients + 3 * p.channels + c, gain, count)


@Kernel
def _affine(arguments: int, task: int, _: int) -> None:
    p = unpack(_Affine, arguments)
    mean, slope = p.coefficients, p.coefficients + p.channels
    shift, gain = slope + p.channels, slope + 2 * p.channels
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        for c in range(0, p.channels, LANES):
            at, count = row * p.channels + c, p.channels - c
            y = (load(p.x + at, count) - load(mean + c, count)) * load(slope + c, count) + load(shift + c, count)
            if p.dy:
                y = (y + load(p.dy + at, count)) * load(gain + c, count)
            finish(p.y, at, y, count)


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
    (rows, channels), (x, sign, slopes) = _matrix(binder.node.output), binder.inputs
    each, tasks = binder.share(rows, channels)
    yield Launch(_prelu, _Slopes(x, sign, slopes, binder.output, rows, channels, each), tasks)


@Kernel
def _prelu(arguments: int, task: int, _: int) -> None:
    p = unpack(_Slopes, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        for c in range(0, p.channels, LANES):
            at, count = row * p.channels + c, p.channels - c
            x = load(p.x + at, count)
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
