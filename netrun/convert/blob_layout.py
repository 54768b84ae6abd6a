"""Which blobs a prototxt's layers have, in all its phases, for conversions that only move weights."""

from collections.abc import Iterator, Sequence

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.weights.blobs import StoredArray
from netrun.formats.weights.named_arrays import Weights, require_filled
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.input_shapes import InputShapes
from netrun.net.definition.probe import with_ops
from netrun.net.definition.wiring import NetChoice

Slot = tuple[str, int]  # a layer's name, and which of its blobs


class BlobLayout:
    """A net's layers by name, with the shapes of their blobs where those are known."""

    def __init__(
        self, definition: NetDefinition, shapes: InputShapes | None, level: int, stages: Sequence[str]
    ) -> None:
        self.name = definition.message.name
        self.layers: dict[str, GraphLayer] = {}  # the training net's first
        self.training: list[GraphLayer] = []
        for phase in schema.TRAIN, schema.TEST:
            choice = NetChoice(definition, phase, level, stages)
            if any(not spec.bottom for spec in choice.specs()):
                layers = NetGraph.of(choice, shapes).layers
                self.training = self.training or layers
                for layer in layers:
                    known = self.layers.setdefault(layer.spec.name, layer)
                    if layer.blobs and not known.blobs:
                        self.layers[layer.spec.name] = layer
        require(self.layers, f"{definition.path}: the net has no input")

    def owners(self, weights: Weights) -> Iterator[tuple[Slot, Slot]]:
        """Each blob of the training net, and the first that it is shared with, which may be itself."""
        shared: dict[str, Slot] = {}
        for layer in self.training:
            name, specs = layer.spec.name, layer.spec.param
            for slot in range(len(weights.get(name, ()) if layer.blobs is None else layer.blobs)):
                label = specs[slot].name if slot < len(specs) else ""
                yield (name, slot), shared.setdefault(label, (name, slot)) if label else (name, slot)

    def fitted(self, weights: Weights, source: str, allow_unfilled: bool) -> Weights:
        """The weights of the net's layers, in the shapes that those have, where they are known."""
        blobs = {(name, slot): blob for name, own in weights.items() for slot, blob in enumerate(own) if blob}
        for slot, owner in self.owners(weights):
            if slot not in blobs and owner in blobs:
                blobs[slot] = blobs[owner]
        result = {}
        for name, layer in self.layers.items():
            own = [
                blobs[name, slot]
                for slot in range(max(len(weights.get(name, ())), len(layer.blobs or ())))
                if (name, slot) in blobs
            ]
            if own and layer.blobs:
                listed = [", ".join(map(shape_text, shapes)) for shapes in (layer.blobs, [b.values.shape for b in own])]
                require(
                    len(own) == len(layer.blobs) and all(map(StoredArray.fits, own, layer.blobs)),
                    f"{layer.wired.place}: its blobs are ({listed[0]}), but those in {source} are ({listed[1]})",
                )
                own = [StoredArray(b.values.reshape(shape), False) for b, shape in zip(own, layer.blobs, strict=True)]
            if own:
                result[name] = own
        learned = [name for name, layer in self.layers.items() if name in result or with_ops(layer).blobs]
        require_filled([name for name in learned if name not in result], learned, weights, source, allow_unfilled)
        return result
