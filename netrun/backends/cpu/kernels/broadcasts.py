"""Scaling by, and summing down to, the middle axes of an array."""

import math
from typing import Any, NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Output, finish, get, load, narrow, splat, store, stream, total, widen
from netrun.backends.cpu.kernels.batch_norm import column_sums
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_channels_last, broadcast_orders
from netrun.plan import ops
from netrun.plan.graph import Node, Order, Value

STRETCH = 4096  # the most floats of a row that are one piece of work


class _Rows(NamedTuple):
    x: int
    factor: int
    bias: int
    y: Output
    middle: int  # 0 if the middle axes run along each row
    length: int
    pieces: int
    each: int
    period: int  # if the middle axes run along the rows: after this many rows, the next factor and bias begin


def _launch(
    binder: Binder, kernel: Kernel, sizes: tuple[int, int, int], inputs: list[int], y: Output, period: int = 0
) -> Launch:
    outer, middle, inner = sizes
    rows, length = (1, outer * inner) if middle == 1 else (outer, middle) if inner == 1 else (outer * middle, inner)
    pieces = rows * ceil_div(length, STRETCH)
    each, tasks = binder.share(pieces, min(length, STRETCH))
    x, factor, bias, *_ = *inputs, 0
    return Launch(
        kernel,
        _Rows(x, factor, bias, y, 0 if inner == 1 < middle else middle, length, pieces, each, period or rows),
        tasks,
    )


def launch_broadcast(binder: Binder, sizes: tuple[int, int, int], values: int, y: Output) -> Launch:
    """Fill y with the values along its middle axes, or with zeros if there are none."""
    return _launch(binder, _scale, sizes, [0, values or binder.keep(np.zeros(sizes[1], np.float32))], y)


def _images(node: Any) -> Value | None:
    """The whole array, if the middle axes are its samples and channels and the others are laid out alike."""
    whole = node.output if isinstance(node.op, ops.BroadcastScale) else node.inputs[0]
    if len(whole.shape) < 3 or node.op.sizes[:2] != (1, whole.shape[0] * whole.shape[1]) or 1 in node.op.sizes[1:]:
        return None
    others = (value for value in (*node.inputs, node.output) if value and value.shape != whole.shape)
    return whole if all(value.size < whole.size and math.prod(value.shape[2:]) == 1 for value in others) else None


def _orders(node: Node) -> list[Order | None]:
    return all_channels_last(node) if _images(node) else broadcast_orders(node)


def _channels(binder: Binder) -> int:
    """Of such an array, if it is channels-last; else 0."""
    whole = _images(binder.node)
    return whole.shape[1] if whole and not binder.arrays[whole].flags.c_contiguous else 0


@tuned(ops.BroadcastScale, orders=_orders)
def broadcast_scale(op: ops.BroadcastScale, binder: Binder) -> Launches:
    if channels := _channels(binder):
        sizes = binder.node.output.size // channels, channels, 1
        return [_launch(binder, _scale, sizes, binder.inputs, binder.output, period=op.sizes[2])]
    return [_launch(binder, _scale, op.sizes, binder.inputs, binder.output)]


@Kernel
def _scale(arguments: int, task: int, _: int) -> None:
    p = unpack(_Rows, arguments)
    for piece in range(task * p.each, min((task + 1) * p.each, p.pieces)):
        row, part = divmod(piece, -(-p.length // STRETCH))
        scale = splat(get(p.factor + row % p.middle) if p.factor and p.middle else 1)
        bias = splat(get(p.bias + row % p.middle) if p.bias and p.middle else 0)
        first = row // p.period * p.length
        for i in range(part * STRETCH, min((part + 1) * STRETCH, p.length), LANES):
            at, count = row * p.length + i, p.length - i
            if not p.middle:
                scale, bias = (
                    load(p.factor + first + i, count) if p.factor else scale,
                    load(p.bias + first + i, count) if p.bias else bias,
                )
            finish(p.y, at, (stream(p.x + at, count) * scale if p.x else scale) + bias, count)


@tuned(ops.ProductSum, orders=_orders)
def product_sum(op: Any, binder: Binder) -> Launches:
    outer, middle, inner = op.sizes
    if channels := _channels(binder):
        images = (column_sums(binder, inner, channels, binder.inputs[1], image) for image in range(middle // channels))
        return [launch for launches in images for launch in launches]
    if inner == 1 < middle:
        return column_sums(binder, outer, middle, binder.inputs[1])
    count = ceil_div(outer * inner, STRETCH) if middle == 1 else outer * ceil_div(inner, STRETCH)
    parts = binder.temporary(count * middle)
    return _launch(binder, _sum, op.sizes, binder.inputs, Output(parts)), launch_total(
        binder, parts, count, middle, binder.output
    )


@Kernel
def _sum(arguments: int, task: int, _: int) -> None:
    p = unpack(_Rows, arguments)
    parts = -(-p.length // STRETCH)
    for piece in range(task * p.each, min((task + 1) * p.each, p.pieces)):
        (row, part), sums = divmod(piece, parts), widen(splat(0))
        for i in range(part * STRETCH, min((part + 1) * STRETCH, p.length), LANES):
            at, count = row * p.length + i, p.length - i
            x = stream(p.x + at, count)
            sums += widen(x * load(p.factor + at, count) if p.factor else x)
        store(p.y.address + (row // p.middle * parts + part) * p.middle + row % p.middle, total(narrow(sums)), 1)
