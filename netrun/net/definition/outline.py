"""A net's shapes, from its definition alone: nothing is allocated or compiled, and none of its code is imported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from netrun.backends import Backend
from netrun.errors import NetrunError, located
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.layer_types import Context, LayerType, make_layer
from netrun.layer_types.base import ANY
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.definition import data_shapes
from netrun.net.definition.data_shapes import InputShapes
from netrun.net.definition.trace import Trace, Version
from netrun.net.definition.wiring import NetChoice, Wired, Wiring
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.parameters import Parameters
from netrun.net.runtime.synced_array import Tensor
from netrun.plan.graph import Array, Node, Shape, Value


@dataclass(frozen=True)
class Outlined:
    """A layer. None stands for what is not known."""

    wired: Wired
    bottoms: list[Shape | None]
    tops: list[Shape | None]
    blobs: list[Shape] | None  # its weights
    nodes: list[Node]  # the ops of its forward pass
    problem: NetrunError | None  # why it could not be built

    @property
    def spec(self) -> Message:
        return self.wired.layer.definition


class Outline:
    """The layers of one phase. A fault in the wiring is raised; any other is kept with its layer, for `check`.

    `wiring` is that of a net that is being built, to be used in place of the phase, the level and the stages.
    """

    def __init__(
        self,
        definition: NetDefinition,
        phase: int = schema.TEST,
        level: int = 0,
        stages: Sequence[str] = (),
        input_shapes: InputShapes | None = None,
        wiring: Wiring | None = None,
    ) -> None:
        self.path, self._definition = definition.path, definition
        self.wiring = wiring or Wiring(NetChoice(definition, phase, level, stages), 0, _make)
        with located(str(self.path)):
            self._given = data_shapes.by_name(input_shapes, [wired.layer.definition for wired in self.wiring.layers])
        self.parameters = Parameters(_Dry())
        self._trace = _Stepwise(self.wiring, self.parameters, range(0), self._given)
        self.shapes: dict[str, Shape | None] = {}  # what each blob is left with
        self.layers = [self._outline(index, wired) for index, wired in enumerate(self.wiring.layers)]

    def check(self) -> "Outline":
        """Raise the first layer's problem, if any has one."""
        self._definition.require_known_types(self.wiring.chosen)
        for layer in self.layers:
            if layer.problem:
                raise layer.problem
        return self

    def made(self, blob: str) -> Value | None:
        """The value that a blob starts with, if its shape is known."""
        return next((value for _, value in self._trace.versions[blob]), None)

    def _outline(self, index: int, wired: Wired) -> Outlined:
        bottoms, start, problem = [self.shapes[name] for name in wired.bottoms], len(self._trace.nodes), None
        tops: list[Shape | None] = [self._given.get(name) for name in wired.tops]
        try:
            with located(wired.place):
                tops = self._tops(index, wired, bottoms) or tops
        except NetrunError as error:
            problem = error
        try:
            with located(wired.place):
                self._trace.take(index, tops)
        except NetrunError as error:
            problem, tops = problem or error, [None] * len(tops)
        self.shapes.update(zip(wired.tops, tops, strict=True))
        opaque = problem or (wired.bottoms and (None in bottoms or wired.layer.type == "Python"))
        blobs = None if opaque else [blob.shape for _, blob in self.parameters.of(wired)]
        return Outlined(wired, bottoms, tops, blobs, self._trace.nodes[start:], problem)

    def _tops(self, index: int, wired: Wired, bottoms: list[Any]) -> list[Shape | None] | None:
        layer, spec = wired.layer, wired.layer.definition
        if isinstance(layer, _Unbuilt) and layer.problem:
            raise layer.problem
        if _from_outside(spec):
            return data_shapes.top_shapes(spec, self.path, self._given) if spec.top and not spec.bottom else None
        if None in bottoms:
            return None
        if isinstance(layer, HostLayer):
            bottom, top = list(map(_shaped, bottoms)), [_shaped() for _ in wired.tops]
            layer.start(bottom, top, _shaped)
            layer.reshape(bottom, top)
            return [blob.shape for blob in top]
        return self._trace.step(index)


class _Unbuilt(LayerType, abstract=True):
    """Stands for a layer that would read data or run the user's code, or that cannot be built."""

    bottoms = tops = (0, ANY)
    options = tuple(schema.LayerParameter.DESCRIPTOR.fields_by_name)
    problem: NetrunError | None = None


def _from_outside(spec: Message) -> bool:
    return spec.type == "Python" or bool(data_shapes.data_layers([spec]))


def _make(spec: Message, context: Context) -> LayerType:
    problem = None
    if spec.type not in LayerType.types or not _from_outside(spec):
        try:
            return make_layer(spec, context)
        except NetrunError as error:
            problem = error
    layer = _Unbuilt(spec, context)
    layer.problem = problem
    return layer


class _Dry(Backend):
    """It has no memory, so loading weights only checks that they fit."""

    def allocate(self, size: int) -> Array:
        return None

    def view(self, *arguments: Any, **options: Any) -> Array:
        return None

    def write(self, array: Array, values: Any) -> None:
        pass


class _Stepwise(Trace):
    def step(self, index: int) -> list[Shape | None]:
        """Trace one more layer, and return its tops' shapes."""
        self._index, self._wired = index, self.wiring.layers[index]
        self._trace_layer()
        return [self.versions[name][-1].value.shape if self.versions[name] else () for name in self._wired.tops]

    def take(self, index: int, tops: Sequence[Shape | None]) -> None:
        """Give the blobs of a layer that was not traced these shapes."""
        self._index = index
        for name, shape in zip(self.wiring.layers[index].tops, tops, strict=True):
            if shape is not None and all(layer != index for layer, _ in self.versions[name][-1:]):
                self.versions[name].append(Version(index, self.feed(shape)))


def _shaped(shape: Shape = ()) -> Blob:
    return Blob("", Tensor(_Dry(), shape), Tensor(_Dry(), shape))
