"""Weights files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from netrun.errors import FileError, located
from netrun.formats import schema
from netrun.formats.files import SWAPPED, PathLike, accessing, is_text, read_bytes
from netrun.formats.limits import MOST_LAYERS, MOST_WEIGHT_BYTES
from netrun.formats.outputs import write_whole
from netrun.formats.schema import Message
from netrun.formats.weights import blobs, hdf5_snapshots
from netrun.formats.weights.blobs import Floats, StoredArray

SIZE_LIMIT = MOST_WEIGHT_BYTES

_NUMBER, _SIZED = 0, 2  # protobuf's wire types
_LAYER_KINDS = {100: schema.StoredLayer, 2: schema.StoredV1Layer}  # by their fields in a net
_OTHER_FILES = {
    b"PK\3\4": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"\x08": "a solverstate, a mean file or an ONNX model",  # these start with a number, and a net with a name or layer
}


def read_weights(path: PathLike) -> Mapping[str, Sequence[StoredArray | None]]:
    """The arrays of each layer that has any, by name, from a caffemodel of any age or fork."""
    if hdf5_snapshots.is_hdf5(path):
        return hdf5_snapshots.read_weights(path)
    weights = {}
    for layer in _layers(path):
        if layer.blobs:
            name = layer.name.decode(errors="replace")
            with located(f"{path}: layer {name!r}"):
                weights[name] = _in_todays_order(layer, [blobs.to_array(blob) for blob in layer.blobs])
    return weights


def _in_todays_order(layer: Message, arrays: list[StoredArray]) -> list[StoredArray]:
    """The BatchNorm of DIGITS (NVIDIA's fork, to 0.15) has its scale and bias first, and each as 1 x C x 1 x 1."""
    if getattr(layer, "type", None) != b"BatchNorm" or len(arrays) != 5:
        return arrays
    if arrays[4].values.size == 1 and arrays[2].values.shape != (1,):
        arrays = [*arrays[2:], *arrays[:2]]
    return [StoredArray(array.values.ravel(), four_axes=False) for array in arrays]


def _layers(path: PathLike) -> Iterator[Message]:
    """They are counted first and then parsed one at a time, so that the whole file is never in memory."""
    head = read_bytes(path, 4096)
    if is_text(head):
        raise FileError(f"{path} is text, so it is no caffemodel; if it is a prototxt, {SWAPPED}")
    for mark, other in _OTHER_FILES.items():
        if head.startswith(mark):
            raise FileError(f"{path} is not a caffemodel; it looks like {other}")
    with accessing(path), Path(path).open("rb") as file:
        try:
            places = list(_places(file, path))
            if not places:
                raise FileError(f"{path} holds no layers, so it is not a caffemodel")
            for kind, start, size in places:
                file.seek(start)
                layer = kind.FromString(file.read(size))
                yield layer.layer if kind is schema.StoredV1Layer and layer.HasField("layer") else layer
        except DecodeError:
            raise FileError(f"{path} is not a caffemodel, or is cut short or damaged") from None


def _places(file: BinaryIO, path: PathLike) -> Iterator[tuple[Any, int, int]]:
    """Each layer's kind of message, start and size."""
    end = os.fstat(file.fileno()).st_size
    if end > MOST_WEIGHT_BYTES:
        raise FileError(f"{path} is past the limit of 2 GiB for a caffemodel")
    for _ in range(2 * MOST_LAYERS):  # Caffe saves the Split layers that it adds, too
        if file.tell() == end:
            return
        field, wire_type = divmod(read_varint(file), 8)
        if not field or wire_type not in (_NUMBER, _SIZED, 5):
            raise DecodeError
        size = 4 if wire_type == 5 else read_varint(file) * (wire_type == _SIZED)
        start, kind = file.tell(), _LAYER_KINDS.get(field) if wire_type == _SIZED else None
        if start + size > end:
            if kind and size <= MOST_WEIGHT_BYTES:
                raise FileError(f"{path} is cut short: it has {end:,} bytes, but a layer ends at {start + size:,}")
            raise DecodeError
        if kind:
            yield kind, start, size
        file.seek(start + size)
    raise FileError(f"{path} is past the limit of {2 * MOST_LAYERS:,} layers for a caffemodel")


def read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError


def write_weights(
    path: PathLike, name: str, layers: Iterable[tuple[Message, Iterable[tuple[Floats, Floats | None]]]]
) -> None:
    """Write each layer's definition with its (data, diff) arrays."""
    net = schema.StoredNet(name=name.encode())
    for definition, arrays in layers:
        layer = net.layer.add()
        layer.MergeFromString(definition.SerializeToString())
        layer.ClearField("blobs")
        for data, diff in arrays:
            blobs.store(layer.blobs.add(), data, diff)
    write_whole(path, net.SerializeToString())
