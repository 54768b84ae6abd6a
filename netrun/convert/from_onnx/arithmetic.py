"""Imports ONNX's activations, sums, products and normalisations as Caffe's layers."""

import math
from typing import Any

import numpy as np

from netrun.convert.from_onnx.importer import OnnxNode, imports
from netrun.errors import require, shape_text
from netrun.plan.graph import Shape

MOST_SLICES, SMALL_LIMIT = 256, 16
_PLAIN = {
    "Abs": "AbsVal",
    "Exp": "Exp",
    "Log": "Log",
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Softplus": "BNLL",
    "Tanh": "TanH",
}
_POWERS: dict[str, dict[str, float]] = {"Neg": {"scale": -1}, "Reciprocal": {"power": -1}, "Sqrt": {"power": 0.5}}


def _power(n: OnnxNode, x: str, scale: float = 1, shift: float = 0, power: float = 1) -> str:
    given = {"scale": (scale, 1), "shift": (shift, 0), "power": (power, 1)}
    options = {name: value for name, (value, default) in given.items() if value != default}
    return n.add("Power", [x], power_param=options) if options else x


def _product(n: OnnxNode, *factors: str) -> str:
    return n.add("Eltwise", factors, eltwise_param={"operation": "PROD"})


@imports(*_PLAIN)
def _plain(n: OnnxNode) -> str:
    return n.add(_PLAIN[n.kind], [n.blob()])


@imports(*_POWERS)
def _fixed_power(n: OnnxNode) -> str:
    return _power(n, n.blob(), **_POWERS[n.kind])


@imports("Pow")
def _pow(n: OnnxNode) -> str:
    require(n.constant(1).size == 1, "Caffe needs one exponent for all values")
    return n.reshaped(_power(n, n.blob(), power=n.constant(1).item()), n.shape(), n.result)


@imports("Identity", "Dropout", "Cast")
def _same(n: OnnxNode) -> str:
    if n.kind == "Dropout" and (ratio := n.setting(1, "ratio", 0.5)):
        return n.add("Dropout", [n.blob()], dropout_param={"dropout_ratio": ratio})
    return n.blob()


@imports("LeakyRelu")
def _leaky_relu(n: OnnxNode) -> str:
    return n.add("ReLU", [n.blob()], relu_param={"negative_slope": n.get("alpha", 0.01)})


@imports("Elu")
def _elu(n: OnnxNode) -> str:
    return n.add("ELU", [n.blob()], elu_param={"alpha": n.get("alpha", 1)})


@imports("PRelu")
def _prelu(n: OnnxNode) -> str:
    slope = n.constant(1)
    if slope.size == 1:
        return n.add("PReLU", [n.blob()], [slope.reshape(())], prelu_param={"channel_shared": True})
    require(_span(slope.shape, n.result) == (1, 2), "Caffe needs one slope, or one for each channel")
    return n.add("PReLU", [n.blob()], [slope.ravel()])


def _clipped(n: OnnxNode, x: str, low: float, high: float) -> str:
    """Caffe 1.0 has no Clip: max(x, low) is relu(x - low) + low, and min(x, high) is high - relu(high - x)."""
    if any(SMALL_LIMIT < abs(limit) < 1e30 for limit in (low, high)):  # adding it would round small values off
        x = _at_least(n, x, low) if low > -1e30 else x
        return _power(n, _at_least(n, _power(n, x, -1), -high), -1) if high < 1e30 else x
    offset = 0.0
    if low > -1e30:
        x, offset = n.add("ReLU", [_power(n, x, shift=-low)]), low
    if high < 1e30:
        return _power(n, n.add("ReLU", [_power(n, x, -1, high - offset)]), -1, high)
    return _power(n, x, shift=offset)


def _at_least(n: OnnxNode, x: str, low: float) -> str:
    limit = n.add("Power", [x], power_param={"scale": 0, "shift": low})  # a constant of x's shape
    return n.add("Eltwise", [x, limit], eltwise_param={"operation": "MAX"})


@imports("Clip")
def _clip(n: OnnxNode) -> str:
    low, high = (
        np.ravel(n.setting(slot, name, limit)).item()
        for slot, name, limit in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return _clipped(n, n.blob(), low, high)


@imports("HardSigmoid")
def _hard_sigmoid(n: OnnxNode) -> str:
    return _clipped(n, _power(n, n.blob(), n.get("alpha", 0.2), n.get("beta", 0.5)), 0, 1)


@imports("HardSwish")
def _hard_swish(n: OnnxNode) -> str:
    return _product(n, n.blob(), _clipped(n, _power(n, n.blob(), 1 / 6, 0.5), 0, 1))


@imports("Mish")
def _mish(n: OnnxNode) -> str:
    return _product(n, n.blob(), n.add("TanH", [n.add("BNLL", [n.blob()])]))


@imports("Softmax", "LogSoftmax")
def _softmax(n: OnnxNode) -> str:
    """Before opset 13, it takes all the axes from `axis` on as one."""
    axis, shape = n.get("axis", -1 if n.opset >= 13 else 1) % len(n.result), n.result
    if n.opset < 13 and math.prod(shape[axis + 1 :]) > 1:
        shape = (*shape[:axis], math.prod(shape[axis:]))
    x = n.reshaped(n.blob(), n.result, shape)
    y = n.add("Softmax", [x], softmax_param={"axis": axis} if axis != 1 else None)
    if n.kind == "LogSoftmax":  # log(y) would underflow, but the largest y is at least 1 / classes
        terms = _largest(n, x, shape, axis), n.add("Log", [_largest(n, y, shape, axis)])
        tiled = [n.add("Tile", [term], tile_param={"axis": axis, "tiles": shape[axis]}) for term in terms]
        y = n.add("Eltwise", [x, *tiled], eltwise_param={"coeff": [1, -1, 1]})
    return n.reshaped(y, shape, n.result)


def _largest(n: OnnxNode, x: str, shape: Shape, axis: int) -> str:
    """Returns the blob of the maxima along an axis, which stays, with a size of 1."""
    count, outer, inner = shape[axis], shape[:axis], shape[axis + 1 :]
    if count == 1:
        return x
    if len(shape) > 2 and count <= MOST_SLICES:  # which leaves an image's size free
        slices = n.add_many("Slice", [x], count, slice_param={"axis": axis})
        return n.add("Eltwise", slices, eltwise_param={"operation": "MAX"})
    planes = (*(outer[:1] or (1,)), math.prod(outer[1:]), count, math.prod(inner))
    window = {"pool": "MAX", "kernel_h": count, "kernel_w": 1}
    pooled = n.add("Pooling", [n.reshaped(x, shape, planes)], pooling_param=window)
    return n.reshaped(pooled, (*planes[:2], 1, planes[3]), (*outer, 1, *inner))


@imports("LRN")
def _lrn(n: OnnxNode) -> str:
    require(n.get("size") % 2, "Caffe needs an odd size")
    options = {"alpha": n.get("alpha", 1e-4), "beta": n.get("beta", 0.75), "k": n.get("bias", 1)}
    return n.add("LRN", [n.blob()], lrn_param={"local_size": n.get("size"), **options})


@imports("BatchNormalization")
def _batch_normalization(n: OnnxNode) -> str:
    require(not n.get("training_mode"), "it is in training mode; export the model in evaluation mode")
    scale, bias, mean, variance = map(n.constant, range(1, 5))
    # The blobs are decayed sums, and their weight is that of a long run, so that training moves them at the usual pace.
    decay = min(n.get("momentum", 0.9), 0.999)
    weight, options = (
        np.array([1 / (1 - decay)], np.float32),
        {"eps": n.get("epsilon", 1e-5), "moving_average_fraction": decay},
    )
    y = n.add("BatchNorm", [n.blob()], [mean * weight, variance * weight, weight], batch_norm_param=options)
    return n.add("Scale", [y], [scale, bias], scale_param={"bias_term": True})


@imports("Gemm", "MatMul")
def _matrix_product(n: OnnxNode) -> str:
    matrix, bias = n.constant(1), n.constant(2)
    require(matrix.ndim == 2 and not n.get("transA"), "Caffe multiplies only rows by a constant matrix")
    matrix = matrix if n.get("alpha", 1) == 1 else matrix * np.float32(n.get("alpha"))
    blobs = [matrix if n.get("transB") else matrix.T]
    if bias is not None:
        require(bias.size in (1, bias.shape[-1:] and bias.shape[-1]), "Caffe needs one bias for all samples")
        blobs.append(np.broadcast_to(bias.ravel() * np.float32(n.get("beta", 1)), n.result[-1:]))
    options: dict[str, Any] = {"num_output": n.result[-1], "bias_term": None if blobs[1:] else False}
    options["axis"] = None if len(n.result) == 2 else len(n.result) - 1
    return n.add("InnerProduct", [n.blob()], blobs, inner_product_param=options)


def _span(operand: Shape, whole: Shape) -> tuple[int, int]:
    """The run of the result's axes outside which the operand has only sizes of 1."""
    axes = [axis for axis, size in enumerate(operand, len(whole) - len(operand)) if size > 1]
    return (axes[0], axes[-1] + 1) if axes else (0, 0)


def _with_constant(n: OnnxNode, x: str, values: Any, first: bool) -> str:
    """`first` says that the constant is the left operand."""
    adding, values = n.kind in ("Add", "Sub"), values.astype(np.float32)
    if n.kind in ("Sub", "Div") and first:
        x = _power(n, x, scale=-1) if adding else _power(n, x, power=-1)
    elif n.kind in ("Sub", "Div"):
        with np.errstate(divide="ignore"):
            values = -values if adding else 1 / values
    if values.size == 1:
        return _power(n, x, **{"shift" if adding else "scale": values.item()})
    start, stop = _span(values.shape, n.result)
    padded = values.reshape((1,) * (len(n.result) - values.ndim) + values.shape)
    blob = np.broadcast_to(padded.reshape(padded.shape[start:stop]), n.result[start:stop])
    kind = "Bias" if adding else "Scale"
    options: dict[str, Any] = {f"{kind.lower()}_param": {"axis": start, "num_axes": stop - start}}
    preprocessing = not any(layer.type in ("Convolution", "InnerProduct") for layer in n.importer.net.layer)
    return n.add(kind, [x], [blob], frozen=preprocessing, **options)


def _broadcast(n: OnnxNode, x: str, y: str, shape: Shape, adding: bool) -> str:
    """x with y, which has this smaller shape."""
    shape = (1,) * (len(n.result) - len(shape)) + shape
    start, stop = _span(shape, n.result)
    if shape[0] == n.result[0]:  # with a batch of 1, each sample still has its own
        start, stop = 0, max(stop, 1)
    for axis in range(start, stop):
        if shape[axis] != n.result[axis]:
            y = n.add("Tile", [y], tile_param={"axis": axis, "tiles": n.result[axis]})
    tiled = (*shape[:start], *n.result[start:stop], *shape[stop:])
    kind = "Bias" if adding else "Scale"
    options: dict[str, Any] = {f"{kind.lower()}_param": {"axis": start}}
    return n.add(kind, [x, n.reshaped(y, tiled, n.result[start:stop])], **options)


@imports("Add", "Sub", "Mul", "Div")
def _binary(n: OnnxNode) -> str:
    shapes, adding = [n.shape(0), n.shape(1)], n.kind in ("Add", "Sub")
    whole = next((slot for slot in (0, 1) if n.varies(slot) and shapes[slot] == n.result), None)
    require(whole is not None, f"Caffe cannot broadcast {' with '.join(map(shape_text, shapes))}")
    assert whole is not None
    if not n.varies(1 - whole):
        return _with_constant(n, n.blob(whole), n.constant(1 - whole), first=bool(whole))
    if shapes[0] == shapes[1] and adding:
        return n.add("Eltwise", [n.blob(0), n.blob(1)], eltwise_param={"coeff": [1, -1]} if n.kind == "Sub" else None)
    blobs = [n.blob(0), _power(n, n.blob(1), scale=-1 if n.kind == "Sub" else 1, power=-1 if n.kind == "Div" else 1)]
    if shapes[0] == shapes[1]:
        return _product(n, *blobs)
    part = shapes[1 - whole]
    operand = n.reshaped(blobs[1 - whole], part, (1,) * (len(n.result) - len(part)) + part)
    return _broadcast(n, blobs[whole], operand, part, adding)


@imports("Sum", "Mean", "Max")
def _variadic(n: OnnxNode) -> str:
    slots = range(len(n.inputs))
    require(all(n.shape(slot) == n.result for slot in slots), "Caffe needs its inputs to have one shape")
    options = {"Max": {"operation": "MAX"}, "Mean": {"coeff": [1 / len(slots)] * len(slots)}}.get(n.kind)
    return n.add("Eltwise", [n.blob(slot) for slot in slots], eltwise_param=options) if slots[1:] else n.blob()
