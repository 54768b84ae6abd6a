"""Imports ONNX's convolution, pooling and padding. Caffe pads both ends of an axis alike, and rounds pooling up."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.convert.from_onnx.node import OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob, concatenate, eltwise, resized, window_options
from netrun.errors import DefinitionError, require
from netrun.layer_types.pooling import pooling_windows
from netrun.plan import ops
from netrun.plan.graph import Shape


def _geometry(n: OnnxNode, kernel: Shape, small: Shape, large: Shape) -> tuple[ops.Windows, Shape]:
    """Returns the windows over `large` that give `small`, and the padding at the far ends."""
    axes = len(kernel)
    stride, dilation = (tuple(n.get(name, [1] * axes)) for name in ("strides", "dilations"))
    pads, mode = n.get("pads", [0] * 2 * axes), n.get("auto_pad", "NOTSET")
    if mode.startswith("SAME") or n.get("output_shape"):
        total = np.subtract(small, 1) * stride + np.subtract(kernel, 1) * dilation + 1 - large
        total = np.maximum(total + n.get("output_padding", 0), 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        pads = [*before.tolist(), *(total - before).tolist()]
    return ops.Windows(large, small, kernel, stride, tuple(pads[:axes]), dilation), tuple(pads[axes:])


def _margins(n: OnnxNode) -> NDArray[Any]:
    """Returns what a Pad puts before and after each axis."""
    margins = np.zeros((2, len(n.result)), int)
    margins[:, n.setting(3, "axes", range(len(n.result)))] = np.reshape(n.setting(1, "pads"), (2, -1))
    return margins


def _pads_image_with_zeros(n: OnnxNode) -> bool:
    zeros = n.get("mode", "constant") == "constant" and not np.any(n.setting(2, "value", 0))
    return bool(zeros and _margins(n).min() >= 0 and not _margins(n)[:, :2].any())


def _padded(
    x: SymbolicBlob, margins: Sequence[int], axis: int, mode: Any = "constant", value: float = 0
) -> SymbolicBlob:
    """Returns x with margins at both ends of an axis. Negative ones crop it."""
    kept, margins = range(-min(margins[0], 0), x.shape[axis] + min(margins[1], 0)), [max(m, 0) for m in margins]
    if mode != "constant" or not any(margins):
        return x.take(np.pad(kept, margins, mode), axis)
    line = x.take([0], axis).filled(value)
    before, after = ([line.expand(resized(line.shape, axis, count))] if count else [] for count in margins)
    return concatenate([*before, x.take(kept, axis), *after], axis)


@imports("Pad")
def _pad(n: OnnxNode) -> SymbolicBlob:
    x, margins = n.x, _margins(n)
    if x.ndim == 4 and margins.any() and _pads_image_with_zeros(n):
        w = ops.Windows(x.shape[2:], n.result[2:], (1, 1), (1, 1), (0, 0), (1, 1))
        return _convolve(x, [np.ones((x.shape[1], 1, 1, 1))], w, margins[:, 2:], x.shape[1], frozen=True)
    for axis, ends in enumerate(margins.T.tolist()):
        x = _padded(x, ends, axis, n.get("mode", "constant"), np.ravel(n.setting(2, "value", 0))[0])
    return x


def _convolve(
    x: SymbolicBlob, blobs: list[NDArray[Any]], w: ops.Windows, margins: NDArray[Any], groups: int, frozen: bool = False
) -> SymbolicBlob:
    """Returns a Convolution's top. Where the ends' margins differ, taps of zero reach into the larger."""
    pads, taps = [], []
    for axis, (count, k, step, gap) in enumerate(zip(w.outputs, w.kernel, w.stride, w.dilation, strict=True), 2):
        near, far = margins[:, axis - 2].tolist()
        if (x.shape[axis] + 2 * near - gap * (k - 1) - 1) // step + 1 == count:
            far = near
        elif (near - far) % gap:
            x, near, far = _padded(x, [near, far], axis), 0, 0
        pads.append(max(near, far))
        taps.append([(pads[-1] - margin) // gap for margin in (near, far)])
    blobs = [np.pad(blobs[0], [[0, 0], [0, 0], *taps]), *blobs[1:]] if np.any(taps) else blobs
    shape = (x.shape[0], len(blobs[0]), *w.outputs)
    return x.convolve("Convolution", blobs, shape, groups, frozen, stride=w.stride, pad=pads, dilation=w.dilation)


@imports("Conv")
def _conv(n: OnnxNode) -> SymbolicBlob:
    x, blobs = n.x, [n.constant(slot) for slot in (1, 2) if n.given(slot)]
    w, after = _geometry(n, blobs[0].shape[2:], n.result[2:], x.shape[2:])
    margins = np.array([w.pad, after])
    if (pad := n.source("Pad")) and _pads_image_with_zeros(pad):
        x, margins = pad.x, margins + _margins(pad)[:, 2:]
    return _convolve(x, blobs, w, margins, n.get("group", 1))


@imports("ConvTranspose")
def _conv_transpose(n: OnnxNode) -> SymbolicBlob:
    x, blobs = n.x, [n.constant(slot) for slot in (1, 2) if n.given(slot)]
    w, _ = _geometry(n, blobs[0].shape[2:], x.shape[2:], n.result[2:])
    # An output that is longer than Caffe's takes taps of zero, and one that is shorter is cut.
    sides = np.subtract(w.outputs, 1) * w.stride + np.subtract(w.kernel, 1) * w.dilation + 1 - np.multiply(w.pad, 2)
    taps = np.maximum(-((sides - w.inputs) // w.dilation), 0)
    blobs[0] = np.pad(blobs[0], [(0, 0), (0, 0), *((0, more) for more in taps)])
    shape, sizes = (*n.result[:2], *(sides + taps * w.dilation)), {"stride": w.stride, "dilation": w.dilation}
    y = x.convolve("Deconvolution", blobs, shape, n.get("group", 1), False, pad=w.pad, **sizes)
    for axis in range(2, y.ndim):
        y = y.take(range(n.result[axis]), axis)
    return y


def _pooling(x: SymbolicBlob, method: str, w: ops.Windows) -> SymbolicBlob:
    options = window_options(kernel_size=w.kernel, stride=w.stride, pad=w.pad)
    scalars: dict[str, Any] = {name: size[0] if isinstance(size, list) else size for name, size in options.items()}
    return x.apply("Pooling", shape=x.shape[:2] + w.outputs, pool=method, **scalars)


def _pooled_image(
    x: SymbolicBlob, method: str, w: ops.Windows, areas: NDArray[Any], counts_padding: bool
) -> SymbolicBlob:
    """Returns what Pooling layers make of these windows. An average is to be divided by `areas`."""
    own = pooling_windows(w.inputs, w.kernel, w.stride, w.pad)
    short = np.maximum(np.subtract(w.outputs, own.outputs), 0)
    if short.any():  # more padding makes more windows, at the start too
        own = pooling_windows(w.inputs, w.kernel, w.stride, tuple((w.pad + short * w.stride).tolist()))
    y, factors = _pooling(x, method, own), np.ones(1)
    if method == "AVE":
        factors = 1 / (areas * ops.AveragePool(own).shares()[short[0] :, short[1] :][: w.outputs[0], : w.outputs[1]])
    if (right := np.allclose(factors, 1, rtol=1e-6, atol=0)) is False and not counts_padding:
        y, right = y / _pooling(x.filled(1), method, own), True
    # A second pooling of the same bottom, whose values are not used, gives Crop the size to cut to.
    kernel = tuple((w.inputs - np.subtract(w.outputs, 1) * w.stride).tolist())
    if own.outputs != w.outputs and min(kernel) > 0:
        model = _pooling(x, "MAX", dataclasses.replace(w, kernel=kernel, pad=(0, 0)))
        y = y.apply("Crop", model, shape=model.shape, offset=short.tolist() if short.any() else None)
    elif own.outputs != w.outputs:
        for axis in 0, 1:
            y = y.take(short[axis] + np.arange(w.outputs[axis]), axis + 2)
    return y if right else y * factors


@imports("MaxPool", "AveragePool", "LpPool")
def _pool(n: OnnxNode) -> SymbolicBlob:
    """Imports a pooling as Caffe's where that has such windows, and else along one axis after another."""
    x, p, counted = n.x, n.get("p", 2), n.get("count_include_pad", 0) or n.kind == "LpPool"
    w, after = _geometry(n, tuple(n.get("kernel_shape")), n.result[2:], x.shape[2:])
    taps, areas = [], []  # for each axis, the places in each window, and how many of them count
    for axis, size in enumerate(w.inputs):
        starts = np.arange(w.outputs[axis]) * w.stride[axis] - w.pad[axis]
        taps.append(starts[:, None] + np.arange(w.kernel[axis]) * w.dilation[axis])
        inside = (taps[-1] >= -w.pad[axis] * counted) & (taps[-1] < size + after[axis] * counted)
        areas.append(np.ones(len(starts)) if n.kind == "LpPool" else inside.sum(1))
    x, root = (abs(x) ** p, 1 / p) if n.kind == "LpPool" else (x, 1)
    if x.ndim <= 4 and set(w.dilation) == {1}:
        with contextlib.suppress(DefinitionError):
            more = 4 - x.ndim  # a sequence becomes an image that is one pixel wide
            sizes = (size + (1,) * more for size in (w.inputs, w.outputs, w.kernel, w.stride))
            image = ops.Windows(*sizes, w.pad + (0,) * more, (1, 1))  # type: ignore[call-arg]
            method, area = "MAX" if n.kind == "MaxPool" else "AVE", np.outer(areas[0], 1 if more else areas[1])
            return (
                _pooled_image(x.reshape(x.shape + (1,) * more), method, image, area, counted).reshape(n.result) ** root
            )
    for axis, (places, area) in enumerate(zip(taps, areas, strict=True), 2):
        if n.kind == "MaxPool":  # a tap in the padding repeats one that is not
            inside = (places >= 0) & (places < x.shape[axis])
            require(inside.any(1).all(), "one of its windows holds nothing but padding")
            places = np.where(inside, places, (places * inside).max(1, keepdims=True))
            x = eltwise("MAX", [x.take(tap, axis) for tap in places.T])
        else:
            x = x.mix((places[..., None] == np.arange(x.shape[axis])).sum(1) / area[:, None], axis)
    return x**root
