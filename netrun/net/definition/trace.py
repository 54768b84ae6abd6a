"""Has the layers emit their ops for one set of shapes, and records which value each blob holds when."""

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from netrun.errors import DefinitionError, NetrunError, located, require, shape_text
from netrun.formats.limits import MOST_AXES, MOST_VALUES
from netrun.formats.schema import Message
from netrun.layer_types.base import reshaped
from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.wiring import NAMELESS, Wiring
from netrun.net.runtime.parameters import Parameter, Parameters
from netrun.plan import epilogues, ops
from netrun.plan.graph import REAL, Array, Node, Op, Shape, Value, read_by
from netrun.plan.layout import plain
from netrun.plan.planner import Request


class Version(NamedTuple):
    layer: int
    value: Value


class Loss(NamedTuple):
    blob: str
    value: Value
    weight: float


class Trace:
    """Also the layers' Builder. `input_shapes` has the blobs that come from earlier stages, and reshaped inputs.

    If only the layers before `needed` are to run, it ends at the first later one that cannot take its bottoms.
    """

    def __init__(
        self,
        wiring: Wiring,
        parameters: Parameters,
        layers: range,
        input_shapes: Mapping[str, Shape],
        needed: int | None = None,
    ) -> None:
        self.wiring, self.parameters, self._input_shapes = wiring, parameters, input_shapes
        self._index = layers.start
        try:
            self._trace(layers)
        except NetrunError:
            if needed is None or self._index < needed:
                raise
            self._trace(range(layers.start, self._index))

    def _trace(self, layers: range) -> None:
        wiring, input_shapes, self.layers = self.wiring, self._input_shapes, layers
        self.used: dict[Parameter, None] = {}  # in order
        self.states: dict[Value, Array] = {}
        self.nodes: list[Node] = []
        self.versions: dict[str, list[Version]] = defaultdict(list)  # an in-place layer adds one
        self.inputs: dict[str, Version] = {}
        self.defaults: dict[str, float] = {}  # what inputs hold until they are written to
        self.feeds: dict[int, list[Value]] = defaultdict(list)  # by layer
        self.constants: dict[Value, NDArray[Any]] = {}
        self.losses: list[Loss] = []
        self._wanted: set[Value] = set()
        for name in wiring.entering(layers):
            self.inputs[name] = Version(layers.start - 1, _checked(Value(input_shapes[name])))
            self.versions[name].append(self.inputs[name])
        for self._index in layers:
            self._wired = wiring.layers[self._index]
            with located(self._wired.place):
                self._trace_layer()
        self._add_up_losses()

    def _trace_layer(self) -> None:
        wired, definition, self._slots, self._state_slots = self._wired, self._wired.layer.definition, 0, 0
        bottoms = [self.versions[name][-1].value for name in wired.bottoms]
        for slot, flag in enumerate(definition.propagate_down):
            if flag:
                self._wanted.add(bottoms[slot])
            elif not self.wiring.force_backward:
                bottoms[slot] = self.apply(ops.StopGradient(), bottoms[slot])
        first = len(self.nodes)
        emitted = wired.layer.emit(self, *bottoms)
        count = len(definition.param)
        require(count <= self._slots, f"it has {count} `param` entries, but only {self._slots} blobs")
        tops = [emitted] if isinstance(emitted, Value) else emitted
        if len(tops) > 1:  # a top's diff is only what comes from above, even if the layer makes another from it
            inner = read_by(self.nodes[first:])
            tops = [self.apply(ops.Copy(), top) if top in inner else top for top in tops]
        for name, value, weight in zip(wired.tops, tops, wired.loss_weights, strict=False):
            if name in self.inputs:
                require(value.shape == self.inputs[name].value.shape, f"it cannot reshape the input {name!r} in place")
            if name != NAMELESS:
                self.versions[name].append(Version(self._index, value))
            if weight:
                self.losses.append(Loss(name, value, weight))

    def _add_up_losses(self) -> None:
        total = None
        for loss in self.losses:
            part = (
                self.apply(ops.ProductSum((loss.value.size, 1, 1)), loss.value, None, shape=())
                if loss.value.shape
                else loss.value
            )
            terms, weights = ((part, total), (loss.weight, 1.0)) if total else ((part,), (loss.weight,))
            total = self.parameters.loss if loss is self.losses[-1] else Value(())
            # Where there are several stages, each adds its own losses.
            adding = total is self.parameters.loss and self.wiring.staged
            epilogue = (epilogues.adding(total),) if adding else ()
            self.nodes.append(Node(ops.Sum(weights), terms, (total,), self._index, epilogue))

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        self.nodes.append(Node(op, tuple(inputs), tuple(map(_checked, outputs)), self._index))
        if op.changes_inputs:
            for parameter, _ in self.parameters.of(self._wired):
                parameter.values.volatile = True

    def apply(self, op: Op, *inputs: Any, shape: Shape | None = None) -> Value:
        output = Value(op.output_shape(*inputs) if shape is None else shape)
        self.emit(op, inputs, output)
        return output

    def parameter(self, shape: Shape, filler: Message | None = None, learned: bool = True) -> Value:
        parameter = self.parameters.declare(self._wired, self._slots, _checked(Value(shape)).shape, filler, learned)
        self.used[parameter], self._slots = None, self._slots + 1
        return reshaped(self, parameter.value, shape)

    def input(self, top: int, shape: Shape, default: float = 0) -> Value:
        name = self._wired.tops[top]
        self.defaults[name] = default
        self.inputs[name] = Version(self._index, _checked(Value(self._input_shapes.get(name, shape))))
        return self.inputs[name].value

    def feed(self, shape: Shape, dtype: str = REAL) -> Value:
        self.feeds[self._index].append(_checked(Value(shape, dtype)))
        return self.feeds[self._index][-1]

    def state(self, shape: Shape) -> Value:
        value = _checked(Value(shape))
        self.states[value] = self.parameters.state((self._index, self._state_slots), value)
        self._state_slots += 1
        return value

    def constant(self, values: NDArray[Any]) -> Value:
        value = Value(values.shape)
        self.constants[value] = values
        return value

    def held(self, blob: str, before: int) -> Value | None:
        """What the blob holds just before this layer runs."""
        versions = self.versions.get(blob, ())
        count = bisect.bisect_left(versions, before, key=operator.attrgetter("layer"))
        return versions[count - 1].value if count else None

    def alike(self, blob: str, before: int) -> list[Value]:
        """The blob's versions, in order, that have the shape of the one that it holds before this layer."""
        held = self.held(blob, before)
        return [value for _, value in self.versions[blob] if held and value.shape == held.shape]

    def request(self, kept: Collection[str], cuts: frozenset[int], flow: Flow | None, repeatable: bool) -> Request:
        """What to plan, so that the `kept` blobs hold Caffe's values after every pass. No flow means no backward."""
        visible = [value for _, value in self.inputs.values()] + [loss.value for loss in self.losses]
        visible += self.parameters.loss, *self.states
        visible += (value for values in self.feeds.values() for value in values)
        visible += (node.outputs[1] for node in self.nodes if isinstance(node.op, ops.Labelled))
        at_cuts = self._held_at(kept, sorted(cuts)) if cuts else []
        visible += [self.versions[name][-1].value for name in kept] + at_cuts
        external = self.parameters.orders(self.used) | {value: plain(value.shape) for value in self.states}
        fixed = [p.value for p in self.used if not p.values.volatile]
        request = Request(self.nodes, external, visible, fixed, repeatable=repeatable, cuts=cuts)
        if flow:
            self._add_backward(request, kept, at_cuts, flow)
        return request

    def _held_at(self, blobs: Collection[str], cuts: list[int]) -> list[Value]:
        """The values that the blobs hold at any of the cuts, which are sorted."""
        return [
            value
            for name in blobs
            for (made, value), (replaced, _) in itertools.pairwise([*self.versions[name], (self.layers.stop, None)])
            if value and bisect.bisect(cuts, made) < bisect.bisect(cuts, replaced)
        ]

    def _add_backward(self, request: Request, kept: Collection[str], at_cuts: list[Value], flow: Flow) -> None:
        forced = self.wiring.force_backward
        request.parameters = {p.value: p.gradient_value for p in self.used if p.lr_mult or (forced and p.learned)}
        request.wanted = set(self._wanted)
        layers = self.wiring.layers
        down = {
            name
            for index in self.layers
            for name, flag in zip(layers[index].bottoms, flow.down[index], strict=True)
            if flag
        }
        for name, [(layer, value), *_] in self.versions.items():
            if name in down if layer < self.layers.start else forced and not layers[layer].bottoms:
                request.wanted.add(value)
        # An output's gradient comes from its diff, which starts as its loss weight. But a backward pass
        # overwrites the diff of a blob that was computed in place, so there the weight is a constant.
        request.weights = {loss.value: loss.weight for loss in self.losses}
        for name, versions in self.versions.items():
            value, alone = versions[-1].value, self.wiring.made_once(name)
            if self.wiring.is_output(name, versions[-1].layer) and (alone if value in request.weights else forced):
                request.seeds[value] = value.like()
                request.weights.pop(value, None)
            elif name in flow.reached(self.layers.stop):
                request.seeds[value] = value.like()
        if not (request.seeds or request.weights):
            request.parameters = {}
            return
        request.visible_gradients = [self.alike(name, self.layers.stop) for name in kept]
        request.visible_gradients += ([value] for value in at_cuts)


def _checked(value: Value) -> Value:
    if min(value.shape, default=0) < 0:
        raise DefinitionError(f"a blob cannot have the shape {shape_text(value.shape)}")
    for count, most, unit in (value.size, MOST_VALUES, "values"), (len(value.shape), MOST_AXES, "axes"):
        if count > most:
            raise DefinitionError(f"a blob of {shape_text(value.shape)} is past the limit of {most:,} {unit}")
    return value
