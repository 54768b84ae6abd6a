"""Ops that pick values by index or by region, and their gradients, which sum in a fixed order."""

from typing import Any

from netrun.backends.cuda.binding import BLOCK, Calls, CudaBinder, lanes, tuned
from netrun.backends.cuda.lowering.scores import tally
from netrun.backends.tuning import all_channels_last, all_plain
from netrun.plan import ops
from netrun.plan.graph import Node, Order
from netrun.plan.layout import plain

MOST_PICKS = 1 << 16  # each is compared with all the others, so for more the definition's sort is quicker
SORTED_TOGETHER = 8  # picks for each block
_MAXIMA = ops.RegionMax, ops.RegionMaxGradient


@tuned(ops.Gather, orders=all_plain)
def gather(op: ops.Gather, binder: CudaBinder) -> Calls:
    table, output = binder.node.inputs[0], binder.output
    rows, length = table.shape[0], table.size // table.shape[0]
    width = lanes(output.y, length)
    yield from tally(binder, op, rows)
    threads = binder.node.output.size // width
    yield binder.launch("lookup.gather", threads, *binder.inputs, rows, length // width, output, width=width)


@tuned(ops.GatherGradient, ops.CenterStep, applies=lambda node: node.inputs[1].size <= MOST_PICKS, orders=all_plain)
def scatter(op: ops.GatherGradient | ops.CenterStep, binder: CudaBinder) -> Calls:
    (dy, indices), table, picks = binder.inputs, binder.node.output, binder.node.inputs[1].size
    rows, length = table.shape[0], table.size // table.shape[0]
    in_order = binder.temporary(picks, "int32"), binder.temporary(picks, "uint32")
    threads = -(-picks // SORTED_TOGETHER) * BLOCK
    yield binder.launch("lookup.sort_picks", threads, indices, picks, rows, SORTED_TOGETHER, *in_order)
    width = lanes(dy, length)
    settings = picks, length // width, isinstance(op, ops.CenterStep)
    yield binder.launch("lookup.scatter", table.size // width, dy, *in_order, *settings, binder.output, width=width)


def _region_orders(node: Node) -> list[Order | None]:
    """Channels-last, but for the bins and the images' indices, which are the last three inputs."""
    orders, stop = all_channels_last(node), len(node.inputs)
    orders[stop - 3 : stop] = (plain(value.shape) for value in node.inputs[-3:])
    return orders


@tuned(ops.RegionMax, ops.RegionMean, ops.RegionMaxGradient, ops.RegionMeanGradient, orders=_region_orders)
def pool_regions(op: Any, binder: CudaBinder) -> Calls:
    node, (given, *rest), forward = binder.node, binder.inputs, isinstance(op, ops.Labelled)
    images, pooled = (node.inputs[0], node.output) if forward else (node.output, node.inputs[0])
    (batch, _, height, width), (regions, channels, rows, columns) = images.shape, pooled.shape
    winners = [*binder.outputs[2:], *rest[:-3], None][0]
    arguments = given, *rest[-3:], batch, channels, height, width, regions, rows, columns, winners, binder.output
    kernel = "regions.pool_regions" if forward else "regions.pool_regions_gradient"
    yield binder.launch(kernel, node.output.size, *arguments, variant=int(isinstance(op, _MAXIMA)))
    if forward:
        yield from tally(binder, op, batch)
