"""Arrays to BlobProto and Datum messages, and back. Messages of a user's own caffe_pb2 are accepted too."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike, NDArray

from netrun.errors import DataError, also, located, require, shape_text
from netrun.formats import schema
from netrun.formats.datasets.datum import decode
from netrun.formats.schema import Message
from netrun.formats.weights import blobs
from netrun.pycaffe.proto import caffe_pb2


@also(ValueError)
def blobproto_to_array(blob: Message, return_diff: bool = False) -> NDArray[np.float64]:
    """The blob's data, or its diff, in the blob's shape."""
    if return_diff:
        shape = {field.name: value for field, value in blob.ListFields() if not field.name.endswith(("data", "diff"))}
        blob = type(blob)(data=blob.diff, double_data=blob.double_diff, **shape)
    return blobs.to_array(blob).values.astype(np.float64)


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> Message:
    data, stored = np.asarray(arr), schema.StoredBlob()
    if diff is not None:
        diff = np.asarray(diff)
        require(diff.size == data.size, f"the data is {shape_text(data.shape)}, but the diff {shape_text(diff.shape)}")
    blobs.store(stored, data, diff)
    return caffe_pb2.BlobProto.FromString(stored.SerializeToString())


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[NDArray[np.float64]]:
    try:
        return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))
    except DecodeError:
        with also(DecodeError):
            raise DataError("the bytes are not a BlobProtoVector, or are cut short") from None


@also(ValueError)
def array_to_datum(arr: NDArray[Any], label: int | None = None) -> Message:
    """A record of a channels x height x width array: bytes if that is uint8, else floats."""
    require(arr.ndim == 3, f"a datum is channels x height x width, but the array is {shape_text(arr.shape)}")
    channels, height, width = arr.shape
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": arr.astype(float).ravel().tolist()}
    label = int(label) if isinstance(label, bool | np.bool_) else label
    try:
        return schema.Datum(channels=channels, height=height, width=width, label=label, **values)
    except (TypeError, ValueError) as error:
        with also(type(error)):
            raise DataError(f"a datum's label is a 32-bit integer, not {label!r}") from None


@also(ValueError)
def datum_to_array(datum: Message) -> NDArray[Any]:
    """The record's channels x height x width array, uint8 or float64. An encoded image is decoded, to BGR."""
    with located("cannot read the datum"):
        image, _ = decode(datum.SerializeToString())
    return image.astype(np.uint8 if image.dtype == np.uint8 else np.float64, order="C")
