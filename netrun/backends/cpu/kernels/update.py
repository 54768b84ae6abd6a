"""The solver's update, in one pass over the parameters."""

import dataclasses
import math
from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import AHEAD, LANES
from netrun.backends.cpu.jit.simd import claim, get, load, narrow, splat, sqrt, store, stream, total, where, widen
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_plain
from netrun.plan import ops
from netrun.plan.ops.update import Rule, apply_rule

SQUARES_PER_TASK = 1 << 16

inline(apply_rule)


class _Update(NamedTuple):
    rates: int
    loss: int
    squares: int
    multipliers: int
    weights: int
    gradient: int
    history: int
    second_history: int
    average: int
    rule: int
    factor: float
    clip: float
    l1: int
    momentum: float
    momentum2: float
    delta: float
    leave_update: int
    share: float
    block: int
    blocks: int
    each: int


@tuned(ops.Update, orders=all_plain, epilogue=False)
def update(op: ops.Update, binder: Binder) -> Launches:
    blocks = binder.node.inputs[3].shape[0]
    block = binder.node.inputs[4].size // blocks
    each, tasks = binder.share(blocks, 3 * block)
    settings = dataclasses.astuple(op)
    yield Launch(_update, _Update._make([*binder.inputs, *settings, block, blocks, each]), tasks)


@Kernel
def _update(arguments: int, task: int, _: int) -> None:
    p = unpack(_Update, arguments)
    norm = math.sqrt(get(p.squares)) if p.squares else p.clip
    factor = splat(p.factor * p.clip / norm if norm > p.clip else p.factor)
    delta, decoupled = p.delta * get(p.rates + 2), p.rule == Rule.AdamW
    for block in range(task * p.each, min((task + 1) * p.each, p.blocks) if math.isfinite(get(p.loss)) else 0):
        lr_mult, decay = get(p.multipliers + 2 * block), get(p.multipliers + 2 * block + 1)
        rate, shrink = get(p.rates) * lr_mult, get(p.rates + 1) * lr_mult * decay
        coupled = 0.0 if decoupled else decay
        for i in range(block * p.block, (block + 1) * p.block if lr_mult else 0, LANES):
            claim(p.weights + i + AHEAD)  # every thread has read them
            weights = load(p.weights + i, LANES)
            decayed = where(weights > 0, splat(1), where(weights < 0, splat(-1), weights)) if p.l1 else weights
            g, first = stream(p.gradient + i, LANES) * factor + decayed * coupled, stream(p.history + i, LANES)
            second = stream(p.second_history + i, LANES) if p.second_history else first
            update, first, second = apply_rule(p.rule, sqrt, g, rate, first, second, p.momentum, p.momentum2, delta)
            if decoupled:
                update += decayed * shrink
            if p.second_history:
                store(p.second_history + i, second, LANES)
            store(p.history + i, first, LANES)
            store(p.weights + i, weights - update, LANES)
            if p.average:
                average = stream(p.average + i, LANES)
                store(p.average + i, average + (weights - update - average) * p.share, LANES)
            if p.leave_update:
                store(p.gradient + i, update, LANES)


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
    sums = widen(splat(0))
    for i in range(task * SQUARES_PER_TASK, min((task + 1) * SQUARES_PER_TASK, p.size), LANES):
        x = stream(p.x + i, p.size - i)
        sums += widen(x * x)
    store(p.parts + task, total(narrow(sums)), 1)
