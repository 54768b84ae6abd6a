"""A layer's weights, as pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.data.image_transform import ImageTransform
from netrun.errors import FileError, require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import PathLike
from netrun.formats.weights.caffemodel import read_weights
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.model_card import read_card
from netrun.net.definition.probe import filtering_op
from netrun.net.definition.wiring import NetChoice
from netrun.plan import ops
from netrun.workflows.presentation.figures import new_figure
from netrun.workflows.visualize.activations import named_layer
from netrun.workflows.visualize.sheets import Picture, draw_numbered, picture, tiled

MOST_FILTERS, MOST_CHANNELS = 256, 16


def draw_filters(
    model: PathLike,
    weights: PathLike,
    output: PathLike,
    layer: str | None = None,
    count: int = MOST_FILTERS,
    rgb: bool | None = None,
    input_shapes: InputShapes | None = None,
    level: int = 0,
    stages: Sequence[str] = (),
) -> None:
    """The first `count` of a layer's filters: by default of the first convolution, or dense layer on an image."""
    with new_figure(output, model, weights) as figure:
        layers = NetGraph.of(NetChoice(read_net(model), schema.TEST, level, stages), input_shapes).layers
        having = [each for each in layers if filtering_op(each)]
        require(having, f"{model} has no convolution and no InnerProduct layer")
        chosen = having[0] if layer is None else layers[named_layer([each.spec for each in layers], layer, model)]
        name, place = chosen.spec.name, chosen.wired.place
        require(chosen in having, f"{place}: a {chosen.spec.type} layer has no filters")
        stored = next(iter(read_weights(weights).get(name, [])), None)
        if not stored:
            raise FileError(f"{weights} has no weights for the layer {name!r}")
        if chosen.blobs and not stored.fits(chosen.blobs[0]):
            raise FileError(
                f"{place}: its weights are {shape_text(chosen.blobs[0])}, "
                f"but those in {weights} are {shape_text(stored.values.shape)}"
            )
        filters = stored.values
        if isinstance(op := filtering_op(chosen), ops.Linear):
            bottom = chosen.bottoms[0] or ()
            require(len(bottom) == 4, f"{place}: its bottom is not known to be an image; --input-shape can say so")
            filters = (filters.T if op.transposed else filters).reshape(-1, *bottom[1:])
        require(filters.ndim == 4, f"{place}: its filters are {shape_text(filters.shape[1:])}, which is no picture")
        shown = f"{count} of " * (count < len(filters))
        title = f"{name}: {shown}{len(filters)} filters of {shape_text(filters.shape[1:])}"
        rgb = (read_card(weights).transform or ImageTransform()).rgb if rgb is None else rgb
        draw_numbered(figure, title, [filter_picture(each, rgb) for each in filters[:count]])


def filter_picture(weights: NDArray[Any], rgb: bool) -> Picture:
    """Zero is mid-grey, and the largest weight white or black. Channels that are no colours stand side by side."""
    levels = np.round(127.5 + 127.5 * np.nan_to_num(weights / (np.abs(weights).max() or 1))).astype(np.uint8)
    if len(levels) == 3:
        return picture(levels, rgb)
    channels = [picture(channel[None], rgb) for channel in levels[:MOST_CHANNELS]]
    return tiled(channels, int(np.ceil(np.sqrt(len(channels)))), gap=int(levels[0].size > 1))
