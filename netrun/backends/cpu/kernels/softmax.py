"""Softmax and its loss. Scores are stored with the classes last, so that each prediction is a row."""

import math
from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import (
    get,
    lane_numbers,
    largest,
    load,
    narrow,
    put,
    splat,
    store,
    total,
    where,
    widen,
)
from netrun.backends.cpu.jit.vector_math import exp
from netrun.backends.cpu.kernels.labels import label_at
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import (
    classes_last,
)
from netrun.plan import ops
from netrun.plan.ops.objectives.scores import SMALLEST_PROBABILITY


class _Softmax(NamedTuple):
    dy: int
    x: int  # for the gradient, the probabilities
    y: int
    classes: int
    rows: int
    each: int


@tuned(ops.Softmax, ops.SoftmaxGradient, orders=classes_last, epilogue=False)
def softmax(op: ops.Softmax | ops.SoftmaxGradient, binder: Binder) -> Launches:
    dy, x = [0, *binder.inputs][-2:]
    classes = binder.node.output.shape[op.axis]
    rows = binder.node.output.size // classes
    binder.need_scratch(classes)
    each, tasks = binder.share(rows, 4 * max(classes, LANES))
    yield Launch(
        _softmax_gradient if dy else _softmax, _Softmax(dy, x, binder.output.address, classes, rows, each), tasks
    )


@Kernel
def _softmax(arguments: int, task: int, held: int) -> None:
    p = unpack(_Softmax, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        x, y = p.x + row * p.classes, p.y + row * p.classes
        top, sums = splat(-math.inf), widen(splat(0))
        for c in range(0, p.classes, LANES):
            scores = where(lane_numbers() < p.classes - c, load(x + c, p.classes - c), top)
            top = where(scores > top, scores, top)
        top = largest(top)
        for c in range(0, p.classes, LANES):
            powers = where(lane_numbers() < p.classes - c, exp(load(x + c, p.classes - c) - top), splat(0))
            store(held + c, powers, LANES)
            sums += widen(powers)
        share = 1 / total(narrow(sums))
        for c in range(0, p.classes, LANES):
            store(y + c, load(held + c, LANES) * share, p.classes - c)


@Kernel
def _softmax_gradient(arguments: int, task: int, _: int) -> None:
    p = unpack(_Softmax, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        at, dot = row * p.classes, widen(splat(0))
        for c in range(0, p.classes, LANES):
            dot += widen(load(p.dy + at + c, p.classes - c) * load(p.x + at + c, p.classes - c))
        mean = total(narrow(dot))
        for c in range(0, p.classes, LANES):
            count = p.classes - c
            store(p.y + at + c, load(p.x + at + c, count) * (load(p.dy + at + c, count) - mean), count)


class _Loss(NamedTuple):
    probabilities: int
    labels: int
    ignore_label: float
    classes: int
    rows: int
    each: int
    loss: int  # for the gradient, the loss's gradient
    divisor: int
    fixed_divisor: int  # negative to count the labels
    result: int  # the fault, or the gradient


@tuned(ops.LogLoss, ops.LogLossGradient, orders=classes_last, epilogue=False)
def log_loss(op: ops.LogLoss | ops.LogLossGradient, binder: Binder) -> Launches:
    node, (first, probabilities, labels, *rest) = binder.node, binder.inputs
    classes, rows = node.inputs[1].shape[op.axis], node.inputs[2].size
    each, tasks = binder.share(rows, max(classes, LANES))
    common = probabilities, labels, math.nan if op.ignore_label is None else op.ignore_label, classes, rows, each
    if isinstance(op, ops.LogLoss):
        loss, fault, divisor = (binder.at(value) or binder.temporary(2) for value in node.outputs)
        yield Launch(_loss, _Loss(*common, loss, divisor, -1 if op.divisor is None else op.divisor, fault), 1)
    else:
        yield Launch(_loss_gradient, _Loss(*common, first, rest[0], 0, binder.output.address), tasks)


@inline
def _counts(p: _Loss, label: float) -> bool:
    return label != p.ignore_label and 0 <= label < p.classes and label == int(label)


@Kernel
def _loss(arguments: int, _: int, __: int) -> None:
    p = unpack(_Loss, arguments)
    loss, counted, wrong = 0.0, 0, -1
    for row in range(p.rows):
        label = label_at(p.labels + row)
        if _counts(p, label):
            likelihood = get(p.probabilities + row * p.classes + int(label))
            loss -= math.log(SMALLEST_PROBABILITY if likelihood < SMALLEST_PROBABILITY else likelihood)
            counted += 1
        elif label != p.ignore_label and wrong < 0:
            wrong = row
    divisor = max(counted if p.fixed_divisor < 0 else p.fixed_divisor, 1)
    put(p.loss, loss / divisor)
    put(p.divisor, divisor)
    put(p.result, wrong + 1)
    put(p.result + 1, label_at(p.labels + wrong) if wrong >= 0 else 0)


@Kernel
def _loss_gradient(arguments: int, task: int, _: int) -> None:
    p = unpack(_Loss, arguments)
    weight = get(p.loss) / get(p.divisor)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        label, at = label_at(p.labels + row), row * p.classes
        for c in range(0, p.classes, LANES):
            gradient = splat(0)
            if _counts(p, label):
                probabilities = load(p.probabilities + at + c, p.classes - c)
                gradient = where(lane_numbers() + c == int(label), probabilities - 1, probabilities) * weight
            store(p.result + at + c, gradient, p.classes - c)
