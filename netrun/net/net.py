"""The net that Python programs use, with pycaffe's names."""

import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, TypeVar

from numpy.typing import ArrayLike

from netrun import randomness
from netrun.backends import Backend, default_backend
from netrun.errors import also, located, require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.definitions.upgrade import upgrade_net
from netrun.formats.files import PathLike
from netrun.formats.schema import Message
from netrun.layer_types import make_layer
from netrun.layer_types.data.inputs import MemoryData
from netrun.layer_types.on_host.python import Layer
from netrun.net import weight_files
from netrun.net.callbacks import Hook
from netrun.net.copying import Blueprint, Contents
from netrun.net.core import Core, Recipe
from netrun.net.definition.wiring import Maker, NetChoice, Wiring
from netrun.net.forward_all import Arrays, batches, in_batches
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.executor import Executor, GradientSum
from netrun.net.runtime.parameters import StoredParameters

T = TypeVar("T")


class _member(Generic[T]):
    """A property that is worked out once, and that a user's attribute of the same name hides."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, net: Any, kind: type | None = None) -> T:
        if net is None:
            return self  # type: ignore[return-value]
        members = net._Net__members
        if self not in members:
            members[self] = self._make(net)
        return members[self]


class Net:
    """A net in one phase, built from a prototxt and, if given, a caffemodel or a function that fills the weights.

    The prototxt is a file, a NetParameter or a NetSpec. Every blob can be read after a pass; one that was not stored is
    computed again. With `keep`, only the inputs, the outputs and the blobs that it names can be read.
    `share` is a net whose weights this one uses where layer names match. `make` builds each layer from its definition.

    Its methods use none of its attributes, so a script or a subclass may give any name a meaning of its own.
    `copy.copy` gives another name for the same net, with attributes of its own; `copy.deepcopy` gives another net.
    """

    @also(RuntimeError)
    def __init__(
        self,
        network_file: PathLike | NetDefinition | Message,
        phase: Any,
        *more: Any,
        weights: Any = None,
        level: int = 0,
        stages: Sequence[str] | None = None,
        keep: Collection[str] | None = None,
        share: "Net | None" = None,
        seed: int | None = None,
        backend: Backend | None = None,
        make: Maker = make_layer,
    ) -> None:
        phase, weights, level, stages = _by_position(phase, more, weights, level, stages)
        seed, keep = randomness.new_seed() if seed is None else seed, None if keep is None else list(keep)
        choice = NetChoice(_definition(network_file), phase, level, list(stages or ()))
        lender = None if share is None else share.__core.parameters
        core = Core(Recipe(choice, keep, seed, backend or default_backend(), make), lender)
        self.__core: Core = core
        self.__members: dict[object, Any] = {}
        for written, source in core.parameters.written():
            if lender is None or lender.by_layer.keys().isdisjoint(written):
                core.parameters.load(written, source)
        if callable(weights):
            weights(self)
        elif weights is not None:
            weight_files.load(core, [weights])
        core.parameters.fill_the_rest()
        core.parameters.enter()

    def __copy__(self) -> "Net":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> tuple[Blueprint, Contents, dict[str, Any]]:
        with self.__core.claimed():
            own = {name: value for name, value in vars(self).items() if not name.startswith("_Net__")}
            return Blueprint.of(self.__core), Contents.of(self.__core), own

    def __setstate__(self, state: tuple[Blueprint, Contents, dict[str, Any]]) -> None:
        blueprint, contents, own = state
        self.__core, self.__members = blueprint.build(), {}
        contents.put_into(self.__core)
        vars(self).update(own)

    @_member
    def name(self) -> str:
        return self.__core.wiring.name

    @_member
    def path(self) -> Path:
        return self.__core.wiring.definition.path

    @_member
    def phase(self) -> int:
        return self.__core.recipe.choice.phase

    @_member
    def blobs(self) -> dict[str, Blob]:
        return OrderedDict(self.__core.blobs)

    @_member
    def params(self) -> dict[str, list[Blob]]:
        layers = zip(self.__core.names, self.__core.layers, strict=True)
        return OrderedDict((name, layer.blobs) for name, layer in layers if layer.blobs)

    @_member
    def layers(self) -> list[Layer]:
        return list(self.__core.layers)

    @_member
    def inputs(self) -> list[str]:
        return list(self.__core.wiring.inputs)

    @_member
    def outputs(self) -> list[str]:
        """The blobs that no layer reads, sorted by name."""
        return list(self.__core.wiring.outputs)

    @_member
    def blob_loss_weights(self) -> dict[str, float]:
        return OrderedDict(zip(self.__core.blobs, self.__core.loss_weights(), strict=True))

    @_member
    def top_names(self) -> dict[str, list[str]]:
        return OrderedDict((listed.name, list(listed.tops)) for listed in self.__core.listed)

    @_member
    def bottom_names(self) -> dict[str, list[str]]:
        return OrderedDict((listed.name, list(listed.bottoms)) for listed in self.__core.listed)

    @_member
    def layer_dict(self) -> dict[str, Layer]:
        return OrderedDict(zip(self.__core.names, self.__core.layers, strict=True))

    # What pycaffe builds the above from. Scripts use these too.
    _layer_names = _member(lambda self: list(self.__core.names))
    _blob_names = _member(lambda self: list(self.__core.blobs))
    _blobs = _member(lambda self: list(self.__core.blobs.values()))
    _blob_loss_weights = _member(lambda self: self.__core.loss_weights())
    _inputs = _member(lambda self: self.__ids(self.__core.wiring.inputs))
    _outputs = _member(lambda self: self.__ids(self.__core.wiring.outputs))

    # For the rest of netrun, which uses them on nets that it has not given out.
    @_member
    def wiring(self) -> Wiring:
        return self.__core.wiring

    @_member
    def executor(self) -> Executor:
        return self.__core.executor

    @_member
    def parameters(self) -> StoredParameters:
        return self.__core.parameters

    def _top_ids(self, layer: int) -> list[int]:
        return self.__ids(self.__core.listed[layer].tops)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self.__ids(self.__core.listed[layer].bottoms)

    def __ids(self, names: list[str]) -> list[int]:
        return [self.__core.blob_indices[name] for name in names]

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> Arrays:
        """Run the layers from `start` to `end`. Returns the data of the outputs, or of `end`'s tops, and of `blobs`."""
        core = self.__core
        first, last = core.span(start, end)
        results = core.wiring.outputs if end is None else core.listed[last].tops
        return core.forward(first, last, inputs, [*results, *(blobs or ())])[1]

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **outputs: ArrayLike
    ) -> Arrays:
        """Run the layers from `start` back to `end`, adding to the parameters' diffs.

        Returns the diffs of the inputs, or of `end`'s bottoms, and of `diffs`.
        """
        core = self.__core
        first, last = core.span(end, start)
        results = core.wiring.inputs if end is None else core.listed[first].bottoms
        return core.backward(first, last, outputs, [*results, *(diffs or ())])

    def run_batch(self) -> float:
        """Run every layer forward and return the loss. Unlike `forward`, it copies no blob out of the net."""
        return self.__core.forward(0, len(self.__core.listed) - 1, {})[0]

    def _forward(self, start: int, end: int) -> float:
        """Run the layers between these indices into `layers`, and return their loss."""
        return self.__core.forward(start, end, {})[0]

    def _backward(self, start: int, end: int) -> None:
        self.__core.backward(end, start, {})

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """Like `forward`, for any number of samples."""
        size = self.__core.batch_size()
        return in_batches(inputs, size, lambda batch: (self.forward(blobs=blobs, **batch),))[0]  # type: ignore[arg-type]

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: ArrayLike
    ) -> tuple[Arrays, Arrays]:
        """Both passes for any number of samples, from the inputs' data and, if given, the outputs' diffs."""

        def run(batch: dict[str, Any]) -> tuple[Arrays, Arrays]:
            seeds = {name: batch.pop(name) for name in self.__core.wiring.outputs if name in batch}
            with self.__core.claimed():
                return self.forward(blobs=blobs, **batch), self.backward(diffs=diffs, **seeds)

        data, gradients = in_batches(arrays, self.__core.batch_size(), run)
        return data, gradients

    def _batch(self, blobs: Mapping[str, ArrayLike]) -> Iterator[Arrays]:
        return batches(blobs, self.__core.batch_size())

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. `forward` does this too."""
        with self.__core.claimed():
            self.__core.executor.reshape()

    def clear_param_diffs(self) -> None:
        self.__core.parameters.clear_gradients()

    @also(RuntimeError)
    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the net's first layer, a MemoryData, what to read."""
        wired = self.__core.wiring.layers[0]
        with located(wired.place):
            require(isinstance(wired.layer, MemoryData), "set_input_arrays needs the first layer to be a MemoryData")
            wired.layer.set_arrays(data, labels)  # type: ignore[attr-defined]

    _set_input_arrays = set_input_arrays

    def before_forward(self, callback: Hook) -> None:
        """Call this with each layer's index. The other three are alike; all of them slow the passes down."""
        self.__core.callbacks.add(callback, backward=False, after=False)

    def after_forward(self, callback: Hook) -> None:
        self.__core.callbacks.add(callback, backward=False, after=True)

    def before_backward(self, callback: Hook) -> None:
        self.__core.callbacks.add(callback, backward=True, after=False)

    def after_backward(self, callback: Hook | GradientSum) -> None:
        if not isinstance(callback, GradientSum):
            self.__core.callbacks.add(callback, backward=True, after=True)

    @also(RuntimeError)
    def copy_from(self, *paths: PathLike) -> None:
        """Load the layers whose names match from each caffemodel in turn. The others keep their values."""
        weight_files.load(self.__core, paths)

    load_hdf5 = copy_from

    def require_filled(self) -> None:
        """Raise an error if any layer has only its fillers' values."""
        unfilled = ", ".join(map(repr, self.__core.parameters.unfilled()))
        require(not unfilled, f"there are no weights for {unfilled}; --allow-unfilled runs the net anyway")

    def share_with(self, other: "Net") -> None:
        """Use the other net's weights themselves, where layer names match."""
        self.__core.parameters.share(other.__core.parameters)

    def save(self, path: PathLike, diffs: bool = False) -> None:
        """Write a caffemodel. It appears whole or not at all."""
        weight_files.save(self.__core, path, diffs)

    def save_hdf5(self, path: PathLike, diffs: bool = False) -> None:
        weight_files.save_hdf5(self.__core, path, diffs)

    def check_saveable(self, diffs: bool, histories: int = 0) -> None:
        """Whether protobuf's files can hold the weights, and a solver's state with that many values for each."""
        weight_files.check_saveable(self.__core, diffs, histories)

    def synchronised(self, debug: bool = False) -> AbstractContextManager[None]:
        """Bring Python's writes into the parameters before a block that runs the executor; refresh its arrays after."""
        return self.__core.claimed(self.__core.executor.all_layers, debug=debug)


def _definition(net: Any) -> NetDefinition:
    """That of a file, a NetSpec or a NetParameter, which may be of a script's own caffe_pb2."""
    if isinstance(net, NetDefinition):
        return net
    if isinstance(net, str | bytes | os.PathLike):
        return read_net(net)
    message = net.to_proto() if hasattr(net, "to_proto") else net
    with also(TypeError):
        kind = type(message).__name__
        require(kind == "NetParameter", f"a Net is built from a file's name, a NetParameter or a NetSpec, not a {kind}")
    with located(kind):
        upgraded, _ = upgrade_net(schema.NetParameter.FromString(message.SerializeToString()))
    return NetDefinition(upgraded, Path(kind))


def _by_position(
    phase: Any, more: tuple[Any, ...], weights: Any, level: int, stages: Sequence[str] | None
) -> tuple[int, Any, int, Sequence[str] | None]:
    """The phase, weights, level and stages, from any of the orders that Caffe's versions and netrun take them in."""
    given = {"weights": weights, "level": level, "stages": stages}
    if not isinstance(phase, int) and more:  # the oldest order: weights, phase
        phase, more = more[0], (phase, *more[1:])
    order = ["level", "stages", "weights"] if more and isinstance(more[0], int) else list(given)
    with also(TypeError):
        require(len(more) <= len(order), f"a Net takes at most 5 arguments by position, not {2 + len(more)}")
        require(phase in (schema.TRAIN, schema.TEST), f"the phase must be netrun.TRAIN or netrun.TEST, not {phase!r}")
    given |= zip(order, more, strict=False)
    return int(phase), given["weights"], given["level"], given["stages"]
