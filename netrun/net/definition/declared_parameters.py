"""The learned blobs that a net's layers declare: their shapes, who owns and shares each, and which weights fit them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from numpy.typing import ArrayLike

from netrun import randomness
from netrun.errors import DefinitionError, located, require, shape_text
from netrun.formats import schema
from netrun.formats.limits import MOST_AXES, MOST_VALUES
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import StoredArray, to_array
from netrun.layer_types import fillers
from netrun.layer_types.forks import dialects
from netrun.net.definition.wiring import Wired
from netrun.plan.graph import Shape, Value

StoredBlobs = Mapping[str, Sequence[StoredArray | None]]  # by the name of their layer


@dataclass(eq=False)
class DeclaredParameter:
    """A learned blob, which several layers may share. Its owner is the first of them."""

    owner: Wired
    slot: int
    filler: Message | None  # None if its layer has filled it
    learned: bool
    value: Value
    gradient_value: Value
    multipliers: dict[str, float] = field(default_factory=dict)  # those that the file gives
    filled: bool = False  # whether it has values other than its filler's

    @property
    def lr_mult(self) -> float:
        return self.multipliers.get("lr_mult", 1) if self.learned else 0

    @property
    def decay_mult(self) -> float:
        return self.multipliers.get("decay_mult", 1)

    def first_values(self) -> ArrayLike:
        """The values that its filler gives, which broadcast to its shape."""
        return fillers.fill(self.filler, self.value.shape, randomness.derive(self.owner.layer.context.seed, self.slot))


P = TypeVar("P", bound=DeclaredParameter)
B = TypeVar("B")


class DeclaredParameters(Generic[P, B]):
    """The parameters of a net, without storage.

    Each of a layer's blobs is a parameter, paired with something that has the shape in which the layer sees it:
    here a Value, and in the runtime's subclass a Blob.
    """

    def __init__(self) -> None:
        self.owned: list[P] = []  # each once, in the order of a solverstate's history
        self.by_layer: dict[str, list[tuple[P, B]]] = {}  # what the passes use
        self.loss = Value(())  # of the last forward pass; the update reads it, so it is stored with the parameters
        self._users: dict[str, Wired] = {}
        self._named: dict[str, P] = {}
        self._shapes: dict[tuple[str, int], Shape] = {}  # as the layers declared them

    def declare(self, wired: Wired, slot: int, shape: Shape, filler: Message | None, learned: bool) -> P:
        """The parameter for a layer's blob. Once it exists, its shape must stay the same."""
        name = self._key(wired)
        self._users[name], blobs = wired, self.by_layer.setdefault(name, [])
        if slot < len(blobs):
            if (first := self._shapes[name, slot]) != shape:
                require(False, f"its weights are {shape_text(first)}, but the new input would need {shape_text(shape)}")
            return blobs[slot][0]
        require(0 not in shape, f"its weights would be {shape_text(shape)}, as the bottom is empty")
        specs, value = wired.layer.definition.param, checked(Value(shape))
        spec = specs[slot] if slot < len(specs) else schema.ParamSpec()
        if name != wired.layer.name:  # files know layers by name, so the two must have the same blobs
            same = [parameter for parameter, _ in self.by_layer[wired.layer.name][slot : slot + 1]]
            require(same == [self._named.get(spec.name)], "another layer with weights has the same name")
        if not (parameter := self._named.get(spec.name)):
            filler = schema.FillerParameter() if filler is None else filler
            fillers.check_filler(filler, shape)
            self.owned.append(parameter := self._new_parameter(wired, slot, filler, learned, value, value.like()))
        if spec.name:
            self._named[spec.name] = parameter
        _check_sharing(parameter, spec, value)
        blobs.append((parameter, self._new_blob(wired, parameter, shape)))
        self._shapes[name, slot] = shape
        return parameter

    def of(self, wired: Wired) -> list[tuple[P, B]]:
        return self.by_layer.get(self._key(wired), [])

    def blobs(self, wired: Wired) -> Sequence[Any]:
        """The layer's blobs, each of which has a shape."""
        return [blob for _, blob in self.of(wired)]

    def is_shared(self, wired: Wired, slot: int) -> bool:
        """Whether the definition makes this blob of the layer a second name for an earlier one."""
        first = next((self._named.get(spec.name) for spec in wired.layer.definition.param[slot : slot + 1]), None)
        return first is not None and (first.owner is not wired or first.slot != slot)

    def unfilled(self) -> list[str]:
        """The layers that have no weights but their fillers'."""
        unfilled = (key for key, blobs in self.by_layer.items() if not all(parameter.filled for parameter, _ in blobs))
        return [*dict.fromkeys(self._users[key].layer.name for key in unfilled)]

    def match(self, weights: StoredBlobs, source: str) -> StoredBlobs:
        """The weights of the layers that match by name, which now count as filled. An error unless all of them fit."""
        layers = {name: (self._users[name].layer, len(pairs)) for name, pairs in self.by_layer.items()}
        weights = dialects.adapted(weights, layers, source)
        matched = {name: self.blobs(self._users[name]) for name in self.by_layer if name in weights}
        for name, blobs in matched.items():
            stored, wired = weights[name], self._users[name]
            # A file may leave out a blob that is shared with an earlier layer.
            fits = len(stored) <= len(blobs) and all(
                array.fits(blob.shape) if array else self.is_shared(wired, slot)
                for slot, (blob, array) in enumerate(itertools.zip_longest(blobs, stored))
            )
            self._require_fit(fits, name, [array.values.shape for array in stored if array], source)
        for name in matched:
            for (parameter, _), array in zip(self.by_layer[name], weights[name], strict=False):
                parameter.filled |= bool(array)
        return {name: weights[name] for name in matched}

    def written(self) -> Iterator[tuple[StoredBlobs, str]]:
        """The weights that the net's definition itself holds, a layer at a time, as `match` takes them."""
        for wired in self._users.values():
            if wired.layer.definition.blobs:
                with located(wired.place):
                    arrays = [to_array(blob) for blob in wired.layer.definition.blobs]
                yield {wired.layer.name: arrays}, "its definition"

    def _new_parameter(self, *fields: Any) -> Any:
        return DeclaredParameter(*fields)

    def _new_blob(self, wired: Wired, parameter: P, shape: Shape) -> Any:
        return Value(shape)

    def _require_fit(self, fit: bool, name: str, shapes: list[Shape], source: str) -> None:
        own = [blob.shape for blob in self.blobs(self._users[name])]
        require(
            fit,
            f"{self._users[name].place}: its blobs are {_listed(own)}, but those in {source} are {_listed(shapes)}; "
            "to learn the layer afresh, rename it",
        )

    def _key(self, wired: Wired) -> str:
        """The layer's name, unless another layer with weights has that."""
        name = wired.layer.name
        return name if self._users.get(name, wired) is wired else f"{wired.label}\0"


def checked(value: Value) -> Value:
    """The value, if a blob can have its shape."""
    shape = value.shape
    if any(side < 0 for side in shape):
        raise DefinitionError(f"a blob cannot have the shape {shape_text(shape)}")
    if math.prod(shape) > MOST_VALUES:
        raise DefinitionError(f"a blob of {shape_text(shape)} is past the limit of {MOST_VALUES:,} values")
    if len(shape) > MOST_AXES:
        raise DefinitionError(f"a blob of {shape_text(shape)} is past the limit of {MOST_AXES} axes")
    return value


def _listed(shapes: Iterable[Shape]) -> str:
    return "(" + ", ".join(map(shape_text, shapes)) + ")"


def _check_sharing(parameter: DeclaredParameter, spec: Message, wanted: Value) -> None:
    shared = f"the param {spec.name!r}, shared with layer {parameter.owner.layer.name!r},"
    permissive = schema.enum_name(spec, "share_mode") == "PERMISSIVE"
    require(
        wanted.size == parameter.value.size if permissive else wanted.shape == parameter.value.shape,
        f"{shared} is {shape_text(parameter.value.shape)} there but {shape_text(wanted.shape)} here",
    )
    for name in filter(spec.HasField, ("lr_mult", "decay_mult")):
        given = getattr(spec, name)
        require(parameter.multipliers.setdefault(name, given) == given, f"{shared} has another {name} there")
