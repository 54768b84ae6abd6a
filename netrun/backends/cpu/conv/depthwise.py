"""The weight gradient of depthwise convolution. Its other two passes are stencils."""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Output, Vector, entry, load, prefetch, splat, store
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.backends.cpu.offset_tables import Grid, Offsets, look_up
from netrun.backends.cpu.thread_pool import Launch

MOST_PIXELS = 4096  # in a part of the sum: few enough to keep rounding low


def weight_gradient(binder: Binder, channels: int, x: int, pixels: Grid, taps: Grid, dy: int, dw: Output) -> Launches:
    each = min(binder.share(pixels.points, channels * taps.points)[0], MOST_PIXELS)
    tasks = ceil_div(pixels.points, each)
    parts = binder.temporary(tasks * taps.points * channels)
    binder.need_scratch(2 * each)
    tables = pixels.offsets(binder), pixels.points, pixels.first_step, taps.table(binder), taps.points
    yield Launch(_depthwise_weight_gradient, _Depthwise(x, dy, parts, channels, *tables, each), tasks)
    yield launch_total(binder, parts, tasks, taps.points * channels, dw)


class _Depthwise(NamedTuple):
    x: int
    dy: int
    parts: int
    channels: int
    windows: Offsets
    pixels: int
    pixel_step: int
    tap_table: int
    taps: int
    each: int


@inline
def _add_to_part(p: _Depthwise, part: int, tap: int, total: Vector, fresh: bool, count: int) -> None:
    if tap < p.taps:
        at = part + tap * p.channels
        store(at, total if fresh else total + load(at, count), count)


@Kernel
def _depthwise_weight_gradient(arguments: int, task: int, scratch: int) -> None:
    """Three taps at a time, over a stretch of pixels that stays in the first-level cache."""
    p = unpack(_Depthwise, arguments)
    start, stop, stretch = task * p.each, min((task + 1) * p.each, p.pixels), 8
    ahead, windows = stretch * p.pixel_step, look_up(p.windows, start, stop - start, scratch) - start
    for first in range(start, stop, stretch):
        for c in range(0, p.channels, LANES):
            count, part = p.channels - c, p.parts + task * p.taps * p.channels + c
            for tap in range(0, p.taps, 3):
                x0 = p.x + c + entry(p.tap_table + tap)
                x1 = p.x + c + entry(p.tap_table + min(tap + 1, p.taps - 1))
                x2 = p.x + c + entry(p.tap_table + min(tap + 2, p.taps - 1))
                s0, s1, s2 = splat(0), splat(0), splat(0)
                for pixel in range(first, min(first + stretch, stop)):
                    at, place = entry(windows + pixel), p.dy + pixel * p.channels + c
                    dy = load(place, count)
                    s0, s1, s2 = (
                        s0 + dy * load(x0 + at, count),
                        s1 + dy * load(x1 + at, count),
                        s2 + dy * load(x2 + at, count),
                    )
                    prefetch(x2 + at + ahead)
                    prefetch(x1 + at + ahead if tap else place + stretch * p.channels)
                _add_to_part(p, part, tap, s0, first == start, count)
                _add_to_part(p, part, tap + 1, s1, first == start, count)
                _add_to_part(p, part, tap + 2, s2, first == start, count)
