"""Turns an example's files into a database's record."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from netrun.data import samples
from netrun.data.resizing import with_shorter_side
from netrun.errors import DataError
from netrun.formats.datasets import datum, images
from netrun.formats.datasets.examples import Example
from netrun.formats.datasets.image_headers import read_header
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.plain_images import JPEG_START
from netrun.formats.datasets.targets import IGNORED, Boxes, Target, mask_of

_SPELLINGS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tiff": "tif", "gif": "png"}


@dataclass(frozen=True)
class RecordFormat:
    """How image files become records."""

    gray: bool = False
    resize_height: int = 0
    resize_width: int = 0
    encoded: bool = False  # store each in its own file format, not as pixels
    encode_type: str = ""  # store them all in this one
    check_size: bool = False  # insist on one shape
    skip_bad: bool = False  # leave out, with a warning, those that cannot be read
    shorter_side: int = 0  # shrink a larger image until its shorter side has this length


def record_of(example: Example, how: RecordFormat, classes: int) -> tuple[bytes, tuple[int, ...]]:
    """The record, and the shape of its image. A mask may have so many classes."""
    content = images.read(example.image)
    stored_as = _type_of(how.encode_type or example.image) if how.encoded or how.encode_type else ""
    image = images.decode(content, not how.gray)
    target, size = _target(example, image, classes), image.shape[1:]
    if how.resize_height:
        image, target = samples.resized((image, target), how.resize_height, how.resize_width, "linear")
    elif 0 < how.shorter_side < min(size):
        height, width = with_shorter_side(size, how.shorter_side)
        image, target = samples.resized((image, target), height, width, "area")
    if not stored_as:
        return datum.encode(image, target), image.shape
    # The file will do if it gives these pixels even to a layer that forces no colours, and so heeds no orientation.
    if stored_as != _type_of(example.image) or size != image.shape[1:] or not _gives(content, image):
        content = images.encode(image, stored_as)
    return datum.encode_file(content, target, image.shape), image.shape


def _gives(content: bytes, image: Image) -> bool:
    if content.startswith(JPEG_START) and (header := read_header(io.BytesIO(content))):  # spares a second decoding
        return header.upright and header.mode == ("L" if len(image) == 1 else "RGB")
    return np.array_equal(images.decode_any_depth(content), image)


def _target(example: Example, image: Image, classes: int) -> Target:
    if example.boxes is not None:
        return _grouped(example.boxes)
    if not example.mask:
        return example.label
    values = example.read_mask()
    if (unknown := values[(values >= classes) & (values != IGNORED)]).size:
        raise DataError(
            f"its mask {example.mask!r} has the number {unknown[0]}, but there are only {classes} classes; "
            f"if it marks unlabelled pixels, give --ignore-label {unknown[0]}"
        )
    return mask_of(image, values)


def _grouped(boxes: NDArray[np.float32]) -> Boxes:
    """The boxes by class, each with its number within its class."""
    boxes = boxes[np.argsort(boxes[:, 0], kind="stable")]
    return Boxes(np.insert(boxes, 1, np.arange(len(boxes)) - boxes[:, 0].searchsorted(boxes[:, 0]), axis=1))


def _type_of(name: str) -> str:
    extension = name.rpartition(".")[2].lower()
    return _SPELLINGS.get(extension, extension)
