"""Convolution and its gradients: chooses a method by shape, and holds the direct ones."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.conv import depthwise, winograd
from netrun.backends.cpu.conv.conv3d import Planar, W, X, Y, in_slices
from netrun.backends.cpu.conv.geometry import Geometry
from netrun.backends.cpu.conv.narrow_groups import launch_merging, launch_transposing
from netrun.backends.cpu.jit.short import as_pairs
from netrun.backends.cpu.jit.simd import Output
from netrun.backends.cpu.kernels.movement import launch_padding
from netrun.backends.cpu.matmul.bfloat16 import depths_per_float
from netrun.backends.cpu.matmul.gemm import MOST_PACKING_ROWS, Gemm, launch_product, packed_size
from netrun.backends.cpu.offset_tables import Grid
from netrun.backends.cpu.pooling import stencil
from netrun.backends.cpu.pooling.stencil_code import FILTER, SUM
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import (
    all_channels_last,
)
from netrun.plan import ops
from netrun.plan.graph import Node, Order, Shape

COLUMN_FLOATS = 1 << 20  # how much of an input gradient's per-tap products to hold at once, if an image is less
MOST_COLUMN_FLOATS = 1 << 23  # an image that has more takes some of the taps at a time


def filter_order(shape: Shape) -> Order:
    """Taps, inputs, outputs: the matrix that the windows are multiplied by."""
    return *range(2, len(shape)), 1, 0


def _orders(node: Node) -> list[Order | None]:
    orders, slot = all_channels_last(node), -1 if isinstance(node.op, ops.ConvolutionWeightGradient) else 1
    orders[slot] = filter_order(node.output.shape)
    return orders


def _applies(node: Any) -> bool:
    biased_gradient = isinstance(node.op, ops.ConvolutionInputGradient) and any(node.inputs[2:])
    return len(node.op.windows.kernel) <= 3 - biased_gradient


def gives_sums(node: Node, bfloat16: bool) -> bool:
    """Whether it is a weight gradient that can add up dy as it reads it, for the bias."""
    if not isinstance(node.op, ops.ConvolutionWeightGradient) or len(node.op.windows.kernel) > 2:
        return False
    g = _geometry(node).merged()
    direct = not (g.is_stencil or winograd.best_tile(g, bfloat16))
    return depthwise.suits(g) or (direct and g.windows.taps * g.group_inputs <= MOST_PACKING_ROWS)


def _geometry(node: Node, *step: Any) -> Geometry:
    values = dict(zip(_PASSES[type(node.op)][1], [*node.inputs[:2], node.output], strict=True))
    return Geometry.of(node.op, values[X], values[Y], *step)


def _parts(node: Any) -> list[int]:
    """Any image may be one, but for an input gradient and those of a stencil."""
    slots = {ops.Convolution: [0, 3], ops.ConvolutionWeightGradient: [0, 1], ops.ConvolutionInputGradient: [0]}
    return [] if _geometry(node).is_stencil else slots[type(node.op)]


@tuned(
    ops.Convolution,
    ops.ConvolutionInputGradient,
    ops.ConvolutionWeightGradient,
    applies=_applies,
    orders=_orders,
    activations=lambda node: len(node.op.windows.kernel) < 3 and not isinstance(node.op, ops.ConvolutionWeightGradient),
    parts=_parts,
    short=lambda node: (0, 3) if type(node.op) is ops.Convolution and _geometry(node).is_stencil else (),
)
def convolution(op: Any, binder: Binder) -> Launches:
    planar, roles = _PASSES[type(op)]
    values = dict(zip(roles, [*binder.node.inputs[:2], binder.node.output], strict=True))
    g, (first, second, bias, *_) = _geometry(binder.node, binder.step), [*binder.inputs, 0]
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
    yield from planar(binder, merged, first, second, y, *[bias] if bias else ())


def _forward(binder: Binder, g: Geometry, x: int, weights: int, y: Output, bias: int = 0) -> Launches:
    if depthwise.suits(g):
        yield depthwise.forward(binder, g, x, weights, bias, y)
    elif g.is_stencil:
        yield _filter(binder, g, x, weights, bias, y)
    elif tile := winograd.best_tile(g, binder.bfloat16):
        yield from winograd.forward(binder, g, tile, x, weights, bias, y)
    else:
        yield from direct(binder, g, x, weights, bias, y)


def _filter(binder: Binder, g: Geometry, x: int, weights: int, bias: int, y: Output, backward: bool = False) -> Launch:
    shape = g.windows, g.images, g.inputs
    return stencil.launch_stencil(
        binder, FILTER, *shape, x, y, backward=backward, extra=weights, bias=bias, group=g.group_inputs
    )


def direct(binder: Binder, g: Geometry, x: int, weights: int, bias: int, y: Output, packed: bool = False) -> Launches:
    depth, columns, paired = g.windows.taps * g.group_inputs, g.group_outputs, x < 0
    if paired:
        g, x = replace(g, inputs=g.inputs // 2, x_step=g.x_step // 2), as_pairs(x)
    padding, x, pixels, taps = _windows(binder, g, x)
    yield from padding
    size = packed_size(depths_per_float(binder.bfloat16, depth, columns, packed), depth, columns)
    steps, group = ((0, 0), size) if packed else ((g.outputs, 1), columns)
    groups = g.groups, g.group_inputs, group, columns
    yield from launch_product(
        binder,
        Gemm(x, pixels, taps, weights, *steps, columns, y, g.y_step, bias, *groups, paired),
        g.y_step == g.outputs,
    )


def _weight_gradient(binder: Binder, g: Geometry, x: int, dy: int, dw: Output) -> Launches:
    if depthwise.suits(g):
        yield from depthwise.weight_gradient(binder, g, x, dy, dw, binder.sums)
    elif g.is_stencil:
        yield from stencil.launch_correlation(binder, g.windows, g.images, g.inputs, x, dy, dw, g.group_inputs)
    elif tile := winograd.best_tile(g, binder.bfloat16):
        yield from winograd.weight_gradient(binder, g, tile, x, dy, dw)
    else:
        padding, x, pixels, taps = _windows(binder, g, x)
        yield from padding
        groups = g.groups, g.group_inputs, g.group_outputs, g.group_outputs
        yield from launch_product(
            binder, Gemm(x, taps, pixels, dy, g.y_step, 1, g.group_outputs, dw, g.outputs, 0, *groups, sums=binder.sums)
        )


def _input_gradient(binder: Binder, g: Geometry, dy: int, weights: int, dx: Output, bias: int = 0) -> Launches:
    """Only a deconvolution has a bias."""
    w = g.windows
    if depthwise.suits(g) and w.stride == (1, 1):
        yield depthwise.input_gradient(binder, g, dy, weights, bias, dx)
    elif g.is_stencil:
        if g.group_inputs > 1:
            stored, weights = weights, binder.temporary(w.taps * g.group_inputs * g.outputs)
            yield launch_transposing(binder, w.taps, g.groups, g.group_inputs, stored, weights)
        yield _filter(binder, g, dy, weights, bias, dx, backward=True)
    elif w.taps == 1 and w.stride == (1, 1) and w.pad == (0, 0):
        yield from _tap_products(binder, g, g.images, dy, weights, dx, bias)
    elif w.stride == (1, 1) and (tile := winograd.best_tile(g.transposed(), binder.bfloat16)):
        yield from winograd.input_gradient(binder, g, tile, dy, weights, bias, dx)
    else:
        yield from _overlapping_products(binder, g, dy, weights, bias, dx)


def _overlapping_products(binder: Binder, g: Geometry, dy: int, weights: int, bias: int, dx: Output) -> Launches:
    """An input gradient that multiplies first, and then adds up where the windows overlap.

    No product is spent on padding or on a stride's gaps.
    """
    pixels, size = math.prod(g.windows.outputs), math.prod(g.windows.inputs) * g.inputs
    pieces = list(_kernel_pieces(g.windows, max(1, MOST_COLUMN_FLOATS // (pixels * g.inputs))))
    per_image = pixels * pieces[0][1].taps * g.inputs
    batch = ceil_div(g.images, ceil_div(g.images, max(1, COLUMN_FLOATS // per_image)))
    products = binder.temporary(batch * per_image)
    for first, (tap, w) in itertools.product(range(0, g.images, batch), pieces):
        images, part = min(batch, g.images - first), dx.moved(first * size)
        part = part._replace(addend=part.address) if tap else part
        part = part._replace(relu=0, gate=0, slopes=0) if tap + w.taps < g.windows.taps else part
        operands = dy + first * pixels * g.y_step, weights + tap * g.group_inputs * g.outputs
        with binder.reusing():
            yield from _tap_products(binder, replace(g, windows=w), images, *operands, Output(products))
        yield stencil.launch_stencil(
            binder, SUM, w, images, g.inputs, products, part, backward=True, bias=0 if tap else bias
        )


def _kernel_pieces(w: ops.Windows, most: int) -> Iterator[tuple[int, ops.Windows]]:
    """The kernel cut into stretches of at most this many taps: each one's first tap, and its own windows."""
    (height, width), rows, columns = w.kernel, max(1, most // w.kernel[1]), min(most, w.kernel[1])
    for top, left in itertools.product(range(0, height, rows), range(0, width, columns)):
        kernel = min(rows, height - top), min(columns, width - left)
        pad = w.pad[0] - top * w.dilation[0], w.pad[1] - left * w.dilation[1]
        yield top * width + left, replace(w, kernel=kernel, pad=pad)


_PASSES: dict[Any, tuple[Planar, tuple[int, int, int]]] = {
    ops.Convolution: (_forward, (X, W, Y)),
    ops.ConvolutionWeightGradient: (_weight_gradient, (X, Y, W)),
    ops.ConvolutionInputGradient: (_input_gradient, (Y, W, X)),
}


def _tap_products(
    binder: Binder, g: Geometry, images: int, dy: int, weights: int, y: Output, bias: int = 0
) -> Launches:
    """y[pixel, tap, input] = the sum over outputs of dy[pixel, output] * weights[tap, input, output]"""
    pixels, taps = images * math.prod(g.windows.outputs), g.windows.taps
    rows, depth = Grid((pixels,), (g.y_step,)), Grid((g.group_outputs,), (1,))
    width = taps * g.inputs
    if g.groups == 1:
        yield from launch_product(binder, Gemm(dy, rows, depth, weights, 1, g.outputs, width, y, width, bias))
        return
    groups = g.groups, g.group_outputs, g.group_outputs, g.group_inputs
    for tap in range(taps):
        matrix, part = weights + tap * g.group_inputs * g.outputs, y.moved(tap * g.inputs)
        product = Gemm(dy, rows, depth, matrix, 1, g.outputs, g.group_inputs, part, width, bias, *groups)
        yield from launch_product(binder, product, may_split=False)


def _windows(binder: Binder, g: Geometry, x: int) -> tuple[list[Launch], int, Grid, Grid]:
    """The launches that pad x if it needs that, its address then, each window's offset, and those within a window."""
    w, padding, step = g.windows, [], g.x_step
    height, width = w.padded
    if w.padded != w.inputs:
        source, x, step = x, binder.temporary(g.images * height * width * g.inputs), g.inputs
        padding.append(launch_padding(binder, w, g.images, g.inputs, source, g.x_step, x))
    row = width * step
    pixels = Grid((g.images, *w.outputs), (height * row, w.stride[0] * row, w.stride[1] * step))
    taps = Grid((*w.kernel, g.group_inputs), (w.dilation[0] * row, w.dilation[1] * step, 1))
    return padding, x, pixels, taps
