"""Relates places in one NetSpec top to places in another, so that fully convolutional nets can be cropped.

A map is (axis, scale, shift): it takes x to scale * x + shift on the axes after `axis`, which is None if any will do.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DefinitionError, NetrunError, also, located, require
from netrun.net.definition.probe import Probed, probe
from netrun.net.definition.receptive_field import field_of
from netrun.pycaffe.exports import on_request
from netrun.pycaffe.fields import layer_message
from netrun.pycaffe.net_spec import Function, Top, in_order, layers

Map = tuple[int | None, Any, Any]

IDENTITY: Map = (None, 1, 0)

# A script may name here the types that move nothing though no ops show it, such as a fork's or "Python".
PASS_THROUGH_LAYERS: list[str] = []


class UndefinedMapException(DefinitionError):
    """Places in a layer's top do not correspond to places in its bottom."""


class AxisMismatchException(DefinitionError):
    """Two maps act on different axes."""


def coord_map(fn: Function) -> Map:
    """The map from the layer's first bottom to its top. An output of a window lies at the window's centre."""
    return _bottoms_maps(fn)[0][1]


def conv_params(fn: Function) -> tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """A sliding window's channel axis, its stride, how far its kernel spans, and its pad."""
    axis = coord_map(fn)[0]
    sizes = {name: np.array(values) for name, values in _probed(fn).window_sizes().items()}
    if axis is None or not sizes:
        raise UndefinedMapException(f"a {fn.type_name} layer has no sliding window")
    return axis, sizes["stride"], sizes["dilation"] * (sizes["kernel_size"] - 1) + 1, sizes["pad"]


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
    obstacles: dict[str, None] = {}
    to_source, to_target = _maps_to(top_from, obstacles), _maps_to(top_to, obstacles)
    shared = [top for fn in in_order([top_to]) for top in fn.tops if top in to_source and top in to_target]
    with also(RuntimeError):
        fault = "the two tops are not made from one blob by layers that keep track of places"
        require(shared, "; ".join([fault, *obstacles]))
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


def _maps_to(end: Top, obstacles: dict[str, None]) -> dict[Top, Map]:
    """The map to `end` from each top that has one. Where there are several ways, they are taken to agree.

    The reasons why any layer on the way has no map are added to `obstacles`.
    """
    maps, pending = {end: IDENTITY}, [end]
    for top in pending:
        try:
            steps = _bottoms_maps(top.fn, top.n) if top.fn.inputs else []
        except UndefinedMapException as error:
            obstacles[str(error)] = None
            continue
        for bottom, step in steps:
            if bottom not in maps:
                maps[bottom] = compose(maps[top], step)
                pending.append(bottom)
    return maps


def _bottoms_maps(fn: Function, top: int = 0) -> list[tuple[Top, Map]]:
    """Each bottom that the layer's top is a map of, with the map. There is at least one."""
    if fn.type_name in PASS_THROUGH_LAYERS and fn.inputs:
        return [(bottom, IDENTITY) for bottom in fn.inputs]
    (layer, steady), maps = _probed(fn), list[tuple[Top, Map]]()
    for slot, bottom in enumerate(fn.inputs):
        if steady and (field := field_of(layer, slot, top)) and field.exact:
            still = len(field.step) - field.moved
            step, first = field.step[still:], field.first[still:]
            if field.moved and np.ptp(step) == np.ptp(first) == 0:  # one number then serves any number of axes
                step, first = step[:1], first[:1]
            maps.append((bottom, inverse((still + 1, step, first)) if field.moved else IDENTITY))
    if not maps:
        raise UndefinedMapException(f"a {fn.type_name} layer has no map of places")
    return maps


def _probed(fn: Function) -> Probed:
    try:
        return probe(layer_message(fn.type_name, fn.params, bottom=[""] * len(fn.inputs), top=[""] * len(fn.tops)))
    except NetrunError as error:
        raise UndefinedMapException(f"a {fn.type_name} layer has no map of places, as {error}") from None


__getattr__ = on_request(__name__, "L")
