"""Convolution with fixed weights, which are transformed and packed for the microkernel once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from netrun.backends.cpu import convolution, winograd
from netrun.backends.cpu.binding import Binder, Launches, round_up, tuned
from netrun.backends.cpu.gemm import launch_packing
from netrun.backends.cpu.geometry import Geometry
from netrun.backends.cpu.machine import LANES
from netrun.plan import ops
from netrun.plan.graph import Node, Op, Value


@dataclass(frozen=True)
class PackFilters(Op):
    """It names no image's size, so plans for many sizes share its result."""

    groups: int
    tile: int  # Winograd's m, or 0


@dataclass(frozen=True)
class PackedConvolution(ops.Convolution):
    tile: int


def packed(node: Node) -> Sequence[Node]:
    op = node.op
    if not isinstance(op, ops.Convolution) or len(op.windows.kernel) > 2:
        return [node]
    x, weights, bias = node.inputs
    g = Geometry.of(op, x, node.output)
    if g.depthwise:
        return [node]
    tile = winograd.best_tile(g, packed=True)
    size = g.groups * g.windows.taps * g.group_inputs * round_up(g.group_outputs, LANES)
    filters = Value((winograd.filter_size(g, tile) if tile else size,))
    return [
        Node(PackFilters(op.groups, tile), (weights,), (filters,), node.layer),
        replace(node, op=PackedConvolution(op.windows, op.groups, tile), inputs=(x, filters, bias)),
    ]


@tuned(PackFilters, orders=lambda node: [convolution.filter_order(node.inputs[0].shape), None], epilogue=False)
def pack_filters(op: PackFilters, binder: Binder) -> Launches:
    [weights], filters = binder.inputs, binder.output.address
    outputs, inputs, *kernel = binder.node.inputs[0].shape
    if op.tile:
        yield winograd.launch_filters(op.tile, kernel[0], op.groups, inputs, outputs // op.groups, weights, filters)
    else:
        yield launch_packing(weights, binder.node.inputs[0].size // outputs, outputs // op.groups, op.groups, filters)


@tuned(PackedConvolution)
def packed_convolution(op: PackedConvolution, binder: Binder) -> Launches:
    g, (x, filters, bias) = Geometry.of(op, binder.node.inputs[0], binder.node.output), binder.inputs
    if op.tile:
        return [winograd.launch_filtering(binder, g, op.tile, x, filters, bias, binder.output)]
    return convolution.direct(binder, g, x, filters, bias, binder.output, packed=True)
