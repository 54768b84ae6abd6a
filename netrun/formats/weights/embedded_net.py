"""Reads the definition of the net that a caffemodel was saved from, out of the caffemodel itself."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from netrun.errors import FileError, located
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.definitions.unknown_names import LAYER_TYPES
from netrun.formats.definitions.upgrade import upgrade_net
from netrun.formats.files import read_bytes
from netrun.formats.schema import Message
from netrun.formats.weights.hdf5_snapshots import is_hdf5

FORKS_FIELDS = 28274  # netrun numbers them from here, unlike any fork


def read_embedded(path: Path) -> NetDefinition:
    """Returns the net without its weights, its phase, or the Split layers that Caffe added."""
    lacking = f"{path} does not hold a definition of its net that can be read; give the prototxt too"
    if is_hdf5(path):
        raise FileError(lacking)
    try:
        saved = schema.NetParameter.FromString(read_bytes(path))
    except DecodeError:
        raise FileError(lacking) from None
    for layer in *saved.layer, *saved.layers, *(old.layer for old in saved.layers if old.HasField("layer")):
        layer.ClearField("blobs")
    with located(str(path)):
        upgraded, _ = upgrade_net(saved)
    if not all(layer.type for layer in upgraded.layer) or not any(layer.bottom for layer in upgraded.layer):
        raise FileError(lacking)

    net, sources = schema.NetParameter(name=upgraded.name or None), dict[str, str]()
    for layer in upgraded.layer:
        layer.bottom[:] = [sources.get(name, name) for name in layer.bottom]
        if layer.type == "Split" and layer.name.endswith("_split") and len(layer.bottom) == 1:
            sources.update(dict.fromkeys(layer.top, layer.bottom[0]))
        else:
            layer.top[:] = [sources.get(name, name) for name in layer.top]
            for name in "phase", "include", "exclude":
                layer.ClearField(name)
            net.layer.append(layer)
    if missing := _unmade(net):  # early caffemodels leave their inputs out
        net.layer.insert(0, schema.LayerParameter(name="input", type="Input", top=missing))
    return NetDefinition(net, path)


def _unmade(net: Message) -> list[str]:
    made, missing = set[str](), dict[str, None]()
    for layer in net.layer:
        missing.update(dict.fromkeys(name for name in layer.bottom if name not in made))
        made.update(layer.top)
    return list(missing)


def ambiguities(definition: NetDefinition) -> Iterator[str]:
    """Yields a message for each layer that may be misread: a caffemodel numbers its fields, and forks reuse numbers."""
    for index, layer in enumerate(definition.message.layer):
        for number in [*_doubtful(layer), *_misread(layer)][:1]:
            yield f"{definition.place(index)}: only its prototxt can tell what its field {number} means"


def _misread(layer: Message) -> list[int]:
    """The fields of a fork's layer that have been taken for those of one of Caffe's."""
    options = getattr(LAYER_TYPES.get(layer.type), "options", ())
    if not options or layer.DESCRIPTOR.fields_by_name[options[0]].number < FORKS_FIELDS:
        return []
    return [
        field.number for field, _ in layer.ListFields() if field.name.endswith("_param") and field.name not in options
    ]


def _doubtful(message: Message) -> Iterator[int]:
    unknown: Any = UnknownFieldSet(message)
    yield from (field.field_number for field in unknown)
    for field, value in message.ListFields():
        if field.name == "round_mode":  # a fork's ceil_mode has this number, and the opposite sense
            yield field.number
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _doubtful(part)
