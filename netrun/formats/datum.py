"""Database records."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from netrun.errors import DataError, shape_text
from netrun.formats import schema
from netrun.formats.schema import Message

Image = NDArray[Any]  # channels x height x width, uint8 or float32


def encode(image: NDArray[np.uint8], label: int) -> bytes:
    channels, height, width = image.shape
    datum = schema.Datum(channels=channels, height=height, width=width, data=image.tobytes(), label=label)
    return datum.SerializeToString()


def _parse(record: bytes) -> Message:
    try:
        return schema.Datum.FromString(record)
    except DecodeError:
        raise DataError("it is damaged, or is not a Datum") from None


def is_encoded(record: bytes) -> bool:
    return _parse(record).encoded


def decode(record: bytes, color: bool | None = None) -> tuple[Image, int]:
    """The record's image and label. `color` forces an encoded image to BGR (True) or grey (False)."""
    datum = _parse(record)
    content = datum.data
    if datum.encoded:
        return _decompress(content, color), datum.label
    shape = channels, height, width = datum.channels, datum.height, datum.width
    values: Image = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != channels * height * width:
        raise DataError(f"its shape is {shape_text(shape)}, but it holds {values.size} values")
    return values.reshape(shape), datum.label


def _decompress(content: bytes, color: bool | None) -> Image:
    import cv2  # slow to import, and raw records do not need it

    flags = {None: cv2.IMREAD_UNCHANGED, True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE}[color]
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content else None
    if image is None:
        raise DataError("its image cannot be decoded")
    if image.dtype != np.uint8:
        raise DataError("its image has more than 8 bits a channel; set force_color or force_gray to convert it")
    return np.atleast_3d(image).transpose(2, 0, 1)
