"""Elementwise ops."""

import math
from typing import Any, NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.compiler import Kernel, unpack
from netrun.backends.cpu.functions import exp, tanh
from netrun.backends.cpu.machine import LANES, LINE
from netrun.backends.cpu.pool import Launch
from netrun.backends.cpu.simd import Output, finish, get_word, lane_numbers, load, splat, where
from netrun.plan import ops
from netrun.randomness import GOLDEN, MIX_FIRST, MIX_SECOND

FILL, SUM, PRODUCT, RELU, RELU_GRADIENT, SIGMOID, SIGMOID_GRADIENT, TANH, TANH_GRADIENT = range(9)

# Each op's formula in the kernel, and the attribute that holds its constants.
_FORMULAS: dict[Any, tuple[int, str]] = {
    ops.Fill: (FILL, "value"),
    ops.Sum: (SUM, "coefficients"),
    ops.Product: (PRODUCT, ""),
    ops.ReLU: (RELU, "slope"),
    ops.ReLUGradient: (RELU_GRADIENT, "slope"),
    ops.Sigmoid: (SIGMOID, ""),
    ops.SigmoidGradient: (SIGMOID_GRADIENT, ""),
    ops.TanH: (TANH, ""),
    ops.TanHGradient: (TANH_GRADIENT, ""),
}


class _Map(NamedTuple):
    formula: int
    x: int
    z: int
    first: float
    second: float
    y: Output
    size: int
    each: int


@tuned(*_FORMULAS, applies=lambda node: len(node.inputs) <= 2)
def elementwise(op: Any, binder: Binder) -> Launches:
    formula, attribute = _FORMULAS[type(op)]
    constants = getattr(op, attribute, ())
    first, second, *_ = (*constants, 0, 0) if isinstance(constants, tuple) else (constants, 0)
    x, z, *_ = *binder.inputs, 0, 0
    size = binder.node.output.size
    each, tasks = binder.share(ceil_div(size, LINE), LINE)
    yield Launch(_map, _Map(formula, x, z, first, second, binder.output, size, each * LINE), tasks)


@Kernel
def _map(arguments: int, task: int, _: int) -> None:
    p = unpack(_Map, arguments)
    zero, first, second = splat(0), splat(p.first), splat(p.second)
    for i in range(task * p.each, min((task + 1) * p.each, p.size), LANES):
        count = p.size - i
        x, z = load(p.x + i, count) if p.x else zero, load(p.z + i, count) if p.z else zero
        if p.formula == SUM:
            y = x * first + z * second
        elif p.formula == RELU:
            y = where(x < 0, x * first if p.first else zero, x)
        elif p.formula == RELU_GRADIENT:
            y = where(z > 0, x, x * first if p.first else zero)
        elif p.formula == PRODUCT:
            y = x * z
        elif p.formula == SIGMOID:
            y = 1 / (1 + exp(zero - x))
        elif p.formula == SIGMOID_GRADIENT:
            y = x * z * (1 - z)
        elif p.formula == TANH:
            y = tanh(x)
        elif p.formula == TANH_GRADIENT:
            y = x * (1 - z * z)
        else:
            y = first
        finish(p.y, i, y, count)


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
    samples, channels, *sides = binder.node.output.shape
    pixels, (x, keys) = math.prod(sides), binder.inputs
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
                p.y, at, where((bits ^ (bits >> 16)) < p.threshold, splat(0), load(p.x + at, count) * p.scale), count
            )
