"""One kernel for every op in which a pixel combines, channel by channel, a few pixels of another image.

Pooling, depthwise convolution and their gradients differ only in which pixels those are, which a table
for each axis tells, and in how they are combined. A convolution's groups may also be a few lanes wide.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, ceil_div
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import AHEAD, FREE_MASKS, LANES
from netrun.backends.cpu.jit.short import is_mixed
from netrun.backends.cpu.jit.simd import Output, entry, put_entry, repeated, splat, store
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.backends.cpu.offset_tables import Table, shared
from netrun.backends.cpu.pooling.stencil_code import (
    CORRELATE,
    LENGTH,
    OFFSET,
    PLACE,
    ROUTE,
    RUN,
    SHARES,
    SOURCES,
    SUM,
    emit_run,
)
from netrun.backends.cpu.thread_pool import Launch, address
from netrun.plan.ops import Windows

MOST_SUMMED = 512  # runs in a part of a weight gradient: few enough to keep rounding low
WIDEST_SLIDING = 7  # taps in a row; each size and stride is a kernel of its own


def alike_rows(w: Windows) -> int:
    """The last row of windows that does not jut out of the padding. Those before it have the same areas."""
    return min(max((w.inputs[0] + 2 * w.pad[0] - w.kernel[0]) // w.stride[0], 0), w.outputs[0] - 1)


@shared
def _links(w: Windows, axis: int, backward: bool, pixel_step: int, tap_step: int) -> Table:
    """For each row, or each run of columns: its first place, its length, how many sources that place has, and then
    each one's (offset, tap, window). A backward run's places lie a stride apart.

    Windows are numbered from the row that `alike_rows` gives.
    """
    size, stride, pad, dilation = w.kernel[axis], w.stride[axis], w.pad[axis], w.dilation[axis]
    count, sources = (w.inputs[axis], w.outputs[axis]) if backward else (w.outputs[axis], w.inputs[axis])
    if axis:  # a run ends where a tap enters or leaves the source
        edges = [(edge, tap * dilation - pad) for edge in (0, sources) for tap in range(size)]
        changes = {reach + edge * stride if backward else ceil_div(edge - reach, stride) for edge, reach in edges}
        places, lengths = zip(*_runs(count, stride if backward else 1, changes, _longest_run(w)), strict=True)
    table = np.zeros((len(places) if axis else count, 3 * (1 + size)), np.int64)
    table[:, PLACE], table[:, LENGTH] = (places, lengths) if axis else (np.arange(count), 1)
    numbering = (1, 0, 1) if axis else (w.kernel[1], alike_rows(w), w.outputs[1])
    _link.call(
        address(table), len(table), size, stride, pad, dilation, sources, backward, pixel_step, tap_step, *numbering
    )
    return table[:, : 3 * (1 + max(table[:, SOURCES].max(), 1))].copy() if backward else table


@Kernel
def _link(
    table: int,
    places: int,
    size: int,
    stride: int,
    pad: int,
    dilation: int,
    sources: int,
    backward: int,
    pixel_step: int,
    tap_step: int,
    tap_unit: int,
    first_window: int,
    window_unit: int,
) -> None:
    """Fills in the sources of each place."""
    for row in range(table, table + places * 3 * (1 + size), 3 * (1 + size)):
        place, at = entry(row + PLACE), row
        for tap in range(size):
            reach = tap * dilation - pad
            source, gap = divmod(place - reach, stride) if backward else (place * stride + reach, 0)
            if gap == 0 and 0 <= source < sources:
                at += 3
                put_entry(at, source * pixel_step + tap * tap_unit * tap_step)
                put_entry(at + 1, tap * tap_unit)
                put_entry(at + 2, max((source if backward else place) - first_window, 0) * window_unit)
        put_entry(row + SOURCES, (at - row) // 3)


@shared
def _joined_links(w: Windows, channels: int) -> Table:
    """The columns' links where a source pixel has a value for each tap, and last in each record, its width in floats.

    Neighbouring places that take neighbouring taps of the same windows become one, so that they share vectors.
    """
    joined: list[list[int]] = []
    for record in _links(w, 1, True, channels * w.taps, channels).tolist():
        if joined and channels % LANES:
            *last, width = joined[-1]
            offsets = slice(OFFSET, OFFSET + 3 * record[SOURCES], 3)
            follows = record[:OFFSET] == [last[PLACE] + width // channels, last[LENGTH], last[SOURCES]]
            if follows and record[offsets] == [at + width for at in last[offsets]] and width < w.stride[1] * channels:
                joined[-1][-1] += channels
                continue
        joined.append([*record, channels])
    return np.array(joined)


def _longest_run(w: Windows) -> int:
    """In pixels. It grows with a wide window, so that the table of runs does not."""
    return RUN * ceil_div(w.kernel[1], WIDEST_SLIDING)


def _runs(count: int, step: int, changes: set[int], longest: int) -> list[tuple[int, int]]:
    """The first place and the length of each run of places `step` apart. None crosses a change among its places."""
    runs: list[tuple[int, int]] = []
    for residue in range(min(step, count)):
        edges = sorted(place for place in changes if residue < place < count and place % step == residue)
        for start, stop in itertools.pairwise([residue, *edges, count]):
            runs += (
                (first, min(longest, ceil_div(stop - first, step))) for first in range(start, stop, longest * step)
            )
    return sorted(runs)


@shared
def _sliding_runs(width: int, stride: int, pad: int) -> Table:
    runs = ((min(start, width - RUN), start) for start in range(0, width, RUN))
    return np.array([(first, RUN, start - first, first * stride - pad, 0, first) for first, start in runs], np.int64)


class _Arguments(NamedTuple):
    x: int
    x_image: int
    x_step: int  # between the pixels of a run
    y_step: int
    ahead: int
    limit: int  # see emit_run
    extra: int
    bias: int
    y: Output
    channels: int
    height: int
    width: int
    runs: int  # in a row
    pieces: int
    each: int
    weights: int  # how many
    row_links: int
    row_step: int
    column_links: int
    column_step: int


def _may_overlap(y: Output) -> bool:
    """A last run or vector overlaps the one before it, so its values must not add to what is there."""
    return y.addend != y.address


def takes_whole_vectors(channels: int, y: Output, summing: bool) -> bool:
    """Whether a kernel should do without masks. One that is `summing` over its pixels must count no channel twice."""
    return not FREE_MASKS and channels >= LANES and ((_may_overlap(y) and not summing) or not channels % LANES)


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
    extra: int = 0,
    bias: int = 0,
    group: int = 1,
) -> Launch:
    """From the windows' inputs to their outputs, or `backward`. In a SUM, a source pixel has a value for each tap."""
    per_tap, mixed = mode == SUM, is_mixed(x, y.address, y.addend)
    source, (height, width) = (windows.outputs, windows.inputs) if backward else (windows.inputs, windows.outputs)
    pixel, tap = (channels * windows.taps, channels) if per_tap else (channels, 0)
    size, stride, pad = windows.kernel[1], windows.stride[1], windows.pad[1]
    pad, whole = size - 1 - pad if backward else pad, int(takes_whole_vectors(channels, y, mode == CORRELATE))
    slides = mode not in (SUM, SHARES, ROUTE) and width >= RUN and windows.dilation[1] == 1 and _may_overlap(y)
    jutting = max(pad, (width - 1) * stride + size - pad - source[1])
    if slides and stride < size <= WIDEST_SLIDING and stride <= 2 - backward and jutting <= size // 2:
        kernel, limit = _kernel(mode, whole, mixed, group, -size if backward else size, stride), source[1]
        columns = _sliding_runs(width, stride, pad)
    else:
        kernel, limit = _kernel(mode, whole, mixed, group, 0, 0), size if per_tap else 1 if backward else stride
        columns = _joined_links(windows, channels) if per_tap else _links(windows, 1, backward, pixel, 0)
    rows, pieces = _links(windows, 0, backward, source[1] * pixel, tap), images * height * columns.shape[0]
    x_step, y_step = (pixel, stride * channels) if backward else (stride * pixel, channels)
    work = max(windows.taps // windows.stride[0], 4) if per_tap else windows.taps * group
    weights = windows.taps * group * channels
    each, tasks = binder.share(pieces, _longest_run(windows) * channels * work // 4)
    binder.need_scratch(2 * y_step * per_tap)
    if mode == CORRELATE:  # each task has sums of its own
        each = min(each, ceil_div(MOST_SUMMED, ceil_div(_longest_run(windows), RUN)))
        tasks = ceil_div(pieces, each)
        extra = binder.temporary(tasks * weights)
    arguments = _Arguments(
        *(x, source[0] * source[1] * pixel, x_step, y_step, max(AHEAD, RUN * x_step), limit, extra, bias, y),
        *(channels, height, width, columns.shape[0], pieces, each, weights),
        *(binder.keep(rows), rows.shape[1], binder.keep(columns), columns.shape[1]),
    )
    return Launch(kernel, arguments, tasks)


def launch_correlation(
    binder: Binder, windows: Windows, images: int, channels: int, x: int, dy: int, dw: Output, group: int
) -> Launches:
    """The weight gradient of a FILTER."""
    launch = launch_stencil(binder, CORRELATE, windows, images, channels, x, Output(dy), group=group)
    p = _Arguments(*launch.arguments)
    return launch, launch_total(binder, p.extra, launch.tasks, p.weights, dw)


@functools.cache
def _kernel(mode: int, whole: int, mixed: int, group: int, size: int, stride: int) -> Kernel:
    def stencil(arguments: int, task: int, scratch: int) -> None:
        p = unpack(_Arguments, arguments)
        bias, y = p.bias, p.y
        if mode == SUM:  # for the pixels of a stride
            slopes = repeated(y.slopes, p.channels, p.y_step, scratch + p.y_step)
            bias, y = (
                repeated(bias, p.channels, p.y_step, scratch),
                Output(y.address, y.addend, y.relu, y.gate, slopes),
            )
        first, stop = task * p.each, min((task + 1) * p.each, p.pieces)
        extra = p.extra + task * p.weights if mode == CORRELATE else p.extra
        for i in range(0, p.weights if mode == CORRELATE else 0, LANES):
            store(extra + i, splat(0), p.weights - i)
        for row in range(first // p.runs, -(-stop // p.runs)):
            image, down = row // p.height * p.x_image, p.row_links + row % p.height * p.row_step
            for run in range(max(first - row * p.runs, 0), min(stop - row * p.runs, p.runs)):
                across = p.column_links + run * p.column_step
                start = (row * p.width + entry(across + PLACE)) * p.channels
                width = entry(across + p.column_step - 1) if mode == SUM else p.channels
                for done in range(0, RUN if size else entry(across + LENGTH), RUN):
                    source = (p.x, image + done * p.x_step, p.x_step, p.ahead, extra, bias)
                    links, target = (down, across, done, width), (start + done * p.y_step, p.y_step)
                    emit_run(mode, whole, mixed, group, size, stride, source, links, y, target, p.limit)

    return Kernel(stencil, f"{mode}_{whole}{mixed}{group}_{size}_{stride}".replace("-", "r"))
