"""Sums over rows, and per-channel scaling: BatchNorm, Scale and the gradients of biases."""

import math
from typing import Any, NamedTuple

from netrun.backends.cuda.binding import BLOCK, Calls, CudaBinder, OutputArguments, Pointer, lanes, power_of_two, tuned
from netrun.backends.reference import Arrays
from netrun.backends.tuning import broadcast_orders, has_channels, sums_apply
from netrun.plan import ops
from netrun.plan.graph import Node, Order
from netrun.plan.layout import channels_last, plain
from netrun.plan.ops.normalization import RectifiedNorm, RectifiedNormGradient, RectifiedSums

BLOCKS = 512  # of a reduction: enough loads in flight to fill a large GPU's memory bus, and few partial sums
WIDEST_TILE = 16  # packs; two cache lines of each row
MOST_MATRICES = 1 << 22  # each takes a block
NO_NORM = None, None, None, None, 0.0


class Columns(NamedTuple):
    """The shape of some matrices whose columns are summed."""

    matrices: int
    rows: int
    channels: int


def tile_for(packs: int) -> int:
    return min(WIDEST_TILE, power_of_two(packs))


def _first_stage(shape: Columns, width: int) -> tuple[int, int, tuple[int, ...]]:
    """Its threads, its parts, and the arguments of the kernels' TILED macro."""
    packs = shape.channels // width
    tile = tile_for(packs)
    tiles = shape.matrices * -(-packs // tile)
    parts = max(1, min(BLOCKS // tiles, shape.rows * tile // (8 * BLOCK)))
    return tiles * parts * BLOCK, parts, (shape.rows, packs, tile, parts)


def _second_stage(parts: int, columns: int) -> tuple[int, tuple[int, ...]]:
    """Its threads, and the arguments of TILED."""
    tile = max(8, BLOCK // power_of_two(parts // 4))
    return -(-columns // tile) * BLOCK, (parts, columns, tile, 1)


def column_sums(
    binder: CudaBinder,
    shape: Columns,
    dy: Pointer,
    x: Pointer | None,
    output: OutputArguments,
    *,
    of_products: bool = False,
    factor: float = 1.0,
    weighted: Pointer | None = None,
    norm: tuple[Any, ...] = NO_NORM,
    rectified: bool = False,
    through: OutputArguments | None = None,
) -> Calls:
    """The sums of dy, and of dy times x. `partial_sums` and `sums` in channels.cu describe the options."""
    width = lanes(dy, shape.channels, dy.gap, dy.address // dy.dtype.itemsize)
    threads, parts, tiled = _first_stage(shape, width)
    columns = shape.matrices * shape.channels
    partial = binder.temporary(2 * parts * columns)
    arguments = dy, dy.gap // width, x, *norm, *tiled, columns // width, partial, through or OutputArguments(None)
    yield binder.launch("channels.partial_sums", threads, *arguments, width=width, variant=int(rectified))
    threads, tiled = _second_stage(parts, columns)
    yield binder.launch("channels.sums", threads, partial, *tiled, of_products, factor, weighted, output)


def _by_channel(node: Node) -> Columns:
    x = node.inputs[0]
    return Columns(1, x.size // x.shape[1], x.shape[1])


def _norm(binder: CudaBinder, settings: Any, eps: float) -> tuple[Any, ...]:
    """The arguments of the NORM macro, from a mean, a variance, a scale and a bias, or the first of those."""
    return *map(binder.at, [*settings, None, None][:4]), eps


def take_update(binder: CudaBinder) -> Node | None:
    """The next node, if it adds the moments that are this one's last outputs to BatchNorm's sums."""
    moments = binder.node.outputs[-2:]
    return binder.take(lambda node: isinstance(node.op, ops.UpdateMoments) and node.inputs[3:] == moments)


def stored_arguments(binder: CudaBinder, node: Any) -> tuple[Any, ...]:
    """The arguments of the STORED macro, for an UpdateMoments node or for none."""
    return (*map(binder.at, node.inputs[:3]), node.op.decay, node.op.correction) if node else (None, None, None, 0, 0)


@tuned(ops.Moments, applies=has_channels, epilogue=False)
def moments(op: ops.Moments, binder: CudaBinder) -> Calls:
    [x], shape = binder.inputs, _by_channel(binder.node)
    width = lanes(x, shape.channels)
    threads, parts, tiled = _first_stage(shape, width)
    partial = binder.temporary(3 * parts * shape.channels)
    yield binder.launch("channels.partial_moments", threads, x, *tiled, partial, width=width)
    stored = stored_arguments(binder, take_update(binder))
    threads, tiled = _second_stage(parts, shape.channels)
    yield binder.launch("channels.moments", threads, partial, *tiled, *binder.outputs, *stored)


@tuned(ops.UpdateMoments, epilogue=False)
def update_moments(op: ops.UpdateMoments, binder: CudaBinder) -> Calls:
    node = binder.node
    yield binder.launch(
        "channels.update_moments", node.inputs[0].size, *binder.inputs[3:], *stored_arguments(binder, node)
    )


@tuned(ops.StoredMoments, epilogue=False)
def stored_moments(op: ops.StoredMoments, binder: CudaBinder) -> Calls:
    yield binder.launch("channels.stored_moments", binder.node.output.size, *binder.inputs, *binder.outputs)


@tuned(ops.ChannelSums, RectifiedSums, applies=sums_apply)
def channel_sums(op: ops.ChannelSums, binder: CudaBinder) -> Calls:
    return sums_of(binder, binder.node, binder.inputs[0])


def sums_of(binder: CudaBinder, node: Any, dy: Pointer, through: OutputArguments | None = None) -> Calls:
    """The calls of a ChannelSums node. With `through`, they also make its first input, from dy and that epilogue."""
    _, x, *settings = node.inputs
    return column_sums(
        binder,
        _by_channel(node),
        dy,
        binder.at(x),
        binder.output_of(node),
        weighted=binder.at([*node.outputs, None][1]),
        norm=_norm(binder, settings, node.op.eps),
        rectified=isinstance(node.op, RectifiedSums),
        through=through,
    )


def _by_plane(node: Any) -> bool:
    """Whether a BroadcastScale or a ProductSum has a value for each channel of each image, as in an SE block."""
    x, (_, planes, pixels) = node.inputs[0], node.op.sizes
    if not x or pixels == 1 or (planes, pixels) != (math.prod(x.shape[:2]), math.prod(x.shape[2:])):
        return False
    return all(value.shape == x.shape for value in (*node.reads(), node.output) if value.size == x.size)


def plane_orders(node: Node) -> list[Order | None]:
    """The orders for a BroadcastScale or a ProductSum. Images that are treated by plane stay channels-last."""
    if not _by_plane(node):
        return broadcast_orders(node)
    values, images = (*node.inputs, *node.outputs), node.inputs[0].shape
    return [value and (channels_last if value.shape == images else plain)(value.shape) for value in values]


def planes_of(node: Node, arrays: Arrays) -> Columns | None:
    """The shape of the images, where `plane_orders` has left them channels-last."""
    x = node.inputs[0]
    if _by_plane(node) and not arrays[x].flags.c_contiguous:
        return Columns(x.shape[0], math.prod(x.shape[2:]), x.shape[1])
    return None


@tuned(
    ops.ProductSum,
    applies=lambda node: node.op.sizes[2] == 1 or math.prod(node.op.sizes[:2]) <= MOST_MATRICES,
    orders=plane_orders,
)
def product_sum(op: ops.ProductSum, binder: CudaBinder) -> Calls:
    (x, factor), (outer, middle, inner) = binder.inputs, op.sizes
    planes = planes_of(binder.node, binder.arrays)
    shape = planes or Columns(1, outer, middle)
    if inner > 1 and not planes:
        shape = Columns(outer * middle, inner, 1)
        if outer > 1:  # along the last axis, and then down the first
            lines = binder.temporary(outer * middle)
            yield from column_sums(binder, shape, x, factor, OutputArguments(lines), of_products=bool(factor))
            shape, x, factor = Columns(1, outer, middle), lines, None
    yield from column_sums(binder, shape, x, factor, binder.output, of_products=bool(factor))


def _scaling(binder: CudaBinder, kernel: str, *arguments: Any, output: OutputArguments, variant: int = 0) -> Calls:
    _, rows, channels = _by_channel(binder.node)
    width = lanes(output.y, channels)
    packs = channels // width
    threads = packs * -(-rows // 4)
    yield binder.launch(kernel, threads, *arguments, packs, rows * packs, output, width=width, variant=variant)


@tuned(RectifiedNorm, applies=has_channels, epilogue=False)
@tuned(ops.ChannelAffine, applies=has_channels)
def channel_affine(op: ops.ChannelAffine | RectifiedNorm, binder: CudaBinder) -> Calls:
    output = binder.output._replace(relu=True) if isinstance(op, RectifiedNorm) else binder.output
    return _scaling(binder, "channels.affine", *binder.inputs, op.eps, output=output)


@tuned(ops.ChannelAffineGradient, RectifiedNormGradient, applies=has_channels)
def channel_affine_gradient(op: ops.ChannelAffineGradient, binder: CudaBinder) -> Calls:
    dy, x, *_, total, weighted = binder.inputs
    arguments = dy, x, *_norm(binder, binder.node.inputs[2:-2], op.eps), total, weighted
    variant = int(isinstance(op, RectifiedNormGradient))
    return _scaling(binder, "channels.affine_gradient", *arguments, output=binder.output, variant=variant)
