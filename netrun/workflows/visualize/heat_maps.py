"""Where in an image a layer responds."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.formats.files import PathLike
from netrun.net.definition.receptive_field import Field
from netrun.workflows.presentation.figures import new_figure
from netrun.workflows.presentation.text import printable
from netrun.workflows.visualize.activations import Activations, Subject
from netrun.workflows.visualize.sheets import picture

MOST_IMAGES = 12
PAIRS_ACROSS = 3


def heat(maps: NDArray[Any]) -> NDArray[Any]:
    """The sum of the channels' maps, each weighted by (its maximum - its mean)**2: peaked ones count most."""
    maps = maps.astype(float)
    return np.tensordot((maps.max((1, 2)) - maps.mean((1, 2))) ** 2, maps, 1)


def over_pixels(values: NDArray[Any], field: Field, height: int, width: int) -> NDArray[Any]:
    """A map, spread over the image.

    Each value lies at the centre of its receptive field. The pixels between are interpolated.
    """
    for axis, side in enumerate((height, width)):
        centres = field.first[axis] + field.step[axis] * np.arange(values.shape[axis])
        values = np.apply_along_axis(functools.partial(np.interp, np.arange(side), centres), axis, values)
    return values


def draw_heat_maps(subject: Subject, output: PathLike, count: int = MOST_IMAGES) -> None:
    """Each of the first `count` images, and beside it its heat map over it."""
    activations = Activations(subject)
    count = min(count, activations.count)
    across = min(count, PAIRS_ACROSS)
    with new_figure(output, subject.model, subject.weights, *activations.paths) as figure:
        rows = figure.subplots(-(-count // across), 2 * across, squeeze=False)
        for axes in rows.flat:
            axes.set_axis_off()
        for (plain, over), (name, image, maps) in zip(
            rows.reshape(-1, 2), itertools.islice(activations, count), strict=False
        ):
            pixels, (height, width) = picture(image, activations.rgb), image.shape[1:]
            plain.set_title(printable(Path(name).name if activations.paths else name)[:40], fontsize=8, loc="left")
            plain.imshow(pixels)
            over.imshow(pixels.mean(2), "gray", vmin=0, vmax=1)
            over.imshow(over_pixels(heat(maps), activations.field, height, width), "inferno", alpha=0.7)
        inches = min(10 / (2 * across), 3.5)
        figure.set_size_inches(2 * across * inches, len(rows) * (inches * height / width + 0.25) + 0.3)
        figure.suptitle(printable(f"Where the layer {activations.layer} responds"))
