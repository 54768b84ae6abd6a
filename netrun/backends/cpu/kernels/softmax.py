"""Softmax and its loss. Scores are stored with the classes last, so that each prediction is a row."""

import math
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import (
    Vector,
    get,
    lane_numbers,
    largest,
    load,
    narrow,
    put,
    splat,
    store,
    total,
    transpose_block,
    where,
    widen,
)
from netrun.backends.cpu.jit.vector_math import exp, log
from netrun.backends.cpu.kernels.labels import label_at
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import classes_last
from netrun.plan import ops
from netrun.plan.ops.objectives.scores import SMALLEST_PROBABILITY, Targeted

LOSS_ROWS = 1024  # for each task, whatever the threads, so that the sum is the same
FEW_CLASSES = 2 * LANES  # up to this many, a vector holds one class of several predictions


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
    few = classes <= FEW_CLASSES and not dy
    binder.need_scratch(classes * LANES if few else classes)
    each, tasks = binder.share(rows, 4 * (classes if few else max(classes, LANES)))
    kernel = _softmax_gradient if dy else _softmax_of_few if few else _softmax
    yield Launch(kernel, _Softmax(dy, x, binder.output.address, classes, rows, each), tasks)


@Kernel
def _softmax_of_few(arguments: int, task: int, held: int) -> None:
    p = unpack(_Softmax, arguments)
    stop, end = min((task + 1) * p.each, p.rows), held + p.classes * LANES
    for row in range(task * p.each, stop, LANES):
        rows, at = min(LANES, stop - row), row * p.classes
        for c in range(0, p.classes, LANES):
            transpose_block(p.x + at + c, p.classes, rows, p.classes - c, held + c * LANES, LANES)
        top, sums = splat(-math.inf), widen(splat(0))
        for place in range(held, end, LANES):
            top = where(load(place, rows) > top, load(place, rows), top)
        for place in range(held, end, LANES):
            powers = exp(load(place, rows) - top)
            store(place, powers, LANES)
            sums += widen(powers)
        share = 1 / narrow(sums)
        for place in range(held, end, LANES):
            store(place, load(place, LANES) * share, LANES)
        for c in range(0, p.classes, LANES):
            transpose_block(held + c * LANES, LANES, p.classes - c, rows, p.y + at + c, p.classes)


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


class _Rows(NamedTuple):
    probabilities: int
    labels: int
    ignore_label: float
    classes: int
    rows: int
    each: int
    weights: int  # or 0
    own: float  # this and the next are the targets
    other: float


class _Loss(NamedTuple):
    given: _Rows
    parts: int  # for each task: its loss, its count of labels, and its first wrong row or -1
    tasks: int
    fixed_divisor: float  # negative to count the labels
    loss: int
    fault: int
    divisor: int


class _LossGradient(NamedTuple):
    given: _Rows
    dy: int
    divisor: int
    dx: int


def _rows(op: Targeted, binder: Binder, each: int) -> _Rows:
    classes, rows = binder.node.inputs[1].shape[op.axis], binder.node.inputs[2].size
    ignored = math.nan if op.ignore_label is None else op.ignore_label
    weights = binder.keep(np.array(op.weights, np.float32)) if op.weights else 0
    return _Rows(binder.inputs[1], binder.inputs[2], ignored, classes, rows, each, weights, *op.targets(classes))


@tuned(ops.LogLoss, orders=classes_last, epilogue=False)
def log_loss(op: ops.LogLoss, binder: Binder) -> Launches:
    given = _rows(op, binder, LOSS_ROWS)
    tasks = ceil_div(given.rows, LOSS_ROWS)
    results = (binder.at(value) or binder.temporary(2) for value in binder.node.outputs)
    arguments = _Loss(given, binder.temporary(3 * tasks), tasks, -1 if op.divisor is None else op.divisor, *results)
    binder.need_scratch(1)
    yield Launch(_loss_parts, arguments, tasks)
    yield Launch(_loss, arguments, 1)


@tuned(ops.LogLossGradient, orders=classes_last, epilogue=False)
def log_loss_gradient(op: ops.LogLossGradient, binder: Binder) -> Launches:
    (dy, *_, divisor), dx = binder.inputs, binder.node.output
    each, tasks = binder.share(dx.size // dx.shape[op.axis], max(dx.shape[op.axis], LANES))
    yield Launch(_loss_gradient, _LossGradient(_rows(op, binder, each), dy, divisor, binder.output.address), tasks)


@inline
def _counts(p: _Rows, label: float) -> bool:
    return label != p.ignore_label and 0 <= label < p.classes and label == int(label)


@inline
def _logs(probabilities: int, classes: int) -> Vector:
    """Lanes that add up to the sum of a row's logarithms."""
    sums = splat(0)
    for c in range(0, classes, LANES):
        values = where(lane_numbers() < classes - c, load(probabilities + c, classes - c), splat(1))
        sums += log(where(values < SMALLEST_PROBABILITY, splat(SMALLEST_PROBABILITY), values))
    return sums


@Kernel
def _loss_parts(arguments: int, task: int, held: int) -> None:
    q = unpack(_Loss, arguments)
    p, loss, counted, wrong = q.given, 0.0, 0, -1
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        label, at = label_at(p.labels + row), p.probabilities + row * p.classes
        if _counts(p, label):
            likelihood = get(at + int(label))
            term = (p.own - p.other) * math.log(
                SMALLEST_PROBABILITY if likelihood < SMALLEST_PROBABILITY else likelihood
            )
            if p.other:
                store(held, total(_logs(at, p.classes)), 1)
                term += p.other * get(held)
            loss -= term * get(p.weights + int(label)) if p.weights else term
            counted += 1
        elif label != p.ignore_label and wrong < 0:
            wrong = row - task * p.each
    put(q.parts + 3 * task, loss)
    put(q.parts + 3 * task + 1, counted)
    put(q.parts + 3 * task + 2, wrong)


@Kernel
def _loss(arguments: int, _: int, __: int) -> None:
    p = unpack(_Loss, arguments)
    loss, counted, wrong = 0.0, 0.0, -1
    for task in range(p.tasks):
        part = p.parts + 3 * task
        loss += get(part)
        counted += get(part + 1)
        if wrong < 0 <= get(part + 2):
            wrong = task * p.given.each + int(get(part + 2))
    divisor = max(counted if p.fixed_divisor < 0 else p.fixed_divisor, 1)
    put(p.loss, loss / divisor)
    put(p.divisor, divisor)
    put(p.fault, wrong + 1)
    put(p.fault + 1, label_at(p.given.labels + wrong) if wrong >= 0 else 0)


@Kernel
def _loss_gradient(arguments: int, task: int, _: int) -> None:
    q = unpack(_LossGradient, arguments)
    p, scale = q.given, get(q.dy) / get(q.divisor)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        label, at = label_at(p.labels + row), row * p.classes
        for c in range(0, p.classes, LANES):
            gradient = splat(0)
            if _counts(p, label):
                targets = where(lane_numbers() + c == int(label), splat(p.own), splat(p.other))
                weight = scale * get(p.weights + int(label)) if p.weights else scale
                gradient = (load(p.probabilities + at + c, p.classes - c) - targets) * weight
            store(q.dx + at + c, gradient, p.classes - c)
