"""Convolution and its gradients: chooses a method by shape, and holds the direct ones."""

import math
from typing import Any

from netrun.backends.cpu import depthwise, stencil, winograd
from netrun.backends.cpu.binding import Binder, Launches, Table, ceil_div, grid, round_up, tuned
from netrun.backends.cpu.gemm import Product, launch_product
from netrun.backends.cpu.geometry import Geometry
from netrun.backends.cpu.groups import launch_merging
from netrun.backends.cpu.machine import LANES
from netrun.backends.cpu.movement import launch_padding
from netrun.backends.cpu.pool import Launch
from netrun.backends.cpu.simd import Output
from netrun.backends.cpu.stencil_code import FILTER, SUM
from netrun.backends.cpu.volumes import Planar, W, X, Y, in_slices
from netrun.backends.tuning import (
    all_channels_last,
)
from netrun.plan import ops
from netrun.plan.graph import Node, Order, Shape

COLUMN_FLOATS = 1 << 20  # how much of an input gradient's per-tap products to hold at once, if an image is less


def filter_order(shape: Shape) -> Order:
    """Taps, inputs, outputs: the matrix that the windows are multiplied by."""
    return *range(2, len(shape)), 1, 0


def _orders(node: Node) -> list[Order | None]:
    orders, slot = all_channels_last(node), -1 if isinstance(node.op, ops.ConvolutionWeightGradient) else 1
    orders[slot] = filter_order(node.output.shape)
    return orders


@tuned(
    ops.Convolution,
    ops.ConvolutionInputGradient,
    ops.ConvolutionWeightGradient,
    applies=lambda node: len(node.op.windows.kernel) <= 3,
    orders=_orders,
)
def convolution(op: Any, binder: Binder) -> Launches:
    planar, roles = _PASSES[type(op)]
    values = dict(zip(roles, [*binder.node.inputs[:2], binder.node.output], strict=True))
    g, (first, second, bias, *_) = Geometry.of(op, values[X], values[Y]), [*binder.inputs, 0]
    if len(g.windows.kernel) == 3:
        yield from in_slices(binder, g, planar, roles, bias)
        return
    merged, y, taps = g.merged(), binder.output, g.windows.taps
    if merged is not g:
        weights = binder.temporary(taps * merged.group_inputs * g.outputs)
        if roles[2] == W:
            yield from planar(binder, merged, first, second, Output(weights))
            yield launch_merging(binder, values[W].shape, taps, g.groups, weights, y, splitting=True)
            return
        yield launch_merging(binder, values[W].shape, taps, g.groups, second, Output(weights))
        second = weights
    yield from _forward(binder, merged, first, second, y, bias) if bias else planar(binder, merged, first, second, y)


def _forward(binder: Binder, g: Geometry, x: int, weights: int, y: Output, bias: int = 0) -> Launches:
    if g.depthwise:
        yield stencil.launch_stencil(binder, FILTER, g.windows, g.images, g.inputs, x, y, extra=weights, bias=bias)
    elif tile := winograd.best_tile(g):
        yield from winograd.forward(binder, g, tile, x, weights, bias, y)
    else:
        yield from direct(binder, g, x, weights, bias, y, g.outputs)


def direct(
    binder: Binder, g: Geometry, x: int, weights: int, bias: int, y: Output, y_step: int, packed: bool = False
) -> Launches:
    """`y_step` is the distance between y's pixels."""
    padding, x, pixels, taps = _windows(binder, g, x)
    yield from padding
    columns = g.group_outputs
    steps, group = ((0, 0), len(taps) * round_up(columns, LANES)) if packed else ((g.outputs, 1), columns)
    y_rows, groups = grid((len(pixels),), (y_step,)), (g.groups, g.group_inputs, group, columns)
    yield from launch_product(
        binder, Product(x, pixels, taps, weights, *steps, columns, y, y_rows, bias, *groups), y_step == g.outputs
    )


def _weight_gradient(binder: Binder, g: Geometry, x: int, dy: int, dw: Output) -> Launches:
    if tile := winograd.best_tile(g):
        yield from winograd.weight_gradient(binder, g, tile, x, dy, dw)
        return
    padding, x, pixels, taps = _windows(binder, g, x)
    yield from padding
    if g.depthwise:
        yield from depthwise.weight_gradient(binder, g.inputs, x, pixels, taps, dy, dw)
    else:
        dw_rows = grid((len(taps),), (g.outputs,))
        groups = g.groups, g.group_inputs, g.group_outputs, g.group_outputs
        yield from launch_product(
            binder, Product(x, taps, pixels, dy, g.outputs, 1, g.group_outputs, dw, dw_rows, 0, *groups)
        )


def _input_gradient(binder: Binder, g: Geometry, dy: int, weights: int, dx: Output) -> Launches:
    w = g.windows
    if g.depthwise:
        yield stencil.launch_stencil(binder, FILTER, w, g.images, g.inputs, dy, dx, backward=True, extra=weights)
    elif w.taps == 1 and w.stride == (1, 1) and w.pad == (0, 0):
        yield from _tap_products(binder, g, g.images, dy, weights, dx)
    elif w.stride == (1, 1) and (tile := winograd.best_tile(g.transposed())):
        yield from winograd.input_gradient(binder, g, tile, dy, weights, dx)
    else:
        # Multiply first, then add up where the windows overlap: no product is spent on padding or on a stride's gaps.
        pixels = math.prod(w.outputs)
        batch = ceil_div(g.images, ceil_div(g.images, max(1, COLUMN_FLOATS // (pixels * w.taps * g.inputs))))
        products = binder.temporary(batch * pixels * w.taps * g.inputs)
        for first in range(0, g.images, batch):
            images, part = min(batch, g.images - first), dx.moved(first * math.prod(w.inputs) * g.inputs)
            yield from _tap_products(binder, g, images, dy + first * pixels * g.outputs, weights, Output(products))
            yield stencil.launch_stencil(binder, SUM, w, images, g.inputs, products, part, backward=True, per_tap=True)


_PASSES: dict[Any, tuple[Planar, tuple[int, int, int]]] = {
    ops.Convolution: (_forward, (X, W, Y)),
    ops.ConvolutionWeightGradient: (_weight_gradient, (X, Y, W)),
    ops.ConvolutionInputGradient: (_input_gradient, (Y, W, X)),
}


def _tap_products(binder: Binder, g: Geometry, images: int, dy: int, weights: int, y: Output) -> Launches:
    """y[pixel, tap, input] = the sum over outputs of dy[pixel, output] * weights[tap, input, output]"""
    pixels, taps = images * math.prod(g.windows.outputs), g.windows.taps
    rows, depth = grid((pixels,), (g.outputs,)), grid((g.group_outputs,), (1,))
    y_rows = grid((pixels,), (taps * g.inputs,))
    if g.groups == 1:
        yield from launch_product(binder, Product(dy, rows, depth, weights, 1, g.outputs, taps * g.inputs, y, y_rows))
        return
    groups = g.groups, g.group_outputs, g.group_outputs, g.group_inputs
    for tap in range(taps):
        matrix, part = weights + tap * g.group_inputs * g.outputs, y.moved(tap * g.inputs)
        product = Product(dy, rows, depth, matrix, 1, g.outputs, g.group_inputs, part, y_rows, 0, *groups)
        yield from launch_product(binder, product, may_split=False)


def _windows(binder: Binder, g: Geometry, x: int) -> tuple[list[Launch], int, Table, Table]:
    """The launches that pad x if it needs that, its address then, each window's offset, and those within a window."""
    w, padding = g.windows, []
    height, width = w.padded
    if w.padded != w.inputs:
        source, x = x, binder.temporary(g.images * height * width * g.inputs)
        padding.append(launch_padding(binder, w, g.images, g.inputs, source, x))
    row = width * g.inputs
    pixels = grid((g.images, *w.outputs), (height * row, w.stride[0] * row, w.stride[1] * g.inputs))
    taps = grid((*w.kernel, g.group_inputs), (w.dilation[0] * row, w.dilation[1] * g.inputs, 1))
    return padding, x, pixels, taps
