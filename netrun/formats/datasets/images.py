"""Decodes, resizes and encodes images through OpenCV, as Caffe does, so colours are BGR.

OpenCV is imported late, as raw records do not need it.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, require

Image = NDArray[Any]  # channels x height x width, uint8 or float32

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker, and the length that follows it
_FILLER_BYTES = b"\x55\xaa\x00\xe7\x33\xcc\x0f\xf0"
_RESTART_INTERVAL, _FIRST_RESTART = b"\xff\xdd", 0xD0
_FRAMES, _SCAN = b"\xc0\xc1\xc2\xc9\xca", b"\xda"


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path takes as long to make as the read)
            return file.read()
    except OSError as error:
        raise DataError(f"cannot read its image: {error.strerror}") from None


def decode(content: bytes, color: bool | None = None) -> Image:
    """Returns an image file's pixels. `color` forces them to BGR (True) or grey (False)."""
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
    """Decodes a JPEG that lacks its end marker, which some writers leave out. Raises an error if it lacks more.

    The decoder tells: filler before the marker changes its picture only if it still wants data. It does not notice a
    missing scan, so those are counted.
    """
    content = content.rstrip(b"\xff")  # it would make a marker of what follows
    pixels = _pixels(content + JPEG_END, color)
    filled = (_pixels(content + filler + JPEG_END, color) for filler in _fillers(content))
    if pixels is not None and (
        _lacks_a_scan(content) or any(other is None or (other != pixels).any() for other in filled)
    ):
        raise DataError("its image is cut short")
    return pixels


def _fillers(content: bytes) -> list[bytes]:
    """Returns bytes that a decoder may take for more data. It may be waiting for any of eight restart markers."""
    runs = [bytes([byte]) * 4096 for byte in _FILLER_BYTES]  # each outlasts any blocks beyond the edge of the picture
    if _RESTART_INTERVAL not in content:
        return runs[:2]
    return [run + bytes([0xFF, marker]) + run for marker, run in enumerate(runs, _FIRST_RESTART)]


def _lacks_a_scan(content: bytes) -> bool:
    """Whether some of the components' 64 coefficients lack bits. Each scan of a progressive JPEG brings some."""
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
    """Resizes an image bilinearly. A size of 0 x 0 leaves the image as it is."""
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
