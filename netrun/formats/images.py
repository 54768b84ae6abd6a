"""Image files, through OpenCV as in Caffe, so colours are BGR. It is imported late: raw records do not need it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, require

Image = NDArray[Any]  # channels x height x width, uint8 or float32


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path takes as long to make as the read)
            return file.read()
    except OSError as error:
        raise DataError(f"cannot read its image: {error.strerror}") from None


def decode(content: bytes, color: bool | None = None) -> Image:
    """`color` forces the image to BGR (True) or grey (False)."""
    image = decode_any_depth(content, color)
    if image.dtype != np.uint8:
        raise DataError("its image has more than 8 bits a channel; set force_color or force_gray to convert it")
    return image


def decode_any_depth(content: bytes, color: bool | None = None) -> Image:
    import cv2

    flags = cv2.IMREAD_UNCHANGED if color is None else cv2.IMREAD_COLOR if color else cv2.IMREAD_GRAYSCALE
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:  # it is empty, or claims a vast size
        pixels = None
    if pixels is None:
        raise DataError("its image cannot be decoded")
    return _channels_first(pixels)


def resize(image: Image, height: int, width: int) -> Image:
    """Bilinearly. A size of 0 x 0 leaves the image as it is."""
    import cv2

    return _channels_first(cv2.resize(image.transpose(1, 2, 0), (width, height))) if height else image


def encode(image: Image, extension: str) -> bytes:
    import cv2

    require(cv2.haveImageWriter(f".{extension}"), f"images cannot be encoded as {extension!r}; use png or jpg")
    try:
        done, content = cv2.imencode(f".{extension}", image.transpose(1, 2, 0))
    except cv2.error:
        done = False
    if not done:
        raise DataError(f"its image cannot be encoded as {extension}")
    return content.tobytes()


def _channels_first(pixels: NDArray[Any]) -> Image:
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
