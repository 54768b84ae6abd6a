"""One array as Caffe stores it: a blob in a message, or a mean file."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError, located, shape_text
from netrun.formats import schema
from netrun.formats.files import PathLike, accessing, read_binary
from netrun.formats.limits import MOST_AXES, MOST_VALUES
from netrun.formats.schema import Message

Floats = NDArray[np.floating]

_OLD_AXES = "num", "channels", "height", "width"
_RAW_TYPES = {"DOUBLE": "<f8", "FLOAT": "<f4", "FLOAT16": "<f2"}


@dataclass(frozen=True)
class StoredArray:
    values: Floats
    four_axes: bool  # the old form, whose shape is padded with ones on the left

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.values.shape == ((1,) * (4 - len(shape)) + shape if self.four_axes else shape)


def to_array(blob: Message) -> StoredArray:
    """Returns the values of a StoredBlob or a BlobProto."""
    if not isinstance(blob, schema.StoredBlob):
        blob = schema.StoredBlob.FromString(blob.SerializeToString())
    four_axes = any(map(blob.HasField, _OLD_AXES))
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


def old_axes(shape: tuple[int, ...]) -> dict[str, int]:
    """Returns the fields in which a blob of the old form has its four sides."""
    return dict(zip(_OLD_AXES, shape, strict=True))


def read_mean(path: PathLike, npy: bool | None = None) -> Floats:
    """Returns the mean in a .binaryproto or, by default if it is so named, a .npy, as channels x height x width."""
    npy = Path(path).suffix.lower() == ".npy" if npy is None else npy
    mean = _read_npy_mean(path) if npy else read_blob(path, "mean file (.binaryproto)")
    if mean.ndim < 3 or mean.size != math.prod(mean.shape[-3:]):
        raise FileError(f"{path} is not a mean file: its shape is {shape_text(mean.shape)}, not that of one image")
    return mean.reshape(mean.shape[-3:])


def _read_npy_mean(path: PathLike) -> Floats:
    """Returns an array of at least three axes. The file may have one channel's image, or a value for each channel."""
    try:
        with accessing(path):
            mean = np.lib.format.open_memmap(path, "r").view(np.ndarray).astype(np.float32, casting="same_kind")
    except (ValueError, TypeError):
        raise FileError(f"{path} is not a .npy file of numbers; netrun never loads pickled objects") from None
    if not mean.size or (mean.ndim > 2 and mean.shape[-1] == 3 and mean.shape[-3] > 4):
        raise FileError(f"{path} is {shape_text(mean.shape)}, but a mean image is channels x height x width")
    return mean.reshape(-1, 1, 1) if mean.ndim < 2 else mean[None]


def mean_bytes(mean: Floats, npy: bool = False) -> bytes:
    """Returns the content of a mean file. A .binaryproto has the four old axes, which scripts read by name."""
    if npy:
        np.save(content := io.BytesIO(), mean)
        return content.getvalue()
    return schema.StoredBlob(**old_axes((1, *mean.shape)), data=[mean.astype("<f4").tobytes()]).SerializeToString()
