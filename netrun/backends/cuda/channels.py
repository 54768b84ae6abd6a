"""Per-channel statistics and scaling: BatchNorm, Scale and the gradients of biases."""

from collections.abc import Generator
from typing import Any

from netrun.backends.cuda.binding import Binder, Calls, Output, Pointer, lanes, tuned
from netrun.backends.reference import Call
from netrun.backends.tuning import broadcast_orders, has_channels, sums_apply
from netrun.plan import ops

SUM_THREADS = 1 << 16  # enough loads in flight to fill a large GPU's memory bus, and few partial sums
FOLD = 32  # parts that one thread adds up


def fold(binder: Binder, x: Pointer, parts: int, step: int, length: int, output: Output) -> Calls:
    """Add up `parts` rows of floats, `step` apart."""
    while parts > 2 * FOLD:
        fewer = -(-parts // FOLD)
        partial = binder.temporary(fewer * length)
        yield binder.launch("channels.fold", fewer * length, x, parts, step, length, Output(partial))
        x, parts, step = partial, fewer, length
    yield binder.launch("channels.fold", length, x, parts, step, length, output)


def _sums(
    binder: Binder, channels: int, dy: Any, x: Any, mean: Any, total: Output | None = None
) -> Generator[Call, None, Pointer]:
    """Returns where partial_sums' two rows end up. With `total`, only one goes there: the second if x is given."""
    rows, width = binder.node.inputs[0].size // channels, lanes(dy or x, channels)
    packs = channels // width
    parts = max(1, min(SUM_THREADS // packs, rows // 4))
    partial, result = binder.temporary(2 * parts * channels), binder.temporary(2 * channels)
    yield binder.launch("channels.partial_sums", parts * packs, dy, x, mean, rows, packs, partial, width=width)
    partial = partial.moved(channels) if total and x else partial
    yield from fold(binder, partial, parts, 2 * channels, channels if total else 2 * channels, total or Output(result))
    return result


@tuned(ops.Moments, applies=has_channels, epilogue=False)
def moments(op: ops.Moments, binder: Binder) -> Calls:
    [x], channels = binder.inputs, binder.node.output.size
    sums = yield from _sums(binder, channels, None, x, None)
    yield binder.launch("channels.moments", channels, sums, x, binder.node.inputs[0].size // channels, *binder.outputs)


@tuned(ops.ProductSum, applies=lambda node: node.op.sizes[2] == 1, orders=broadcast_orders)
@tuned(ops.ChannelSums, applies=sums_apply)
def channel_sums(op: Any, binder: Binder) -> Calls:
    channels = binder.node.output.size
    if not any(binder.node.outputs[1:]):
        yield from _sums(
            binder,
            channels,
            binder.inputs[0],
            binder.inputs[1] if isinstance(op, ops.ProductSum) else None,
            None,
            binder.output,
        )
        return
    dy, x, mean, variance = binder.inputs
    sums = yield from _sums(binder, channels, dy, x, mean)
    yield binder.launch("channels.normalize_sums", channels, sums, variance, op.eps, *binder.outputs)


@tuned(ops.ChannelAffine, ops.ChannelAffineGradient, applies=has_channels)
def channel_affine(op: ops.ChannelAffine | ops.ChannelAffineGradient, binder: Binder) -> Calls:
    dy, x, mean, *given = [None, *binder.inputs, None] if isinstance(op, ops.ChannelAffine) else binder.inputs
    size, channels = binder.node.output.size, binder.node.output.shape[1]
    table, width = binder.temporary(3 * channels), lanes(x, channels)
    yield binder.launch("channels.coefficients", channels, *given, op.eps, size // channels, table)
    yield binder.launch(
        "channels.affine", size // width, dy, x, mean, table, channels // width, binder.output, width=width
    )


@tuned(ops.StoredMoments, epilogue=False)
def stored_moments(op: ops.StoredMoments, binder: Binder) -> Calls:
    yield binder.launch("channels.stored_moments", binder.node.output.size, *binder.inputs, *binder.outputs)


@tuned(ops.UpdateMoments, epilogue=False)
def update_moments(op: ops.UpdateMoments, binder: Binder) -> Calls:
    yield binder.launch("channels.update_moments", binder.node.inputs[0].size, *binder.inputs, op.decay, op.correction)
