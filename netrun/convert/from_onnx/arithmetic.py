"""Imports the ONNX operators that work on each value by itself. A truth value is 0 or 1."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from netrun.convert.from_onnx.node import ALL, OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob, eltwise
from netrun.errors import require

SMALL_LIMIT, NO_LIMIT = 16, 1e30  # adding more than the first to a value would round its last digits off
# erf(x) = tanh(GAIN * x * the product of (x**2 - a)**2 + b**2) to within 6e-8, which is float32's own rounding.
_ERF_GAIN = 1.5895364512130694e-07
_ERF_ROOTS = (20.055213302, 8.197630325), (5.013539597, 15.342111419), (-6.240596024, 4.370820650)


def _erf(x: SymbolicBlob) -> SymbolicBlob:
    square = x**2
    factors = [square.power(2, shift=-a) + b * b for a, b in _ERF_ROOTS]
    return eltwise("PROD", [x * _ERF_GAIN, *factors]).apply("TanH")


def _gelu(n: OnnxNode, x: SymbolicBlob) -> SymbolicBlob:
    if n.get("approximate") == "tanh":
        return x * (x * (x**2).power(scale=0.044715, shift=1) * math.sqrt(8 / math.pi)).apply("Sigmoid")
    return x * _erf(x / math.sqrt(2)).power(scale=0.5, shift=0.5)


def _above(x: Any, y: Any) -> SymbolicBlob:
    """Returns whether x > y."""
    excess: SymbolicBlob = x - y
    return excess.apply("Threshold")


def _sign(x: SymbolicBlob) -> SymbolicBlob:
    return _above(x, 0) - _above(0, x)


def _cosh(x: SymbolicBlob) -> SymbolicBlob:
    return (x.apply("Exp") + x.apply("Exp", scale=-1)) / 2


def maximum(*operands: Any) -> SymbolicBlob:
    """Returns the largest of symbols and constants, with broadcasting."""
    shape = np.broadcast_shapes(*map(np.shape, operands))
    parts = [x.expand(shape) for x in operands if isinstance(x, SymbolicBlob)]
    for limit in (x for x in operands if not isinstance(x, SymbolicBlob)):
        parts.append(parts[0].filled(np.ravel(limit)[0]) if np.size(limit) == 1 else parts[0].filled(0) + limit)
    return eltwise("MAX", parts)


def _minimum(*operands: Any) -> SymbolicBlob:
    return -maximum(*(-x for x in operands))


def _clipped(x: SymbolicBlob, low: Any, high: Any) -> SymbolicBlob:
    """Returns x between two limits. Caffe 1.0 has no Clip: max(x, low) is relu(x - low) + low, and min is alike."""
    if any(isinstance(limit, SymbolicBlob) or SMALL_LIMIT < abs(limit) < NO_LIMIT for limit in (low, high)):
        x = maximum(x, low) if isinstance(low, SymbolicBlob) or low > -NO_LIMIT else x
        return _minimum(x, high) if isinstance(high, SymbolicBlob) or high < NO_LIMIT else x
    low, high, offset = np.asarray(low).item(), np.asarray(high).item(), 0
    if (low, high) == (0, 6) and x.writer.allows("ReLU6"):
        return x.apply("ReLU6")
    if low > -NO_LIMIT:
        x, offset = (x - low).apply("ReLU"), low
    return high - (high - offset - x).apply("ReLU") if high < NO_LIMIT else x + offset


def _hard_sigmoid(x: SymbolicBlob, slope: float, shift: float) -> SymbolicBlob:
    if x.writer.allows("ReLU6"):
        return x.power(scale=6 * slope, shift=6 * shift).apply("ReLU6") / 6
    return _clipped(x.power(scale=slope, shift=shift), 0, 1)


def _shrink(x: SymbolicBlob, edge: float, bias: float) -> SymbolicBlob:
    return _above(x, edge) * (x - bias) + _above(-edge, x) * (x + bias)


_FORMULAS: dict[str, Callable[[OnnxNode, SymbolicBlob], SymbolicBlob]] = {
    "Abs": lambda n, x: abs(x),
    "Acosh": lambda n, x: (x + ((x - 1) * (x + 1)) ** 0.5).apply("Log"),
    "Asinh": lambda n, x: _sign(x) * (abs(x) + (x**2).power(0.5, shift=1)).apply("Log"),
    "Atanh": lambda n, x: ((1 + x) / (1 - x)).apply("Log") / 2,
    "Celu": lambda n, x: (x / n.get("alpha", 1)).apply("ELU") * n.get("alpha", 1),
    "Cosh": lambda n, x: _cosh(x),
    "Elu": lambda n, x: x.apply("ELU", alpha=n.get("alpha")),
    "Erf": lambda n, x: _erf(x),
    "Exp": lambda n, x: x.apply("Exp"),
    "Gelu": _gelu,
    "HardSigmoid": lambda n, x: _hard_sigmoid(x, n.get("alpha", 0.2), n.get("beta", 0.5)),
    "HardSwish": lambda n, x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda n, x: x.apply("ReLU", negative_slope=n.get("alpha", 0.01)),
    "Log": lambda n, x: x.apply("Log"),
    "Mish": lambda n, x: x * x.apply("BNLL").apply("TanH"),
    "Neg": lambda n, x: -x,
    "Not": lambda n, x: 1 - x,
    "Reciprocal": lambda n, x: 1 / x,
    "Relu": lambda n, x: x.apply("ReLU"),
    "Selu": lambda n, x: x.apply("ELU", alpha=n.get("alpha", 1.6732632)) * n.get("gamma", 1.050701),
    "Shrink": lambda n, x: _shrink(x, n.get("lambd", 0.5), n.get("bias", 0)),
    "Sigmoid": lambda n, x: x.apply("Sigmoid"),
    "Sign": lambda n, x: _sign(x),
    "Sinh": lambda n, x: x.apply("TanH") * _cosh(x),
    "Softplus": lambda n, x: x.apply("BNLL"),
    "Softsign": lambda n, x: x * abs(x).power(-1, shift=1),
    "Sqrt": lambda n, x: x**0.5,
    "Swish": lambda n, x: x * (x * n.get("alpha", 1)).apply("Sigmoid"),
    "Tanh": lambda n, x: x.apply("TanH"),
    "ThresholdedRelu": lambda n, x: x * _above(x, n.get("alpha", 1)),
}
_COMBINATIONS: dict[str, Callable[..., SymbolicBlob]] = {
    "Add": operator.add,
    "And": operator.mul,
    "Equal": lambda x, y: 1 - _above(abs(x - y), 0),
    "Greater": _above,
    "GreaterOrEqual": lambda x, y: 1 - _above(y, x),
    "Less": lambda x, y: _above(y, x),
    "LessOrEqual": lambda x, y: 1 - _above(x, y),
    "Max": maximum,
    "Mean": lambda *terms: functools.reduce(operator.add, terms) / len(terms),
    "Min": _minimum,
    "Mul": operator.mul,
    "Or": maximum,
    "Sub": operator.sub,
    "Sum": lambda *terms: functools.reduce(operator.add, terms),
    "Xor": lambda x, y: abs(x - y),
}


@imports(*_FORMULAS)
def _formula(n: OnnxNode) -> SymbolicBlob:
    return _FORMULAS[n.kind](n, n.x)


@imports(*_COMBINATIONS, varying=ALL)
def _combination(n: OnnxNode) -> SymbolicBlob:
    return _COMBINATIONS[n.kind](*n.operands)


@imports("Div", varying=2)
def _divide(n: OnnxNode) -> Any:
    """Imports a quotient. PyTorch's `normalize` is one by a length that has been clipped and expanded."""
    expand = n.source("Expand", 1)
    clip = expand and expand.source("Clip")
    norm = clip and clip.source("ReduceL2")
    if clip and norm and norm.inputs[0] == n.inputs[0] and norm.result == (n.result[0], 1, *n.result[2:]):
        least = clip.setting(1, "min", 0)
        if least <= 1e-10 and clip.setting(2, "max", NO_LIMIT) >= NO_LIMIT and n.writer.allows("Normalize"):
            return n.x.apply("Normalize", blobs=[np.ones(())], frozen=True, across_spatial=False, eps=least**2)
    return n.operand(0) / n.operand(1)


@imports("Where", varying=3)
def _where(n: OnnxNode) -> Any:
    condition, *choices = n.operands
    finite = all(isinstance(choice, SymbolicBlob) or np.isfinite(choice).all() for choice in choices)
    require(finite, "Caffe chooses by multiplying with 0 or 1, so it cannot choose an infinity")
    return condition * choices[0] + (1 - condition) * choices[1]


@imports("Pow", varying=2)
def _pow(n: OnnxNode) -> SymbolicBlob:
    base, exponent = n.operands
    if not isinstance(base, SymbolicBlob) and (base > 0).all():
        return n.writer.symbol(exponent * np.log(base, dtype=float)).apply("Exp")
    powers = np.unique(n.constant(1))
    require(len(powers) == 1, "Caffe needs one exponent for all values")
    return n.x.power(powers[0]).expand(n.result)


@imports("Clip", varying=3)
def _clip(n: OnnxNode) -> SymbolicBlob:
    return _clipped(n.x, n.operand(1, n.get("min", -math.inf)), n.operand(2, n.get("max", math.inf)))


@imports("PRelu", varying=2)
def _prelu(n: OnnxNode) -> Any:
    x, slope = n.x, n.operand(1)
    shape = (1,) * (x.ndim - slope.ndim) + slope.shape
    if isinstance(slope, SymbolicBlob) or x.ndim < 2 or slope.size != shape[1]:
        return x.apply("ReLU") - (-x).apply("ReLU") * slope
    shared = slope.size == 1
    return x.apply("PReLU", blobs=[slope.reshape(() if shared else -1)], channel_shared=shared or None)


@imports("Cast", "CastLike", varying=2, integers=True)
def _cast(n: OnnxNode) -> SymbolicBlob:
    before, after = (n.graph.values[name].dtype for name in (n.inputs[0], n.outputs[0]))
    if after.kind == "b" and before.kind != "b":
        return _above(abs(n.x), 0)
    exact = after == np.float32 or np.can_cast(before, after) or (before.name, after.name) == ("int64", "int32")
    require(exact, f"Caffe cannot round {before} to {after}")
    return n.x


@imports("Dropout")
def _dropout(n: OnnxNode) -> SymbolicBlob:
    ratio = n.setting(1, "ratio", 0.5)
    require(not (ratio and n.constant(2)), "it is in training mode; export the model in evaluation mode")
    return n.x.apply("Dropout", dropout_ratio=ratio) if ratio else n.x
