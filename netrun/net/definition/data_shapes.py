"""The shapes that a net's data layers would give, found without running them, and whether or not the data is there."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from netrun.data.batches import Place
from netrun.data.database import DatabaseImages, open_database
from netrun.data.hdf5 import Hdf5Batcher
from netrun.data.image_list import ListedImages
from netrun.errors import NetrunError, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import resolve
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import read_mean
from netrun.layer_types import Context, LayerType, make_layer
from netrun.plan.graph import Shape, Value

InputShapes = Mapping[str | int, Shape]  # by a blob's name, or by its position among the data layers' tops

IMAGE_LAYERS = ("Data", "ImageData", "WindowData")
SAMPLED = 8  # records that stand for a database


def brings_data(spec: Message) -> bool:
    """Whether the layer's tops come from outside the net: from files, from a program or from a Python layer."""
    return bool(spec.top) and not spec.bottom and spec.type not in ("Parameter", "DummyData")


def data_layers(specs: Sequence[Message]) -> list[Message]:
    """DummyData is a constant where there is other data, and the data where there is none."""
    return list(filter(brings_data, specs)) or [spec for spec in specs if spec.type == "DummyData"]


def by_name(given: InputShapes | None, specs: Sequence[Message]) -> dict[str, Shape]:
    """Besides the inputs, the tops of Python layers and of unknown ones can be given shapes."""
    inputs = [top for spec in data_layers(specs) for top in spec.top]
    opaque = (spec for spec in specs if spec.type == "Python" or spec.type not in LayerType.types)
    known, shapes = [*inputs, *(top for spec in opaque for top in spec.top)], {}
    for key, shape in (given or {}).items():
        if isinstance(key, int):
            require(key < len(inputs), f"there are more input shapes than the net's {len(inputs)} inputs")
        name = inputs[key] if isinstance(key, int) else key
        require(name in known, f"the net has no input {name!r}{suggestion(name, known, listing=True)}")
        require(name not in shapes, f"the input {name!r} is given two shapes")
        shapes[name] = tuple(shape)
    return shapes


def batched(spec: Message) -> Message | None:
    """The part of a data layer's definition that has its batch_size."""
    parts = (part for field, part in spec.ListFields() if field.name.endswith("_param"))
    return next((part for part in parts if hasattr(part, "batch_size")), None)


def color_of(spec: Message) -> bool | None:
    """Whether an image layer makes its images BGR (True) or grey (False). None leaves that to the records."""
    if spec.type != "Data":
        return spec.type == "WindowData" or spec.image_data_param.is_color
    if spec.transform_param.force_color or spec.data_param.force_encoded_color:
        return True
    return False if spec.transform_param.force_gray else None


def record_shapes(spec: Message, path: Path) -> list[Shape]:
    """Those of an image layer's first images, before they are cropped. There are none if nothing tells."""
    color, listed, transform = color_of(spec), spec.image_data_param, spec.transform_param
    if spec.type == "WindowData":
        return [(3, transform.crop_size, transform.crop_size)]
    if listed.new_height:
        return [(3 if color else 1, listed.new_height, listed.new_width)]
    with suppress(NetrunError):
        return [read_mean(resolve(transform.mean_file, path)).shape]
    with suppress(NetrunError):
        if spec.type == "Data":
            database = open_database(resolve(spec.data_param.source, path))
            stored = DatabaseImages(database, color)
            return [stored.load(record)[0].shape for record in itertools.islice(database.items(), SAMPLED)]
        files = ListedImages(resolve(listed.source, path), listed.root_folder, path, bool(color), (0, 0), False)
        return [files.load(record)[0].shape for record in files.find(Place(0, b""), 1, 0)[0]]
    return []


def top_shapes(spec: Message, path: Path, given: Mapping[str, Shape]) -> list[Shape | None]:
    """For a data layer; None where nothing tells. A shape that is given for its first top sets the batch.

    A type of layer whose definition says enough has a class method `stated_shapes(definition)`.
    """
    if all(top in given for top in spec.top):
        return [given[top] for top in spec.top]
    first, part = given.get(spec.top[0]), batched(spec)
    batch = first[0] if first else part.batch_size if part else 0
    shapes: Sequence[Shape | None] = []
    if stated := getattr(LayerType.types.get(spec.type), "stated_shapes", None):
        shapes = stated(spec)
    elif spec.type in ("DummyData", "SyntheticData", "MemoryData") or (spec.type == "Input" and spec.input_param.shape):
        layer: Any = make_layer(spec, Context(path, schema.TEST, 0))
        shapes = [value.shape for value in layer.emit(_Tops())]
    elif spec.type == "HDF5Data":
        with suppress(NetrunError):
            rows = Hdf5Batcher(resolve(spec.hdf5_data_param.source, path), list(spec.top), False).shapes
            shapes = [(batch, *rows[top]) for top in spec.top]
    elif spec.type in IMAGE_LAYERS:
        image = None if first else _image_shape(spec, path)
        shapes = [image and (batch, *image), (batch,)]
    known = {**dict(zip(spec.top, shapes, strict=False)), **given}
    return [_deployed(top, batch, path) if known.get(top) is None else known[top] for top in spec.top]


class _Tops:
    """As much of a Builder as the layers need that state their shapes."""

    def input(self, top: int, shape: Shape, default: float = 0) -> Value:
        return Value(shape)

    def feed(self, shape: Shape) -> Value:
        return Value(shape)


def _image_shape(spec: Message, path: Path) -> Shape | None:
    side, color = spec.transform_param.crop_size, color_of(spec)
    if side and spec.type == "ImageData":
        return 3 if color else 1, side, side
    for channels, *sides in record_shapes(spec, path):
        return (channels, side, side) if side else (channels, *sides)
    if deployed := _deployed(spec.top[0], 1, path):
        return (*deployed[1:2], side, side) if side else deployed[1:]
    means = len(spec.transform_param.mean_value)
    return (1 if color is False else means if means > 1 else 3, side, side) if side else None


def _deployed(blob: str, batch: int, path: Path) -> Shape | None:
    """By custom, a training net has its deploy.prototxt beside it, which states the input's shape."""
    with suppress(NetrunError):
        for spec in read_net(path.with_name("deploy.prototxt")).message.layer:
            if spec.type == "Input" and (shape := dict(zip(spec.top, spec.input_param.shape, strict=False)).get(blob)):
                return (batch, *shape.dim[1:]) if batch else tuple(shape.dim)
    return None


def input_layer(name: str, shapes: Mapping[str, Shape]) -> Message:
    stated = [{"dim": shape} for shape in shapes.values()]
    return schema.LayerParameter(name=name, type="Input", top=list(shapes), input_param={"shape": stated})


def unknown_shape(blob: str) -> str:
    return f"nothing tells the shape of {blob!r}; give it, as in --input-shape {blob}=1,3,224,224"
