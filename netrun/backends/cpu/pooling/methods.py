"""Pooling and its gradients. Small windows are stencils; large ones have kernels of their own."""

from typing import Any

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.pooling import large_windows, stencil
from netrun.backends.cpu.pooling.stencil_code import AVERAGE, MAXIMUM, ROUTE, SHARES, WINNER
from netrun.plan import ops

MOST_STENCIL_TAPS = 256  # a stencil's winners are bytes


def _is_large(w: ops.Windows) -> bool:
    return w.taps > MOST_STENCIL_TAPS or w.outputs == w.dilation == (1, 1)


def _short(node: Any) -> tuple[int, ...]:
    if not isinstance(node.op, ops.MaxPool | ops.AveragePool):
        return ()
    return (0,) if _is_large(node.op.windows) else (0, 1)


@tuned(
    ops.MaxPool,
    ops.MaxPoolGradient,
    ops.AveragePool,
    ops.AveragePoolGradient,
    applies=lambda node: node.op.windows.dilation == (1, 1) or node.op.windows.taps <= MOST_STENCIL_TAPS,
    short=_short,
)
def pool(op: Any, binder: Binder) -> Launches:
    node, w, backward = binder.node, op.windows, isinstance(op, ops.MaxPoolGradient | ops.AveragePoolGradient)
    maximum = isinstance(op, ops.MaxPool | ops.MaxPoolGradient)
    winners = (node.inputs if backward else node.outputs)[1] if maximum else None
    if _is_large(w):
        return [large_windows.launch_pooling(binder, w, maximum, backward, winners)]
    if maximum:
        mode, extra = ROUTE if backward else WINNER if winners else MAXIMUM, binder.at(winners)
    else:
        shares = op.shares()[stencil.alike_rows(w) :].astype(np.float32)
        mode, extra = SHARES if backward else AVERAGE, binder.keep(shares)
    (images, channels, _, _), x, y = node.output.shape, binder.inputs[0], binder.output
    return [stencil.launch_stencil(binder, mode, w, images, channels, x, y, backward=backward, extra=extra)]
