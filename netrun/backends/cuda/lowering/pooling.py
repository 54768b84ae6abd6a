"""Pooling and local response normalisation."""

from typing import Any

import numpy as np

from netrun.backends.cuda.binding import BLOCK, Calls, CudaBinder, lanes, tuned
from netrun.backends.cuda.lowering.channels import Columns, column_sums, tile_for
from netrun.plan import ops

LONGEST_REACH = 8  # of an LRN window whose kernel keeps it in registers
MANY_TAPS = 128  # a window with more is shared by a block's threads,
MANY_THREADS = 1 << 16  # unless there are enough windows to fill a GPU as it is


@tuned(ops.AveragePool, ops.AveragePoolGradient)
@tuned(ops.MaxPool, ops.MaxPoolGradient, applies=lambda node: node.op.windows.taps <= 2**24)  # floats count the taps
def pool(op: Any, binder: CudaBinder) -> Calls:
    (x, *saved), value, w, output = binder.inputs, binder.node.output, op.windows, binder.output
    images, channels = value.shape[:2]
    if isinstance(op, ops.AveragePool) and w.taps > MANY_TAPS and w.kernel == w.inputs and not any(w.pad):
        yield from column_sums(binder, Columns(images, w.taps, channels), x, None, output, factor=1 / w.taps)
        return
    maximum = isinstance(op, ops.MaxPool | ops.MaxPoolGradient)
    shares = None if maximum else binder.keep(op.shares().astype(np.float32))
    winners = [*saved, *binder.outputs[1:], None][0]
    width = lanes(x, channels)
    threads, packs = value.size // width, channels // width
    arguments = [x, shares, winners, packs, *w.inputs, *w.outputs, *w.kernel, *w.stride, *w.pad]
    kernel = "pooling.pool" if isinstance(op, ops.MaxPool | ops.AveragePool) else "pooling.pool_gradient"
    if kernel == "pooling.pool" and w.taps > MANY_TAPS and threads < MANY_THREADS:
        tile = tile_for(packs)
        kernel, threads = "pooling.pool_large", threads // packs * -(-packs // tile) * BLOCK
        arguments.append(tile)
    yield binder.launch(kernel, threads, *arguments, output, width=width, variant=int(maximum))


@tuned(ops.LRN, ops.LRNGradient, applies=lambda node: node.op.k > 0 and node.op.size // 2 <= LONGEST_REACH)
def lrn(op: ops.LRN | ops.LRNGradient, binder: CudaBinder) -> Calls:
    value, kernel = binder.node.output, "lrn.lrn" if isinstance(op, ops.LRN) else "lrn.lrn_gradient"
    width = lanes(binder.output.y, value.shape[1])
    settings = op.alpha / op.size, op.beta, op.k, value.shape[1] // width
    yield binder.launch(
        kernel, value.size // width, *binder.inputs, *settings, binder.output, width=width, variant=op.size // 2
    )
