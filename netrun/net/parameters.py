"""A net's learned blobs: who owns and shares them, where they are stored, and their first values."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from netrun import randomness
from netrun.backends import Backend
from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.blobs import StoredArray
from netrun.formats.schema import Message
from netrun.layer_types import dialects, fillers
from netrun.net.blob import Blob
from netrun.net.tensor import Tensor
from netrun.net.wiring import Wired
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
        self.by_layer: dict[str, list[tuple[Parameter, Blob]]] = {}
        self.size = 0
        self.loss = Value(())  # of the last forward pass; the update reads it, so it is stored here
        self.states: dict[tuple[int, int, Shape], Array] = {}
        self._users: dict[str, Wired] = {}
        self.borrowed: dict[Parameter, Array] = {}  # those stored in another net, with their unused place in this one
        self._named: dict[str, Parameter] = {}

    def declare(self, wired: Wired, slot: int, shape: Shape, filler: Message | None, learned: bool) -> Parameter:
        """A layer's blob. Once it exists, its shape must stay the same."""
        name, specs = wired.layer.name, wired.layer.definition.param
        require(self._users.setdefault(name, wired) is wired, "another layer with weights has the same name")
        blobs = self.by_layer.setdefault(name, [])
        if slot < len(blobs):
            parameter, blob = blobs[slot]
            require(
                blob.shape == shape,
                f"its weights are {shape_text(blob.shape)}, but the new input would need {shape_text(shape)}",
            )
            return parameter
        require(0 not in shape, f"its weights would be {shape_text(shape)}, as the bottom is empty")
        spec = specs[slot] if slot < len(specs) else schema.ParamSpec()
        parameter = self._named.get(spec.name) or self._create(wired, slot, shape, filler, learned)
        if spec.name:
            self._named[spec.name] = parameter
        _check_sharing(parameter, spec, Value(shape))
        blobs.append((parameter, Blob(f"blob {slot} of layer {name!r}", parameter.values, parameter.gradient, shape)))
        return parameter

    def adopt(self, wired: Wired, blobs: Sequence[Blob]) -> None:
        """Make parameters of the blobs that a host layer has shaped and filled."""
        for slot, blob in enumerate(blobs):
            parameter = self.declare(wired, slot, blob.shape, None, learned=True)
            if parameter.owner is wired:
                parameter.values, parameter.gradient, parameter.filler = blob.values, blob.gradient, None
                parameter.values.volatile = True
            blob.fix_shape()
            blob.values, blob.gradient = parameter.values, parameter.gradient
            self.by_layer[wired.layer.name][slot] = parameter, blob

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
        self.owned[-1].values.volatile = wired.layer.training
        self.size += aligned(backend.size_of(value))
        return self.owned[-1]

    def allocate(self) -> None:
        self.loss_array = self.backend.view(self.backend.allocate(self.backend.size_of(self.loss)), 0, self.loss, ())
        self._value_memory, self.gradient_memory = self.backend.allocate(self.size), self.backend.allocate(self.size)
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

    def arrays(self) -> dict[Value, Array]:
        pairs = (((p.value, p.values.array), (p.gradient_value, p.gradient.array)) for p in self.owned)
        return {self.loss: self.loss_array} | dict(itertools.chain.from_iterable(pairs))

    def orders(self) -> dict[Value, Order]:
        return {value: p.order for p in self.owned for value in (p.value, p.gradient_value)} | {self.loss: ()}

    def fill_the_rest(self) -> None:
        for p in self.owned:
            if p.filler is not None and not p.filled:
                seed = randomness.derive(p.owner.layer.context.seed, p.slot)
                p.values.write(fillers.fill(p.filler, p.value.shape, seed))

    def load(self, weights: Mapping[str, Sequence[StoredArray | None]], source: str) -> list[str]:
        """Take the layers that match by name, all or none, and return their names."""
        layers = {name: (self._users[name].layer, len(pairs)) for name, pairs in self.by_layer.items()}
        weights = dialects.adapted(weights, layers, source)
        matched = [name for name in self.by_layer if name in weights]
        for name in matched:
            pairs, stored = self.by_layer[name], weights[name]
            # A file may leave out a blob that is shared with an earlier layer.
            fits = len(stored) <= len(pairs) and all(
                array.fits(blob.shape) if array else parameter.owner is not self._users[name]
                for (parameter, blob), array in zip(
                    pairs, itertools.chain(stored, itertools.repeat(None)), strict=False
                )
            )
            self._require_fit(fits, name, [array.values.shape for array in stored if array], source)
        for name in matched:
            for (parameter, _), array in zip(self.by_layer[name], weights[name], strict=False):
                if array:
                    parameter.values.write(array.values.reshape(parameter.value.shape))
                    parameter.filled = True
        return matched

    def share(self, other: "Parameters") -> None:
        """Use the other net's storage for the layers that match by name."""
        taken: dict[Parameter, Parameter] = {}
        for name in self.by_layer.keys() & other.by_layer.keys():
            theirs = [parameter for parameter, _ in other.by_layer[name]]
            own, shapes = ([blob.shape for _, blob in net.by_layer[name]] for net in (self, other))
            self._require_fit(own == shapes, name, shapes, "the other net")
            taken.update(zip((parameter for parameter, _ in self.by_layer[name]), theirs, strict=True))
        for mine, source in taken.items():
            same = mine.value.shape == source.value.shape and self.backend.place == other.backend.place
            require(
                same, f"{mine.owner.place}: the other net stores these weights in another shape or on another device"
            )
        for mine, source in taken.items():
            self.borrowed[mine] = self.view(self._value_memory, mine)
            source.values.volatile |= mine.values.volatile
            mine.values, mine.filled = source.values, True
        for blobs in self.by_layer.values():
            for parameter, blob in blobs:
                blob.values = parameter.values

    def _require_fit(self, fit: bool, name: str, shapes: list[Shape], source: str) -> None:
        own = [blob.shape for _, blob in self.by_layer[name]]
        require(
            fit,
            f"{self._users[name].place}: its blobs are {_listed(own)}, but those in {source} are {_listed(shapes)}; "
            "to learn the layer afresh, rename it",
        )

    def of(self, wired: Wired) -> list[tuple[Parameter, Blob]]:
        return self.by_layer[wired.layer.name] if self._users.get(wired.layer.name) is wired else []

    def clear_gradients(self) -> None:
        self.backend.write(self.gradient_memory.view(self.backend.real), 0)
        for parameter in self.owned:
            if parameter.gradient.mirror is not None:
                parameter.gradient.mirror[...] = 0

    def unfilled(self) -> list[str]:
        """The layers that have no weights but their fillers'."""
        return [name for name, blobs in self.by_layer.items() if not all(parameter.filled for parameter, _ in blobs)]

    def enter(self, only: Sequence[Parameter] | None = None) -> None:
        """Before a pass: take up what Python may have written."""
        for parameter in self.owned if only is None else only:
            for tensor in parameter.values, parameter.gradient:
                if tensor.mirror is not None:
                    tensor.enter(tensor.array)

    def leave(self, only: Sequence[Parameter] | None = None) -> None:
        """After a pass: refresh the arrays that Python holds."""
        for parameter in self.owned if only is None else only:
            for tensor in parameter.values, parameter.gradient:
                if tensor.mirror is not None:
                    tensor.leave(tensor.array)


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
