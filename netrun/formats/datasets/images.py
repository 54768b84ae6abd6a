"""Image files, through OpenCV as in Caffe, so colours are BGR. It is imported late: raw records do not need it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, require

Image = NDArray[Any]  # channels x height x width, uint8 or float32

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker, and the length that follows it
_FRAMES, _SCAN = b"\xc0\xc1\xc2\xc9\xca", b"\xda"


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
    pixels = _pixels(content, color)
    if pixels is None and content.startswith(JPEG_START):
        pixels = _unfinished_jpeg(content, color)
    if pixels is None:
        raise DataError("its image cannot be decoded")
    return _channels_first(pixels)


def _unfinished_jpeg(content: bytes, color: bool | None) -> NDArray[Any] | None:
    """Some writers leave out the end marker.

    More is missing if a scan is, if bytes put before the marker change a pixel, or if the last pixel is the grey that
    fills in for data.
    """
    content = content.rstrip(b"\xff")  # it would make a marker of what follows
    pixels, padded = (_pixels(content + padding + JPEG_END, color) for padding in (b"", b"\x55" * 8))
    if pixels is not None and (
        _lacks_a_scan(content) or padded is None or (pixels != padded).any() or (pixels[-1, -1] == 128).all()
    ):
        raise DataError("its image is cut short")
    return pixels


def _lacks_a_scan(content: bytes) -> bool:
    """Each scan of a progressive JPEG brings some bits of some of the components' 64 coefficients."""
    lacking = set[tuple[int, int]]()
    for marker, fields in _segments(content):
        if marker in _FRAMES:
            lacking = {(component, k) for component in fields[6::3] for k in range(64)}
        elif marker == _SCAN and len(fields) >= 6:
            first, last, bits = fields[-3:]
            if not bits & 15:  # it goes down to the lowest bit
                lacking -= {(component, k) for component in fields[1:-3:2] for k in range(first, last + 1)}
    return bool(lacking)


def _segments(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The marker and the fields of each one that has data after it."""
    end = 0
    while (found := _SEGMENT.search(content, end)) and (end := found.end(1) + int.from_bytes(found[2])) < len(content):
        yield found[1], content[found.end() : end]


def _pixels(content: bytes, color: bool | None) -> NDArray[Any] | None:
    import cv2

    flags = cv2.IMREAD_UNCHANGED if color is None else cv2.IMREAD_COLOR if color else cv2.IMREAD_GRAYSCALE
    try:
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:  # it is empty, or claims a vast size
        return None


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
