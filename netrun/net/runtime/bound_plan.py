"""A plan in memory, and the passes that can be run over it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.backends.reference import in_turn
from netrun.net.definition.graph import NetGraph
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.packed_weights import Prepared, Recipes
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.pass_result import Check, label_checks
from netrun.net.runtime.synced_array import Tensor
from netrun.plan import ops
from netrun.plan.epilogues import accumulating
from netrun.plan.graph import Array, Node, Value, read_by, written_by
from netrun.plan.planner import Plan

Bind = Callable[[Sequence[Node], Mapping[Value, Array]], Callable[[], None]]
Fed = dict[int, Sequence[NDArray[Any]]]  # by layer: the arrays that it fed its last pass


@dataclass(frozen=True)
class Pass:
    prepare: Callable[[], None]  # brings the packed weights that it reads up to date
    call: Callable[[], None]
    entries: list[tuple[Tensor, Array]]  # the blobs that it reads, and where from
    exits: list[tuple[Tensor, Array]]  # those that it writes
    saved: Sequence[tuple[Tensor, Array]] = ()  # the forward results that a backward pass reads
    feeding: Sequence[int] = ()  # the layers that feed a forward pass
    refills: Sequence[Callable[[], None]] = ()  # of the tops that its layers give values without computing them
    checks: Sequence[Check] = ()

    def run(self) -> None:
        self.prepare()
        for refill in self.refills:
            refill()
        for tensor, array in self.entries:
            tensor.enter(array)
        for tensor, array in self.saved:
            tensor.enter_again(array)
        self.call()
        for tensor, array in self.exits:
            tensor.leave(array)


class _ByLayer:
    """Finds the items of a few layers without going through those of all."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items, self._places = items, defaultdict[int, list[int]](list)
        for place, item in enumerate(items):
            self._places[item.layer].append(place)

    def of(self, layers: Iterable[int]) -> list[Any]:
        """These layers' items, in their first order."""
        return [self._items[place] for place in sorted(p for layer in layers for p in self._places.get(layer, ()))]


class Program:
    """A plan whose values have storage.

    Layers are given as ranges of their indices. A pass is bound to its calls when it is first run.
    The `hidden` blobs have no storage, so a pass must leave all that is needed to compute them.
    """

    def __init__(
        self,
        graph: NetGraph,
        parameters: StoredParameters,
        plan: Plan,
        prepared: Prepared,
        recipes: Recipes,
        memory: Array,
        blobs: Mapping[str, Blob],
        hidden: frozenset[str] = frozenset(),
    ) -> None:
        backend, self._parameters, self.states = parameters.backend, parameters, parameters.serve(graph)
        self.graph, self.plan, self.backend, self.recipes, self._prepared = graph, plan, backend, recipes, prepared
        self.arrays = prepared.provide(plan, recipes, graph.used) | parameters.arrays(graph.used) | self.states
        for value, offset in plan.offsets.items():
            self.arrays[value] = backend.view(memory, offset, value, *plan.storage[value])
        for value, (whole, start) in plan.parts.items():
            self.arrays[value] = self.arrays[whole][:, start : start + value.shape[1]]
        self._blobs = {name: blob for name, blob in blobs.items() if name in graph.versions and name not in hidden}
        self.size, self.hidden, self._kept_elsewhere = plan.size, hidden, {parameters.loss, *graph.states}
        self.constants = [(self.arrays[v], values) for v, values in graph.constants.items() if v in self.arrays]
        self._totals = {p.gradient_value for p in graph.used}
        self._checks = _ByLayer(label_checks(graph, self.arrays))
        self._converted = parameters.short.replacing(plan) if parameters.short else {}
        self.arrays |= {node.output: array for node, array in self._converted.items()}
        self._forward_nodes = _ByLayer([node for node in plan.forward if node not in self._converted])
        self._backward_nodes = _ByLayer(plan.backward)
        self._forward: dict[range, Pass] = {}
        self._backward: dict[tuple[range, bool, Bind | None], Pass] = {}

    def load_constants(self) -> None:
        for array, values in self.constants:
            self.backend.write(array, values)

    def storage(self) -> Collection[Array]:
        """The arrays that its passes may have left blobs in."""
        return self.arrays.values()

    def feed(self, layers: Iterable[int], moment: tuple[int, ...], fed: Fed) -> None:
        """Have these layers feed their arrays, and note them in `fed`."""
        for index in layers:
            values = self.graph.feeds[index]
            fed[index] = self.graph.wiring.layers[index].layer.feed(values, moment)
            for value, array in zip(values, fed[index], strict=True):
                self.backend.upload(self.arrays[value], array)

    def forward(self, layers: range) -> Pass:
        if layers not in self._forward:
            nodes, graph = self._forward_nodes.of(layers), self.graph
            read, entries, exits, refills = read_by(nodes), [], [], list[Callable[[], None]]()
            for name, blob in self._blobs_of(layers).items():
                before, after = graph.held(name, layers.start), graph.held(name, layers.stop)
                if name in graph.inputs and graph.inputs[name].layer in layers:
                    before = graph.inputs[name].value
                    refills.append(blob.values.refill)
                if before and (before in read or before in self.plan.viewed or self.hidden):
                    entries.append((blob.values, self.arrays[before]))
                if after and after is not before:
                    exits.append((blob.values, self.arrays[after]))
                    if self.plan.cuts and after in graph.constants:  # a partial pass may have been given others
                        refills.append(
                            functools.partial(self.backend.write, self.arrays[after], graph.constants[after])
                        )
            feeding, call = [index for index in layers if index in graph.feeds], self.backend.bind(nodes, self.arrays)
            checks = self._checks.of(layers)
            prepare = in_turn([self._refresher(read), *([self._parameters.short.refresh] if self._converted else [])])
            self._forward[layers] = Pass(prepare, call, entries, exits, (), feeding, refills, checks)
        return self._forward[layers]

    def backward(self, layers: range, accumulate: bool, bind: Bind | None = None) -> Pass:
        """The backward pass of these layers.

        Unless `accumulate`, the gradients of the parameters that the solver updates are overwritten.
        """
        key = layers, accumulate, bind
        if not self._backward:
            self.arrays |= self._parameters.gradient_arrays()
        if key not in self._backward:
            self._backward[key] = self._bind_backward(layers, accumulate, bind or self.backend.bind)
        return self._backward[key]

    def _bind_backward(self, layers: range, accumulate: bool, bind: Bind) -> Pass:
        nodes = self._backward_nodes.of(layers)
        read, written, parameters = read_by(nodes), written_by(nodes), self._parameters.owned
        if accumulate:
            nodes = accumulating(nodes, self._totals & written)
        else:
            idle = [p for p in parameters if p.lr_mult and p.gradient_value not in written]
            nodes += (Node(ops.Fill(0.0, p.value.size), (), (p.gradient_value,)) for p in idle)
        entries, exits, saved = [], [], []
        # Every seed enters at the end, before a layer adds to the gradient of its blob.
        for name, blob in (self._blobs if layers.stop == self.graph.span.stop else self._blobs_of(layers)).items():
            last = self.graph.held(name, layers.stop)
            if last is None:
                continue
            if last in read:
                saved.append((blob.values, self.arrays[last]))
            # From the end, a pass is given the seeds; from a cut, the gradients of what the blobs hold there.
            given = (self.plan.seeds if layers.stop == self.graph.span.stop else self.plan.gradients).get(last)
            if given in self.arrays and given not in written:
                entries.append((blob.gradient, self.arrays[given]))
            # As in Caffe, an in-place chain's diff ends as the gradient of the earliest value reached.
            gradients = (self.plan.gradients.get(value) for value in self.graph.alike(name, layers.stop))
            results = [g for g in gradients if g in self.plan.lasting and (g in written or not self.plan.cuts)]
            if results and (results[0] in written or results[0] is not given):
                exits.append((blob.gradient, self.arrays[results[0]]))
        return Pass(self._refresher(read), bind(nodes, self.arrays), entries, exits, saved)

    def recompute(self, known: Collection[Value], layers: Iterable[int] | None = None) -> Iterator[Node]:
        """Redo the last forward pass, or that of some layers, node by node and without its side effects.

        The values that are `known` are in their arrays already.
        """
        nodes = self.plan.forward if layers is None else self._forward_nodes.of(layers)
        self._refresher(read_by(nodes))()
        for node in nodes:
            if not all(value in known or value in self._kept_elsewhere for value in node.writes()):
                self.backend.bind([node], self.arrays)()
                yield node

    def take_over(self, old: "Program") -> None:
        """Hold what the last forward pass left in another program of the same graph, whose memory is still there."""
        known = old.plan.lasting & old.plan.offsets.keys() & self.arrays.keys()
        for value in known:
            self.backend.write(self.arrays[value], self.backend.read(old.arrays[value]))
        for _ in self.recompute(known):
            pass

    def restore(self, layers: set[int], others: Iterable[int], fed: Fed) -> None:
        """Make up for the forward pass of these layers, from what the blobs hold. The `others` have had theirs."""
        graph, known = self.graph, read_by(self._forward_nodes.of(others))
        for index in layers & fed.keys() & graph.feeds.keys():
            for value, array in zip(graph.feeds[index], fed[index], strict=True):
                if value not in known and value.shape == np.shape(array):
                    self.backend.upload(self.arrays[value], array)
        for name, blob in self._blobs.items():
            layer, value = graph.versions[name][-1]
            lacking = layer in layers or layer < graph.span.start
            if lacking and value not in known and value in self.arrays and value.shape == blob.shape:
                blob.values.enter(self.arrays[value])
                known.add(value)
        for _ in self.recompute(known, layers):
            pass

    def first_not_finite(self) -> str | None:
        """The place of the first layer whose output has a NaN or an infinity."""
        for node in self.recompute(()):
            if not np.isfinite(self.backend.read(self.arrays[node.output])).all():
                return self.graph.wiring.layers[node.layer].place
        return None

    def _blobs_of(self, layers: range) -> dict[str, Blob]:
        wired = self.graph.wiring.layers[layers.start : layers.stop]
        names = (name for each in wired for name in (*each.bottoms, *each.tops))
        return {name: self._blobs[name] for name in names if name in self._blobs}

    def _refresher(self, read: Iterable[Value]) -> Callable[[], None]:
        return self._prepared.refresher(self.recipes[value] for value in read if value in self.recipes)
