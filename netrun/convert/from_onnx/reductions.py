"""Imports ONNX's reductions, and the normalisations that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netrun.convert.from_onnx.node import OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob, resized
from netrun.errors import require


def _log_sum_exp(x: SymbolicBlob, axes: Sequence[int]) -> SymbolicBlob:
    largest = x.reduce("MAX", axes)
    return (x - largest).apply("Exp").reduce("SUM", axes).apply("Log") + largest


def _length(x: SymbolicBlob, axes: Sequence[int], p: float) -> SymbolicBlob:
    return ((abs(x) if p % 2 else x) ** p).reduce("SUM", axes) ** (1 / p)


_REDUCTIONS: dict[str, Callable[[SymbolicBlob, Sequence[int]], SymbolicBlob]] = {
    "ReduceL1": lambda x, axes: _length(x, axes, 1),
    "ReduceL2": lambda x, axes: _length(x, axes, 2),
    "ReduceLogSum": lambda x, axes: x.reduce("SUM", axes).apply("Log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.reduce("MAX", axes),
    "ReduceMean": lambda x, axes: x.reduce("MEAN", axes),
    "ReduceMin": lambda x, axes: -(-x).reduce("MAX", axes),
    "ReduceProd": lambda x, axes: x.reduce("PROD", axes),
    "ReduceSum": lambda x, axes: x.reduce("SUM", axes),
    "ReduceSumSquare": lambda x, axes: (x**2).reduce("SUM", axes),
}


@imports(*_REDUCTIONS)
def _reduce(n: OnnxNode) -> SymbolicBlob:
    axes = n.setting(1, "axes") or ([] if n.get("noop_with_empty_axes") else range(n.x.ndim))
    return _REDUCTIONS[n.kind](n.x, [axis % n.x.ndim for axis in axes]).reshape(n.result)


@imports("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(n: OnnxNode) -> SymbolicBlob:
    axes = range(2, n.x.ndim)
    if n.kind == "GlobalLpPool":
        return _length(n.x, axes, n.get("p", 2))
    return n.x.reduce("MAX" if n.kind == "GlobalMaxPool" else "MEAN", axes)


def _ranked(x: SymbolicBlob, axis: int, count: int = 1, last: bool = False) -> SymbolicBlob:
    """Returns the places of the largest values. In Caffe the `last` of equal values wins, so the axis is reversed."""
    size, shape = x.shape[axis], resized(x.shape, axis, count)
    places = (x if last else x.take(range(size)[::-1], axis)).apply("ArgMax", shape=shape, axis=axis, top_k=count)
    return places if last else size - 1 - places


@imports("ArgMax", "ArgMin", integers=True)
def _arg_max(n: OnnxNode) -> SymbolicBlob:
    x = n.x if n.kind == "ArgMax" else -n.x
    return _ranked(x, n.axis(0), last=n.get("select_last_index")).reshape(n.result)


@imports("TopK", integers=True)
def _top_k(n: OnnxNode) -> list[SymbolicBlob]:
    axis, sign = n.axis(-1), 1 if n.get("largest", 1) else -1
    x, count = n.x * sign, n.result[axis]
    values = x.apply("ArgMax", shape=n.result, axis=axis, top_k=count, out_max_val=True)
    return [values * sign, _ranked(x, axis, count)]


@imports("CumSum")
def _cumulative_sum(n: OnnxNode) -> SymbolicBlob:
    axis = n.constant(1).item() % n.x.ndim
    terms = np.tri(n.result[axis], k=-n.get("exclusive", 0), dtype=np.float32)
    return n.x.mix(terms.T if n.get("reverse") else terms, axis)


@imports("Softmax", "LogSoftmax", "Hardmax")
def _softmax(n: OnnxNode) -> SymbolicBlob:
    """Imports the operators that, before opset 13, take all the axes from `axis` on as one."""
    x, axis = n.x, n.axis(-1 if n.opset >= 13 else 1)
    if n.opset < 13 and math.prod(x.shape[axis + 1 :]) > 1:
        x = x.reshape((*x.shape[:axis], -1))
    if n.kind == "Hardmax":
        places = np.arange(x.shape[axis]).reshape(resized((1,) * x.ndim, axis, -1))
        return (1 - abs(_ranked(x, axis) - places).apply("Threshold")).reshape(n.result)
    y = x.apply("Softmax", axis=None if axis == 1 else axis)
    if n.kind == "LogSoftmax":  # log(y) would underflow, but the largest y is at least 1 / classes
        y = x - x.reduce("MAX", [axis]) + y.reduce("MAX", [axis]).apply("Log")
    return y.reshape(n.result)


def _standardized(x: SymbolicBlob, axes: Sequence[int], eps: float, centred: bool = True) -> SymbolicBlob:
    """Returns (x - mean) / sqrt(variance + eps). Caffe's MVN will not do, as it adds eps after taking the root."""
    x = x - x.reduce("MEAN", axes) if centred else x
    return x * (x**2).reduce("MEAN", axes).power(-0.5, shift=eps)


def _by_channel(n: OnnxNode, slot: int) -> Any:
    values = n.operand(slot)
    return values.reshape((values.size, *[1] * (len(n.result) - 2)))


@imports("InstanceNormalization", "GroupNormalization", varying=3)
def _group_normalization(n: OnnxNode) -> Any:
    x, groups = n.x, n.get("num_groups")
    require(n.operand(1).size == x.shape[1], "it has opset 18's scale for each group; export it at opset 21 or later")
    x = x.reshape(resized(x.shape, 1, groups, x.shape[1] // groups)) if groups else x
    y = _standardized(x, range(2, x.ndim), n.get("epsilon", 1e-5)).reshape(n.result)
    return y * _by_channel(n, 1) + _by_channel(n, 2)


@imports("LayerNormalization", "RMSNormalization", varying=3)
def _layer_normalization(n: OnnxNode) -> Any:
    y = _standardized(n.x, range(n.axis(-1), n.x.ndim), n.get("epsilon", 1e-5), n.kind == "LayerNormalization")
    return y * n.operand(1) + n.operand(2, 0)


@imports("MeanVarianceNormalization")
def _mean_variance_normalization(n: OnnxNode) -> SymbolicBlob:
    return _standardized(n.x, [axis % n.x.ndim for axis in n.get("axes", [0, 2, 3])], 1e-18)


@imports("LpNormalization")
def _lp_normalization(n: OnnxNode) -> SymbolicBlob:
    x, axis, p = n.x, n.axis(-1), n.get("p", 2)
    if (axis, p) == (1, 2) and n.writer.allows("Normalize"):
        return x.apply("Normalize", blobs=[np.ones(())], frozen=True, across_spatial=False, eps=1e-36)
    return x * _length(x, [axis], p).power(-1, shift=1e-36)  # zeros stay zeros


@imports("BatchNormalization", varying=5)
def _batch_normalization(n: OnnxNode) -> Any:
    require(not n.get("training_mode"), "it is in training mode; export the model in evaluation mode")
    eps = n.get("epsilon", 1e-5)
    if any(isinstance(operand, SymbolicBlob) for operand in n.operands[1:]):
        scale, bias, mean, variance = (_by_channel(n, slot) for slot in range(1, 5))
        return (n.x - mean) * (variance + eps) ** -0.5 * scale + bias
    scale, bias, mean, variance = n.operands[1:]
    # The blobs are decayed sums, and their weight is that of a long run, so that training moves them at the usual pace.
    decay = min(n.get("momentum", 0.9), 0.999)
    weight = np.array([1 / (1 - decay)], np.float32)
    y = n.x.apply("BatchNorm", blobs=[mean * weight, variance * weight, weight], eps=eps, moving_average_fraction=decay)
    return y.apply("Scale", blobs=[scale, bias], bias_term=True)


@imports("LRN")
def _lrn(n: OnnxNode) -> SymbolicBlob:
    require(n.get("size") % 2, "Caffe needs an odd size")
    options = {"alpha": n.get("alpha", 1e-4), "beta": n.get("beta", 0.75), "k": n.get("bias", 1)}
    return n.x.apply("LRN", local_size=n.get("size"), **options)
