"""Elementary functions of vectors, good to a few units in the last place."""

import math

from netrun.backends.cpu.jit.compiler import inline
from netrun.backends.cpu.jit.simd import Vector, from_bits, splat, sqrt, to_bits, where

LN2 = math.log(2)
LN2_HEAD = 0.693359375  # few enough bits that its product with an exponent is exact
ROUNDER = 1.5 * 2**23  # adding this leaves a float's nearest integer in the low bits
ROOT_HALF_BITS = 0x3F3504F3


@inline
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(s, f) such that exp(x) = s * (1 + f), for x up to 88. s is a power of two, or zero once exp(x) is denormal."""
    x = where(x < -88, splat(-88), where(x > 88, splat(88), x))
    rounded = x * (1 / LN2) + ROUNDER
    n = rounded - ROUNDER
    t = x - n * LN2_HEAD - n * (LN2 - LN2_HEAD)
    series = t + t * t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040))))))
    return from_bits((to_bits(rounded) + 127) << 23), series


@inline
def exp(x: Vector) -> Vector:
    scale, series = _split_exp(x)
    return scale * (series + 1)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@inline
def exp_or_infinity(x: Vector) -> Vector:
    """Right over the whole range, where `exp` stops rising at 88."""
    root = exp(x * 0.5)
    return root * root


@inline
def expm1(x: Vector) -> Vector:
    scale, series = _split_exp(x)
    return scale * series + (scale - 1)


@inline
def tanh(x: Vector) -> Vector:
    less_one = expm1(where(x > 20, splat(20), x) * 2)
    return less_one / (less_one + 2)


@inline
def log(x: Vector) -> Vector:
    """For positive x."""
    exponent = (to_bits(x) - ROOT_HALF_BITS) & 0xFF800000
    mantissa = from_bits(to_bits(x) - exponent)
    n = from_bits(((exponent + (128 << 23)) >> 23) | 0x4B000000) - (2**23 + 128)
    return n * LN2 + _log_ratio((mantissa - 1) / (mantissa + 1))


@inline
def _log_ratio(s: Vector) -> Vector:
    """log((1 + s) / (1 - s)), for s up to 0.18 in size."""
    q = s * s
    return s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))


@inline
def log1p(x: Vector) -> Vector:
    """For x of 0 or more."""
    return where(x < 0.4, _log_ratio(x / (x + 2)), log(x + 1))


@inline
def any_log(x: Vector) -> Vector:
    return where(x > 0, where(x < math.inf, log(x), x), where(x == 0, splat(-math.inf), splat(math.nan)))


@inline
def absolute(x: Vector) -> Vector:
    return from_bits(to_bits(x) & 0x7FFFFFFF)


@inline
def power(x: Vector, exponent: float) -> Vector:
    if exponent == 0 or exponent == 1 or exponent == 2:
        return x * x if exponent == 2 else x if exponent == 1 else splat(1)
    if exponent == -1 or exponent == 0.5:
        return 1 / x if exponent == -1 else sqrt(x)
    size = exp_or_infinity(any_log(absolute(x)) * exponent)
    return where(x < 0, size * (1 if exponent % 2 == 0 else -1 if exponent % 2 == 1 else math.nan), size)
