"""Pooling and its gradients."""

import math

import numpy as np

from netrun.backends.cpu import stencil
from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.machine import LANES
from netrun.backends.cpu.pool import Launch
from netrun.backends.cpu.stencil_code import AVERAGE, MAXIMUM, ROUTE, WINNER
from netrun.plan import ops


@tuned(ops.MaxPool, ops.MaxPoolGradient, applies=lambda node: node.op.windows.taps <= 256)  # winners are bytes
def max_pool(op: ops.MaxPool | ops.MaxPoolGradient, binder: Binder) -> Launches:
    node, backward = binder.node, isinstance(op, ops.MaxPoolGradient)
    winners = binder.at(node.inputs[1] if backward else node.outputs[1])
    mode = ROUTE if backward else WINNER if winners else MAXIMUM
    yield _launch(binder, mode, *_widened(op.windows, node.output.shape[1]), backward, winners)


@tuned(ops.AveragePool, ops.AveragePoolGradient)
def average_pool(op: ops.AveragePool | ops.AveragePoolGradient, binder: Binder) -> Launches:
    windows, channels = _widened(op.windows, binder.node.output.shape[1])
    shares = binder.keep(np.resize(op.shares().astype(np.float32), windows.outputs))
    yield _launch(binder, AVERAGE, windows, channels, isinstance(op, ops.AveragePoolGradient), shares)


def _widened(w: ops.Windows, channels: int) -> tuple[ops.Windows, int]:
    """One window over a whole image is as good as a column of pixels for each vector of channels."""
    lanes = math.gcd(channels, LANES)
    if w.kernel != w.inputs or w.outputs != (1, 1) or any(w.pad) or 4 * lanes < LANES:
        return w, channels
    columns = channels // lanes
    return ops.Windows((w.taps, columns), (1, columns), (w.taps, 1), (1, 1), (0, 0), (1, 1)), lanes


def _launch(binder: Binder, mode: int, windows: ops.Windows, channels: int, backward: bool, extra: int) -> Launch:
    images, x, y = binder.node.output.shape[0], binder.inputs[0], binder.output
    return stencil.launch_stencil(binder, mode, windows, images, channels, x, y, backward=backward, extra=extra)
