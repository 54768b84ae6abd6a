"""Arrays to stored blobs and back; mean files."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError, located, shape_text
from netrun.formats import schema
from netrun.formats.files import PathLike, read_binary
from netrun.formats.limits import MOST_AXES, MOST_VALUES
from netrun.formats.schema import Message

Floats = NDArray[np.floating]

_RAW_TYPES = {"DOUBLE": "<f8", "FLOAT": "<f4", "FLOAT16": "<f2"}


@dataclass(frozen=True)
class StoredArray:
    values: Floats
    four_axes: bool  # the old form, whose shape is padded with ones on the left

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.values.shape == ((1,) * (4 - len(shape)) + shape if self.four_axes else shape)


def to_array(blob: Message) -> StoredArray:
    """Takes a StoredBlob or a BlobProto."""
    if not isinstance(blob, schema.StoredBlob):
        blob = schema.StoredBlob.FromString(blob.SerializeToString())
    four_axes = any(map(blob.HasField, ("num", "channels", "height", "width")))
    shape = (blob.num, blob.channels, blob.height, blob.width) if four_axes else tuple(blob.shape.dim)
    dtype, chunks = (np.dtype("<f8"), blob.double_data) if blob.double_data else (np.dtype("<f4"), blob.data)
    if not chunks and blob.HasField("raw_data"):
        raw_type = schema.enum_name(blob, "raw_data_type")
        if raw_type not in _RAW_TYPES:
            raise FileError(f"a blob holds values of the type {raw_type}")
        dtype, chunks = np.dtype(_RAW_TYPES[raw_type]), [blob.raw_data]
    if len(shape) > MOST_AXES or not 0 <= min(shape, default=0) <= math.prod(filter(None, shape)) <= MOST_VALUES:
        raise FileError(f"a blob cannot have the shape {shape_text(shape[: MOST_AXES + 1])}")
    content = b"".join(chunks)
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise FileError(f"a blob of shape {shape_text(shape)} holds {len(content) // dtype.itemsize} values")
    return StoredArray(np.frombuffer(content, dtype).reshape(shape), four_axes)


def store(blob: Message, data: Floats, diff: Floats | None = None) -> None:
    """Fill an empty StoredBlob."""
    blob.shape.SetInParent()
    blob.shape.dim.extend(data.shape)
    blob.data.append(data.astype("<f4", copy=False).tobytes())
    if diff is not None:
        blob.diff.append(diff.astype("<f4", copy=False).tobytes())


def read_blob(path: PathLike, description: str) -> Floats:
    blob = read_binary(path, schema.StoredBlob, description)
    with located(f"{path} is not a {description}"):
        return to_array(blob).values


def read_mean(path: PathLike) -> Floats:
    """A mean image, as channels x height x width."""
    mean = read_blob(path, "mean file (.binaryproto)")
    if mean.ndim < 3 or mean.size != math.prod(mean.shape[-3:]):
        raise FileError(f"{path} is not a mean file: its shape is {shape_text(mean.shape)}, not that of one image")
    return mean.reshape(mean.shape[-3:])
