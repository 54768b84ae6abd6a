"""The GPU launches for ops that treat each value alone, and for broadcasts."""

from typing import Any

from netrun.backends.cuda.binding import Calls, CudaBinder, lanes, tuned
from netrun.backends.cuda.lowering.channels import plane_orders, planes_of
from netrun.backends.formulas import KINDS, formula_of, has_formula
from netrun.backends.tuning import dropout_sizes
from netrun.plan import ops
from netrun.plan.ops.rectifier import PReLU


@tuned(*KINDS, applies=has_formula)
def elementwise(op: Any, binder: CudaBinder) -> Calls:
    (formula, *constants), (x, z, *_) = formula_of(op), [*binder.inputs, None, None]
    output, size = binder.output, binder.node.output.size
    width = lanes(output.y, size)
    yield binder.launch("elementwise.map", size // width, x, z, *constants, output, width=width, variant=formula)


@tuned(ops.BroadcastScale, orders=plane_orders)
def broadcast_scale(op: ops.BroadcastScale, binder: CudaBinder) -> Calls:
    output, (_, middle, inner), packs, width = binder.output, op.sizes, 1, 1
    if planes := planes_of(binder.node, binder.arrays):
        middle, pixels, channels = planes
        width = lanes(output.y, channels)
        packs = channels // width
        inner = pixels * packs
    threads = binder.node.output.size // width
    yield binder.launch("elementwise.broadcast", threads, *binder.inputs, middle, inner, packs, output, width=width)


@tuned(PReLU)
def prelu(op: PReLU, binder: CudaBinder) -> Calls:
    output, value = binder.output, binder.node.output
    width = lanes(output.y, value.shape[1])
    packs, (x, slopes, sign, *_) = value.shape[1] // width, binder.inputs * 2
    yield binder.launch("elementwise.prelu", value.size // width, x, sign, slopes, packs, output, width=width)


@tuned(ops.LSTMStep, ops.LSTMStepGradient, epilogue=False)
def lstm_step(op: ops.LSTMStep | ops.LSTMStepGradient, binder: CudaBinder) -> Calls:
    cell, inputs = binder.node.inputs[0], [*binder.inputs, None, None][:5]
    yield binder.launch("recurrent.lstm_step", cell.size, *inputs, cell.shape[1], *binder.outputs)


@tuned(ops.Dropout, applies=lambda node: len(node.output.shape) >= 2)
def dropout(op: ops.Dropout, binder: CudaBinder) -> Calls:
    (x, keys), value = binder.inputs, binder.node.output
    _, channels, pixels = dropout_sizes(binder.node, binder.arrays)
    width = lanes(x, channels)
    settings = op.threshold, 1 / (1 - op.ratio), channels // width, pixels
    yield binder.launch("elementwise.dropout", value.size // width, x, keys, *settings, binder.output, width=width)
