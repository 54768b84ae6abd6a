"""Ops that only move values. Neighbouring copies share a launch, and a gradient's copy shares one with its sums."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from netrun.backends.cuda.binding import Calls, CudaBinder, OutputArguments, Pointer, lanes, tuned
from netrun.backends.cuda.lowering.channels import sums_of
from netrun.backends.tuning import all_plain, copy_orders, image_orders, mean_steps, stretches
from netrun.plan import ops
from netrun.plan.epilogues import adding
from netrun.plan.graph import REAL, Node, Value
from netrun.plan.layout import channels_last, same_storage, steps

MOST_MERGED = 256  # nodes in one launch; each is compared with all the others
_COPY = np.dtype([("x", "u8"), ("y", "u8"), ("sizes", "u4", 4), ("adds", "i4"), ("unused", "i4")])  # as in movement.cu


class _Copy(NamedTuple):
    x: Pointer  # its rows are as long as the output's
    output: OutputArguments
    size: int

    @property
    def width(self) -> int:
        x, y = self.x, self.output.y
        return lanes(y, self.output.length, x.gap, y.gap, x.address // x.dtype.itemsize, y.address // y.dtype.itemsize)


def stored(binder: CudaBinder, x: Pointer, output: OutputArguments, bias: Pointer | None = None) -> Calls:
    """Take x, plus a bias for each column, through the node's epilogue to its output."""
    value = binder.node.output

    def sums_it(node: Node) -> bool:
        return isinstance(node.op, ops.ChannelSums) and node.inputs[0] is value and node.inputs[1] is not value

    by_channel = not bias and (not x.gap or (output.length,) == value.shape[1:2])
    if by_channel and (sums := binder.take(sums_it)):
        yield from sums_of(binder, sums, x, through=output)
    else:
        yield from _launch(binder, [_Copy(x, output, value.size)], bias)


def _launch(binder: CudaBinder, copies: list[_Copy], bias: Pointer | None = None) -> Calls:
    """Copies of one width between the same two types. If there are several, they can at most accumulate."""
    (x, output, size), width = copies[0], copies[0].width
    if len(copies) == 1:
        yield binder.launch("movement.copy_rows", size // width, x, x.gap // width, bias, output, width=width)
        return
    table, threads = np.zeros(len(copies), _COPY), 0
    for row, (x, output, size) in enumerate(copies):
        sizes = threads, output.length // width, x.gap // width, output.y.gap // width
        table[row] = x.address, output.y.address, sizes, bool(output.addend), 0
        threads += size // width
    arguments = binder.keep(table.view(np.uint8)), len(copies)
    yield binder.launch(
        "movement.copy_many", threads, *arguments, width=width, types={"S": x.dtype, "T": output.y.dtype}
    )


def _is_copy(node: Node) -> bool:
    if isinstance(node.op, ops.Reorder):
        return same_storage(node.output.shape, node.op.source, node.op.target)
    return isinstance(node.op, ops.Copy | ops.StopGradient | ops.Transpose | ops.Concat | ops.Slice)


def _copies(binder: CudaBinder, node: Node) -> list[_Copy]:
    output, op = binder.output_of(node), node.op
    if not isinstance(op, ops.Concat | ops.Slice):
        return [_Copy(binder.at(node.inputs[0]), output._replace(length=node.output.size), node.output.size)]
    found = []
    for value, (rows, step, start, length) in zip(node.inputs, stretches(op, node, binder.arrays), strict=True):
        x, part = binder.at(value), output._replace(length=length)
        if isinstance(op, ops.Slice):
            x = x.moved(start, step - length)
        else:
            y, addend, gate = (each and each.moved(start, step - length) for each in (part.y, part.addend, part.gate))
            part = OutputArguments(y, addend, part.relu, gate, length)
        if x.address != part.y.address:  # its producer may have written it in place
            found.append(_Copy(x, part, rows * length))
    return found


def _can_share_a_launch(node: Node) -> bool:
    return _is_copy(node) and node.epilogue in ((), (adding(node.output),))


@tuned(ops.Concat, ops.Slice)
@tuned(ops.Copy, ops.StopGradient, ops.Transpose, orders=copy_orders)
def copy(op: Any, binder: CudaBinder) -> Calls:
    copies, nodes = _copies(binder, binder.node), [binder.node]

    def extent(value: Value) -> range:
        start = binder.at(value)
        return range(start.address, start.address + binder.span(value) * start.dtype.itemsize)

    written, read = [extent(binder.node.output)], [*map(extent, binder.node.reads())]

    def independent(node: Node) -> bool:
        if not _can_share_a_launch(node) or len(nodes) == MOST_MERGED or sum(map(len, written)) >= 2**30:
            return False
        pairs = (extent(node.output), written + read), *((extent(value), written) for value in node.reads())
        return not any(own.start < other.stop and other.start < own.stop for own, others in pairs for other in others)

    while _can_share_a_launch(binder.node) and (node := binder.take(independent)):
        nodes.append(node)
        written.append(extent(node.output))
        read += map(extent, node.reads())
        copies += _copies(binder, node)
    if len(nodes) == 1 and not isinstance(op, ops.Concat):
        yield from stored(binder, copies[0].x, copies[0].output)
        return
    groups: dict[object, list[_Copy]] = defaultdict(list)
    for each in copies:
        alike = each.x.dtype, each.output.y.dtype, each.width
        groups[alike if _can_share_a_launch(binder.node) else each].append(each)
    for group in groups.values():
        yield from _launch(binder, group)


@tuned(
    ops.Reorder, applies=lambda node: node.output.dtype == REAL, orders=lambda node: [node.op.source, node.op.target]
)
def reorder(op: ops.Reorder, binder: CudaBinder) -> Calls:
    value = binder.node.output
    if _is_copy(binder.node):
        yield from copy(op, binder)
        return
    source_steps = steps(value.shape, op.source)
    axes = np.array([(value.shape[axis], source_steps[axis]) for axis in reversed(op.target)], np.int32)
    yield binder.launch("movement.permute", value.size, binder.inputs[0], binder.keep(axes), len(axes), binder.output)


@tuned(ops.Tile, ops.TileGradient, orders=all_plain)
def tile(op: ops.Tile, binder: CudaBinder) -> Calls:
    (_, tiles, length), output = op.sizes, binder.output
    width = lanes(output.y, length)
    settings = tiles, length // width, isinstance(op, ops.TileGradient)
    yield binder.launch(
        "movement.tile", binder.node.output.size // width, *binder.inputs, *settings, output, width=width
    )


@tuned(ops.Interpolate)
def interpolate(op: ops.Interpolate, binder: CudaBinder) -> Calls:
    x, y, (places, weights) = binder.node.inputs[0], binder.node.output, op.taps()
    order = channels_last(y.shape)
    inner = math.prod(y.shape[axis] for axis in order[order.index(op.axis) + 1 :])
    width = lanes(binder.output.y, inner)
    tables = binder.keep(places.astype(np.int32)), binder.keep(weights.astype(np.float32))
    sizes = places.shape[1], x.shape[op.axis], y.shape[op.axis], inner // width
    yield binder.launch(
        "movement.interpolate", y.size // width, binder.at(x), *tables, *sizes, binder.output, width=width
    )


@tuned(ops.PrepareImages, applies=lambda node: node.inputs[0].dtype == "uint8", orders=image_orders, epilogue=False)
def prepare_images(op: ops.PrepareImages, binder: CudaBinder) -> Calls:
    samples, channels, height, width = binder.node.output.shape
    settings = *mean_steps(binder.node), op.scale, channels, height, width
    yield binder.launch("movement.prepare_images", samples * height * width, *binder.inputs, *settings, binder.output.y)
