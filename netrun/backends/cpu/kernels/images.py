"""Turns a batch of 8-bit or float records into a net's input."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit.codegen import INT, Builder, Register, primitive
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Vector, floats, get, get_byte, get_word, load, load_bytes, put, splat, store
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import (
    image_orders,
    mean_steps,
)
from netrun.plan import ops
from netrun.plan.graph import REAL


class _Arguments(NamedTuple):
    images: int
    floats: int
    views: int
    mean: int
    mean_channel: int
    mean_row: int
    mean_column: int
    y: int
    scale: float
    channels: int
    height: int
    width: int
    rows: int
    each: int


@tuned(ops.PrepareImages, orders=image_orders, epilogue=False)
def prepare_images(op: ops.PrepareImages, binder: Binder) -> Launches:
    images, views, mean = binder.inputs
    samples, channels, height, width = binder.node.output.shape
    each, tasks = binder.share(samples * height, 4 * channels * width)
    sizes = channels, height, width, samples * height, each
    real = int(binder.node.inputs[0].dtype == REAL)
    yield Launch(
        _prepare,
        _Arguments(images, real, views, mean, *mean_steps(binder.node), binder.output.address, op.scale, *sizes),
        tasks,
    )


@Kernel
def _prepare(arguments: int, task: int, _: int) -> None:
    p = unpack(_Arguments, arguments)
    scale = np.float32(p.scale)
    for line in range(task * p.each, min((task + 1) * p.each, p.rows)):
        sample, row = divmod(line, p.height)
        view = p.views + 3 * sample
        corner = p.mean + (get_word(view) + row) * p.mean_row + get_word(view + 1) * p.mean_column
        source = p.images + (sample * p.channels * p.height + row) * p.width
        y, mirrored = p.y + line * p.width * p.channels, get_word(view + 2)
        if p.channels == 1 or p.channels == 3:
            for column in range(0, p.width, LANES):
                count = min(p.width - column, LANES)
                at, mean = source + column, corner + column * p.mean_column
                target = y + (p.width - column - count if mirrored else column) * p.channels
                first = _vector(p, at, mean, 0, count, mirrored)
                if p.channels == 1:
                    store(target, first, count)
                else:
                    second, third = _vector(p, at, mean, 1, count, mirrored), _vector(p, at, mean, 2, count, mirrored)
                    _store_triples(target, first, second, third, count)
            continue
        start, step = (p.width - 1, -p.channels) if mirrored else (0, p.channels)
        for channel in range(p.channels):
            at, mean = source + channel * p.height * p.width, corner + channel * p.mean_channel
            for column in range(p.width):
                value = get(at + column) if p.floats else np.float32(get_byte(at + column))
                value = value - get(mean + column * p.mean_column) if p.mean else value
                put(y + start * p.channels + channel + column * step, value * scale)


@inline
def _vector(p: _Arguments, source: int, mean: int, channel: int, count: int, mirrored: int) -> Vector:
    """The next `count` values of a channel, in the order in which they are stored."""
    source, mean = source + channel * p.height * p.width, mean + channel * p.mean_channel
    values = load(source, count) if p.floats else load_bytes(source, count)
    if p.mean:
        values -= load(mean, count) if p.mean_column else splat(get(mean))
    values *= np.float32(p.scale)
    return _reversed(values, count) if mirrored else values


@primitive(floats, floats, INT)
def _reversed(builder: Builder, x: Register, count: Register) -> Register:
    """The first `count` lanes, last first."""
    last, result = builder.trunc(count, c.I32), c.ZEROS
    lanes = ir.Constant(c.WORDS, [~lane for lane in range(LANES)])
    indices = builder.and_(builder.add(c.broadcast(builder, last), lanes), ir.Constant(c.WORDS, [LANES - 1] * LANES))
    for lane in map(c.I32, range(LANES)):  # LLVM makes one permutation of this
        value = builder.extract_element(x, builder.extract_element(indices, lane))
        result = builder.insert_element(result, value, lane)
    return result


@primitive(types.void, INT, floats, floats, floats, INT)
def _store_triples(builder: Builder, address: Register, x: Register, y: Register, z: Register, count: Register) -> None:
    """x[0], y[0], z[0], x[1] and so on, for `count` lanes."""
    for start in range(0, 3 * LANES, LANES):
        places = [divmod(place, 3) for place in range(start, start + LANES)]
        pair = builder.shuffle_vector(x, y, ir.Constant(c.WORDS, [lane + part % 2 * LANES for lane, part in places]))
        thirds = [lane + LANES if part == 2 else own for own, (lane, part) in enumerate(places)]
        values = builder.shuffle_vector(pair, z, ir.Constant(c.WORDS, thirds))
        c.store(builder, c.offset(builder, address, start), values, c.offset(builder, c.I64(-start), count, 3))
