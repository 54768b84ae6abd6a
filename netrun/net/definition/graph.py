"""The ops that a net's layers emit for one set of shapes, and which value each blob holds when.

It has no backend and no memory. The runtime binds storage to it; summaries, drawings and conversion only read it.
"""

import bisect
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from netrun.errors import DefinitionError, NetrunError, located, require
from netrun.formats.schema import Message
from netrun.layer_types.base import describe_layer, reshaped
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.definition.declared_parameters import DeclaredParameters, checked
from netrun.net.definition.input_shapes import InputShapes, by_name, known_shapes
from netrun.net.definition.wiring import NAMELESS, NetChoice, Wired, Wiring
from netrun.plan import ops
from netrun.plan.graph import REAL, Node, Op, Shape, Value, read_by


class Version(NamedTuple):
    """The value that a layer leaves in a blob."""

    layer: int
    value: Value


class WeightedTop(NamedTuple):
    """A term of the net's loss."""

    value: Value
    weight: float


@dataclass(eq=False, slots=True)
class GraphLayer:
    """A layer, with what it makes of its bottoms. None stands for what is not known."""

    wired: Wired
    inputs: list[Any]  # the value of each bottom
    outputs: Sequence[Any] = ()  # and that of each top
    nodes: Sequence[Node] = ()  # the ops that it emitted
    blobs: list[Shape] | None = field(default_factory=list)  # the shapes of its weights
    problem: NetrunError | None = None  # why it could not be built

    @property
    def spec(self) -> Message:
        return self.wired.layer.definition

    @property
    def bottoms(self) -> list[Shape | None]:
        return [value and value.shape for value in self.inputs]

    @property
    def tops(self) -> list[Shape | None]:
        return [value and value.shape for value in self.outputs]


class NetGraph:
    """The ops of the layers in `span`, by default of all. It is those layers' Builder, and keeps each one's error.

    `input_shapes` has the blobs that come from earlier layers, and any inputs that have been reshaped. Graphs that are
    given the same `parameters` have the same weights. If `dry`, data layers only state their shapes.
    """

    def __init__(
        self,
        wiring: Wiring,
        input_shapes: Mapping[str, Shape],
        parameters: DeclaredParameters[Any, Any] | None = None,
        span: range | None = None,
        dry: bool = False,
    ) -> None:
        self.wiring, self.path, self._input_shapes, self._dry = wiring, wiring.definition.path, input_shapes, dry
        self.parameters = parameters or DeclaredParameters()
        self.span = range(len(wiring.layers)) if span is None else span
        self.layers: list[GraphLayer] = []
        self.nodes: list[Node] = []  # the layers' own, and those that join them
        self.versions: dict[str, list[Version]] = defaultdict(list)  # an in-place layer adds one
        self.inputs: dict[str, Version] = {}
        self.defaults: dict[str, float] = {}  # what inputs hold until they are written to
        self.feeds: dict[int, list[Value]] = defaultdict(list)  # by layer
        self.constants: dict[Value, NDArray[Any]] = {}
        self.states: dict[Value, tuple[int, int]] = {}  # each one's layer, and its number there
        self.losses: list[WeightedTop] = []
        self.used: dict[Any, None] = {}  # parameters, in order
        self.changed: list[Any] = []  # those that a forward pass writes to
        self.propagated: set[Value] = set()  # the bottoms whose propagate_down is true
        self._values: dict[str, Value | None] = {}  # what each blob holds so far
        for name in wiring.entering(self.span) if self.span.start else ():
            self._values[name] = value = checked(Value(input_shapes[name]))
            self.inputs[name] = Version(self.span.start - 1, value)
            self.versions[name].append(self.inputs[name])
        for index in self.span:
            self._add(index, wiring.layers[index])

    @classmethod
    def of(cls, choice: NetChoice, input_shapes: InputShapes | None = None) -> Self:
        """The graph of a definition whose data may be missing. No code that it names is imported.

        A fault in the wiring is raised; any other is kept with its layer, for `check`.
        """
        wiring = Wiring(choice, make=describe_layer)
        with located(str(choice.definition.path)):
            given = by_name(input_shapes, choice.specs())
        return cls(wiring, given, dry=True)

    @property
    def shapes(self) -> Mapping[str, Shape | None]:
        """The shape that each blob is left with."""
        return {name: value.shape if value else None for name, value in self._values.items() if name != NAMELESS}

    def check(self) -> Self:
        """Raise the first layer's problem, if any has one."""
        for layer in self.layers:
            if layer.problem:
                self.wiring.definition.require_known_types(self.wiring.chosen)
                raise layer.problem
        return self

    def made(self, blob: str) -> Value | None:
        """The value that a blob starts with, if its shape is known."""
        return next((value for _, value in self.versions.get(blob, ())), None)

    def held(self, blob: str, before: int) -> Value | None:
        """The value that the blob holds just before this layer runs."""
        versions = self.versions.get(blob, ())
        count = bisect.bisect_left(versions, before, key=operator.attrgetter("layer"))
        return versions[count - 1].value if count else None

    def alike(self, blob: str, before: int) -> list[Value]:
        """The blob's versions, in order, that have the shape of the one that it holds before this layer."""
        held = self.held(blob, before)
        return [value for _, value in self.versions[blob] if held and value.shape == held.shape]

    def _add(self, index: int, wired: Wired) -> None:
        layer = GraphLayer(wired, [self._values[name] for name in wired.bottoms])
        self._index, self._layer = index, layer
        self.layers.append(layer)
        try:
            tops = self._build(layer)
        except NetrunError as error:
            layer.problem, layer.blobs = type(error)(f"{wired.place}: {error}"), None
            tops = layer.outputs = [_value(self._input_shapes.get(name)) for name in wired.tops]
        for name, value, weight in zip(wired.tops, tops, wired.loss_weights, strict=False):
            self._values[name] = value
            if value and name != NAMELESS:
                self.versions[name].append(Version(self._index, value))
            if value and weight:
                self.losses.append(WeightedTop(value, weight))

    def _build(self, layer: GraphLayer) -> Sequence[Value | None]:
        """Fill in the layer's record, and return what its tops are to hold."""
        wired, kind = layer.wired, layer.wired.layer
        shapes: Sequence[Shape | None]
        stating = self._dry and kind.role.brings_data
        if kind.problem and (kind.opaque or not stating):  # a data layer may still tell its shapes
            raise kind.problem
        if stating and not (kind.opaque and self.wiring.opened):
            shapes = list(map(known_shapes(kind, self._input_shapes).get, wired.tops))
        elif kind.opaque or None in layer.inputs:
            shapes = [self._input_shapes.get(name) for name in wired.tops]
            layer.blobs = None if wired.bottoms else []
        elif isinstance(kind, HostLayer):
            top = [_ShapeOnly(()) for _ in wired.tops]
            kind.reshape([_ShapeOnly(value.shape) for value in layer.inputs], top)
            shapes = [self._input_shapes.get(name, blob.shape) for name, blob in zip(wired.tops, top, strict=True)]
        else:
            return self._emit(layer)
        layer.outputs = [value and checked(value) for value in map(_value, shapes)]
        return layer.outputs

    def _emit(self, layer: GraphLayer) -> Sequence[Value]:
        wired, spec, self._state_slots = layer.wired, layer.spec, 0
        for slot, flag in enumerate(spec.propagate_down):
            if flag:
                self.propagated.add(layer.inputs[slot])
            elif not self.wiring.force_backward:
                layer.inputs[slot] = self.apply(ops.StopGradient(), layer.inputs[slot])
        first = len(self.nodes)
        emitted = wired.layer.emit(self, *layer.inputs)
        if len(spec.param) > (count := len(layer.blobs or ())):
            raise DefinitionError(f"it has {len(spec.param)} `param` entries, but only {count} blobs")
        tops = [emitted] if isinstance(emitted, Value) else emitted
        layer.nodes, layer.outputs = self.nodes[first:], tops[: len(wired.tops)]
        for name, value in zip(wired.tops, tops, strict=False):
            if name in self.inputs:
                require(value.shape == self.inputs[name].value.shape, f"it cannot reshape the input {name!r} in place")
        if len(tops) > 1:  # a top's diff is only what comes from above, even if the layer makes another from it
            inner = read_by(layer.nodes)
            return [self.apply(ops.Copy(), top) if top in inner else top for top in tops]
        return tops

    # The rest is what `Builder` offers a layer.

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        if outputs and (further := op.further_outputs(outputs[0])):
            given, needed = ([(value.shape, value.dtype) for value in values] for values in (outputs[1:], further))
            require(given in ([], needed), f"{type(op).__name__} makes its outputs after the first; leave them out")
            outputs += () if given else further
        self.nodes.append(Node(op, tuple(inputs), tuple(map(checked, outputs)), self._index))
        if op.changes_inputs:
            self.changed += (parameter for parameter, _ in self.parameters.of(self._layer.wired))

    def apply(self, op: Op, *inputs: Any, shape: Shape | None = None) -> Value:
        output = Value(op.output_shape(*inputs) if shape is None else shape)
        self.emit(op, inputs, output)
        return output

    def parameter(self, shape: Shape, filler: Message | None = None, learned: bool = True) -> Value:
        blobs = self._layer.blobs
        assert blobs is not None
        parameter = self.parameters.declare(self._layer.wired, len(blobs), shape, filler, learned)
        self.used[parameter] = None
        blobs.append(shape)
        return reshaped(self, parameter.value, shape)

    def input(self, top: int, shape: Shape, default: float = 0) -> Value:
        name = self._layer.wired.tops[top]
        self.defaults[name] = default
        self.inputs[name] = Version(self._index, checked(Value(self._input_shapes.get(name, shape))))
        return self.inputs[name].value

    def feed(self, shape: Shape, dtype: str = REAL) -> Value:
        self.feeds[self._index].append(checked(Value(shape, dtype)))
        return self.feeds[self._index][-1]

    def state(self, shape: Shape) -> Value:
        value = checked(Value(shape))
        self.states[value] = self._index, self._state_slots
        self._state_slots += 1
        return value

    def constant(self, values: NDArray[Any]) -> Value:
        value = Value(values.shape)
        self.constants[value] = values
        return value


@dataclass
class _ShapeOnly:
    """As much of a blob as a host layer needs to shape its tops."""

    shape: Shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *sides: int) -> None:
        self.shape = sides


def _value(shape: Shape | None) -> Value | None:
    return None if shape is None else Value(shape)
