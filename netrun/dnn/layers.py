"""A Caffe net as OpenCV lists it: layers that are known by number and by name, each with its own weights.

Blobs have no names here. An in-place layer has its own output, so the one before it can be asked for too.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.errors import DefinitionError, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net_loosely
from netrun.formats.definitions.tokens import tokens
from netrun.formats.files import PathLike
from netrun.formats.schema import Message
from netrun.formats.weights import caffemodel
from netrun.layer_types import type_of
from netrun.layer_types.convolution import Convolution
from netrun.layer_types.data.inputs import Input
from netrun.layer_types.forks.excitation import Axpy
from netrun.layer_types.forks.normalization import Normalize
from netrun.layer_types.linear import InnerProduct
from netrun.layer_types.normalization import BatchNorm

Floats = NDArray[np.float32]


class Pin(NamedTuple):
    """One output of a layer. Those of layer 0 are the net's inputs."""

    layer: int
    output: int


def as_matrix(values: ArrayLike) -> Floats:
    """Returns a copy with at least two axes, as everything in OpenCV 4 has."""
    array = np.array(values, np.float32, order="C")
    return array if array.ndim > 1 else array.reshape(-1, 1)


class Layer:
    """What `Net.getLayer` returns. To change its weights, assign a list to `blobs`."""

    def __init__(self, spec: Message, path: Path, line: int = 0) -> None:
        self.name, self.type, self.spec, self.path, self.line = spec.name, spec.type, spec, path, line
        self.place = f"{path}:{line}: layer {spec.name!r}"
        self.sources: list[Pin] = []
        self.weights: list[NDArray[Any]] = []
        self.edits = 0  # how often the weights have been replaced
        self.unknown_options: dict[str, str] = {}  # those that Caffe's schema lacks, as they were written
        self.custom: Any = None  # the instance of its registered class, once it has run

    @property
    def options(self) -> dict[str, Message]:
        """Its blocks of options, by name. OpenCV reads no other settings, such as a phase."""
        return {field.name: block for field, block in self.spec.ListFields() if field.name.endswith("_param")}

    @property
    def blobs(self) -> tuple[Floats, ...]:
        """Copies of the weights."""
        blobs = tuple(map(as_matrix, self.weights))
        if type_of(self.spec) is not InnerProduct:
            return blobs
        outputs = self.spec.inner_product_param.num_output
        return tuple(blob.reshape(1 if slot else outputs, -1) for slot, blob in enumerate(blobs))

    @blobs.setter
    def blobs(self, arrays: Iterable[ArrayLike]) -> None:
        self.weights, self.custom = list(map(as_matrix, arrays)), None
        self.edits += 1

    def outputNameToIndex(self, outputName: str) -> int:
        """Returns the number of the net's input of that name, or -1. Other layers than the first always give 0."""
        tops = list(self.spec.top)
        return 0 if self.type else tops.index(outputName) if outputName in tops else -1


def read_layers(prototxt: PathLike, weights: PathLike | None) -> list[Layer]:
    """Returns the layers of every phase, after one that stands for all the inputs."""
    definition, text = read_net_loosely(prototxt)
    stored = defaultdict[str, list[list[NDArray[Any]]]](list)
    for name, arrays in caffemodel.read_layers(weights) if weights else ():
        stored[name].append([array.values for array in arrays])
    inputs = Layer(schema.LayerParameter(name="_input"), definition.path)
    layers, pins = {inputs.name: inputs}, dict[str, Pin]()
    unknown = dict(zip(definition.lines, _unknown_options(text), strict=False))
    for index, spec in enumerate(definition.message.layer):
        if type_of(spec) is Input:
            pins.update((top, Pin(0, number)) for number, top in enumerate(spec.top, len(inputs.spec.top)))
            inputs.spec.MergeFrom(schema.LayerParameter(top=spec.top, input_param=spec.input_param))
            continue
        if missing := [name for name in spec.bottom if name not in pins]:
            problem = f"no earlier layer makes the bottom {missing[0]!r}{suggestion(missing[0], pins)}"
            raise DefinitionError(f"{definition.place(index)}: {problem}")
        for part, values in _parts(spec, stored[spec.name].pop(0) if stored[spec.name] else []):
            names = (part.name + f"_{repeat}" * bool(repeat) for repeat in itertools.count())
            part.name = next(name for name in names if name not in layers)
            layer = Layer(part, definition.path, definition.lines.get(index, 0))
            layer.sources, layer.weights = [pins[name] for name in part.bottom], values
            layer.unknown_options = unknown.get(index, {})
            pins.update((top, Pin(len(layers), number)) for number, top in enumerate(part.top))
            layers[layer.name] = layer
    require(len(layers) > 1, f"{prototxt}: the net has no layers")
    return list(layers.values())


def _parts(spec: Message, weights: list[NDArray[Any]]) -> Iterator[tuple[Message, list[NDArray[Any]]]]:
    """The layers that OpenCV makes of one of Caffe's, with their weights."""
    kind, name, bottoms, tops = type_of(spec), spec.name, list(spec.bottom), list(spec.top)
    new, normalization = schema.LayerParameter, spec.batch_norm_param
    if kind is Convolution and len(bottoms) == len(tops):  # each is named after its top
        for bottom, top in zip(bottoms, tops, strict=True):
            options = spec.convolution_param
            yield new(name=top, type=spec.type, bottom=[bottom], top=[top], convolution_param=options), weights
    elif kind is Axpy and len(bottoms) == 3:  # it scales the last bottom, where SENet's Caffe scales the second
        gate, second, last = bottoms
        yield new(name=f"{name}/scale", type="Scale", bottom=[last, gate], top=tops), []
        yield new(name=name, type="Eltwise", bottom=[*tops, second], top=tops), []
    elif kind is BatchNorm and normalization.HasField("use_global_stats") and not normalization.use_global_stats:
        yield new(name=f"{name}/mvn", type="MVN", bottom=bottoms, top=tops, mvn_param={"eps": normalization.eps}), []
        spec.bottom[:], normalization.use_global_stats = tops, True
        neutral = [np.full_like(array, value) for array, value in zip(weights, (0, 1, 1), strict=False)]
        yield spec, neutral + weights[3:]
    elif kind is Normalize and not weights:
        yield spec, [np.ones(1)]
    else:
        yield spec, weights


def _unknown_options(text: str) -> Iterator[dict[str, str]]:
    """For each layer in a prototxt, the values of the fields that the schema lacks, by their own names."""
    enclosing: list[Any] = [schema.NetParameter.DESCRIPTOR]  # None for a block that the schema lacks
    options, name, field, previous = dict[str, str](), "", None, ""
    for token, _ in tokens(text):
        if token in "{<":
            enclosing.append(field and field.message_type)
            options = {} if len(enclosing) == 2 else options
        elif token in "}>":
            if (closed := enclosing.pop()) and len(enclosing) == 1 and "bottom" in closed.fields_by_name:
                yield options
        elif previous == ":":
            if not field and len(enclosing) > 1:
                options[name] = token.strip("\"'")
        elif token != ":":
            name, field = token, enclosing[-1] and enclosing[-1].fields_by_name.get(token)
        previous = token
