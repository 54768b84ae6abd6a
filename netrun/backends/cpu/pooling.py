"""Pooling and its gradients."""

import numpy as np

from netrun.backends.cpu import stencil
from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.pool import Launch
from netrun.plan import ops


@tuned(ops.MaxPool, ops.MaxPoolGradient, applies=lambda node: node.op.windows.taps <= 256)  # winners are bytes
def max_pool(op: ops.MaxPool | ops.MaxPoolGradient, binder: Binder) -> Launches:
    node, backward = binder.node, isinstance(op, ops.MaxPoolGradient)
    mode, winners = (stencil.ROUTE, node.inputs[1]) if backward else (stencil.MAXIMUM, node.outputs[1])
    yield _launch(binder, mode, op.windows, backward, binder.at(winners))


@tuned(ops.AveragePool, ops.AveragePoolGradient)
def average_pool(op: ops.AveragePool | ops.AveragePoolGradient, binder: Binder) -> Launches:
    shares = binder.keep(op.shares().astype(np.float32))
    yield _launch(binder, stencil.AVERAGE, op.windows, isinstance(op, ops.AveragePoolGradient), shares)


def _launch(binder: Binder, mode: int, windows: ops.Windows, backward: bool, extra: int) -> Launch:
    images, channels = binder.node.output.shape[:2]
    x, y = binder.inputs[0], binder.output
    return stencil.launch_stencil(binder, mode, windows, images, channels, x, y, backward=backward, extra=extra)
