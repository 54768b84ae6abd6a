"""Imports ONNX's Resize. In every mode that is a matrix for each axis, which ONNX Runtime is asked for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.convert.from_onnx.node import OnnxNode, imports
from netrun.convert.from_onnx.symbols import SymbolicBlob
from netrun.errors import require


def _matrix(n: OnnxNode, axis: int) -> NDArray[Any]:
    """Returns the weight of each old place along an axis in each new one."""
    size, named = n.x.shape[axis], [each % n.x.ndim for each in n.get("axes", range(n.x.ndim))]
    if axis not in named:
        return np.eye(size)
    identity, index = np.eye(size, dtype=np.float32)[None, None], named.index(axis)
    scales = np.asarray(n.constant(1 if n.opset < 11 else 2, n.get("scales", [])), np.float32)
    scale = np.array([1, 1, scales[index], 1], np.float32) if scales.size else np.zeros(0, np.float32)
    region = np.reshape(n.constant(1, []), (2, -1)) if n.opset >= 11 else np.zeros(0)
    region = np.array([0, 0, region[0, index], 0, 1, 1, region[1, index], 1] if region.size else [], np.float32)
    sizes = [] if scales.size else [np.array([1, 1, n.result[axis], size])]
    if n.opset < 9:
        return n.probe([identity], scales=scale.tolist())[0, 0]
    inputs = (
        [identity, scale] if n.opset < 11 else [identity, region, None if sizes and n.opset >= 13 else scale, *sizes]
    )
    return n.probe(inputs, axes=None, keep_aspect_ratio_policy=None)[0, 0]


def _interpolation(size: int, places: NDArray[Any]) -> NDArray[Any]:
    """Returns the matrix that interpolates linearly at these places."""
    weights: NDArray[Any] = np.maximum(1 - abs(places.clip(0, size - 1)[:, None] - np.arange(size)), 0)
    return weights


def _enlarged(x: SymbolicBlob, factors: list[int], linear: bool) -> SymbolicBlob:
    """Returns the image enlarged by a fixed filter for each channel."""
    pads = [factor // 2 * linear for factor in factors]
    offsets = [np.arange(f + 2 * pad) - (f + 2 * pad - 1) / 2 for f, pad in zip(factors, pads, strict=True)]
    taps = [1 - abs(offset) / factor * linear for offset, factor in zip(offsets, factors, strict=True)]
    filters, shape = np.tile(np.outer(*taps), (x.shape[1], 1, 1, 1)), (*x.shape[:2], *np.multiply(x.shape[2:], factors))
    return x.convolve("Deconvolution", [filters], shape, x.shape[1], True, stride=factors, pad=pads)


def _resized_image(n: OnnxNode, matrices: list[NDArray[Any]]) -> SymbolicBlob | None:
    """Returns the result from layers that take any size of image, if there are such."""

    def samples_at(places: Any) -> bool:
        wanted = (_interpolation(m.shape[1], places(np.arange(len(m)), m.shape[1], len(m))) for m in matrices)
        return all(np.allclose(m, want, atol=1e-4) for m, want in zip(matrices, wanted, strict=True))

    x, (factors, rest) = n.x, np.divmod(n.result[2:], n.x.shape[2:])
    whole, square, linear = not rest.any(), not rest.any() and factors[0] == factors[1], n.get("mode") == "linear"
    if whole and not linear and samples_at(lambda i, old, new: i * old // new):
        if square and n.writer.allows("Upsample"):
            return x.apply("Upsample", shape=n.result, scale=int(factors[0]))
        return _enlarged(x, factors.tolist(), linear=False)
    if whole and samples_at(lambda i, old, new: (i + 0.5) * old / new - 0.5):
        if x.shape[2:] == (1, 1):
            return _enlarged(x, factors.tolist(), linear=False)
        # At the borders some taps fall outside the image, and the others must make up for them.
        return _enlarged(x, factors.tolist(), linear=True) / _enlarged(x.filled(1), factors.tolist(), linear=True)
    if samples_at(lambda i, old, new: i * (old - 1) / max(new - 1, 1)) and n.writer.allows("Interp"):
        if square:
            return x.apply("Interp", x.apply("Upsample", shape=n.result, scale=int(factors[0])), shape=n.result)
        return x.apply("Interp", shape=n.result, height=n.result[2], width=n.result[3])
    return None


@imports("Resize", "Upsample")
def _resize(n: OnnxNode) -> SymbolicBlob:
    require(not n.get("extrapolation_value"), "Caffe extrapolates only with zeros")
    x, cropping = n.x, n.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    image = x.ndim == 4 and x.shape[:2] == n.result[:2] and x.shape != n.result
    if image and (y := _resized_image(n, [_matrix(n, axis) for axis in (2, 3)])):
        return y
    for axis in range(x.ndim):
        if cropping or x.shape[axis] != n.result[axis]:
            x = x.mix(_matrix(n, axis), axis)
    return x
