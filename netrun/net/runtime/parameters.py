"""A net's learned blobs: who owns and shares them, where they are stored, and their first values."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from netrun import randomness
from netrun.backends import Backend
from netrun.errors import located, require, shape_text
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import StoredArray
from netrun.layer_types import fillers
from netrun.layer_types.forks import dialects
from netrun.layer_types.on_host.host import BlobVec
from netrun.layer_types.on_host.python import Python
from netrun.net.definition.wiring import Wired
from netrun.net.runtime.blob import Blob, loose_blob
from netrun.net.runtime.synced_array import Tensor
from netrun.plan.graph import Array, Order, Shape, Value
from netrun.plan.layout import plain
from netrun.plan.memory import aligned


@dataclass(eq=False)
class Parameter:
    owner: Wired
    slot: int
    filler: Message | None  # None if its layer has filled it
    learned: bool
    value: Value
    gradient_value: Value
    order: Order
    values: Tensor
    gradient: Tensor
    offset: int  # in bytes, in each of the flat buffers
    multipliers: dict[str, float] = field(default_factory=dict)  # those that the file gives
    filled: bool = False
    blobs: WeakSet[Blob] = field(default_factory=WeakSet)  # those that have shown it to Python

    @property
    def lr_mult(self) -> float:
        return self.multipliers.get("lr_mult", 1) if self.learned else 0

    @property
    def decay_mult(self) -> float:
        return self.multipliers.get("decay_mult", 1)


class Parameters:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.owned: list[Parameter] = []  # each once, in the order of a solverstate's history
        self.by_layer: dict[str, list[tuple[Parameter, Blob]]] = {}  # what the passes use
        self.generation = 0  # rises when a layer gets other storage for a blob, which outdates every plan
        self.size = 0
        self.loss = Value(())  # of the last forward pass; the update reads it, so it is stored here
        self.states: dict[tuple[int, int, Shape], Array] = {}
        self._users: dict[str, Wired] = {}
        self.borrowed: dict[Parameter, Array] = {}  # those stored in another net, with their unused place in this one
        self.short: Any = None  # the ShortWeights, if a solver keeps such a copy
        self._named: dict[str, Parameter] = {}
        self._shapes: dict[tuple[str, int], Shape] = {}  # as the layers declared them
        self._moved: WeakSet[Blob] = WeakSet()  # those that a script has put in another place in this net
        self._lists: dict[str, BlobVec] = {}  # by a layer's label: what Python sees, and may change

    def declare(self, wired: Wired, slot: int, shape: Shape, filler: Message | None, learned: bool) -> Parameter:
        """A layer's blob. Once it exists, its shape must stay the same."""
        name, specs = self._key(wired), wired.layer.definition.param
        self._users[name], blobs = wired, self.by_layer.setdefault(name, [])
        if slot < len(blobs):
            if (first := self._shapes[name, slot]) != shape:
                require(False, f"its weights are {shape_text(first)}, but the new input would need {shape_text(shape)}")
            return blobs[slot][0]
        require(0 not in shape, f"its weights would be {shape_text(shape)}, as the bottom is empty")
        spec = specs[slot] if slot < len(specs) else schema.ParamSpec()
        if name != wired.layer.name:  # files know layers by name, so the two must have the same blobs
            same = [parameter for parameter, _ in self.by_layer[wired.layer.name][slot : slot + 1]]
            require(same == [self._named.get(spec.name)], "another layer with weights has the same name")
        parameter = self._named.get(spec.name) or self._create(wired, slot, shape, filler, learned)
        if spec.name:
            self._named[spec.name] = parameter
        _check_sharing(parameter, spec, Value(shape))
        blobs.append(
            (parameter, Blob(f"blob {slot} of layer {wired.layer.name!r}", parameter.values, parameter.gradient, shape))
        )
        self._shapes[name, slot] = shape
        parameter.blobs.add(blobs[-1][1])
        self.blobs(wired).append(blobs[-1][1])
        return parameter

    def blobs(self, wired: Wired) -> BlobVec:
        """The layer's list, as in `net.params`. What a script does to it counts from the next `enter`."""
        if wired.label not in self._lists:
            self._lists[wired.label] = BlobVec((), self.blob_maker(wired))
        return self._lists[wired.label]

    def blob_maker(self, wired: Wired) -> Callable[[], Blob]:
        return functools.partial(loose_blob, f"a blob of layer {wired.layer.name!r}", self.backend.real)

    def adopt(self, wired: Wired, blobs: BlobVec) -> None:
        """Make parameters of the blobs that a host layer has shaped and filled."""
        for slot, blob in enumerate(blobs):
            parameter = self.declare(wired, slot, tuple(blob.shape), None, learned=True)
            if parameter.owner is wired:
                parameter.values, parameter.gradient, parameter.filler = blob.values, blob.gradient, None
                for tensor in blob.values, blob.gradient:
                    tensor.backend, tensor.permanent, tensor.volatile = self.backend, True, True
            blob.attach(parameter.values, parameter.gradient)
            self.of(wired)[slot] = parameter, blob
            parameter.blobs.add(blob)
        if isinstance(wired.layer, Python):
            self._lists[wired.label] = blobs

    def state(self, key: tuple[int, int], value: Value) -> Array:
        """Storage that a layer keeps between passes, one for each shape that it has had."""
        if (*key, value.shape) not in self.states:
            memory = self.backend.allocate(self.backend.size_of(value))
            self.states[*key, value.shape] = self.backend.view(memory, 0, value, plain(value.shape))
        return self.states[*key, value.shape]

    def _create(self, wired: Wired, slot: int, shape: Shape, filler: Message | None, learned: bool) -> Parameter:
        filler, backend = schema.FillerParameter() if filler is None else filler, self.backend
        fillers.check_filler(filler, shape)
        value, tensors = Value(shape), (Tensor(backend, shape), Tensor(backend, shape))
        order = backend.parameter_order(shape)
        self.owned.append(Parameter(wired, slot, filler, learned, value, value.like(), order, *tensors, self.size))
        for tensor, volatile in zip(tensors, (wired.layer.training, True), strict=True):
            tensor.permanent, tensor.volatile = True, volatile
        self.size += aligned(backend.size_of(value))
        return self.owned[-1]

    def allocate(self) -> None:
        self.loss_array = self.backend.view(self.backend.allocate(self.backend.size_of(self.loss)), 0, self.loss, ())
        self._value_memory, self.gradient_memory = self.backend.allocate(self.size), self.backend.allocate(self.size)
        self._watched = {id(wired): (wired, self.blobs(wired), self.of(wired)) for wired in self._users.values()}
        self._by_gradient = {parameter.gradient: parameter for parameter in self.owned}
        for parameter in self.owned:
            parameter.values.pin(self.view(self._value_memory, parameter))
            parameter.gradient.pin(self.view(self.gradient_memory, parameter))

    @property
    def value_memory(self) -> Array:
        """All the values, as one buffer. Whoever asks for it may write to it at any time."""
        for parameter in self.owned:
            parameter.values.volatile = True
        return self._value_memory

    def view(self, memory: Array, parameter: Parameter) -> Array:
        """The parameter's part of a buffer of `size` bytes."""
        return self.backend.view(memory, parameter.offset, parameter.value, parameter.order)

    def arrays(self, used: Iterable[Parameter]) -> dict[Value, Array]:
        pairs = (((p.value, p.values.array), (p.gradient_value, p.gradient.array)) for p in used)
        return {self.loss: self.loss_array} | dict(itertools.chain.from_iterable(pairs))

    def orders(self, used: Iterable[Parameter]) -> dict[Value, Order]:
        return {value: p.order for p in used for value in (p.value, p.gradient_value)} | {self.loss: ()}

    def fill_the_rest(self) -> None:
        for p in self.owned:
            if p.filler is not None and not p.filled:
                seed = randomness.derive(p.owner.layer.context.seed, p.slot)
                p.values.write(fillers.fill(p.filler, p.value.shape, seed))

    def load(self, weights: Mapping[str, Sequence[StoredArray | None]], source: str) -> list[str]:
        """Take the layers that match by name, all or none, and return their names."""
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
        for name, blobs in matched.items():
            for blob, array in zip(blobs, weights[name], strict=False):
                if array:
                    blob.values.write(array.values.reshape(blob.values.shape))
            for (parameter, _), array in zip(self.by_layer[name], weights[name], strict=False):
                parameter.filled |= bool(array)
        return list(matched)

    def is_shared(self, wired: Wired, slot: int) -> bool:
        """Whether the definition makes this blob of the layer a second name for an earlier one."""
        first = next((self._named.get(spec.name) for spec in wired.layer.definition.param[slot : slot + 1]), None)
        return first is not None and (first.owner is not wired or first.slot != slot)

    def share(self, other: "Parameters") -> None:
        """Use the other net's storage for the layers that match by name."""
        taken: dict[Parameter, Parameter] = {}
        for name in self.by_layer.keys() & other.by_layer.keys():
            for net in self, other:
                net._take_changes([net._users[name]])
            theirs = [parameter for parameter, _ in other.by_layer[name]]
            own, shapes = ([blob.shape for _, blob in net.by_layer[name]] for net in (self, other))
            self._require_fit(own == shapes, name, shapes, "the other net")
            taken.update(zip((parameter for parameter, _ in self.by_layer[name]), theirs, strict=True))
        for mine, source in taken.items():
            require(
                self._can_borrow(mine, source.values),
                f"{mine.owner.place}: the other net stores these weights in another shape or on another device",
            )
        self._borrow({mine: source.values for mine, source in taken.items() if mine.values is not source.values})

    def _can_borrow(self, parameter: Parameter, values: Tensor) -> bool:
        return values.permanent and values.shape == parameter.value.shape and values.backend.place == self.backend.place

    def _borrow(self, sources: Mapping[Parameter, Tensor]) -> None:
        for parameter, values in sources.items():
            self.generation += 1
            self.borrowed[parameter] = self.view(self._value_memory, parameter)
            values.volatile |= parameter.values.volatile
            parameter.values, parameter.filled = values, True
            for blob in parameter.blobs:
                if blob.gradient is parameter.gradient:
                    blob.values = values

    def _give_back(self, parameter: Parameter) -> None:
        """Use this net's own storage again, if another's was borrowed."""
        if parameter in self.borrowed:
            own = Tensor(self.backend, parameter.value.shape)
            own.permanent = True
            own.pin(self.borrowed[parameter])
            self._borrow({parameter: own})
            del self.borrowed[parameter]

    def _take_changes(self, layers: Sequence[Wired] | None) -> None:
        """Have the passes use what the layers' lists now hold, where a script has replaced or resized a blob."""
        watched = self._watched
        for wired, blobs, pairs in (
            watched.values() if layers is None else filter(None, map(watched.get, map(id, layers)))
        ):
            for slot, (parameter, blob) in enumerate(pairs):
                if slot >= len(blobs) or blobs[slot] is not blob or blob.values is not parameter.values:
                    with located(wired.place):
                        self._take_blob(wired, slot)

    def _take_blob(self, wired: Wired, slot: int) -> None:
        blobs, pairs = self.blobs(wired), self.of(wired)
        require(slot < len(blobs) and isinstance(blobs[slot], Blob), f"its entry {slot} in `params` must be a Blob")
        given, (parameter, former), needed = blobs[slot], pairs[slot], self._shapes[self._key(wired), slot]
        if given.count != parameter.value.size:
            require(
                isinstance(wired.layer, Python) and not wired.layer.training,
                f"its blob {slot} has been made {shape_text(given.shape)}, but the definition needs "
                f"{shape_text(needed)}; save the weights, and load them into a net that is defined for them",
            )
        elif twin := self._by_gradient.get(given.gradient):
            self.generation += twin is not parameter
            self._moved.add(given)
            pairs[slot], given.values = (twin, given), twin.values
        elif given.values is parameter.values is former.values:  # another net's, which is shared already
            blobs[slot] = former
        else:
            if former is not given:
                require(
                    former not in self._moved or all(former not in each for each in self._lists.values()),
                    f"another layer now uses its former blob {slot}, so copy the new values into that one",
                )
                former.loosen()
                self._give_back(parameter)
            self._take_values(wired, slot, given)

    def _take_values(self, wired: Wired, slot: int, given: Blob) -> None:
        """From a blob that is not in this net's storage. Another net's is shared where it can be."""
        parameter, _ = self.of(wired)[slot]
        if self._can_borrow(parameter, given.values):
            self._borrow({parameter: given.values})
        else:
            parameter.values.write(given.read().reshape(parameter.value.shape))
        if given.is_loose():
            parameter.gradient.write(given.read(diff=True).reshape(parameter.value.shape))
            given.attach(parameter.values, parameter.gradient)
        else:
            given = Blob(
                f"blob {slot} of layer {wired.layer.name!r}", parameter.values, parameter.gradient, tuple(given.shape)
            )
        parameter.blobs.add(given)
        self.of(wired)[slot], self.blobs(wired)[slot], parameter.filled = (parameter, given), given, True

    def _require_fit(self, fit: bool, name: str, shapes: list[Shape], source: str) -> None:
        own = [blob.shape for blob in self.blobs(self._users[name])]
        require(
            fit,
            f"{self._users[name].place}: its blobs are {_listed(own)}, but those in {source} are {_listed(shapes)}; "
            "to learn the layer afresh, rename it",
        )

    def of(self, wired: Wired) -> list[tuple[Parameter, Blob]]:
        return self.by_layer.get(self._key(wired), [])

    def _key(self, wired: Wired) -> str:
        """The layer's name, unless another layer with weights has that."""
        name = wired.layer.name
        return name if self._users.get(name, wired) is wired else f"{wired.label}\0"

    def clear_gradients(self) -> None:
        self.backend.write(self.gradient_memory.view(self.backend.real), 0)
        for parameter in self.owned:
            if parameter.gradient.mirror is not None:
                parameter.gradient.mirror[...] = 0

    def unfilled(self) -> list[str]:
        """The layers that have no weights but their fillers'."""
        unfilled = (key for key, blobs in self.by_layer.items() if not all(parameter.filled for parameter, _ in blobs))
        return [*dict.fromkeys(self._users[key].layer.name for key in unfilled)]

    def enter(self, layers: Sequence[Wired] | None = None) -> None:
        """Before a pass, of these layers or of all: take up what Python may have written."""
        self._take_changes(layers)
        for parameter in self._used_by(layers):
            if (values := parameter.values).mirror is not None:
                values.enter(values.array)
            if (gradient := parameter.gradient).mirror is not None:
                gradient.enter(gradient.array)

    def leave(self, layers: Sequence[Wired] | None = None) -> None:
        """After that pass: refresh the arrays that Python holds."""
        for parameter in self._used_by(layers):
            if (values := parameter.values).mirror is not None and values.volatile:
                values.leave(values.array)
            if (gradient := parameter.gradient).mirror is not None:
                gradient.leave(gradient.array)

    def _used_by(self, layers: Sequence[Wired] | None) -> Iterable[Parameter]:
        return self.owned if layers is None else [parameter for wired in layers for parameter, _ in self.of(wired)]


def _listed(shapes: Iterable[Shape]) -> str:
    return "(" + ", ".join(map(shape_text, shapes)) + ")"


def _check_sharing(parameter: Parameter, spec: Message, wanted: Value) -> None:
    shared = f"the param {spec.name!r}, shared with layer {parameter.owner.layer.name!r},"
    permissive = schema.enum_name(spec, "share_mode") == "PERMISSIVE"
    require(
        wanted.size == parameter.value.size if permissive else wanted.shape == parameter.value.shape,
        f"{shared} is {shape_text(parameter.value.shape)} there but {shape_text(wanted.shape)} here",
    )
    for name in filter(spec.HasField, ("lr_mult", "decay_mult")):
        given = getattr(spec, name)
        require(parameter.multipliers.setdefault(name, given) == given, f"{shared} has another {name} there")
