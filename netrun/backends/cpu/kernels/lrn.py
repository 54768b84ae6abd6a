"""Local response normalisation across channels.

A few pixels at a time go through rows of scratch memory with zeros between them, where a window is an unaligned load.
"""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, round_up, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Output, Vector, finish, load, splat, sqrt, store, stream
from netrun.backends.cpu.jit.vector_math import exp, log
from netrun.backends.cpu.thread_pool import Launch
from netrun.plan import ops

BLOCK_FLOATS = 1024


class _Arguments(NamedTuple):
    dy: int
    x: int
    y: Output
    size: int
    alpha: float  # over the size
    beta: float
    k: float
    channels: int
    margin: int
    step: int
    block: int
    pixels: int
    each: int


@tuned(ops.LRN, ops.LRNGradient, applies=lambda node: node.op.k > 0 and node.op.alpha >= 0)
def lrn(op: ops.LRN | ops.LRNGradient, binder: Binder) -> Launches:
    dy, x = [0, *binder.inputs][-2:]
    channels = binder.node.output.shape[1]
    pixels, reach = binder.node.output.size // channels, min(op.size // 2, channels - 1)
    margin = round_up(reach, LANES)
    step = round_up(channels, LANES) + margin
    block = max(1, BLOCK_FLOATS // step)
    binder.need_scratch(3 * (margin + block * step))
    each, tasks = binder.share(pixels, 4 * channels)
    constants = 2 * reach + 1, op.alpha / op.size, op.beta, op.k
    yield Launch(_lrn, _Arguments(dy, x, binder.output, *constants, channels, margin, step, block, pixels, each), tasks)


@inline
def _window_sum(centre: int, size: int) -> Vector:
    total = load(centre, LANES)
    for distance in range(1, size // 2 + 1):
        total += load(centre - distance, LANES) + load(centre + distance, LANES)
    return total


@Kernel
def _lrn(arguments: int, task: int, scratch: int) -> None:
    p = unpack(_Arguments, arguments)
    area = p.margin + p.block * p.step
    squares, ratios, direct = scratch + p.margin, scratch + p.margin + area, scratch + 2 * area
    for i in range(0, 2 * area, LANES):
        store(scratch + i, splat(0), LANES)
    stop = min((task + 1) * p.each, p.pixels)
    for first in range(task * p.each, stop, p.block):
        pixels = min(p.block, stop - first)
        for i in range(pixels):
            for c in range(0, p.channels, LANES):
                x = load(p.x + (first + i) * p.channels + c, p.channels - c)
                store(squares + i * p.step + c, x * x, LANES)
        for i in range(pixels):
            for c in range(0, p.channels, LANES):
                at, held, count = (first + i) * p.channels + c, i * p.step + c, p.channels - c
                inverse = 1 / (_window_sum(squares + held, p.size) * p.alpha + p.k)
                factor = sqrt(inverse * sqrt(inverse)) if p.beta == 0.75 else exp(log(inverse) * p.beta)
                if p.dy:
                    dx = stream(p.dy + at, count) * factor
                    store(direct + held, dx, LANES)
                    store(ratios + held, dx * stream(p.x + at, count) * inverse, LANES)
                else:
                    finish(p.y, at, stream(p.x + at, count) * factor, count)
        for i in range(pixels if p.dy else 0):
            for c in range(0, p.channels, LANES):
                at, held, count = (first + i) * p.channels + c, i * p.step + c, p.channels - c
                shared = load(p.x + at, count) * _window_sum(ratios + held, p.size) * (2 * p.alpha * p.beta)
                finish(p.y, at, load(direct + held, LANES) - shared, count)
