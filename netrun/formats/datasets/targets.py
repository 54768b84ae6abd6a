"""What an image may carry besides one class: several numbers, boxes or a mask."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, shape_text
from netrun.formats.datasets.images import Image

IGNORED = 255  # in a mask, a pixel of no class
CORNERS = slice(2, 6)  # of a row of Boxes


class Boxes(NamedTuple):
    """A row for each: class, instance, left, top, right, bottom, difficult. The image reaches from 0 to 1."""

    rows: NDArray[np.float32]


class Mask(NamedTuple):
    """The class of each pixel."""

    values: Image
    extent: tuple[int, ...]  # the height and width that the image had in its file


Target = int | NDArray[np.float32] | Boxes | Mask
Sample = tuple[Image, Target]


def mask_of(image: Image, values: Image) -> Mask:
    """The image's mask, which must have its size."""
    if values.shape[1:] != image.shape[1:]:
        raise DataError(f"it is {shape_text(image.shape[1:])}, but its mask is {shape_text(values.shape[1:])}")
    return Mask(values, image.shape[1:])
