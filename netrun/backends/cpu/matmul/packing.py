"""Convolutions and products whose weights are transformed and packed for the microkernel ahead of time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.conv import convolution, winograd
from netrun.backends.cpu.conv.geometry import Geometry
from netrun.backends.cpu.conv.narrow_groups import launch_merging, merged_together
from netrun.backends.cpu.jit.simd import Output
from netrun.backends.cpu.matmul import matrices
from netrun.backends.cpu.matmul.bfloat16 import depths_per_float
from netrun.backends.cpu.matmul.gemm import launch_packing, packed_size
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_plain
from netrun.plan import ops
from netrun.plan.graph import Node, Op, Value

DEEPEST_SHORT = 4608  # a panel of that many pairs stays in the second-level cache


@dataclass(frozen=True)
class PackFilters(Op):
    """It names no image's size, so plans for many sizes share its result."""

    groups: int
    tile: int  # Winograd's m, or 0


@dataclass(frozen=True)
class PackedConvolution(ops.Convolution):
    tile: int


@dataclass(frozen=True)
class PackMatrix(Op):
    steps: tuple[int, int]
    depth: int
    columns: int


class PackedProduct(ops.MatrixProduct):
    pass


def _packed_size(bfloat16: bool, depth: int, columns: int) -> int:
    return packed_size(depths_per_float(bfloat16, depth, columns, True), depth, columns)


def _launch_packing(binder: Binder, steps: tuple[int, int], depth: int, columns: int, groups: int, b: int) -> Launch:
    together = depths_per_float(binder.bfloat16, depth, columns, True)
    return launch_packing(together, b, *steps, depth, columns, groups, binder.output.address)


def packed(node: Node, bfloat16: bool) -> Sequence[Node]:
    op = node.op
    packing: Op
    if isinstance(op, ops.MatrixProduct) and (bfloat16 or not matrices.is_dots(op)):
        packing = PackMatrix(matrices.b_steps(op), op.depth, op.columns)
        size = _packed_size(bfloat16, op.depth, op.columns)
        op = PackedProduct(**vars(op))
    elif isinstance(op, ops.Convolution) and len(op.windows.kernel) <= 2:
        g = Geometry.of(op, node.inputs[0], node.output).merged()
        if g.is_stencil:
            return [node]
        tile = winograd.best_tile(g, bfloat16, packed=True)
        direct = g.groups * _packed_size(bfloat16, g.windows.taps * g.group_inputs, g.group_outputs)
        size = winograd.filter_size(g, tile) if tile else direct
        packing, op = PackFilters(op.groups, tile), PackedConvolution(op.windows, op.groups, tile)
    else:
        return [node]
    (x, weights, bias), copy = node.inputs, Value((size,))
    return [Node(packing, (weights,), (copy,), node.layer), replace(node, op=op, inputs=(x, copy, bias))]


@tuned(PackFilters, orders=lambda node: [convolution.filter_order(node.inputs[0].shape), None], epilogue=False)
def pack_filters(op: PackFilters, binder: Binder) -> Launches:
    [value], [weights], filters = binder.node.inputs, binder.inputs, binder.output.address
    outputs, inputs, *kernel = value.shape
    taps, together = value.size // (outputs * inputs), merged_together(op.groups, outputs // op.groups)
    if together > 1:
        source, weights = weights, binder.temporary(together * value.size)
        yield launch_merging(binder, value.shape, taps, op.groups, source, Output(weights))
    groups, inputs = op.groups // together, inputs * together
    if op.tile:
        yield winograd.launch_filters(op.tile, kernel[0], groups, inputs, outputs // groups, weights, filters)
    else:
        yield _launch_packing(binder, (outputs, 1), taps * inputs, outputs // groups, groups, weights)


def _short(node: Any) -> list[int]:
    """The direct method reads pairs of channels as they are stored, and sums in one go what it is to round."""
    g = Geometry.of(node.op, node.inputs[0], node.output).merged()
    depth = g.windows.taps * g.group_inputs
    paired = g.group_inputs % 2 == 0 and depths_per_float(True, depth, g.group_outputs, True) == 2
    return [0, 3] if node.op.tile else [0] * paired + [3] * (depth <= DEEPEST_SHORT)


@tuned(PackedConvolution, activations=lambda node: True, parts=lambda node: (0, 3), short=_short)
def packed_convolution(op: PackedConvolution, binder: Binder) -> Launches:
    node, (x, filters, bias) = binder.node, binder.inputs
    g = Geometry.of(op, node.inputs[0], node.output, binder.step).merged()
    if op.tile:
        return [winograd.launch_filtering(binder, g, op.tile, x, filters, bias, binder.output)]
    return convolution.direct(binder, g, x, filters, bias, binder.output, packed=True)


@tuned(PackMatrix, orders=all_plain, epilogue=False)
def pack_matrix(op: PackMatrix, binder: Binder) -> Launches:
    yield _launch_packing(binder, op.steps, op.depth, op.columns, 1, binder.inputs[0])


@tuned(PackedProduct, orders=all_plain)
def packed_product(op: PackedProduct, binder: Binder) -> Launches:
    return matrices.launch_matrices(op, binder, (0, 0))
