"""Softmax, its loss, Accuracy, and the check of labels that every op with labels shares."""

import math

import numpy as np

from netrun.backends.cuda.binding import BLOCK, Calls, CudaBinder, Pointer, power_of_two, tuned
from netrun.backends.tuning import classes_last
from netrun.plan import ops
from netrun.plan.ops.objectives.scores import Targeted

LARGEST_TEAM = 32  # a warp, which then reads a row's neighbouring classes together


@tuned(ops.Softmax, ops.SoftmaxGradient, orders=classes_last, epilogue=False)
def softmax(op: ops.Softmax | ops.SoftmaxGradient, binder: CudaBinder) -> Calls:
    value, (dy, x) = binder.node.output, [None, *binder.inputs][-2:]
    classes = value.shape[op.axis]
    team = min(LARGEST_TEAM, math.isqrt(classes))
    threads = value.size // classes * team
    parts = binder.temporary(2 * threads)
    yield binder.launch("scores.softmax_parts", threads, dy, x, classes, team, parts)
    yield binder.launch("scores.softmax", threads, dy, x, classes, team, parts, binder.output.y)


def _ignored(op: ops.Labelled) -> float:
    return math.nan if op.ignore_label is None else op.ignore_label


def tally(
    binder: CudaBinder,
    op: ops.Labelled,
    classes: int,
    *,
    probabilities: Pointer | None = None,
    terms: Pointer | None = None,
    mean: Pointer | None = None,
    divisor: Pointer | None = None,
    fixed_divisor: float | None = None,
) -> Calls:
    """Check the node's labels, which are its last input. `mean` gets that of their losses or their `terms`."""
    labels, rows = binder.inputs[-1], binder.node.inputs[-1].size
    verdict = -1 if fixed_divisor is None else fixed_divisor, mean, binder.outputs[1], divisor
    parts = min(BLOCK, -(-rows // (4 * BLOCK)))
    partial = binder.temporary(3 * parts, "uint32") if parts > 1 else None
    given = probabilities, terms, labels, _ignored(op), classes, rows
    yield binder.launch("scores.tally", parts * BLOCK, *given, partial, *verdict)
    if partial:
        yield binder.launch("scores.tally_parts", BLOCK, partial, parts, labels, *verdict)


def _targets(op: Targeted, binder: CudaBinder, classes: int) -> tuple[Pointer | None, float, float]:
    return binder.keep(np.array(op.weights, np.float32)) if op.weights else None, *op.targets(classes)


def _tiles(rows: int, classes: int) -> tuple[int, int]:
    """The threads for these rows, and the rows of a block, such that a thread looks at eight scores or so."""
    tile = max(1, BLOCK // power_of_two(classes // 8))
    return -(-rows // tile) * BLOCK, tile


@tuned(ops.LogLoss, orders=classes_last, epilogue=False)
def log_loss(op: ops.LogLoss, binder: CudaBinder) -> Calls:
    (_, probabilities, labels), (loss, _, divisor), terms = binder.inputs, binder.outputs, None
    classes, rows = binder.node.inputs[1].shape[op.axis], binder.node.inputs[2].size
    if op.weights or op.smoothing:
        terms, (threads, tile) = binder.temporary(rows), _tiles(rows, classes)
        given = probabilities, labels, _ignored(op), classes, rows, tile
        yield binder.launch("scores.losses", threads, *given, *_targets(op, binder, classes), terms)
    yield from tally(
        binder,
        op,
        classes,
        probabilities=probabilities,
        terms=terms,
        mean=loss,
        divisor=divisor,
        fixed_divisor=op.divisor,
    )


@tuned(ops.LogLossGradient, orders=classes_last, epilogue=False)
def log_loss_gradient(op: ops.LogLossGradient, binder: CudaBinder) -> Calls:
    value = binder.node.output
    settings = _ignored(op), value.shape[op.axis], *_targets(op, binder, value.shape[op.axis])
    yield binder.launch("scores.loss_gradient", value.size, *binder.inputs, *settings, binder.output.y)


@tuned(ops.Accuracy, orders=classes_last, epilogue=False)
def accuracy(op: ops.Accuracy, binder: CudaBinder) -> Calls:
    (scores, labels), (mean, _, by_class) = binder.inputs, binder.outputs
    classes, rows = binder.node.inputs[0].shape[op.axis], binder.node.inputs[1].size
    hits, given = binder.temporary(rows), (labels, _ignored(op), classes, rows)
    threads, tile = _tiles(rows, classes)
    yield binder.launch("scores.hits", threads, scores, *given, tile, op.top_k, hits)
    yield from tally(binder, op, classes, terms=hits, mean=mean)
    if by_class:
        yield binder.launch("scores.class_means", classes * BLOCK, hits, *given, by_class)
