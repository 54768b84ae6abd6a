"""Lays out small pictures. Here a picture is height x width x RGB, from 0 to 1."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.workflows.presentation.text import printable

Picture = NDArray[np.floating[Any]]

SHEET_INCHES = 10


def picture(image: NDArray[Any], rgb: bool) -> Picture:
    """A record's picture. Floats are stretched to the full range; channels that are no colours show their mean."""
    values = image.astype(np.float32) if len(image) == 3 else image.mean(0, np.float32, keepdims=True).repeat(3, 0)
    values = values / 255 if image.dtype == np.uint8 else (values - values.min()) / (np.ptp(values) or 1)
    return (values if rgb else values[::-1]).transpose(1, 2, 0)


def tiled(pictures: Sequence[Picture], across: int, gap: int) -> Picture:
    """Row by row, on white."""
    height, width = (side + gap for side in pictures[0].shape[:2])
    sheet = np.ones((-(-len(pictures) // across) * height - gap, across * width - gap, 3), np.float32)
    for number, tile in enumerate(pictures):
        row, column = divmod(number, across)
        sheet[row * height :, column * width :][: height - gap, : width - gap] = tile
    return sheet


def draw_numbered(figure: Any, title: str, pictures: Sequence[Picture]) -> None:
    """Draw the pictures in a grid that is about square, each under its number."""
    height, width = pictures[0].shape[:2]
    across = min(math.ceil(math.sqrt(len(pictures) * height / width * 1.2)), len(pictures))
    down, gap = -(-len(pictures) // across), 0.12 * min(height, width)
    inches = min(SHEET_INCHES / (across * (width + gap)), 1.6 / height)  # of a pixel
    steps = width + gap, height + max(gap, 0.17 / inches)
    axes = figure.add_subplot(title=printable(title))
    for number, tile in enumerate(pictures):
        x, y = number % across * steps[0], number // across * steps[1]
        axes.imshow(tile, extent=(x, x + width, y + height, y))
        axes.fill(
            [x, x + width, x + width, x],
            [y, y, y + height, y + height],
            fill=False,
            color="0.6",
            clip_on=False,
            linewidth=0.4,
        )
        axes.text(x, y, number, fontsize=7, color="0.35", va="bottom")
    axes.set(xlim=(0, across * steps[0] - gap), ylim=((down - 1) * steps[1] + height, height - steps[1]))
    axes.set_axis_off()
    figure.set_size_inches(max(across * steps[0] * inches, 6), down * steps[1] * inches + 0.4)
