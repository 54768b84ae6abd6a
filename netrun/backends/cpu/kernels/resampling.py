"""Interpolation along an axis, and the maxima and means of regions' bins."""

import math
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Output, entry, finish, from_bits, get, get_word, load, put, splat, store, where
from netrun.backends.cpu.jit.simd import to_bits as bits
from netrun.backends.cpu.kernels.labels import check_indices, index_at
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_channels_last, all_plain
from netrun.plan import ops
from netrun.plan.graph import Node, Order
from netrun.plan.layout import channels_last, steps


class _Taps(NamedTuple):
    x: int
    y: Output
    places: int
    weights: int
    taps: int
    inputs: int
    outputs: int
    length: int
    rows: int
    each: int


@tuned(ops.Interpolate)
def interpolate(op: ops.Interpolate, binder: Binder) -> Launches:
    (x,), y, (places, weights) = binder.node.inputs, binder.node.output, op.taps()
    length = steps(y.shape, channels_last(y.shape))[op.axis]
    each, tasks = binder.share(y.size // length, length * places.shape[1])
    tables = binder.keep(places.astype(np.int64)), binder.keep(weights.astype(np.float32))
    sizes = places.shape[1], x.shape[op.axis], len(places), length, y.size // length
    yield Launch(_interpolate, _Taps(binder.at(x), binder.output, *tables, *sizes, each), tasks)


@Kernel
def _interpolate(arguments: int, task: int, _: int) -> None:
    p = unpack(_Taps, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        outer, output = divmod(row, p.outputs)
        for i in range(0, p.length, LANES):
            x, sums = p.x + outer * p.inputs * p.length + i, splat(0)
            for tap in range(output * p.taps, (output + 1) * p.taps):
                sums += load(x + entry(p.places + tap) * p.length, p.length - i) * splat(get(p.weights + tap))
            finish(p.y, row * p.length + i, sums, p.length - i)


class _Regions(NamedTuple):
    x: int
    rows: int
    columns: int
    indices: int
    y: int
    fault: int
    winners: int
    images: int
    channels: int
    height: int
    width: int
    regions: int
    down: int
    across: int
    each: int


def _region_orders(node: Node) -> list[Order | None]:
    orders = all_channels_last(node)
    orders[1:3] = all_plain(node)[1:3]
    return orders


@tuned(ops.RegionMax, orders=_region_orders, epilogue=False)
def region_max(op: ops.RegionMax, binder: Binder) -> Launches:
    regions, channels, *bins = binder.node.output.shape
    each, tasks = binder.share(regions, channels * math.prod(bins))
    addresses = *binder.inputs, *map(binder.at, binder.node.outputs)
    yield Launch(_region_max, _Regions._make([*addresses, *binder.node.inputs[0].shape, regions, *bins, each]), tasks)


@Kernel
def _region_max(arguments: int, task: int, _: int) -> None:
    p = unpack(_Regions, arguments)
    if task == 0:
        check_indices(p.indices, p.regions, p.images, p.fault)
    for row in range(task * p.each * p.down, min((task + 1) * p.each, p.regions) * p.down):
        region = row // p.down
        image = index_at(p.indices + region, p.images)
        top, bottom = get_word(p.rows + row), get_word(p.rows + p.regions * p.down + row)
        for across in range(p.across):
            column, at = p.columns + region * p.across + across, (row * p.across + across) * p.channels
            left, right = get_word(column), get_word(column + p.regions * p.across)
            empty, first = image < 0 or bottom <= top or right <= left, (image * p.height + top) * p.width + left
            for i in range(0, p.channels, LANES):
                count, zeros = p.channels - i, bits(splat(0))
                best = splat(0) if empty else load(p.x + first * p.channels + i, count)
                winners = from_bits(zeros + (-1 if empty else first))
                for start in range(first, first + (0 if empty else bottom - top) * p.width, p.width):
                    for pixel in range(start, start + right - left):
                        values = load(p.x + pixel * p.channels + i, count)
                        winners = where(values > best, from_bits(zeros + pixel), winners)
                        best = where(values > best, values, best)
                store(p.y + at + i, best, count)
                if p.winners:
                    store(p.winners + at + i, winners, count)


@tuned(ops.RegionMean, ops.RegionMeanGradient, orders=all_plain, epilogue=False)
def region_mean(op: ops.RegionMean | ops.RegionMeanGradient, binder: Binder) -> Launches:
    node, backward = binder.node, isinstance(op, ops.RegionMeanGradient)
    x, y = (node.inputs[0], node.output)[:: -1 if backward else 1]
    fault = 0 if backward else binder.at(node.outputs[1]) or binder.temporary(2)
    (regions, _, *bins), (each, tasks) = y.shape, binder.share(x.shape[1], 16 * y.shape[0])
    addresses = binder.at(x), *binder.inputs[1:], binder.at(y), fault, 0
    yield Launch(_region_mean, _Regions._make([*addresses, *x.shape, regions, *bins, each]), tasks)


@Kernel
def _region_mean(arguments: int, task: int, _: int) -> None:
    """A task owns some of x's channels. Without a fault to write, it makes x's gradient from y's."""
    p = unpack(_Regions, arguments)
    plane = p.height * p.width
    if task == 0 and p.fault:
        check_indices(p.indices, p.regions, p.images, p.fault)
    for channel in range(task * p.each, min((task + 1) * p.each, p.channels)):
        for image in range(0 if p.fault else p.images):
            for i in range(0, plane, LANES):
                store(p.x + (image * p.channels + channel) * plane + i, splat(0), plane - i)
        down, across = divmod(channel % (p.down * p.across), p.across)
        for region in range(p.regions):
            row, column = p.rows + region * p.down + down, p.columns + region * p.across + across
            top, left, image = get_word(row), get_word(column), index_at(p.indices + region, p.images)
            height = 0 if image < 0 else get_word(row + p.regions * p.down) - top
            width = get_word(column + p.regions * p.across) - left
            first, y = p.x + (image * p.channels + channel) * plane + top * p.width + left, p.y + region * p.channels
            share = 1 / max(height * width, 1)
            total = 0.0 if p.fault else get(y + channel) * share
            for start in range(first, first + height * p.width, p.width):
                for at in range(start, start + width):
                    if p.fault:
                        total += get(at)
                    else:
                        put(at, get(at) + total)
            if p.fault:
                put(y + channel, total * share)
