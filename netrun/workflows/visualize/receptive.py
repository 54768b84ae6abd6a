"""Which pixels of the input each place in a blob depends on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.formats.schema import Message
from netrun.plan.graph import Shape
from netrun.pycaffe.windows import window_sizes


class Field(NamedTuple):
    """In pixels, for rows and columns: place p sees `size` of them round the centre `first + p * step`."""

    first: NDArray[Any]
    step: NDArray[Any]
    size: NDArray[Any]


def receptive_fields(layers: Sequence[Message], shapes: Mapping[str, Shape], image: str) -> dict[str, Field]:
    """For each blob that is still a map of the image. A branch that has pooled all of it, as a gate, does not count."""
    fields = {image: Field(np.zeros(2), np.ones(2), np.ones(2))}
    for spec in layers:
        bottoms = [name for name in spec.bottom[: 1 if spec.type == "Crop" else None] if name in fields]
        for top in spec.top:
            if bottoms and len(shapes[top]) == 4:
                maps = [name for name in bottoms if shapes[name][2:] != (1, 1)] or bottoms
                widest = max(maps, key=lambda name: fields[name].size.prod())
                fields[top] = _through(spec, fields[widest], np.divide(shapes[widest][2:], shapes[top][2:]))
    return fields


def _through(spec: Message, field: Field, shrinking: NDArray[Any]) -> Field:
    first, step, size = field
    if window := {name: np.array(values) for name, values in window_sizes(spec).items()}:
        reach = window["dilation"] * (window["kernel_size"] - 1)
        if spec.type == "Deconvolution":
            step = step / window["stride"]
            return Field(first + (window["pad"] - reach / 2) * step, step, size + reach * step)
        return Field(first + (reach / 2 - window["pad"]) * step, step * window["stride"], size + reach * step)
    if spec.type == "Crop":
        return Field(first + np.array(spec.crop_param.offset[-2:] or 0) * step, step, size)
    # Any other layer keeps the map's size, or resamples it evenly.
    return Field(first + (shrinking - 1) / 2 * step, step * shrinking, size + np.maximum(shrinking - 1, 0) * step)
