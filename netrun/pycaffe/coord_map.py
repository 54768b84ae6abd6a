"""Relates places in one NetSpec top to places in another, so that fully convolutional nets can be cropped.

A map is (axis, scale, shift): it takes x to scale * x + shift on the axes after `axis`, which is None if any will do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DefinitionError, also, located, require
from netrun.pycaffe.exports import on_request
from netrun.pycaffe.fields import layer_message
from netrun.pycaffe.net_spec import Function, Top, in_order, layers
from netrun.pycaffe.windows import slides, window_sizes

Map = tuple[int | None, Any, Any]

IDENTITY: Map = (None, 1, 0)

# The types that move nothing. A script may append its own.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "Sigmoid", "Swish", "TanH", "Threshold"),
    *("BatchNorm", "Bias", "LRN", "MVN", "Scale"),
    *("BN", "Mish", "Normalize", "ReLU6", "ShuffleChannel"),
    *("Dropout", "Eltwise", "Split"),
]


class UndefinedMapException(DefinitionError):
    """Places in a layer's top do not correspond to places in its bottom."""


class AxisMismatchException(DefinitionError):
    """Two maps act on different axes."""


def coord_map(fn: Function) -> Map:
    """From the layer's bottom to its top. An output of a window lies at the window's centre."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    axis, stride, span, pad = conv_params(fn)
    spreading = axis, stride, (span - 1) / 2 - pad
    return spreading if fn.type_name == "Deconvolution" else inverse(spreading)


def conv_params(fn: Function) -> tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """A sliding window's channel axis, its stride, how far its kernel spans, and its pad."""
    undefined = UndefinedMapException(f"a {fn.type_name} layer has no map of places")
    if not slides(fn.type_name):  # its other settings, which may be a fork's, do not matter
        raise undefined
    with located(f"a {fn.type_name} layer"):
        layer = layer_message(fn.type_name, fn.params)
        sizes = {name: np.array(values) for name, values in window_sizes(layer).items()}
    if not sizes:
        raise undefined
    span = sizes["dilation"] * (sizes["kernel_size"] - 1) + 1
    return layer.convolution_param.axis, sizes["stride"], span, sizes["pad"]


def crop_params(fn: Function) -> tuple[int, NDArray[Any]]:
    """A Crop layer's first axis, and its offsets."""
    with located(f"a {fn.type_name} layer"):
        param = layer_message(fn.type_name, fn.params).crop_param
    return param.axis, np.array(param.offset or [0], int)


def compose(base_map: Map, next_map: Map) -> Map:
    """x -> base_map(next_map(x))"""
    (axis, scale, shift), (inner_axis, inner_scale, inner_shift) = base_map, next_map
    if None not in (axis, inner_axis) and axis != inner_axis:
        raise AxisMismatchException(f"one layer works on the axes after {axis}, another on those after {inner_axis}")
    return inner_axis if axis is None else axis, scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map between two tops, by way of the latest top that both are made from."""
    to_source, to_target = _maps_to(top_from), _maps_to(top_to)
    shared = [top for fn in in_order([top_to]) for top in fn.tops if top in to_source and top in to_target]
    with also(RuntimeError):
        require(shared, "the two tops are not made from one blob by layers that keep track of places")
    return compose(to_target[shared[-1]], inverse(to_source[shared[-1]]))


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts from `top_from` the part that lines up with `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(shift)
    whole = np.round(offsets).astype(int)
    with also(AssertionError):
        require(np.allclose(scale, 1), f"cannot crop: the second top has {scale} times the resolution of the first")
        require(np.allclose(offsets, whole), f"cannot crop: the offset, {offsets}, is not a whole number")
        require(whole.min() >= 0, f"cannot crop: the offset, {whole}, is negative; pad an early layer more")
    return layers.Crop(top_from, top_to, crop_param={"axis": 2 if axis is None else axis + 1, "offset": whole.tolist()})


def _maps_to(end: Top) -> dict[Top, Map]:
    """The map to `end` from each top that has one. Where there are several ways, they are taken to agree."""
    maps, pending = {end: IDENTITY}, [end]
    for top in pending:
        try:
            step = coord_map(top.fn)
        except UndefinedMapException:
            continue
        for bottom in top.fn.inputs[: 1 if top.fn.type_name == "Crop" else None]:  # Crop's second gives only a shape
            if bottom not in maps:
                maps[bottom] = compose(maps[top], step)
                pending.append(bottom)
    return maps


__getattr__ = on_request(__name__, "L")
