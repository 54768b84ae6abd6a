"""A deploy net with its weights, taken one layer at a time.

It runs the ops' own definitions, so checking a conversion compiles nothing and involves no optimisation.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends import Backend
from netrun.errors import DefinitionError, located, require, shape_text
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.on_host.host import HostLayer
from netrun.net import Blob, Net
from netrun.net.definition.wiring import Wired
from netrun.net.runtime.synced_array import Tensor
from netrun.plan import ops
from netrun.plan.compounds import expanded
from netrun.plan.graph import REAL, Node, Op, Shape, Value

Arrays = Mapping[str, Floats]
Shapes = Mapping[str, Shape]
Top = tuple[int, int]  # a layer's index, and which of its tops

_BACKEND = Backend()


@dataclass(frozen=True, eq=False)
class Weight:
    """Layers that share a blob have the same Weight."""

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


class Step:
    """What one layer emits for bottoms of given shapes. It is the layer's Builder."""

    def __init__(self, wired: Wired, weights: Sequence[Weight], shapes: Shapes) -> None:
        self.wired, self.layer, self.weights = wired, wired.layer, weights
        self.nodes: list[Node] = []
        self.stored: dict[Value, Weight] = {}
        self.bottoms = [Value(shapes[name]) for name in wired.bottoms]
        self._shapes, self._slots = shapes, iter(weights)
        with located(wired.place):
            if isinstance(self.layer, HostLayer):
                self._blobs = [_blob(x.shape) for x in self.bottoms], [_blob(()) for _ in wired.tops]
                self.layer.reshape(*self._blobs)
                self.tops = [Value(blob.shape) for blob in self._blobs[1]]
            else:
                emitted = self.layer.emit(self, *self.bottoms)
                self.tops = [emitted] if isinstance(emitted, Value) else list(emitted)[: len(wired.tops)]

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        node = Node(op, tuple(inputs), outputs)
        if isinstance(op, ops.StoredMoments):
            arrays = {value: self.stored[value].values for value in node.inputs}
            _compute(node, arrays)
            self.stored.update((value, Weight(arrays[value])) for value in outputs)
        elif isinstance(op, ops.Copy) and inputs[0] in self.stored:
            self.stored[node.output] = self.stored[inputs[0]].reshaped(node.output.shape)
        elif not op.changes_inputs:
            self.nodes.append(node)

    def apply(self, op: Op, *inputs: Any, shape: Shape | None = None) -> Value:
        output = Value(op.output_shape(*inputs) if shape is None else shape)
        self.emit(op, inputs, output)
        return output

    def parameter(self, shape: Shape, filler: Message | None = None, learned: bool = True) -> Value:
        weight = next(self._slots)
        require(weight.values.shape == shape, f"this input would need weights of {shape_text(shape)}")
        return self._holding(weight)

    def input(self, top: int, shape: Shape, default: float = 0) -> Value:
        value = Value(self._shapes.get(self.wired.tops[top], shape))
        self.stored[value] = Weight(np.broadcast_to(np.float32(default), value.shape))
        return value

    def feed(self, shape: Shape, dtype: str = REAL) -> Value:
        raise DefinitionError("its tops are read or drawn anew for each pass")

    def state(self, shape: Shape) -> Value:
        return self.constant(np.zeros(shape, np.float32))

    def constant(self, values: NDArray[Any]) -> Value:
        return self._holding(Weight(values.astype(np.float32, copy=False)))

    def _holding(self, weight: Weight) -> Value:
        value = Value(weight.values.shape)
        self.stored[value] = weight
        return value

    def affine(self) -> Affine | None:
        """If that is all that the layer does."""
        nodes = expanded(self.nodes)
        if len(nodes) == len(self.bottoms) == 1 and isinstance(op := nodes[0].op, ops.ChannelAffine):
            mean, variance, scale, bias = map(self.stored.get, nodes[0].inputs[1:])
            return Affine(mean, variance, scale, bias, op.eps)
        return None

    def run(self, bottoms: Sequence[Floats]) -> list[Floats]:
        if isinstance(self.layer, HostLayer):
            for blob, values in zip(self._blobs[0], bottoms, strict=True):
                blob.data[...] = values
            with located(self.wired.place):
                self.layer.forward(*self._blobs)
            return [blob.data for blob in self._blobs[1]]
        arrays = {value: weight.values for value, weight in self.stored.items()}
        arrays.update(zip(self.bottoms, bottoms, strict=True))
        for node in self.nodes:
            _compute(node, arrays)
        return [arrays[value] for value in self.tops]


def _blob(shape: Shape) -> Blob:
    return Blob("", Tensor(_BACKEND, shape), Tensor(_BACKEND, shape))


def _compute(node: Node, arrays: dict[Value, Any]) -> None:
    arrays.update((value, np.empty(value.shape, _BACKEND.dtype(value))) for value in node.writes())
    _BACKEND.bind_definition(node, arrays)()


def require_convertible(problems: Iterable[str]) -> None:
    """Each problem names a layer."""
    lines = list(problems)
    count = "1 layer" if len(lines) == 1 else f"{len(lines)} layers"
    require(not lines, "\n  ".join([f"{count} cannot be converted:", *lines]))


class Model:
    def __init__(self, net: Net) -> None:
        self.name, self.path, self.layers = net.name, net.path, net.wiring.layers
        self.inputs: dict[str, Shape] = {}
        for wired in self.layers:
            if wired.layer.type == "Input":
                self.inputs.update(zip(wired.tops, (top.shape for top in Step(wired, (), {}).tops), strict=True))
        self.outputs: dict[str, Top] = {
            name: (index, slot)
            for index, wired in enumerate(self.layers)
            for slot, name in enumerate(wired.tops)
            if net.wiring.is_output(name, index)
        }
        shared: dict[Any, Weight] = {}
        self.weights = [
            [
                shared.setdefault((p, blob.shape), Weight(p.values.read().reshape(blob.shape), bool(p.lr_mult)))
                for p, blob in net.parameters.of(wired)
            ]
            for wired in self.layers
        ]

    def steps(self, inputs: Shapes) -> list[Step]:
        """Raises a DefinitionError if the net cannot take inputs of these shapes."""
        shapes, steps = dict(inputs), []
        for wired, weights in zip(self.layers, self.weights, strict=True):
            steps.append(Step(wired, weights, shapes))
            shapes.update(zip(wired.tops, (top.shape for top in steps[-1].tops), strict=False))
        return steps

    def run(self, inputs: Arrays, replacing: Mapping[Top, Floats] | None = None) -> Iterator[tuple[Top, Floats]]:
        """Every top in turn. Later layers read what `replacing` has for it instead."""
        blobs = dict(inputs)
        last_reader = {name: index for index, wired in enumerate(self.layers) for name in wired.bottoms}
        for index, (wired, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            if wired.layer.type == "Input":
                continue
            bottoms = [blobs[name] for name in wired.bottoms]
            tops = Step(wired, weights, {name: blobs[name].shape for name in wired.bottoms}).run(bottoms)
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
