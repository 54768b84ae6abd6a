"""The CPU kernels for ops that treat each value alone."""

from typing import Any, NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES, LINE
from netrun.backends.cpu.jit.simd import Output, Vector, finish, get_word, lane_numbers, splat, stream, where
from netrun.backends.cpu.jit.vector_math import (
    absolute,
    any_log,
    exp,
    exp_or_infinity,
    expm1,
    log1p,
    power,
    sigmoid,
    tanh,
)
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.formulas import KINDS, Formula, formula_of, has_formula
from netrun.backends.tuning import dropout_sizes
from netrun.plan import ops
from netrun.randomness import GOLDEN, MIX_FIRST, MIX_SECOND


class _Map(NamedTuple):
    formula: int
    x: int
    z: int
    first: float
    second: float
    third: float
    y: Output
    size: int
    each: int


@tuned(*KINDS, applies=has_formula)
def elementwise(op: Any, binder: Binder) -> Launches:
    formula, first, second, third = formula_of(op)
    x, z, *_ = *binder.inputs, 0, 0
    size = binder.node.output.size
    each, tasks = binder.share(ceil_div(size, LINE), LINE)
    kernel = _map if formula < Formula.THRESHOLD else _rare_map  # most nets need not compile the second
    yield Launch(kernel, _Map(formula, x, z, first, second, third, binder.output, size, each * LINE), tasks)


@Kernel
def _map(arguments: int, task: int, _: int) -> None:
    p = unpack(_Map, arguments)
    zero, first, second = splat(0), splat(p.first), splat(p.second)
    for i in range(task * p.each, min((task + 1) * p.each, p.size), LANES):
        count = p.size - i
        x, z = stream(p.x + i, count) if p.x else zero, stream(p.z + i, count) if p.z else zero
        if p.formula == Formula.SUM:
            y = x * first + z * second
        elif p.formula == Formula.RELU:
            y = where(x < 0, x * first if p.first else zero, x)
        elif p.formula == Formula.RELU_GRADIENT:
            y = where(z > 0, x, x * first if p.first else zero)
        elif p.formula == Formula.PRODUCT:
            y = x * z
        elif p.formula == Formula.SIGMOID:
            y = sigmoid(x)
        elif p.formula == Formula.SIGMOID_GRADIENT:
            y = x * z * (1 - z)
        elif p.formula == Formula.TANH:
            y = tanh(x)
        elif p.formula == Formula.TANH_GRADIENT:
            y = x * (1 - z * z)
        else:
            y = first
        finish(p.y, i, y, count)


@inline
def _function(formula: int, x: Vector, a: float, b: float, c: float) -> Vector:
    if formula == Formula.THRESHOLD:
        return where(x > a, splat(1), splat(0))
    if formula == Formula.ABS:
        return absolute(x)
    if formula == Formula.CLIP:
        return where(x < a, splat(a), where(x > b, splat(b), x))
    if formula == Formula.SOFTPLUS:
        return where(x < 0, splat(0), x) + log1p(exp(0 - absolute(x)))
    if formula == Formula.ELU:
        return where(x > 0, x, expm1(x) * a)
    if formula == Formula.SWISH:
        return x * sigmoid(x * a)
    if formula == Formula.EXP:
        return exp_or_infinity(x * a + b)
    return any_log(x * a + b) * c if formula == Formula.LOG else power(x * a + b, c)


@inline
def _slope(formula: int, x: Vector, a: float, b: float, c: float) -> Vector:
    if formula == Formula.ABS_GRADIENT:
        return where(x > 0, splat(1), where(x < 0, splat(-1), x))
    if formula == Formula.CLIP_GRADIENT:
        return where(x < a, splat(0), where(x <= b, splat(1), splat(0)))
    if formula == Formula.SOFTPLUS_GRADIENT:
        return sigmoid(x)
    if formula == Formula.ELU_GRADIENT:
        return where(x > 0, splat(1), exp(x) * a)
    if formula == Formula.SWISH_GRADIENT:
        gate = sigmoid(x * a)
        return gate * (1 + x * a * (1 - gate))
    if formula == Formula.EXP_GRADIENT:
        return exp_or_infinity(x * a + b) * a
    if formula == Formula.LOG_GRADIENT:
        return c * a / (x * a + b)
    return power(x * a + b, c - 1) * (c * a) if c * a else splat(0)


@Kernel
def _rare_map(arguments: int, task: int, _: int) -> None:
    p = unpack(_Map, arguments)
    for i in range(task * p.each, min((task + 1) * p.each, p.size), LANES):
        x = stream(p.x + i, p.size - i)
        if p.z:
            finish(p.y, i, x * _slope(p.formula, stream(p.z + i, p.size - i), p.first, p.second, p.third), p.size - i)
        else:
            finish(p.y, i, _function(p.formula, x, p.first, p.second, p.third), p.size - i)


class _Dropout(NamedTuple):
    x: int
    keys: int
    y: Output
    threshold: int
    scale: float
    channels: int
    pixels: int
    rows: int
    each: int


@tuned(ops.Dropout, applies=lambda node: len(node.output.shape) >= 2)
def dropout(op: ops.Dropout, binder: Binder) -> Launches:
    (samples, channels, pixels), (x, keys) = dropout_sizes(binder.node, binder.arrays), binder.inputs
    each, tasks = binder.share(samples * pixels, channels)
    scale = 1 / (1 - op.ratio)
    yield Launch(
        _dropout, _Dropout(x, keys, binder.output, op.threshold, scale, channels, pixels, samples * pixels, each), tasks
    )


@Kernel
def _dropout(arguments: int, task: int, _: int) -> None:
    p = unpack(_Dropout, arguments)
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        sample, pixel = divmod(row, p.pixels)
        for c in range(0, p.channels, LANES):
            # randomness.draw, on a vector
            bits = ((lane_numbers() + c) * p.pixels + pixel) * GOLDEN + get_word(p.keys + sample)
            bits = (bits ^ (bits >> 16)) * MIX_FIRST
            bits = (bits ^ (bits >> 15)) * MIX_SECOND
            at, count = row * p.channels + c, p.channels - c
            finish(
                p.y, at, where((bits ^ (bits >> 16)) < p.threshold, splat(0), stream(p.x + at, count) * p.scale), count
            )
