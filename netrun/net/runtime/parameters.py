"""The storage of a net's learned blobs, which other nets may share and Python may edit or replace."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from netrun.backends import Backend
from netrun.errors import located, require, shape_text
from netrun.layer_types.on_host.host import BlobVec
from netrun.layer_types.on_host.python import Python
from netrun.net.definition.declared_parameters import DeclaredParameter, DeclaredParameters, StoredBlobs
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import Wired
from netrun.net.runtime.blob import Blob, loose_blob
from netrun.net.runtime.synced_array import Tensor, latest_disturbance, note_disturbance
from netrun.plan.graph import Array, Order, Shape, Value
from netrun.plan.layout import plain
from netrun.plan.memory import aligned


@dataclass(eq=False, kw_only=True)
class StoredParameter(DeclaredParameter):
    """A parameter, with its values and its gradient."""

    order: Order
    values: Tensor
    gradient: Tensor
    offset: int  # in bytes, in each of the flat buffers
    blobs: WeakSet[Blob] = field(default_factory=WeakSet)  # those that have shown it to Python


class StoredParameters(DeclaredParameters[StoredParameter, Blob]):
    """The parameters of a net that runs, and the states that its layers keep between passes."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.generation = 0  # rises when a layer gets other storage for a blob, which outdates every plan
        self.size = 0
        self.states: dict[tuple[int, int, Shape], Array] = {}
        self.borrowed: dict[StoredParameter, Array] = {}  # those stored in another net, with any unused place here
        self.short: Any = None  # the ShortWeights, if a solver keeps such a copy
        self._value_memory: Array = None  # a test net that shares another's weights has none
        self._gradient_memory: Array = None  # a test net has none until a backward pass
        self._moved: WeakSet[Blob] = WeakSet()  # those that a script has put in another place in this net
        self._lists: dict[str, BlobVec] = {}  # by a layer's label: what Python sees, and may change
        self._calm: object = None  # the latest disturbance when `enter` last found nothing to do
        self._calm_lists: list[list[Blob]] = []  # what the lists held then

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
            self.states[*key, value.shape] = self.new_array(value, plain(value.shape))
        return self.states[*key, value.shape]

    def serve(self, graph: NetGraph) -> dict[Value, Array]:
        """Get ready for a graph's passes, and return the storage of its states."""
        for parameter in graph.changed:
            parameter.values.make_volatile()
        return {value: self.state(key, value) for value, key in graph.states.items()}

    def _new_parameter(self, wired: Wired, *fields: Any) -> StoredParameter:
        backend, value = self.backend, fields[-1]
        values, gradient = Tensor(backend, value.shape), Tensor(backend, value.shape)
        for tensor, volatile in (values, wired.layer.training), (gradient, True):
            tensor.permanent, tensor.volatile = True, volatile
        offset, self.size = self.size, self.size + aligned(backend.size_of(value))
        order = backend.parameter_order(value.shape)
        return StoredParameter(wired, *fields, order=order, values=values, gradient=gradient, offset=offset)

    def _new_blob(self, wired: Wired, parameter: StoredParameter, shape: Shape) -> Blob:
        name = f"blob {len(self.of(wired))} of layer {wired.layer.name!r}"
        blob = Blob(name, parameter.values, parameter.gradient, shape)
        parameter.blobs.add(blob)
        self.blobs(wired).append(blob)
        return blob

    def allocate(self, training: bool, lender: "StoredParameters | None") -> None:
        """Give the parameters storage, once all are declared. A test net gets none for those that `lender` has."""
        self.loss_array = self.new_array(self.loss, ())
        self._watched = {id(wired): (wired, self.blobs(wired), self.of(wired)) for wired in self._users.values()}
        self._by_gradient = {parameter.gradient: parameter for parameter in self.owned}
        if training or not lender:
            self._value_memory = self.backend.allocate(self.size)
        if lender:
            self.share(lender)
        for parameter in self.owned:
            if parameter not in self.borrowed:
                parameter.values.pin(self._own_place(parameter))

    def allocate_gradients(self) -> None:
        """Give the gradients storage, if they have none yet, and put there whatever Python has written to them."""
        if self._gradient_memory is None:
            memory = self.backend.allocate(self.size)
            for parameter in self.owned:
                parameter.gradient.pin(array := self.view(memory, parameter))
                if parameter.gradient.mirror is not None:
                    parameter.gradient.enter(array)
            self._gradient_memory = memory
            note_disturbance()

    @property
    def gradient_memory(self) -> Array:
        """All the gradients, as one buffer."""
        self.allocate_gradients()
        return self._gradient_memory

    @property
    def value_memory(self) -> Array:
        """All the values, as one buffer. Whoever asks for it may write to it at any time."""
        for parameter in self.owned:
            parameter.values.make_volatile()
        return self._value_memory

    def view(self, memory: Array, parameter: StoredParameter) -> Array:
        """The parameter's part of a buffer of `size` bytes."""
        return self.backend.view(memory, parameter.offset, parameter.value, parameter.order)

    def new_array(self, value: Value, order: Order) -> Array:
        return self.backend.view(self.backend.allocate(self.backend.size_of(value)), 0, value, order)

    def arrays(self, used: Iterable[StoredParameter]) -> dict[Value, Array]:
        """The storage that a forward pass needs."""
        return {self.loss: self.loss_array} | {p.value: p.values.array for p in used}

    def gradient_arrays(self) -> dict[Value, Array]:
        """The further storage that a backward pass needs."""
        self.allocate_gradients()
        return {p.gradient_value: p.gradient.array for p in self.owned}

    def fill_the_rest(self) -> None:
        for p in self.owned:
            if p.filler is not None and not p.filled:
                p.values.write(p.first_values())

    def load(self, weights: StoredBlobs, source: str) -> list[str]:
        """Take the layers that match by name, all or none, and return their names."""
        matched = self.match(weights, source)
        for name, arrays in matched.items():
            for blob, array in zip(self.blobs(self._users[name]), arrays, strict=False):
                if array:
                    blob.values.write(array.values.reshape(blob.values.shape))
        return list(matched)

    def share(self, other: "StoredParameters") -> None:
        """Use the other net's storage for the layers that match by name."""
        taken: dict[StoredParameter, StoredParameter] = {}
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

    def _own_place(self, parameter: StoredParameter) -> Array:
        if self._value_memory is None:
            return self.new_array(parameter.value, parameter.order)
        return self.view(self._value_memory, parameter)

    def _can_borrow(self, parameter: StoredParameter, values: Tensor) -> bool:
        return values.permanent and values.shape == parameter.value.shape and values.backend.place == self.backend.place

    def _borrow(self, sources: Mapping[StoredParameter, Tensor]) -> None:
        for parameter, values in sources.items():
            self.generation += 1
            self.borrowed[parameter] = None if self._value_memory is None else self._own_place(parameter)
            parameter.values.before_change()
            if parameter.values.volatile:
                values.make_volatile()
            parameter.values, parameter.filled = values, True
            for blob in parameter.blobs:
                if blob.gradient is parameter.gradient:
                    blob.values = values

    def _give_back(self, parameter: StoredParameter) -> None:
        """Use this net's own storage again, if another's was borrowed."""
        if parameter in self.borrowed:
            own = Tensor(self.backend, parameter.value.shape)
            own.permanent = True
            own.pin(self._own_place(parameter))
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
        note_disturbance()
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

    def clear_gradients(self) -> None:
        if self._gradient_memory is not None:
            self.backend.write(self._gradient_memory.view(self.backend.real), 0)
        for parameter in self.owned:
            if parameter.gradient.mirror is not None:
                parameter.gradient.mirror[...] = 0

    def enter(self, layers: Sequence[Wired] | None = None) -> None:
        """Before a pass, of these layers or of all: take up what Python may have written."""
        latest = latest_disturbance()
        if latest is self._calm and self._same_lists():
            return
        self._take_changes(layers)
        calm = layers is None
        for parameter in self._used_by(layers):
            if (values := parameter.values).mirror is not None:
                calm = False
                values.enter(values.array)
            if (gradient := parameter.gradient).mirror is not None and gradient.array is not None:
                calm = False
                gradient.enter(gradient.array)
        if calm and latest is latest_disturbance():
            self._calm_lists, self._calm = [*map(list, self._lists.values())], latest

    def _same_lists(self) -> bool:
        try:
            return self._calm_lists == [*self._lists.values()]
        except ValueError:  # a script has put an array in one
            return False

    def leave(self, layers: Sequence[Wired] | None = None) -> None:
        """After that pass: refresh the arrays that Python holds."""
        if latest_disturbance() is self._calm:
            return
        for parameter in self._used_by(layers):
            if (values := parameter.values).mirror is not None and values.volatile:
                values.leave(values.array)
            if (gradient := parameter.gradient).mirror is not None and gradient.array is not None:
                gradient.leave(gradient.array)

    def _used_by(self, layers: Sequence[Wired] | None) -> Iterable[StoredParameter]:
        return self.owned if layers is None else [parameter for wired in layers for parameter, _ in self.of(wired)]
