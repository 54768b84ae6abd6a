"""A netrun net that computes some of the layers' outputs, and runs only the layers that those need."""

from collections.abc import Mapping, Sequence

import numpy as np

from netrun.backends import Backend
from netrun.dnn import dialect
from netrun.dnn.layers import Floats, Layer, Pin, as_matrix
from netrun.errors import require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import StoredArray
from netrun.layer_types import Context, LayerType, make_layer
from netrun.net import Net


class PartialNet:
    """Runs as far as the layers whose numbers are `wanted`. `inputs` give the first shapes."""

    def __init__(
        self, layers: Sequence[Layer], wanted: Sequence[int], inputs: Mapping[int, Floats], backend: Backend
    ) -> None:
        needed = set(wanted)
        for number in reversed(range(len(layers))):
            needed.update(pin.layer for pin in layers[number].sources if number in needed)
        self._layers = {layers[number].name: layers[number] for number in sorted(needed - {0})}
        used = sorted({pin.output for layer in self._layers.values() for pin in layer.sources if not pin.layer})
        message, lines = schema.NetParameter(), {}
        for index in used:
            require(index in inputs, f"call setInput for {layers[0].spec.top[index]!r} before forward")
            top, shape = _blob(Pin(0, index)), {"dim": inputs[index].shape}
            message.layer.add(name=top, type="Input", top=[top], input_param={"shape": [shape]})
        for number in sorted(needed - {0}):
            layer, tops = layers[number], _tops(layers, number)
            lines[len(message.layer)], bottoms = layer.line, map(_blob, layer.sources)
            message.layer.add(name=layer.name, type=layer.type, bottom=bottoms, top=tops, **layer.options)
        definition = NetDefinition(message, layers[0].path, lines)
        keep = [top for number in wanted for top in _tops(layers, number)]
        self._net = Net(definition, schema.TEST, weights=self._load, keep=keep, backend=backend, make=self._make)
        self._inputs = {index: self._net.blobs[_blob(Pin(0, index))] for index in used}
        self._outputs = {number: [self._net.blobs[top] for top in _tops(layers, number)] for number in wanted}

    def run(self, inputs: Mapping[int, Floats]) -> None:
        for index, blob in self._inputs.items():
            blob.reshape(*inputs[index].shape)
            blob.values.give(inputs[index])
        self._net.run_batch()

    def results(self, number: int, most: int | None = None) -> tuple[Floats, ...]:
        """Returns copies of a layer's outputs."""
        return tuple(as_matrix(blob.read()) for blob in self._outputs[number][:most])

    def _make(self, spec: Message, context: Context) -> LayerType:
        layer = self._layers.get(spec.name)
        return dialect.make(layer, spec, context) if layer else make_layer(spec, context)

    def _load(self, net: Net) -> None:
        """OpenCV takes weights of any shape that have the right number of values."""
        stored = {}
        for name, blobs in net.params.items():
            layer = self._layers[name]
            require(layer.weights, f"{layer.place}: it has no weights, from a caffemodel or through its `blobs`")
            stored[name] = [
                StoredArray(np.reshape(array, blob.shape) if array.size == blob.count else array, four_axes=False)
                for array, blob in zip(layer.weights, blobs, strict=False)
            ]
        net.parameters.load(stored, "the weights")


def _blob(pin: Pin) -> str:
    return f"output {pin.output} of layer {pin.layer}"


def _tops(layers: Sequence[Layer], number: int) -> list[str]:
    """A layer that names no tops still has outputs."""
    spec = layers[number].spec
    return [_blob(Pin(number, output)) for output in range(len(spec.top or spec.bottom))]
