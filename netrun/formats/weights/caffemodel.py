"""Reads and writes caffemodels, a layer at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from netrun.errors import FileError, located
from netrun.formats import schema
from netrun.formats.files import SWAPPED, PathLike, accessing, is_text, open_binary, read_bytes
from netrun.formats.limits import MOST_LAYERS, MOST_WEIGHT_BYTES
from netrun.formats.outputs import Earlier, writing
from netrun.formats.schema import Message
from netrun.formats.weights import blobs, hdf5_snapshots, wire
from netrun.formats.weights.blobs import Floats, StoredArray

Saved = tuple[Floats | StoredArray, Floats | None]  # a blob's data and diff

SIZE_LIMIT = MOST_WEIGHT_BYTES

_LAYER_KINDS: dict[int | None, Any] = {100: schema.StoredLayer, 2: schema.StoredV1Layer}  # by their fields
_OTHER_FILES = {
    b"PK\3\4": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    # These start with a number, and a net with a name or a layer.
    b"\x08": "a solverstate, a mean file, or an ONNX model, which `netrun convert` makes into a caffemodel",
}


def read_weights(path: PathLike) -> Mapping[str, Sequence[StoredArray | None]]:
    """The arrays of each layer that has any, by name, from a caffemodel of any age or fork."""
    if hdf5_snapshots.is_hdf5(path):
        return hdf5_snapshots.read_weights(path)
    return dict(read_layers(path))


def read_layers(path: PathLike) -> Iterator[tuple[str, list[StoredArray]]]:
    """Yields the name and arrays of each layer that has any, in order. Names may repeat."""
    for layer in _layers(path):
        if layer.blobs:
            name = layer.name.decode(errors="replace")
            with located(f"{path}: layer {name!r}"):
                arrays = [blobs.to_array(blob) for blob in layer.blobs]
            yield name, _in_todays_order(layer, arrays)


def read_extra(path: PathLike, name: str) -> bytes:
    """The field of that name which netrun may have added to the weights, or no bytes. See StoredNet."""
    if hdf5_snapshots.is_hdf5(path):
        return hdf5_snapshots.read_extra(path, name)
    with accessing(path), Path(path).open("rb") as file, suppress(DecodeError):  # `read_weights` reports damage
        for number, _, size in wire.find_fields(file):
            if number == schema.StoredNet.DESCRIPTOR.fields_by_name[name].number and size <= MOST_WEIGHT_BYTES:
                return file.read(size)
    return b""


def _in_todays_order(layer: Message, arrays: list[StoredArray]) -> list[StoredArray]:
    """Reorders a BatchNorm of DIGITS (NVIDIA's fork, to 0.15): it has its scale and bias first, as 1 x C x 1 x 1."""
    if getattr(layer, "type", None) != b"BatchNorm" or len(arrays) != 5:
        return arrays
    if arrays[4].values.size == 1 and arrays[2].values.shape != (1,):
        arrays = [*arrays[2:], *arrays[:2]]
    return [StoredArray(array.values.ravel(), four_axes=False) for array in arrays]


def _layers(path: PathLike) -> Iterator[Message]:
    """Yields the file's layers, which are counted first and then parsed one at a time."""
    head = read_bytes(path, 4096)
    if is_text(head):
        raise FileError(f"{path} is text, so it is no caffemodel; if it is a prototxt, {SWAPPED}")
    for mark, other in _OTHER_FILES.items():
        if head.startswith(mark):
            raise FileError(f"{path} is not a caffemodel; it looks like {other}")
    with accessing(path), open_binary(path) as file:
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
    end = file.seek(0, os.SEEK_END)
    if end > MOST_WEIGHT_BYTES:
        raise FileError(f"{path} is past the limit of 2 GiB for a caffemodel")
    for count, (number, start, size) in enumerate(wire.find_fields(file), 1):
        if count >= 2 * MOST_LAYERS:  # Caffe saves the Split layers that it adds, too
            raise FileError(f"{path} is past the limit of {2 * MOST_LAYERS:,} layers for a caffemodel")
        if (kind := _LAYER_KINDS.get(number)) and size <= MOST_WEIGHT_BYTES:
            if start + size > end:
                raise FileError(f"{path} is cut short: it has {end:,} bytes, but a layer ends at {start + size:,}")
            yield kind, start, size


def write_weights(
    path: PathLike, name: str, layers: Iterable[tuple[Message, Iterable[Saved]]], **extras: bytes
) -> None:
    """Writes each layer's definition with its blobs, in place of any earlier file. No array is copied."""

    def pieces() -> Iterator[Any]:
        yield schema.StoredNet(name=name.encode()).SerializeToString()
        for definition, arrays in layers:
            layer = schema.StoredLayer.FromString(definition.SerializeToString())
            layer.ClearField("blobs")
            parts = [layer.SerializeToString()]
            for data, diff in arrays:
                parts += wire.field(layer, "blobs", _blob_pieces(data, diff))
            yield from wire.field(schema.StoredNet, "layer", parts)
        yield schema.StoredNet(**{name: content or None for name, content in extras.items()}).SerializeToString()

    with writing(path, earlier=Earlier.REPLACE) as place:
        wire.write_pieces(place, pieces())


def _blob_pieces(data: Floats | StoredArray, diff: Floats | None) -> wire.Pieces:
    values, padded = (data.values, data.four_axes) if isinstance(data, StoredArray) else (data, False)
    # If ones may have been put before its shape, its true number of axes is unknown, and the old form fits any.
    shape = blobs.old_axes(values.shape) if padded and len(values) == 1 else {"shape": {"dim": values.shape}}
    pieces = [schema.StoredBlob(**shape).SerializeToString()]
    for name, array in ("data", values), ("diff", diff):
        if array is not None:
            pieces += wire.field(schema.StoredBlob, name, [wire.raw(array.astype("<f4", copy=False))])
    return pieces
