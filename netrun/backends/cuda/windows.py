"""Pooling and local response normalisation."""

from typing import Any

import numpy as np

from netrun.backends.cuda.binding import Binder, Calls, lanes, tuned
from netrun.plan import ops

LONGEST_REACH = 8  # of an LRN window whose kernel keeps it in registers


@tuned(ops.AveragePool, ops.AveragePoolGradient)
@tuned(ops.MaxPool, ops.MaxPoolGradient, applies=lambda node: node.op.windows.taps <= 256)  # winners are bytes
def pool(op: Any, binder: Binder) -> Calls:
    (x, *saved), value, w = binder.inputs, binder.node.output, op.windows
    maximum = isinstance(op, ops.MaxPool | ops.MaxPoolGradient)
    shares = None if maximum else binder.keep(op.shares().astype(np.float32))
    winners = [*saved, *binder.outputs[1:], None][0]
    kernel = "pooling.pool" if isinstance(op, ops.MaxPool | ops.AveragePool) else "pooling.pool_gradient"
    width = lanes(x, value.shape[1])
    sizes = value.shape[1] // width, *w.inputs, *w.outputs, *w.kernel, *w.stride, *w.pad
    yield binder.launch(
        kernel, value.size // width, x, shares, winners, *sizes, binder.output, width=width, variant=int(maximum)
    )


@tuned(ops.LRN, ops.LRNGradient, applies=lambda node: node.op.k > 0 and node.op.size // 2 <= LONGEST_REACH)
def lrn(op: ops.LRN | ops.LRNGradient, binder: Binder) -> Calls:
    value, kernel = binder.node.output, "lrn.lrn" if isinstance(op, ops.LRN) else "lrn.lrn_gradient"
    width = lanes(binder.output.y, value.shape[1])
    settings = op.alpha / op.size, op.beta, op.k, value.shape[1] // width
    yield binder.launch(
        kernel, value.size // width, *binder.inputs, *settings, binder.output, width=width, variant=op.size // 2
    )
