"""Softmax and its loss."""

import math

from netrun.backends.cuda.binding import Binder, Calls, tuned
from netrun.backends.tuning import classes_last
from netrun.plan import ops

LARGEST_TEAM = 32  # a warp, which then reads a row's neighbouring classes together


@tuned(ops.Softmax, ops.SoftmaxGradient, orders=classes_last, epilogue=False)
def softmax(op: ops.Softmax | ops.SoftmaxGradient, binder: Binder) -> Calls:
    value, (dy, x) = binder.node.output, [None, *binder.inputs][-2:]
    classes = value.shape[op.axis]
    team = min(LARGEST_TEAM, math.isqrt(classes))
    threads = value.size // classes * team
    parts = binder.temporary(2 * threads)
    yield binder.launch("scores.softmax_parts", threads, dy, x, classes, team, parts)
    yield binder.launch("scores.softmax", threads, dy, x, classes, team, parts, binder.output.y)


@tuned(ops.LogLoss, ops.LogLossGradient, orders=classes_last, epilogue=False)
def log_loss(op: ops.LogLoss | ops.LogLossGradient, binder: Binder) -> Calls:
    classes, rows = binder.node.inputs[1].shape[op.axis], binder.node.inputs[2].size
    ignored = math.nan if op.ignore_label is None else op.ignore_label
    if isinstance(op, ops.LogLossGradient):
        yield binder.launch("scores.loss_gradient", rows * classes, *binder.inputs, ignored, classes, binder.output.y)
        return
    (_, probabilities, labels), parts = binder.inputs, min(rows, 4 * math.isqrt(rows))
    losses, tallies = binder.temporary(parts), binder.temporary(2 * parts, "uint32")
    yield binder.launch("scores.loss_parts", parts, probabilities, labels, ignored, classes, rows, losses, tallies)
    divisor = -1 if op.divisor is None else op.divisor
    yield binder.launch("scores.loss_total", 1, losses, tallies, parts, labels, rows, divisor, *binder.outputs)
