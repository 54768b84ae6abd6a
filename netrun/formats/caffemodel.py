"""Weights files."""

from collections.abc import Iterable, Mapping, Sequence

from netrun.errors import FileError, located
from netrun.formats import blobs, hdf5_snapshots, schema
from netrun.formats.blobs import Floats, StoredArray
from netrun.formats.files import PathLike, read_binary, write_whole
from netrun.formats.schema import Message

SIZE_LIMIT = 2**31 - 1  # protobuf's, in bytes


def read_weights(path: PathLike) -> Mapping[str, Sequence[StoredArray | None]]:
    """The arrays of each layer that has any, by name, from a caffemodel of any age."""
    if hdf5_snapshots.is_hdf5(path):
        return hdf5_snapshots.read_weights(path)
    net = read_binary(path, schema.StoredNet, "caffemodel")
    layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
    if not layers:
        raise FileError(f"{path} holds no layers, so it is not a caffemodel")
    weights = {}
    for layer in layers:
        if layer.blobs:
            name = layer.name.decode(errors="replace")
            with located(f"{path}: layer {name!r}"):
                weights[name] = [blobs.to_array(blob) for blob in layer.blobs]
    return weights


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
