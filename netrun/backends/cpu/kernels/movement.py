"""Copies, slices, concatenation and changes of storage order."""

import functools
import math
from typing import Any, NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import LANES, LINE
from netrun.backends.cpu.jit.simd import Output, finish, interleave, load, splat, store, stream, transpose_block
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import (
    all_plain,
    copy_orders,
    stretches,
)
from netrun.plan import ops
from netrun.plan.graph import REAL
from netrun.plan.layout import channels_last, plain

STRETCH = 4096  # the most floats of a row that go to one task undivided
FEW_STREAMS = 4  # up to this many rows or columns are transposed by shuffling that many vectors


class _Rows(NamedTuple):
    x: int
    x_step: int
    y: Output
    y_step: int
    length: int
    pieces: int
    each: int


def _copy_rows(binder: Binder, x: int, x_step: int, y: Output, y_step: int, rows: int, length: int) -> Launch:
    pieces = rows * ceil_div(length, STRETCH)
    each, tasks = binder.share(pieces, min(length, STRETCH))
    return Launch(_rows, _Rows(x, x_step, y, y_step, length, pieces, each), tasks)


@Kernel
def _rows(arguments: int, task: int, _: int) -> None:
    p = unpack(_Rows, arguments)
    for piece in range(task * p.each, min((task + 1) * p.each, p.pieces)):
        row, part = (piece, 0) if p.length <= STRETCH else divmod(piece, -(-p.length // STRETCH))
        for i in range(part * STRETCH, min((part + 1) * STRETCH, p.length), LANES):
            finish(p.y, row * p.y_step + i, stream(p.x + row * p.x_step + i, p.length - i), p.length - i)


@tuned(ops.Concat, ops.Slice)
def concat_or_slice(op: ops.Concat | ops.Slice, binder: Binder) -> Launches:
    for x, (rows, step, start, length) in zip(binder.inputs, stretches(op, binder.node, binder.arrays), strict=True):
        if isinstance(op, ops.Slice):
            yield _copy_rows(binder, x + start, step, binder.output, length, rows, length)
        elif x != binder.output.address + start:  # else it was made in its place
            yield _copy_rows(binder, x, length, binder.output.moved(start), step, rows, length)


@tuned(ops.Copy, ops.StopGradient, ops.Transpose, orders=copy_orders)
def copy(op: ops.Copy, binder: Binder) -> Launches:
    yield _copy_rows(binder, binder.inputs[0], 0, binder.output, 0, 1, binder.node.output.size)


class _Tiles(NamedTuple):
    backward: int
    x: int
    y: Output
    tiles: int
    length: int
    pieces: int
    each: int


@tuned(ops.Tile, ops.TileGradient, orders=all_plain)
def tile(op: ops.Tile, binder: Binder) -> Launches:
    (rows, tiles, length), backward = op.sizes, isinstance(op, ops.TileGradient)
    pieces = rows * ceil_div(length, STRETCH)
    each, tasks = binder.share(pieces, tiles * min(length, STRETCH))
    yield Launch(_tile, _Tiles(backward, binder.inputs[0], binder.output, tiles, length, pieces, each), tasks)


@Kernel
def _tile(arguments: int, task: int, _: int) -> None:
    p = unpack(_Tiles, arguments)
    for piece in range(task * p.each, min((task + 1) * p.each, p.pieces)):
        row, part = divmod(piece, -(-p.length // STRETCH))
        for i in range(part * STRETCH, min((part + 1) * STRETCH, p.length), LANES):
            single, first, count = row * p.length + i, row * p.tiles * p.length + i, p.length - i
            value = splat(0) if p.backward else load(p.x + single, count)
            for at in range(first, first + p.tiles * p.length, p.length):
                if p.backward:
                    value += load(p.x + at, count)
                else:
                    finish(p.y, at, value, count)
            if p.backward:
                finish(p.y, single, value, count)


class _Padding(NamedTuple):
    x: int
    height: int
    length: int  # of a row
    y: int
    padded_height: int
    padded_length: int
    top: int
    left: int
    rows: int
    each: int


def launch_padding(binder: Binder, w: ops.Windows, images: int, channels: int, x: int, y: int) -> Launch:
    """Puts zeros round channels-last images."""
    (height, width), (tall, wide), (top, left) = w.inputs, w.padded, w.pad
    each, tasks = binder.share(images * tall, wide * channels)
    sizes = tall, wide * channels, top, left * channels, images * tall, each
    return Launch(_pad, _Padding(x, height, width * channels, y, *sizes), tasks)


@Kernel
def _pad(arguments: int, task: int, _: int) -> None:
    p = unpack(_Padding, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        image, place = divmod(row, p.padded_height)
        x, y = p.x + (image * p.height + place - p.top) * p.length, p.y + row * p.padded_length
        length = min(p.length, p.padded_length - p.left) if 0 <= place - p.top < p.height else 0
        for i in range(0, p.left, LANES):
            store(y + i, splat(0), p.left - i)
        for i in range(0, p.padded_length - p.left, LANES):
            store(y + p.left + i, stream(x + i, length - i), p.padded_length - p.left - i)


class _Matrices(NamedTuple):
    x: int
    y: int
    rows: int
    columns: int
    by_rows: int  # which side is cut into blocks
    blocks: int
    each: int


def _swaps_channels(node: Any) -> bool:
    shape = node.output.shape
    return node.output.dtype == REAL and {node.op.source, node.op.target} == {plain(shape), channels_last(shape)}


@tuned(ops.Reorder, applies=_swaps_channels, orders=lambda node: [node.op.source, node.op.target], epilogue=False)
def reorder(op: ops.Reorder, binder: Binder) -> Launches:
    shape = binder.node.output.shape
    channels, pixels = shape[1], math.prod(shape[2:])
    rows, columns = (channels, pixels) if op.source == plain(shape) else (pixels, channels)
    addresses = binder.inputs[0], binder.output.address
    if min(rows, columns) <= FEW_STREAMS and max(rows, columns) >= LANES:
        blocks = shape[0] * ceil_div(max(rows, columns), STRETCH)
        each, tasks = binder.share(blocks, min(rows, columns) * min(max(rows, columns), STRETCH))
        kernel, by_rows = _interleaving(min(rows, columns)), rows > columns
    else:
        blocks = shape[0] * ceil_div(pixels, LINE)
        each, tasks = binder.share(blocks, LINE * channels)
        kernel, by_rows = _transpose, rows == pixels
    yield Launch(kernel, _Matrices(*addresses, rows, columns, by_rows, blocks, each), tasks)


@functools.cache
def _interleaving(streams: int) -> Kernel:
    def transpose(arguments: int, task: int, _: int) -> None:
        p = unpack(_Matrices, arguments)
        length, apart, mixed = (p.rows, p.y, p.x) if p.by_rows else (p.columns, p.x, p.y)
        for block in range(task * p.each, min((task + 1) * p.each, p.blocks)):
            matrix, part = (block, 0) if length <= STRETCH else divmod(block, -(-length // STRETCH))
            for start in range(part * STRETCH, min((part + 1) * STRETCH, length), LANES):
                first, i = matrix * streams * length, min(start, length - LANES)  # the last overlaps the one before it
                interleave(streams, apart + first + i, length, mixed + first + i * streams, p.by_rows)

    return Kernel(transpose, streams)


@Kernel
def _transpose(arguments: int, task: int, _: int) -> None:
    p = unpack(_Matrices, arguments)
    for block in range(task * p.each, min((task + 1) * p.each, p.blocks)):
        matrix, part = divmod(block, -(-(p.rows if p.by_rows else p.columns) // LINE))
        x, y, first = p.x + matrix * p.rows * p.columns, p.y + matrix * p.rows * p.columns, part * LINE
        top, bottom = (first, min(first + LINE, p.rows)) if p.by_rows else (0, p.rows)
        left, right = (0, p.columns) if p.by_rows else (first, min(first + LINE, p.columns))
        for i in range(top, bottom, LANES):
            for j in range(left, right, LANES):
                transpose_block(x + i * p.columns + j, p.columns, bottom - i, right - j, y + j * p.rows + i, p.rows)
