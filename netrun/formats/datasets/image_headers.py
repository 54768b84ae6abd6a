"""What an image file tells of itself without being decoded."""

import struct
from typing import BinaryIO, NamedTuple

import PIL.Image
from PIL.ExifTags import Base


class Header(NamedTuple):
    size: tuple[int, int]  # the height and width, when upright
    mode: str  # Pillow's, such as L or RGB
    upright: bool  # whether it is stored that way


def read_header(file: str | BinaryIO) -> Header | None:
    """Returns None if the file cannot be read."""
    try:
        with PIL.Image.open(file) as image:
            orientation = image.getexif().get(Base.Orientation) if "exif" in image.info else None
            size = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
            return Header(size, image.mode, orientation not in range(2, 9))
    except (OSError, ValueError, SyntaxError, struct.error, PIL.Image.DecompressionBombError):
        return None
