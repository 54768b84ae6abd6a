"""Layers that a script defines in OpenCV's way, with `getMemoryShapes` and `forward`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from netrun.dnn.layers import Layer, as_matrix
from netrun.errors import require, shape_text
from netrun.formats.schema import Message
from netrun.layer_types import Context
from netrun.layer_types.base import ANY
from netrun.layer_types.on_host.host import Blobs, HostLayer

_classes = defaultdict[str, list[Callable[..., Any]]](list)  # by type; the last is in force


def registerLayer(type: str, kind: Callable[..., Any]) -> None:
    """Have `kind(params, blobs)` make the layers of this type, in place of any built-in one."""
    _classes[type].append(kind)


def unregisterLayer(type: str) -> None:
    del _classes[type][-1:]


def is_custom(layer: Layer) -> bool:
    return layer.custom is not None or bool(_classes[layer.type])


class CustomLayer(HostLayer, abstract=True):
    """Runs the one instance that a layer has of its registered class."""

    bottoms = tops = (1, ANY)

    def __init__(self, definition: Message, context: Context, layer: Layer) -> None:
        super().__init__(definition, context)
        if layer.custom is None:
            options = {name: value for block in layer.options.values() for name, value in _options(block)}
            layer.custom = _classes[layer.type][-1](options | layer.unknown_options, layer.blobs)
        self._instance = layer.custom

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        shapes = self._instance.getMemoryShapes([tuple(blob.shape) for blob in bottom])
        require(len(shapes) >= len(top), f"getMemoryShapes gave {len(shapes)} shapes for {len(top)} tops")
        for blob, shape in zip(top, shapes, strict=False):
            blob.reshape(*map(int, shape))

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        results = self._instance.forward(tuple(as_matrix(blob.read()) for blob in bottom))
        require(len(results) >= len(top), f"forward gave {len(results)} arrays for {len(top)} tops")
        for blob, result in zip(top, results, strict=False):
            require(
                result.shape in (blob.shape, (*blob.shape, 1)),
                f"forward gave {shape_text(result.shape)}, but getMemoryShapes said {shape_text(blob.shape)}",
            )
            blob.data[...] = result.reshape(blob.shape)


def _options(block: Message) -> Iterator[tuple[str, Any]]:
    """Each field that is given, however deep, with OpenCV's value for it. Of repeated blocks only the first counts."""
    for field, given in block.ListFields():
        values = [given] if isinstance(given, str) or not hasattr(given, "__len__") else list(given)
        if field.message_type:
            yield from _options(values[0])
            continue
        if field.enum_type:
            values = [field.enum_type.values_by_number[value].name for value in values]
        yield field.name, tuple(values) if values[1:] else values[0]
