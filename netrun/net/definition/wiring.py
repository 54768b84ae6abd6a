"""Chooses a net's layers by its state, and checks how they are connected. No shape is needed for this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from netrun import randomness
from netrun.errors import DefinitionError, located, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.layer_types import Context, LayerType, Role, make_layer
from netrun.layer_types.data.images import ImageData
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.definition.paired_sources import put_in_step

Layer = TypeVar("Layer", bound=LayerType)
Maker = Callable[[Message, Context], LayerType]

NAMELESS = "(automatic)"  # the top of a loss that names none


@dataclass(frozen=True)
class Wired:
    """A layer in its place in a net."""

    layer: LayerType
    place: str  # for messages
    label: str  # unique in the net, and the same in every run
    bottoms: list[str]
    tops: list[str]
    loss_weights: list[float]  # one for each top


class NetChoice(NamedTuple):
    """A net's file, with the phase, level and stages that choose among its layers."""

    definition: NetDefinition
    phase: int = schema.TEST
    level: int = 0
    stages: Sequence[str] = ()

    def indices(self) -> list[int]:
        """The places in the file of the layers whose rules put them in the net."""
        definition, chosen = self.definition, []
        state = self.phase, self.level, [*definition.message.state.stage, *self.stages]
        for index, spec in enumerate(definition.message.layer):
            if spec.include and spec.exclude:
                raise DefinitionError(f"{definition.place(index)}: give either include or exclude rules, not both")
            if any(_matches(rule, *state) for rule in spec.include or spec.exclude) == bool(spec.include):
                chosen.append(index)
        return chosen

    def specs(self) -> list[Message]:
        """The definitions of the layers whose rules put them in the net."""
        return [self.definition.message.layer[index] for index in self.indices()]


class Wiring:
    """The layers of a net, in order, and the blobs that join them."""

    def __init__(self, choice: NetChoice, seed: int = 0, make: Maker = make_layer) -> None:
        definition, phase, net = choice.definition, choice.phase, choice.definition.message
        self.definition = definition
        self.name, self.force_backward, self.debug_info = net.name, net.force_backward, net.debug_info
        self.layers: list[Wired] = []
        self.blobs: dict[str, list[int]] = {}  # the layers that write each
        self._unused: set[str] = set()
        self._names: dict[str, int] = {}
        self.warnings: list[str] = []
        self._make, self.chosen = make, choice.indices()
        if make is make_layer:
            definition.require_known_types(self.chosen)
        for index in self.chosen:
            spec = net.layer[index]
            with located(definition.place(index)):
                self._add(definition, index, spec.phase if spec.HasField("phase") else phase, seed)
        require(self.layers, f"{definition.path}: the net has no layers in this phase")
        self.opened, self._seed, self._seeded_as = False, seed, dict[int, int]()
        self.inputs = [top for wired in self.layers if wired.layer.role is Role.INPUT for top in wired.tops]
        self.outputs = sorted(self._unused)
        # A host layer is a stage of its own, and each run of layers between is one.
        hosts = [index for index, wired in enumerate(self.layers) if isinstance(wired.layer, HostLayer)]
        self.staged = bool(hosts)
        self.stage_stops = sorted({*hosts, *(index + 1 for index in hosts), len(self.layers)} - {0})

    def open(self) -> None:
        """Have the layers read the files that they name, as they must before the net runs."""
        for wired in self.layers:
            with located(wired.place):
                wired.layer.open()
        self.opened = True
        self._check_labels()
        self._seeded_as = put_in_step(self.layers)
        if self._seeded_as:
            self.reseed(self._seed)

    def is_output(self, blob: str, layer: int) -> bool:
        """Whether what this layer leaves in the blob is one of the net's outputs."""
        return blob in self._unused and self.blobs[blob][-1] == layer

    def made_once(self, blob: str) -> bool:
        return len(self.blobs[blob]) == 1

    def entering(self, layers: range) -> list[str]:
        """The blobs that these layers read from earlier ones."""
        made, entering = set[str](), dict[str, None]()
        for wired in self.layers[layers.start : layers.stop]:
            entering.update(dict.fromkeys(name for name in wired.bottoms if name not in made))
            made.update(wired.tops)
        return list(entering)

    def of_type(self, kind: type[Layer]) -> list[Layer]:
        return [wired.layer for wired in self.layers if isinstance(wired.layer, kind)]

    def reseed(self, seed: int) -> None:
        for index, wired in enumerate(self.layers):
            wired.layer.reseed(randomness.derive(seed, self.layers[self._seeded_as.get(index, index)].label))

    def _add(self, definition: NetDefinition, index: int, phase: int, seed: int) -> None:
        spec = definition.message.layer[index]
        bottoms, tops = list(spec.bottom), list(spec.top)
        for bottom in bottoms:
            if bottom not in self.blobs:
                raise DefinitionError(self._why_missing(bottom, definition))
        repeats = self._names[spec.name] = self._names.get(spec.name, 0) + 1
        label = spec.name if repeats == 1 else f"{spec.name}\0{repeats}"
        layer = self._make(spec, Context(definition.path, phase, randomness.derive(seed, label)))
        self.warnings += (f"{definition.place(index)}: a {layer.type} layer ignores {x}" for x in _stray_options(layer))

        self._unused.difference_update(bottoms)
        self._unused.update(tops)
        for slot, top in enumerate(tops):
            require(top not in self.blobs or bottoms[slot : slot + 1] == [top], f"the top {top!r} is made twice")
            self.blobs.setdefault(top, []).append(len(self.layers))
        tops = tops or [NAMELESS] * layer.is_loss
        weights = list(spec.loss_weight) or [float(layer.is_loss and not slot) for slot in range(len(tops))]
        require(
            len(weights) == len(tops), f"expected a loss_weight for each of {len(tops)} tops, but got {len(weights)}"
        )
        flags = len(spec.propagate_down)
        require(
            flags in (0, len(bottoms)), f"expected propagate_down for each of {len(bottoms)} bottoms, but got {flags}"
        )
        self.layers.append(Wired(layer, definition.place(index), label, bottoms, tops, weights))

    def _check_labels(self) -> None:
        """A list's labels must be whole numbers only if a layer uses them."""
        used = {name for wired in self.layers if not wired.layer.discards for name in wired.bottoms}
        for wired in self.layers:
            if isinstance(wired.layer, ImageData) and (fault := wired.layer.label_fault):
                if used.intersection(wired.tops[1:]):
                    with located(wired.place):
                        raise fault
                self.warnings.append(f"{wired.place}: {fault}; no layer uses the labels, so they are read as in Caffe")

    def _why_missing(self, bottom: str, definition: NetDefinition) -> str:
        spec, *later = (definition.message.layer[index] for index in self.chosen[len(self.layers) :])
        missing = f"no earlier layer in this phase makes the bottom {bottom!r}"
        waiting = set(spec.top) - set(spec.bottom)  # blobs that need this layer first
        for other in later:
            needs = next((name for name in other.bottom if name in waiting), None)
            if bottom in other.top and bottom not in other.bottom:
                if needs is None:
                    return f"{missing}; a later layer does, so move {other.name!r} before this one"
                return (
                    f"it and the layer {other.name!r} need each other: it reads {bottom!r}, which that layer makes "
                    f"from {needs!r}; a net cannot have a loop"
                )
            if needs is not None:
                waiting.update(other.top)
        makers = (other for other in definition.message.layer if bottom in other.top and bottom not in other.bottom)
        if other := next(makers, None):
            return f"{missing}; the layer {other.name!r} would, but its rules leave it out of this phase or stage"
        return missing + suggestion(bottom, self.blobs)


def _matches(rule: Message, phase: int, level: int, stages: Sequence[str]) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == phase)
        and (not rule.HasField("min_level") or level >= rule.min_level)
        and (not rule.HasField("max_level") or level <= rule.max_level)
        and set(rule.stage) <= set(stages)
        and set(rule.not_stage).isdisjoint(stages)
    )


def _stray_options(layer: LayerType) -> Iterator[str]:
    for field, _ in layer.definition.ListFields():
        if field.name.endswith("_param") and field.name not in layer.options:
            yield field.name
