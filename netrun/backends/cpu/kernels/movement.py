"""Copies, slices, concatenation and changes of storage order."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import AHEAD, LANES, LINE
from netrun.backends.cpu.jit.short import as_pairs
from netrun.backends.cpu.jit.simd import Output, claim, finish, interleave, load, splat, store, stream, transpose_block
from netrun.backends.cpu.thread_pool import Launch, address
from netrun.backends.tuning import (
    all_plain,
    copy_orders,
    stretches,
)
from netrun.plan import ops
from netrun.plan.graph import REAL, Shape
from netrun.plan.layout import channels_last, plain

STRETCH = 4096  # the most floats of a row that go to one task undivided
FEW_STREAMS = 4  # up to this many rows or columns are transposed by shuffling that many vectors
WORTH_A_JOB, WORTH_SHARING = 1 << 16, 1 << 18  # floats, to transpose and to copy; making a job takes 15 microseconds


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


def _parts(node: Any) -> range:
    return range(len(node.inputs) + 1 if node.op.axis == 1 else 0)


def _short(node: Any) -> range:
    """Short values are copied in pairs."""
    return range(0) if node.epilogue or (isinstance(node.op, ops.Slice) and node.op.start % 2) else _parts(node)


@tuned(ops.Concat, ops.Slice, parts=_parts, short=_short)
def concat_or_slice(op: ops.Concat | ops.Slice, binder: Binder) -> Launches:
    node, y = binder.node, binder.output
    for value, (rows, step, start, length) in zip(node.inputs, stretches(op, node, binder.arrays), strict=True):
        x, x_step, target, y_step = binder.at(value), length, y.moved(start), step
        if isinstance(op, ops.Slice):
            x, x_step, target, y_step = x + start, step, y, length
        x_step = binder.step(value) if binder.is_part(value) else x_step
        y_step = binder.step(node.output) if binder.is_part(node.output) else y_step
        if x == target.address:  # it is in its place
            continue
        if x < 0:
            yield _copy_rows(
                binder, as_pairs(x), x_step // 2, Output(as_pairs(target.address)), y_step // 2, rows, length // 2
            )
        else:
            yield _copy_rows(binder, x, x_step, target, y_step, rows, length)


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
    runs: int  # in a row, which is one unless x is part of a wider image
    length: int  # of a run
    x_step: int
    y: int
    padded_height: int
    padded_length: int
    top: int
    left: int
    rows: int
    each: int


def launch_padding(binder: Binder, w: ops.Windows, images: int, channels: int, x: int, step: int, y: int) -> Launch:
    """Puts zeros round channels-last images, whose pixels are `step` apart."""
    (height, width), (tall, wide), (top, left) = w.inputs, w.padded, w.pad
    each, tasks = binder.share(images * tall, wide * channels)
    runs = (1, width * channels, width * step) if step == channels else (width, channels, step)
    sizes = tall, wide * channels, top, left * channels, images * tall, each
    return Launch(_pad, _Padding(x, height, *runs, y, *sizes), tasks)


@Kernel
def _pad(arguments: int, task: int, _: int) -> None:
    p = unpack(_Padding, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        image, place = divmod(row, p.padded_height)
        x, y = p.x + (image * p.height + place - p.top) * p.runs * p.x_step, p.y + row * p.padded_length
        runs = p.runs if 0 <= place - p.top < p.height else 0
        for i in range(0, p.left, LANES):
            store(y + i, splat(0), p.left - i)
        for run in range(runs):
            for i in range(0, p.length, LANES):
                claim(y + run * p.length + i + AHEAD)
                store(y + p.left + run * p.length + i, stream(x + run * p.x_step + i, p.length - i), p.length - i)
        for i in range(p.left + runs * p.length, p.padded_length, LANES):
            store(y + i, splat(0), p.padded_length - i)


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
    yield _swap_channels(binder, shape, op.source == plain(shape), binder.inputs[0], binder.output.address)


def launch_assignment(binder: Binder, target: NDArray[Any], source: NDArray[Any]) -> Launch | None:
    """Does `target[...] = source` for a large batch of images; None where NumPy is as fast, or must do it."""
    alike = target.shape == source.shape and target.dtype == source.dtype == np.float32 and target.ndim > 2
    if not (alike and source.flags.aligned) or np.may_share_memory(target, source):
        return None
    last = channels_last(target.shape)
    for x, y, from_plain in (source, target, True), (target, source, False):
        if x.flags.c_contiguous and not y.flags.c_contiguous and y.transpose(last).flags.c_contiguous:
            return _swap_channels(binder, target.shape, from_plain, address(source), address(target))
    if target.size >= WORTH_SHARING and source.flags.c_contiguous and target.flags.c_contiguous:
        return _copy_rows(binder, address(source), 0, Output(address(target)), 0, 1, target.size)
    return None


def _swap_channels(binder: Binder, shape: Shape, from_plain: bool, x: int, y: int) -> Launch:
    channels, pixels = shape[1], math.prod(shape[2:])
    rows, columns = (channels, pixels) if from_plain else (pixels, channels)
    if min(rows, columns) <= FEW_STREAMS and max(rows, columns) >= LANES:
        blocks = shape[0] * ceil_div(max(rows, columns), STRETCH)
        each, tasks = binder.share(blocks, min(rows, columns) * min(max(rows, columns), STRETCH))
        kernel, by_rows = _interleaving(min(rows, columns)), rows > columns
    else:
        blocks = shape[0] * ceil_div(pixels, LINE)
        each, tasks = binder.share(blocks, LINE * channels)
        kernel, by_rows = _transpose, rows == pixels
    return Launch(kernel, _Matrices(x, y, rows, columns, by_rows, blocks, each), tasks)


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
