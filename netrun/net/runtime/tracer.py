"""Chooses the graph that a segment's next pass runs, from the shapes that its blobs have now."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from netrun.layer_types import LayerType
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import Wiring
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.parameters import StoredParameters
from netrun.plan.graph import Shape

# All that decides a graph: the parameters' generation, its first layer, the shapes that it takes, its sources' batches.
Key = tuple[int, int, tuple[Shape, ...], tuple[Hashable, ...]]


class Traced(NamedTuple):
    """A graph, with all that decided it."""

    key: Key
    graph: NetGraph
    batches: Mapping[int, Hashable]  # as in the key, by layer

    @property
    def generation(self) -> int:
        return self.key[0]

    def covers(self, layers: range) -> bool:
        return self.graph.span.start <= layers.start and layers.stop <= self.graph.span.stop


class Tracer:
    """Builds and finds the graphs of one segment.

    As in Caffe, a pass depends on the blobs that its layers read, whatever earlier or later layers make of them.

    So a graph may start in the middle of the segment, and may end before a layer that would refuse its shapes.
    """

    def __init__(self, wiring: Wiring, parameters: StoredParameters, layers: range, blobs: Mapping[str, Blob]) -> None:
        self._wiring, self._parameters, self.layers, self._blobs = wiring, parameters, layers, blobs
        entering = wiring.entering(layers)
        self.first = self._build(layers, {name: blobs[name].values.shape for name in entering}, layers.stop)
        self._inputs = list(self.first.inputs)
        self._sources = {i: wiring.layers[i].layer for i in layers if not wiring.layers[i].bottoms}

    def label(self, graph: NetGraph) -> Traced:
        """A graph of the present shapes, with its key."""
        names, sources = self._given(graph.span.start)
        key = self._key(graph.span.start, names, sources)
        return Traced(key, graph, dict(zip(sources, key[3], strict=True)))

    def choose(self, layers: range, last: Traced, known: Callable[[Key], NetGraph | None]) -> Traced:
        """A graph for a forward pass of these layers: the `last` one if it will do, else a `known` or a new one."""
        if layers != self.layers and self.fits(last, layers):
            return last
        names, sources = self._given(layers.start)
        key = self._key(layers.start, names, sources)
        if key == last.key and (last.graph.span == layers or last.covers(layers)):
            return last
        graph = known(key)
        if not graph or graph.span.stop < layers.stop:
            shapes = dict(zip(names, key[2], strict=True))
            onward = range(layers.start, self.layers.stop)
            graph = self._build(onward, shapes, needed=layers.stop)
        return Traced(key, graph, dict(zip(sources, key[3], strict=True)))

    def whole(self, shapes: Sequence[Shape]) -> NetGraph:
        """A new graph of all the layers, for the shapes in a key."""
        return self._build(self.layers, dict(zip(self._inputs, shapes, strict=True)), self.layers.stop)

    def fits(self, traced: Traced, layers: range) -> bool:
        """Whether the graph has these layers, for the shapes that they would be given now."""
        if traced.generation != self._parameters.generation or not traced.covers(layers):
            return False
        graph, wiring = traced.graph, self._wiring
        given = {name: graph.held(name, layers.start) for name in wiring.entering(layers)}
        for index in filter(self._sources.__contains__, layers):
            if self._sources[index].upcoming() != traced.batches[index]:
                return False
            given |= {name: graph.inputs[name].value for name in wiring.layers[index].tops if name in graph.inputs}
        return all(value and value.shape == self._blobs[name].shape for name, value in given.items())

    def _build(self, layers: range, shapes: Mapping[str, Shape], needed: int) -> NetGraph:
        """It ends before the first layer that cannot take its bottoms, which is an error if before `needed`."""
        graph = NetGraph(self._wiring, shapes, self._parameters, layers)
        for index, layer in enumerate(graph.layers, layers.start):
            if layer.problem:
                if index < needed:
                    raise layer.problem
                return self._build(range(layers.start, index), shapes, needed)
        self._parameters.serve(graph)
        return graph

    def _given(self, start: int) -> tuple[list[str], Mapping[int, LayerType]]:
        """The blobs that a graph from this layer on takes as they are, and its sources."""
        if start == self.layers.start:
            return self._inputs, self._sources
        later = (name for name, (layer, _) in self.first.inputs.items() if layer >= start)
        names = [*self._wiring.entering(range(start, self.layers.stop)), *later]
        return names, {index: layer for index, layer in self._sources.items() if index >= start}

    def _key(self, start: int, names: list[str], sources: Mapping[int, LayerType]) -> Key:
        shapes, batches = [self._blobs[name].values.shape for name in names], [x.upcoming() for x in sources.values()]
        return self._parameters.generation, start, tuple(shapes), tuple(batches)
