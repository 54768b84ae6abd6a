"""The solver's update, in one pass over the parameters."""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.compiler import Kernel, unpack
from netrun.backends.cpu.gemm import launch_total
from netrun.backends.cpu.machine import LANES, LINE
from netrun.backends.cpu.pool import Launch
from netrun.backends.cpu.simd import get, load, splat, store, total, where
from netrun.plan import ops

SQUARES_PER_TASK = 1 << 16  # few enough to keep the rounding of a float32 sum low


class _Momentum(NamedTuple):
    step: int
    weights: int
    gradient: int
    history: int
    lr_mult: float
    decay: float
    l1: int
    momentum: float
    leave_update: int
    size: int
    each: int


@tuned(ops.MomentumUpdate, epilogue=False)
def momentum_update(op: ops.MomentumUpdate, binder: Binder) -> Launches:
    (step, weights, gradient, history), size = binder.inputs, binder.node.inputs[1].size
    each, tasks = binder.share(ceil_div(size, LINE), 3 * LINE)
    settings = op.lr_mult, op.decay, op.l1, op.momentum, op.leave_update
    yield Launch(_momentum, _Momentum(step, weights, gradient, history, *settings, size, each * LINE), tasks)


@Kernel
def _momentum(arguments: int, task: int, _: int) -> None:
    p = unpack(_Momentum, arguments)
    rate, factor = splat(get(p.step) * p.lr_mult), splat(get(p.step + 1))
    for i in range(task * p.each, min((task + 1) * p.each, p.size), LANES):
        count = p.size - i
        weights = load(p.weights + i, count)
        decayed = where(weights > 0, splat(1), where(weights < 0, splat(-1), weights)) if p.l1 else weights
        update = (
            load(p.history + i, count) * p.momentum + (load(p.gradient + i, count) * factor + decayed * p.decay) * rate
        )
        store(p.history + i, update, count)
        store(p.weights + i, weights - update, count)
        if p.leave_update:
            store(p.gradient + i, update, count)


class _Squares(NamedTuple):
    x: int
    size: int
    parts: int


@tuned(ops.SumOfSquares)
def sum_of_squares(op: ops.SumOfSquares, binder: Binder) -> Launches:
    size = binder.node.inputs[0].size
    tasks = ceil_div(size, SQUARES_PER_TASK)
    parts = binder.temporary(tasks)
    yield Launch(_squares, _Squares(binder.inputs[0], size, parts), tasks)
    yield launch_total(binder, parts, tasks, 1, binder.output)


@Kernel
def _squares(arguments: int, task: int, _: int) -> None:
    p = unpack(_Squares, arguments)
    sums = splat(0)
    for i in range(task * SQUARES_PER_TASK, min((task + 1) * SQUARES_PER_TASK, p.size), LANES):
        x = load(p.x + i, p.size - i)
        sums += x * x
    store(p.parts + task, total(sums), 1)
