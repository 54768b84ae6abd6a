"""Spells out what a fork means by a layer that Caffe also has, where the rest of the net shows the fork."""

import contextlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from netrun.errors import DefinitionError, located, require
from netrun.formats.definitions.window_options import WINDOW_DEFAULTS, per_axis
from netrun.formats.schema import Message
from netrun.logs import log

_FACE_TYPES = {"CosinAddm", "Flip", "LabelSpecificAdd", "MarginInnerProduct"}
_FCN_MARGIN = 16  # only nets that pad their input far beyond its kernel, as FCN and HED do, are this far out of line


def settle_meanings(layers: Sequence[Message]) -> None:
    """Edits the layers in place."""
    types = {layer.type for layer in layers}
    for_edges = "ImageLabelmapData" in types
    for_faces = types & _FACE_TYPES or any(
        layer.HasField("normalize_param") or layer.inner_product_param.normalize for layer in layers
    )
    for layer in layers:
        with located(f"layer {layer.name!r}"):
            require(layer.softmax_param.normalize_type == "Softmax", 'the only normalize_type in netrun is "Softmax"')
            require(not layer.loss_param.use_weights, "netrun lacks FuseNet's use_weights; give class_weighting")
            for name in "multi_scale", "fix_crop", "is_flow":
                require(
                    layer.type == "VideoData" or not getattr(layer.transform_param, name),
                    f"only VideoData reads {name}",
                )
        if not layer.image_data_param.has_label:
            layer.image_data_param.label_type = layer.image_data_param.NONE
        if for_faces and layer.type == "Normalize" and not layer.HasField("norm_param"):
            layer.normalize_param.SetInParent()
        if for_edges and layer.type == "SigmoidCrossEntropyLoss" and not layer.HasField("loss_param"):
            layer.type, layer.loss_param.negative_weight = "BalancedSigmoidLoss", 1.1 if "AutoCrop" in types else 1
    if types & {"Crop", "AutoCrop"}:
        _align_crops(layers, for_edges)


class _Grid(NamedTuple):
    """Where a blob's pixels lie in the net's input. Each array has a fraction for the rows and one for the columns."""

    first: Any = np.full(2, Fraction(0))
    step: Any = np.full(2, Fraction(1))


def _align_crops(layers: Sequence[Message], for_edges: bool) -> None:
    """Gives offsets to the Crops of the forks before Caffe 1.0, which lined their two bottoms up by themselves."""
    doubtful = []
    for layer, offsets in _aligning_offsets(layers):
        bare = not layer.HasField("crop_param")
        if layer.type == "AutoCrop" or (bare and for_edges):
            require(
                offsets,
                f"layer {layer.name!r}: its fork lines the bottoms up, but netrun cannot tell how they lie; "
                'make it a "Crop" with a crop_param that has the offset',
            )
            layer.type, layer.crop_param.offset[:] = "Crop", offsets
        elif bare and max(offsets, default=0) >= _FCN_MARGIN:
            doubtful.append(layer.name)
    if doubtful:
        log.warning(
            "The Crop layer %r has no offset, so, as in Caffe 1.0, its top is shifted against its second bottom. If "
            "the net was made for HED's or an early FCN's fork, change the type of each Crop to \"AutoCrop\"",
            doubtful[0],
        )


def _aligning_offsets(layers: Sequence[Message]) -> Iterator[tuple[Message, list[int]]]:
    """Each cropping layer, with the offsets that line its bottoms up, if any do. The caller may then set them."""
    grids: dict[str, _Grid] = {}
    for layer in layers:
        grid, *others = [grids.get(name, _Grid()) for name in layer.bottom] or [_Grid()]
        if layer.type in ("Crop", "AutoCrop") and others:
            shift = (others[0].first - grid.first) / grid.step
            fits = all(grid.step == others[0].step) and min(shift) >= 0
            yield layer, [int(each + Fraction(1, 2)) for each in shift] if fits else []
            grid = _Grid(grid.first + grid.step * (list(layer.crop_param.offset) * 2 or [0])[-2:], grid.step)
        with contextlib.suppress(DefinitionError):  # the layer reports it
            grid = _after(layer, grid)
        grids.update(dict.fromkeys(layer.top, grid))


def _after(layer: Message, grid: _Grid) -> _Grid:
    """The grid of a layer's tops, from that of its first bottom."""
    name = next(filter(layer.HasField, ("convolution_param", "pooling_param")), None)
    if not name:
        return grid
    sizes = (per_axis(getattr(layer, name), field, 2, default) for field, default in WINDOW_DEFAULTS.items())
    kernel, stride, pad, dilation = (np.array(each, object) for each in sizes)
    centre = dilation * (kernel - 1) * Fraction(1, 2) - pad
    if layer.type == "Deconvolution":
        return _Grid(grid.first - grid.step / stride * centre, grid.step / stride)
    return _Grid(grid.first + grid.step * centre, grid.step * stride)
