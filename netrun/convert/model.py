"""A deploy net with its weights, taken one layer at a time.

It runs the ops' own definitions, so checking a conversion compiles nothing and involves no optimisation.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netrun.backends import Backend
from netrun.errors import located, require
from netrun.formats.weights.blobs import Floats, StoredArray
from netrun.formats.weights.named_arrays import Weights
from netrun.layer_types import Role
from netrun.layer_types.on_host.host import HostLayer
from netrun.net import Blob
from netrun.net.definition.declared_parameters import DeclaredParameter
from netrun.net.definition.graph import NetGraph
from netrun.net.runtime.synced_array import Loose
from netrun.plan import ops
from netrun.plan.compounds import expanded
from netrun.plan.graph import Node, Shape, Value, read_by

Arrays = Mapping[str, Floats]
Shapes = Mapping[str, Shape]
Top = tuple[int, int]  # a layer's index, and which of its tops

_BACKEND = Backend()


@dataclass(frozen=True, eq=False)
class Weight:
    """An array that a converted net stores. Layers that share a blob have the same one."""

    values: Floats
    trained: bool = False
    _views: dict[Shape, "Weight"] = field(default_factory=dict)

    def reshaped(self, shape: Shape) -> "Weight":
        if shape == self.values.shape:
            return self
        return self._views.setdefault(shape, Weight(self.values.reshape(shape), self.trained))


class Affine(NamedTuple):
    """y = (x - mean) / sqrt(variance + eps) * scale + bias for each channel, with stored operands."""

    mean: Weight | None
    variance: Weight | None
    scale: Weight | None
    bias: Weight | None
    eps: float


class LayerStep:
    """A layer of a graph, with whatever follows from its weights alone worked out."""

    def __init__(self, graph: NetGraph, index: int, weights: Mapping[DeclaredParameter, Weight]) -> None:
        layer = graph.layers[index - graph.span.start]
        self.wired, self.layer, pairs = layer.wired, layer.wired.layer, graph.parameters.of(layer.wired)
        self.bottoms, self.tops = layer.inputs, list(layer.outputs)
        require(index not in graph.feeds, f"{self.wired.place}: its tops are read or drawn anew for each pass")
        self.weights = [weights[p].reshaped(blob.shape) for p, blob in pairs]
        self.stored = {p.value: weights[p] for p, _ in pairs}
        for value in read_by(layer.nodes).union(self.tops).difference(self.bottoms):
            if value in graph.constants or value in graph.states:
                self.stored[value] = _constant(graph.constants.get(value, 0), value.shape)
        for name, value in zip(self.wired.tops, self.tops, strict=False):
            if name in graph.defaults and not self.bottoms:
                self.stored[value] = _constant(graph.defaults[name], value.shape)
        self.nodes = [node for node in layer.nodes if not (self._work_out(node) or node.op.changes_inputs)]

    def _work_out(self, node: Node) -> bool:
        """Store the node's results, if it only derives weights from weights."""
        if isinstance(node.op, ops.StoredMoments):
            arrays = {value: self.stored[value].values for value in node.inputs}
            _compute(node, arrays)
            self.stored.update((value, Weight(arrays[value])) for value in node.outputs)
        elif isinstance(node.op, ops.Copy) and node.inputs[0] in self.stored:
            self.stored[node.output] = self.stored[node.inputs[0]].reshaped(node.output.shape)
        return bool(node.outputs) and node.output in self.stored

    def affine(self) -> Affine | None:
        """The map of each channel that the layer applies, if that is all that it does."""
        nodes = expanded(self.nodes)
        if len(nodes) == len(self.bottoms) == 1 and isinstance(op := nodes[0].op, ops.ChannelAffine):
            mean, variance, scale, bias = map(self.stored.get, nodes[0].inputs[1:])
            return Affine(mean, variance, scale, bias, op.eps)
        return None

    def run(self, bottoms: Sequence[Floats]) -> list[Floats]:
        if isinstance(self.layer, HostLayer):
            bottom, top = [_blob(values) for values in bottoms], [_blob(np.zeros((), "f")) for _ in self.tops]
            with located(self.wired.place):
                self.layer.reshape(bottom, top)
                self.layer.forward(bottom, top)
            return [blob.data for blob in top]
        arrays = {value: weight.values for value, weight in self.stored.items()}
        arrays.update(zip(self.bottoms, bottoms, strict=True))
        for node in self.nodes:
            _compute(node, arrays)
        return [arrays[value] for value in self.tops]


def _constant(values: ArrayLike, shape: Shape) -> Weight:
    array = np.asarray(values, np.float32)
    return Weight(array if array.shape == shape else np.broadcast_to(array, shape))


def _blob(values: Floats) -> Blob:
    return Blob("", Loose(values.dtype, values.shape, values=values), Loose(values.dtype, values.shape))


def _compute(node: Node, arrays: dict[Value, Any]) -> None:
    arrays.update((value, np.empty(value.shape, _BACKEND.dtype(value))) for value in node.writes())
    with np.errstate(all="ignore"):  # the check looks for values that are not finite
        _BACKEND.bind_definition(node, arrays)()


def require_convertible(problems: Iterable[str]) -> None:
    """Raise one error that lists the problems, each of which names a layer."""
    lines = list(problems)
    count = "1 layer" if len(lines) == 1 else f"{len(lines)} layers"
    require(not lines, "\n  ".join([f"{count} cannot be converted:", *lines]))


class Model:
    """A net's layers, with an array for each of their parameters."""

    def __init__(self, graph: NetGraph, arrays: Mapping[DeclaredParameter, Floats]) -> None:
        wiring = self._wiring = graph.wiring
        self._parameters = graph.parameters
        self.name, self.path, self.layers = wiring.name, graph.path, wiring.layers
        self.inputs = {name: graph.inputs[name].value.shape for name in wiring.inputs}
        self.outputs: dict[str, Top] = {
            name: (index, slot)
            for index, wired in enumerate(self.layers)
            for slot, name in enumerate(wired.tops)
            if wiring.is_output(name, index)
        }
        self._weights = {parameter: Weight(values, bool(parameter.lr_mult)) for parameter, values in arrays.items()}
        self.weights = [
            [self._weights[p].reshaped(blob.shape) for p, blob in graph.parameters.of(wired)] for wired in self.layers
        ]

    def arrays(self) -> Weights:
        """The weights, as files hold them."""
        pairs = zip(self.layers, self.weights, strict=True)
        return {wired.layer.name: [StoredArray(w.values, False) for w in own] for wired, own in pairs if own}

    def steps(self, inputs: Shapes) -> list[LayerStep]:
        """The layers, for inputs of these shapes. Raises a DefinitionError if the net cannot take them."""
        graph = NetGraph(self._wiring, inputs, self._parameters).check()
        return [LayerStep(graph, index, self._weights) for index in graph.span]

    def run(self, inputs: Arrays, replacing: Mapping[Top, Floats] | None = None) -> Iterator[tuple[Top, Floats]]:
        """Every top in turn. Later layers read what `replacing` has for it instead."""
        blobs = dict(inputs)
        last_reader = {name: index for index, wired in enumerate(self.layers) for name in wired.bottoms}
        for index, wired in enumerate(self.layers):
            if wired.layer.role is Role.INPUT:
                continue
            shapes = {name: blobs[name].shape for name in wired.bottoms}  # a host layer's tops follow its data
            graph = NetGraph(self._wiring, shapes, self._parameters, range(index, index + 1)).check()
            tops = LayerStep(graph, index, self._weights).run([blobs[name] for name in wired.bottoms])
            blobs = {name: values for name, values in blobs.items() if last_reader.get(name, 0) > index}
            for slot, (name, values) in enumerate(zip(wired.tops, tops, strict=False)):
                yield (index, slot), values
                blobs[name] = (replacing or {}).get((index, slot), values)

    def sole_reader(self, index: int) -> int | None:
        """The layer that reads this one's only top, if no other does."""
        tops, readers = self.layers[index].tops, []
        for later in range(index + 1, len(self.layers)) if len(tops) == 1 else ():
            readers += [later] * self.layers[later].bottoms.count(tops[0])
            if tops[0] in self.layers[later].tops:
                break
        return readers[0] if len(readers) == 1 else None
