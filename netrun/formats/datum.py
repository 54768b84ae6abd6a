"""Database records."""

import numpy as np
from google.protobuf.message import DecodeError

from netrun.errors import DataError, shape_text
from netrun.formats import images, schema
from netrun.formats.images import Image
from netrun.formats.schema import Message

# float_data is stored as a tag before each value. NumPy handles that form many times faster than protobuf does.
_TAGGED_FLOAT, _FLOAT_TAG = np.dtype([("tag", "u1"), ("value", "<f4")]), 6 << 3 | 5


def encode(image: Image, label: int | None = None) -> bytes:
    channels, height, width = image.shape
    datum = schema.Datum(channels=channels, height=height, width=width, label=label)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
        return datum.SerializeToString()
    floats = np.empty(image.shape, _TAGGED_FLOAT)
    floats["tag"], floats["value"] = _FLOAT_TAG, image
    return datum.SerializeToString() + floats.tobytes()


def encode_file(content: bytes, label: int) -> bytes:
    """A record that holds an image file."""
    return schema.Datum(data=content, label=label, encoded=True).SerializeToString()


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
        return images.decode(content, color), datum.label
    shape = channels, height, width = datum.channels, datum.height, datum.width
    values: Image = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != channels * height * width:
        raise DataError(f"its shape is {shape_text(shape)}, but it holds {values.size} values")
    return values.reshape(shape), datum.label
