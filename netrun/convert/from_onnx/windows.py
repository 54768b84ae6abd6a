"""Imports ONNX's convolution, pooling and resizing. Caffe pads both ends of an axis alike, and rounds pooling up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.convert.from_onnx.importer import OnnxNode, imports
from netrun.convert.from_onnx.shapes import span
from netrun.errors import require
from netrun.layer_types.pooling import pooling_windows
from netrun.plan import ops
from netrun.plan.graph import Shape


def _geometry(n: OnnxNode, kernel: Shape, small: Shape, large: Shape) -> tuple[ops.Windows, Shape]:
    """The windows over `large` that give `small`, and the padding at the far ends."""
    axes = len(kernel)
    stride, dilation = (tuple(n.get(name, [1] * axes)) for name in ("strides", "dilations"))
    pads, mode = n.get("pads", [0] * 2 * axes), n.get("auto_pad", "NOTSET")
    if mode.startswith("SAME") or n.get("output_shape"):
        total = np.maximum(np.subtract(small, 1) * stride + np.subtract(kernel, 1) * dilation + 1 - large, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        pads = [*before.tolist(), *(total - before).tolist()]
    return ops.Windows(large, small, kernel, stride, tuple(pads[:axes]), dilation), tuple(pads[axes:])


def _sizes(field: str, values: Sequence[int], default: int | None) -> dict[str, Any]:
    """Options in the form that most readers of prototxts know."""
    values = [int(value) for value in values]
    if len(set(values)) == 1:
        return {} if values[0] == default else {field: values[:1]}
    stem = field.removesuffix("_size")
    return (
        {f"{stem}_h": values[0], f"{stem}_w": values[1]}
        if len(values) == 2 and field != "dilation"
        else {field: values}
    )


def _filter(
    n: OnnxNode,
    kind: str,
    x: str,
    blobs: list[NDArray[Any]],
    w: ops.Windows,
    outputs: int,
    groups: int,
    frozen: bool = False,
) -> str:
    options = _sizes("kernel_size", blobs[0].shape[2:], None) | _sizes("stride", w.stride, 1) | _sizes("pad", w.pad, 0)
    options |= _sizes("dilation", w.dilation, 1) | {"num_output": outputs, "group": groups if groups > 1 else None}
    options["bias_term"] = None if blobs[1:] else False
    return n.add(kind, [x], blobs, frozen=frozen, convolution_param=options)


def _convolve(
    n: OnnxNode, blobs: list[NDArray[Any]], w: ops.Windows, after: Sequence[int], groups: int, frozen: bool = False
) -> str:
    """Where the two ends' pads differ and it matters, the kernel gains taps of zero that reach into the larger."""
    pads, taps = [], []
    for size, count, k, step, gap, near, far in zip(
        w.inputs, w.outputs, w.kernel, w.stride, w.dilation, w.pad, after, strict=True
    ):
        suits = (size + 2 * near - gap * (k - 1) - 1) // step + 1 == count
        pad = near if suits else max(near, far)
        extra = (0, 0) if suits else (pad - near, pad - far)
        require(not any(more % gap for more in extra), "Caffe cannot pad the ends of a dilated axis this unequally")
        pads.append(pad)
        taps.append([more // gap for more in extra])
    blobs = [np.pad(blobs[0], [[0, 0], [0, 0], *taps]), *blobs[1:]]
    return _filter(
        n, "Convolution", n.blob(), blobs, dataclasses.replace(w, pad=tuple(pads)), n.result[1], groups, frozen
    )


@imports("Conv")
def _conv(n: OnnxNode) -> str:
    blobs = [n.constant(slot) for slot in (1, 2) if n.given(slot)]
    w, after = _geometry(n, blobs[0].shape[2:], n.result[2:], n.shape()[2:])
    if margins := n.importer.margins.get(n.inputs[0]):
        near, far = np.reshape(margins, (2, -1))
        w = dataclasses.replace(w, inputs=tuple(w.inputs - near - far), pad=tuple(w.pad + near))
        after = tuple(after + far)
    return _convolve(n, blobs, w, after, n.get("group", 1))


@imports("ConvTranspose")
def _conv_transpose(n: OnnxNode) -> str:
    blobs = [n.constant(slot) for slot in (1, 2) if n.given(slot)]
    w, _ = _geometry(n, blobs[0].shape[2:], n.shape()[2:], n.result[2:])
    # An output that is longer than Caffe's takes taps of zero, and one that is shorter is cut.
    sides = np.subtract(w.outputs, 1) * w.stride + np.subtract(w.kernel, 1) * w.dilation + 1 - np.multiply(w.pad, 2)
    taps = np.maximum(-((sides - w.inputs) // w.dilation), 0)
    blobs[0] = np.pad(blobs[0], [(0, 0), (0, 0), *((0, more) for more in taps)])
    y = _filter(n, "Deconvolution", n.blob(), blobs, w, n.result[1], n.get("group", 1))
    for axis, side in enumerate((sides + taps * w.dilation).tolist(), 2):
        y = span(n, y, axis, side, 0, n.result[axis])
    return y


def _unit_windows(small: Shape, large: Shape, stride: Sequence[int], pad: Sequence[int]) -> ops.Windows:
    ones = (1,) * len(small)
    return ops.Windows(large, small, ones, tuple(stride), tuple(pad), ones)


@imports("Pad")
def _pad(n: OnnxNode) -> str:
    rank, given = len(n.result), np.reshape(n.setting(1, "pads"), (2, -1))
    pads = np.zeros((2, rank), int)
    pads[:, n.setting(3, "axes", range(rank))] = given
    if not pads.any():
        return n.blob()
    zeros = n.get("mode", "constant") == "constant" and not np.any(n.setting(2, "value", 0))
    require(zeros and pads.min() >= 0 and not pads[:, :2].any(), "Caffe pads only the sides of an image, with zeros")
    [output], importer = n.outputs, n.importer
    if importer.readers[output] == 1 and output in importer.consumers and importer.consumers[output].op_type == "Conv":
        importer.margins[output] = pads[:, 2:].ravel().tolist()
        return n.blob()
    w, channels = _unit_windows(n.result[2:], n.shape()[2:], [1] * (rank - 2), pads[0, 2:].tolist()), n.result[1]
    return _convolve(n, [np.ones((channels, 1, *w.kernel))], w, pads[1, 2:].tolist(), channels, frozen=True)


def _pooling(n: OnnxNode, method: str, w: ops.Windows) -> str:
    options = _sizes("kernel_size", w.kernel, None) | _sizes("stride", w.stride, 1) | _sizes("pad", w.pad, 0)
    scalars = {name: value[0] if isinstance(value, list) else value for name, value in options.items()}
    return n.add("Pooling", [n.blob()], pooling_param={"pool": method, **scalars})


def _scaled_pixels(n: OnnxNode, x: str, factors: NDArray[Any]) -> str:
    if np.allclose(factors, 1, rtol=1e-7, atol=0):
        return x
    return n.add("Scale", [x], [factors], frozen=True, scale_param={"axis": 2, "num_axes": 2})


@imports("MaxPool", "AveragePool")
def _pool(n: OnnxNode) -> str:
    require(len(n.result) == 4, "Caffe pools only along two axes")
    w, after = _geometry(n, tuple(n.get("kernel_shape")), n.result[2:], n.shape()[2:])
    require(w.dilation == (1, 1), "Caffe's pooling has no dilation")
    own = pooling_windows(w.inputs, w.kernel, w.stride, w.pad)
    method, short = "MAX" if n.kind == "MaxPool" else "AVE", np.maximum(np.subtract(w.outputs, own.outputs), 0)
    if short.any():  # more padding makes more windows, at the start too
        own = pooling_windows(w.inputs, w.kernel, w.stride, tuple((w.pad + short * w.stride).tolist()))
    y = _pooling(n, method, own)
    if own.outputs != w.outputs:
        # A second pooling of the same bottom, whose values are not used, gives Crop the size to cut to.
        kernel = tuple(
            side - (count - 1) * step for side, count, step in zip(w.inputs, w.outputs, w.stride, strict=True)
        )
        if min(kernel) > 0:
            model = _pooling(n, "MAX", dataclasses.replace(w, kernel=kernel, pad=(0, 0)))
            y = n.add("Crop", [y, model], crop_param={"offset": short.tolist()} if short.any() else None)
        else:
            for axis, (size, start, count) in enumerate(zip(own.outputs, short.tolist(), w.outputs, strict=True), 2):
                y = span(n, y, axis, size, start, start + count)
    if method == "MAX":
        return y
    areas, counted = [], n.get("count_include_pad", 0)
    for size, count, k, step, near, far in zip(w.inputs, w.outputs, w.kernel, w.stride, w.pad, after, strict=True):
        starts = np.arange(count) * step - near
        areas.append(np.minimum(starts + k, size + far * counted) - np.maximum(starts, -near * counted))
    shares = ops.AveragePool(own).shares()[short[0] :, short[1] :][: w.outputs[0], : w.outputs[1]]
    return _scaled_pixels(n, y, 1 / (shares * np.outer(*areas)))


@imports("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax")
def _global_pool(n: OnnxNode) -> str:
    shape = n.shape()
    axes = range(2, len(shape)) if n.kind.startswith("Global") else n.setting(1, "axes") or range(len(shape))
    require(len(shape) == 4 and sorted(axis % 4 for axis in axes) == [2, 3], "Caffe reduces only an image's two sides")
    options = {"pool": "MAX" if "Max" in n.kind else "AVE", "global_pooling": True}
    return n.reshaped(n.add("Pooling", [n.blob()], pooling_param=options), (*shape[:2], 1, 1), n.result)


@imports("Resize", "Upsample")
def _resize(n: OnnxNode) -> str:
    """Imports a resizing as a Deconvolution with a fixed filter for each channel."""
    shape, mode = n.shape(), n.get("mode", "nearest")
    factors, rest = np.divmod(n.result, shape)
    require(
        len(shape) == 4 and not rest.any() and factors[:2].tolist() == [1, 1],
        "Caffe enlarges only an image's sides, by whole factors",
    )
    if n.result == shape:
        return n.blob()
    centred = n.opset >= 11 and n.get("coordinate_transformation_mode", "half_pixel").endswith("half_pixel")
    require(
        mode == "nearest" or (mode == "linear" and centred), "Caffe has only nearest and half_pixel linear resizing"
    )
    taps, pads, weights = [], [], []
    for side, factor in zip(shape[2:], factors[2:].tolist(), strict=True):
        pad = 0 if mode == "nearest" else factor // 2
        offsets = np.arange(factor + 2 * pad) - (factor + 2 * pad - 1) / 2
        taps.append(np.ones(factor) if mode == "nearest" else 1 - abs(offsets) / factor)
        pads.append(pad)
        # At the borders some taps fall outside the image, and the others must make up for them.
        weights.append(np.convolve(np.arange(side * factor) % factor == 0, taps[-1])[pad:][: side * factor])
    filters, w = (
        np.tile(np.outer(*taps), (shape[1], 1, 1, 1)),
        _unit_windows(shape[2:], n.result[2:], factors[2:].tolist(), pads),
    )
    y = _filter(n, "Deconvolution", n.blob(), [filters], w, shape[1], shape[1], frozen=True)
    return _scaled_pixels(n, y, 1 / np.outer(*weights))
