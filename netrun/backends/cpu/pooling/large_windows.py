"""Pooling over windows that are large, or that cover a whole image. Their bounds are worked out, with no tables.

A task takes some channels of some rows of the result. It holds what it has so far in its scratch memory, so that it
reads pixels in the order that they are stored.
"""

import math
from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, ceil_div, round_up
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES, LINE
from netrun.backends.cpu.jit.simd import (
    Output,
    Vector,
    finish,
    from_bits,
    load,
    load_blob,
    load_doubles,
    load_low_bytes,
    narrow,
    prefetch,
    splat,
    store,
    store_doubles,
    store_low_bytes,
    to_bits,
    to_fetch,
    where,
    widen,
)
from netrun.backends.cpu.thread_pool import Launch
from netrun.plan import ops
from netrun.plan.graph import Value

HELD = 8  # pixels that are taken in registers before the scratch memory is updated


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    stride: int
    pad: int


class _Pooling(NamedTuple):
    x: int
    y: Output
    winners: int
    byte_winners: int  # else they are int32
    down: _Axis
    across: _Axis
    channels: int
    block: int  # channels
    rows: int
    each: int


def launch_pooling(binder: Binder, w: ops.Windows, maximum: bool, backward: bool, winners: Value | None) -> Launch:
    images, channels, height, _ = binder.node.output.shape
    rows, work = images * height, channels * math.prod(w.outputs) * w.taps // height
    wanted = binder.share(rows * channels, work // channels)[1]
    blocks = ceil_div(min(wanted, binder.threads), rows)  # channels are split only where there are too few rows
    block, (each, tasks) = round_up(ceil_div(channels, blocks), LINE), binder.share(rows, work)
    binder.need_scratch(2 * block)
    down, across = map(_Axis, w.inputs, w.outputs, w.kernel, w.stride, w.pad)
    operands = binder.inputs[0], binder.output, binder.at(winners), bool(winners and winners.dtype == "uint8")
    kernel = _gradient if backward else _maximum if maximum else _average
    return Launch(
        kernel, _Pooling(*operands, down, across, channels, block, rows, each), tasks * ceil_div(channels, block)
    )


@inline
def _part(p: _Pooling, task: int) -> tuple[int, int, int, int]:
    """A task's first row, the row after its last, its first channel, and how many channels it has."""
    part, block = divmod(task, -(-p.channels // p.block))
    channel = block * p.block
    return part * p.each, min((part + 1) * p.each, p.rows), channel, min(p.block, p.channels - channel)


@inline
def _start(axis: _Axis, window: int) -> int:
    return window * axis.stride - axis.pad


@inline
def _inside(axis: _Axis, window: int) -> tuple[int, int]:
    """The start and stop of the part of a window that is no padding."""
    return max(_start(axis, window), 0), min(_start(axis, window) + axis.kernel, axis.inputs)


@inline
def _share(p: _Pooling, down: int, across: int) -> float:
    height = min(p.down.kernel, p.down.inputs + p.down.pad - _start(p.down, down))
    return 1 / (height * min(p.across.kernel, p.across.inputs + p.across.pad - _start(p.across, across)))


@inline
def _tap(p: _Pooling, down: int, across: int, row: int, column: int) -> Vector:
    """The number that a window gives a pixel, in each lane."""
    return to_bits(splat(0)) + ((row - _start(p.down, down)) * p.across.kernel + column - _start(p.across, across))


@inline
def _pixel(p: _Pooling, at: int, count: int) -> Vector:
    """Also asks for the same channels in the next pixels to be held."""
    prefetch(to_fetch(1, at + 2 * HELD * p.channels))
    return load_blob(1, at, count)


@Kernel
def _average(arguments: int, task: int, sums: int) -> None:
    p = unpack(_Pooling, arguments)
    first, stop, channel, channels = _part(p, task)
    for window in range(first * p.across.outputs, stop * p.across.outputs):
        (image, down), across = divmod(window // p.across.outputs, p.down.outputs), window % p.across.outputs
        (top, bottom), (left, right) = _inside(p.down, down), _inside(p.across, across)
        for c in range(0, channels, LANES):
            store_doubles(sums + 2 * c, widen(splat(0)))
        for row in range(top, bottom):
            x = p.x + (image * p.down.inputs + row) * p.across.inputs * p.channels + channel
            for start in range(left, right, HELD):
                for c in range(0, channels, LANES):
                    held = splat(0)
                    for column in range(start, min(start + HELD, right)):
                        held += _pixel(p, x + column * p.channels + c, channels - c)
                    store_doubles(sums + 2 * c, load_doubles(sums + 2 * c) + widen(held))
        share = _share(p, down, across)
        for c in range(0, channels, LANES):
            finish(p.y, window * p.channels + channel + c, narrow(load_doubles(sums + 2 * c) * share), channels - c)


@Kernel
def _maximum(arguments: int, task: int, maxima: int) -> None:
    p = unpack(_Pooling, arguments)
    (first, stop, channel, channels), taps = _part(p, task), maxima + p.block
    for window in range(first * p.across.outputs, stop * p.across.outputs):
        (image, down), across = divmod(window // p.across.outputs, p.down.outputs), window % p.across.outputs
        (top, bottom), (left, right) = _inside(p.down, down), _inside(p.across, across)
        for c in range(0, channels, LANES):
            store(maxima + c, splat(-math.inf), LANES)
            store(taps + c, from_bits(_tap(p, down, across, top, left)), LANES)
        for row in range(top, bottom):
            x = p.x + (image * p.down.inputs + row) * p.across.inputs * p.channels + channel
            for start in range(left, right, HELD):
                for c in range(0, channels, LANES):
                    best, winner = load(maxima + c, LANES), load(taps + c, LANES)
                    for column in range(start, min(start + HELD, right)):
                        value = _pixel(p, x + column * p.channels + c, channels - c)
                        if p.winners:
                            winner = where(value > best, from_bits(_tap(p, down, across, row, column)), winner)
                        best = where(value == value, where(value > best, value, best), value)
                    store(maxima + c, best, LANES)
                    store(taps + c, winner, LANES)
        for c in range(0, channels, LANES):
            at, count = window * p.channels + channel + c, channels - c
            finish(p.y, at, load(maxima + c, LANES), count)
            if p.byte_winners:
                store_low_bytes(p.winners + at, to_bits(load(taps + c, LANES)), count)
            elif p.winners:
                store(p.winners + at, load(taps + c, LANES), count)


@inline
def _covering(axis: _Axis, place: int) -> tuple[int, int]:
    """The first window that holds the place, and the one after the last."""
    first = max((place + axis.pad - axis.kernel) // axis.stride + 1, 0)
    return first, min((place + axis.pad) // axis.stride + 1, axis.outputs)


@inline
def _won(p: _Pooling, at: int, count: int, tap: Vector) -> Vector:
    """The gradients of the windows in which this tap won, and zeros."""
    winners = load_low_bytes(p.winners + at, count) if p.byte_winners else to_bits(load(p.winners + at, count))
    return where(winners == tap, load(p.x + at, count), splat(0))


@Kernel
def _gradient(arguments: int, task: int, sums: int) -> None:
    """Of the maximum if there are winners. That of the average is the same for pixels that lie in the same windows."""
    p = unpack(_Pooling, arguments)
    first, stop, channel, channels = _part(p, task)
    summed = (-1, 0, 0, 0, 0)
    for line in range(first, stop):
        image, row = divmod(line, p.down.inputs)
        top, bottom = _covering(p.down, row)
        for column in range(p.across.inputs):
            left, right = _covering(p.across, column)
            if p.winners or summed != (image, top, bottom, left, right):
                summed = (image, top, bottom, left, right)
                for c in range(0, channels, LANES):
                    store(sums + c, splat(0), LANES)
                for down in range(top, bottom):
                    for across in range(left, right):
                        window = ((image * p.down.outputs + down) * p.across.outputs + across) * p.channels + channel
                        tap, share = _tap(p, down, across, row, column), splat(_share(p, down, across))
                        for c in range(0, channels, LANES):
                            at, count = window + c, channels - c
                            part = _won(p, at, count, tap) if p.winners else load(p.x + at, count) * share
                            store(sums + c, load(sums + c, LANES) + part, LANES)
            pixel = (line * p.across.inputs + column) * p.channels + channel
            for c in range(0, channels, LANES):
                finish(p.y, pixel + c, load(sums + c, LANES), channels - c)
