"""A plan in memory, and the passes that can be run over it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netrun.net.blob import Blob
from netrun.net.prepared import Prepared
from netrun.net.report import Check, label_checks
from netrun.net.tensor import Tensor
from netrun.net.trace import Trace
from netrun.plan import ops
from netrun.plan.epilogues import accumulating
from netrun.plan.graph import Array, Node, Value, read_by, written_by
from netrun.plan.planner import Plan

Bind = Callable[[Sequence[Node], Mapping[Value, Array]], Callable[[], None]]


@dataclass(frozen=True)
class Pass:
    nodes: list[Node]
    call: Callable[[], None]
    entries: list[tuple[Tensor, Array]]  # the blobs that it reads, and where from
    exits: list[tuple[Tensor, Array]]  # those that it writes
    saved: Sequence[tuple[Tensor, Array]] = ()  # the forward results that a backward pass reads

    def run(self) -> None:
        for tensor, array in self.entries:
            tensor.enter(array)
        for tensor, array in self.saved:
            if tensor.mirror is not None and tensor.array is array:
                tensor.enter(array)
        self.call()
        for tensor, array in self.exits:
            tensor.leave(array)


class Program:
    """Layers are given as ranges of their indices. A pass is bound to its calls when it is first run."""

    def __init__(self, trace: Trace, plan: Plan, prepared: Prepared, memory: Array, blobs: Mapping[str, Blob]) -> None:
        backend = trace.parameters.backend
        self.trace, self.plan, self.backend = trace, plan, backend
        self.arrays, self.prepare = prepared.provide(plan)
        self.arrays |= trace.parameters.arrays() | trace.states
        for value, offset in plan.offsets.items():
            self.arrays[value] = backend.view(memory, offset, value, *plan.storage[value])
        for value, (whole, start) in plan.parts.items():
            self.arrays[value] = self.arrays[whole][:, start : start + value.shape[1]]
        self._blobs, self._kept_elsewhere = blobs, {trace.parameters.loss, *trace.states}
        self._checks = label_checks(trace, self.arrays)
        self._forward: dict[range, Pass] = {}
        self._backward: dict[tuple[range, bool, Bind | None], Pass] = {}

    def load_constants(self) -> None:
        for value, values in self.trace.constants.items():
            if value in self.arrays:
                self.backend.write(self.arrays[value], values)

    def feed(self, layers: range, moment: tuple[int, ...]) -> None:
        for index, values in self.trace.feeds.items():
            if index in layers:
                arrays = self.trace.wiring.layers[index].layer.feed(values, moment)
                for value, array in zip(values, arrays, strict=True):
                    self.backend.upload(self.arrays[value], array)

    def forward(self, layers: range) -> Pass:
        if layers not in self._forward:
            nodes = [node for node in self.plan.forward if node.layer in layers]
            read, entries, exits = read_by(nodes), [], []
            for name, blob in self._blobs.items():
                before, after = self.trace.held(name, layers.start), self.trace.held(name, layers.stop)
                if name in self.trace.inputs and self.trace.inputs[name].layer in layers:
                    before = self.trace.inputs[name].value
                if before in read or before in self.plan.viewed:
                    entries.append((blob.values, self.arrays[before]))
                if after and after is not before:
                    exits.append((blob.values, self.arrays[after]))
            self._forward[layers] = Pass(nodes, self.backend.bind(nodes, self.arrays), entries, exits)
        return self._forward[layers]

    def backward(self, layers: range, accumulate: bool, bind: Bind | None = None) -> Pass:
        """Unless `accumulate`, the gradients of the parameters that the solver updates are overwritten."""
        key = layers, accumulate, bind
        if key not in self._backward:
            self._backward[key] = self._bind_backward(layers, accumulate, bind or self.backend.bind)
        return self._backward[key]

    def _bind_backward(self, layers: range, accumulate: bool, bind: Bind) -> Pass:
        nodes = [node for node in self.plan.backward if node.layer in layers]
        read, written, parameters = read_by(nodes), written_by(nodes), self.trace.parameters.owned
        if accumulate:
            nodes = accumulating(nodes, {p.gradient_value for p in parameters})
        else:
            idle = (p.gradient_value for p in parameters if p.lr_mult and p.gradient_value not in written)
            nodes += (Node(ops.Fill(0.0, total.size), (), (total,)) for total in idle)
        entries, exits, saved = [], [], []
        for name, blob in self._blobs.items():
            last = self.trace.held(name, layers.stop)
            if last is None:
                continue
            if last in read:
                saved.append((blob.values, self.arrays[last]))
            # From the end, a pass is given the seeds; from a cut, the gradients of what the blobs hold there.
            given = (self.plan.seeds if layers.stop == self.trace.layers.stop else self.plan.gradients).get(last)
            if given in self.arrays and given not in written:
                entries.append((blob.gradient, self.arrays[given]))
            # As in Caffe, an in-place chain's diff ends as the gradient of the earliest value reached.
            gradients = (self.plan.gradients.get(value) for value in self.trace.alike(name, layers.stop))
            results = [g for g in gradients if g in self.plan.lasting and (g in written or not self.plan.cuts)]
            if results and (results[0] in written or results[0] is not given):
                exits.append((blob.gradient, self.arrays[results[0]]))
        return Pass(nodes, bind(nodes, self.arrays), entries, exits, saved)

    def checks(self, layers: range) -> list[Check]:
        return [check for check in self._checks if check.layer in layers]

    def recompute(self, known: Mapping[Value, Array]) -> Iterator[Node]:
        """Redo the last forward pass node by node, without its side effects, copying what is `known`."""
        self.prepare()
        for value in known.keys() & self.arrays.keys():
            self.backend.write(self.arrays[value], self.backend.read(known[value]))
        for node in self.plan.forward:
            if not all(value in known or value in self._kept_elsewhere for value in node.writes()):
                self.backend.bind([node], self.arrays)()
                yield node

    def first_not_finite(self) -> str | None:
        """The place of the first layer whose output has a NaN or an infinity."""
        for node in self.recompute({}):
            if not np.isfinite(self.backend.read(self.arrays[node.output])).all():
                return self.trace.wiring.layers[node.layer].place
        return None
