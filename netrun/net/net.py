"""The net that Python programs use, with pycaffe's names."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netrun import randomness
from netrun.backends import Backend, default_backend
from netrun.errors import DefinitionError, FileError, located, require, shape_text, suggestion
from netrun.formats import blobs, caffemodel, hdf5_snapshots, schema
from netrun.formats.files import PathLike
from netrun.formats.prototxt import NetDefinition, read_net
from netrun.layer_types import make_layer
from netrun.layer_types.python import BlobVec, Layer, Python
from netrun.logs import log
from netrun.net.batching import Arrays, in_batches
from netrun.net.blob import Blob
from netrun.net.capacity import require_capacity
from netrun.net.debug import debugging
from netrun.net.executor import Executor, Reduction
from netrun.net.listing import Listed, list_layers
from netrun.net.wiring import Maker, Wiring

Hook = Callable[[int], None]

MOST_HINTS = 20  # each takes a search through all the names


class Net:
    """A net in one phase, built from a prototxt and, if given, a caffemodel.

    Every blob can be read after a pass. With `keep`, only the inputs, the outputs and the blobs that it names can,
    which takes less memory and time. `share` is a net whose weights this one uses where layer names match.
    `make` builds each layer from its definition.
    """

    def __init__(
        self,
        network_file: PathLike | NetDefinition,
        phase: Any,
        weights: Any = None,
        level: int = 0,
        stages: Sequence[str] | None = None,
        *,
        keep: Collection[str] | None = None,
        share: "Net | None" = None,
        seed: int | None = None,
        backend: Backend | None = None,
        make: Maker = make_layer,
    ) -> None:
        if not isinstance(phase, int):  # pycaffe's older order: (model, weights, phase)
            phase, weights = weights, phase
        require(phase in (schema.TRAIN, schema.TEST), f"the phase must be netrun.TRAIN or netrun.TEST, not {phase!r}")
        definition = network_file if isinstance(network_file, NetDefinition) else read_net(network_file)
        self.path, self.phase = definition.path, phase
        seed = randomness.new_seed() if seed is None else seed
        self.wiring = Wiring(definition, phase, level, stages or (), seed, make)
        for warning in self.wiring.warnings:
            log.warning("%s", warning)
        backend = backend or default_backend()
        require_capacity(definition, self.wiring, backend, training=phase == schema.TRAIN, lean=keep is not None)
        self.executor = Executor(self.wiring, backend, keep, training=phase == schema.TRAIN)
        self.parameters = self.executor.parameters
        self._listed = list_layers(self.wiring)
        self._layer_names = [layer.name for layer in self._listed]
        self.blobs: dict[str, Blob] = OrderedDict()
        for listed in self._listed:
            for top in listed.tops:
                self.blobs[top] = self.executor.blobs[top if listed.layers else listed.bottoms[0]]
        self.layers = [self._layer_object(listed) for listed in self._listed]
        self.params: dict[str, list[Blob]] = OrderedDict(
            (name, [blob for _, blob in pairs]) for name, pairs in self.parameters.by_layer.items()
        )
        for wired in self.wiring.layers:
            if wired.layer.definition.blobs:
                with located(wired.place):
                    written = [blobs.to_array(blob) for blob in wired.layer.definition.blobs]
                self.parameters.load({wired.layer.name: written}, "its definition")
        if share:
            self.parameters.share(share.parameters)
        if weights is not None:
            self.copy_from(weights)
        self.parameters.fill_the_rest()

    @property
    def name(self) -> str:
        return self.wiring.name

    @property
    def inputs(self) -> list[str]:
        return list(self.wiring.inputs)

    @property
    def outputs(self) -> list[str]:
        """The blobs that no layer reads, sorted by name."""
        return list(self.wiring.outputs)

    @property
    def blob_loss_weights(self) -> dict[str, float]:
        return OrderedDict((name, blob.gradient.default * (name == blob.name)) for name, blob in self.blobs.items())

    @property
    def top_names(self) -> dict[str, list[str]]:
        return OrderedDict((listed.name, list(listed.tops)) for listed in self._listed)

    @property
    def bottom_names(self) -> dict[str, list[str]]:
        return OrderedDict((listed.name, list(listed.bottoms)) for listed in self._listed)

    @property
    def layer_dict(self) -> dict[str, Layer]:
        return OrderedDict(zip(self._layer_names, self.layers, strict=True))

    # What pycaffe builds the above from. Scripts use these too.
    _blob_names = property(lambda self: list(self.blobs))
    _blobs = property(lambda self: list(self.blobs.values()))
    _blob_loss_weights = property(lambda self: list(self.blob_loss_weights.values()))
    _inputs = property(lambda self: self._ids(self.inputs))
    _outputs = property(lambda self: self._ids(self.outputs))

    def _top_ids(self, layer: int) -> list[int]:
        return self._ids(self._listed[layer].tops)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._ids(self._listed[layer].bottoms)

    def _ids(self, names: list[str]) -> list[int]:
        return list(map(list(self.blobs).index, names))

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> Arrays:
        """Run the layers from `start` to `end`. Returns the data of the outputs, or of `end`'s tops, and of `blobs`."""
        first, last = self._span(start, end)
        for blob, values in self._given(inputs, self.inputs):
            blob.values.give(values)
        self._forward(first, last)
        results = self.outputs if end is None else self._listed[last].tops
        return {name: self._blob(name).data for name in (*results, *(blobs or ()))}

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **outputs: ArrayLike
    ) -> Arrays:
        """Run the layers from `start` back to `end`, adding to the parameters' diffs.

        Returns the diffs of the inputs, or of `end`'s bottoms, and of `diffs`.
        """
        first, last = self._span(end, start)
        for blob, values in self._given(outputs, self.outputs):
            blob.diff[...] = values
        self._backward(last, first)
        results = self.inputs if end is None else self._listed[first].bottoms
        return {name: self._blob(name).diff for name in (*results, *(diffs or ()))}

    def _forward(self, start: int, end: int) -> float:
        """By indices into `layers`. Returns the loss of the layers run."""
        layers = self._wired(start, end)
        with self.synchronised():
            loss = self.executor.forward(layers).wait()
        if layers == self.executor.all_layers:
            return loss
        run = self.wiring.layers[layers.start : layers.stop]
        weighted = (pair for wired in run for pair in zip(wired.tops, wired.loss_weights, strict=True))
        return sum(w * float(self.blobs[top].values.read().sum()) for top, w in weighted if w and top in self.blobs)

    def _backward(self, start: int, end: int) -> None:
        with self.synchronised():
            self.executor.backward(self._wired(end, start), accumulate=True)

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """Like `forward`, for any number of samples."""
        return in_batches(inputs, self._batch_size(), lambda batch: (self.forward(blobs, None, None, **batch),))[0]

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: ArrayLike
    ) -> tuple[Arrays, Arrays]:
        """Both passes for any number of samples, from the inputs' data and, if given, the outputs' diffs."""

        def run(batch: Arrays) -> tuple[Arrays, Arrays]:
            seeds = {name: batch.pop(name) for name in self.outputs if name in batch}
            return self.forward(blobs, None, None, **batch), self.backward(diffs, None, None, **seeds)

        data, gradients = in_batches(arrays, self._batch_size(), run)
        return data, gradients

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. `forward` does this too."""
        with self.synchronised():
            self.executor.reshape()

    def clear_param_diffs(self) -> None:
        self.parameters.clear_gradients()

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the net's first layer, a MemoryData, what to read."""
        wired = self.wiring.layers[0]
        with located(wired.place):
            require(wired.layer.type == "MemoryData", "set_input_arrays needs the first layer to be a MemoryData")
            wired.layer.set_arrays(data, labels)  # type: ignore[attr-defined]

    def before_forward(self, callback: Hook) -> None:
        """Call this with each layer's index. The other three are alike; all of them slow the passes down."""
        self._hook(self.executor.forward_hooks.before, callback)

    def after_forward(self, callback: Hook) -> None:
        self._hook(self.executor.forward_hooks.after, callback)

    def before_backward(self, callback: Hook) -> None:
        self._hook(self.executor.backward_hooks.before, callback)

    def after_backward(self, callback: Hook | Reduction) -> None:
        if not isinstance(callback, Reduction):
            self._hook(self.executor.backward_hooks.after, callback)

    def copy_from(self, *paths: PathLike) -> None:
        """Load the layers whose names match from each caffemodel in turn. The others keep their values."""
        unused: list[str] = []
        for path in paths:
            weights = caffemodel.read_weights(path)
            if not self.parameters.load(weights, str(path)) and self.params:
                raise FileError(
                    f"{path} has weights for none of the layers of {self.path}: "
                    f"it has {_some(weights) or 'no weights'}, and the net has {_some(self.params)}"
                )
            unused += (name for name in weights if name not in self.params)
        for count, name in enumerate(self.parameters.unfilled() if paths else ()):
            hint = suggestion(name, unused) if count < MOST_HINTS else ""
            log.warning("The layer %r is not in %s%s", name, " or ".join(map(str, paths)), hint)

    def require_filled(self) -> None:
        """For the commands that run trained nets."""
        unfilled = ", ".join(map(repr, self.parameters.unfilled()))
        require(not unfilled, f"there are no weights for {unfilled}; --allow-unfilled runs the net anyway")

    def share_with(self, other: "Net") -> None:
        """Use the other net's weights themselves, where layer names match."""
        before = [parameter.values for parameter in self.parameters.owned]
        self.parameters.share(other.parameters)
        if before != [parameter.values for parameter in self.parameters.owned]:
            self.executor.replan()

    def save(self, path: PathLike, diffs: bool = False) -> None:
        """Write a caffemodel. It appears whole or not at all."""

        def arrays(blob: Blob) -> tuple[Any, Any]:
            return blob.values.read().reshape(blob.shape), blob.gradient.read() if diffs else None

        self.check_saveable(diffs)
        layers = (
            (wired.layer.definition, (arrays(blob) for _, blob in self.parameters.of(wired)))
            for wired in self.wiring.layers
        )
        caffemodel.write_weights(path, self.name, layers)

    def save_hdf5(self, path: PathLike, diffs: bool = False) -> None:
        owned = {(p.owner.layer.name, p.slot): p for p in self.parameters.owned}
        gradients = {key: p.gradient.read() for key, p in owned.items() if diffs}
        hdf5_snapshots.write_weights(path, {key: p.values.read() for key, p in owned.items()}, gradients)

    load_hdf5 = copy_from

    def check_saveable(self, diffs: bool, histories: int = 0) -> None:
        """Whether protobuf's files can hold the weights, and a solver's state with that many values for each."""
        counts = [blob.count for blobs in self.params.values() for blob in blobs]
        around = sum(wired.layer.definition.ByteSize() + 8 for wired in self.wiring.layers) + 64 * len(counts) + 2**12
        state = histories * sum(parameter.value.size for parameter in self.parameters.owned)
        for what, count, file in (
            ("weights", (1 + diffs) * sum(counts), "caffemodel"),
            ("solver's histories", state, "solverstate"),
        ):
            if 4 * count + around > caffemodel.SIZE_LIMIT:
                raise FileError(
                    f"{self.path}: the {what} take {count / 2**28:.1f} GiB, but a {file} holds at most 2; "
                    "use HDF5, as with snapshot_format: HDF5"
                )

    @contextmanager
    def synchronised(self, debug: bool = False) -> Iterator[None]:
        """For code that uses the parameters' storage: Python's writes reach it first, and its arrays follow after."""
        self.parameters.enter()
        try:
            with debugging(self.executor) if debug or self.wiring.debug_info else nullcontext():
                yield
        finally:
            self.parameters.leave()

    def _blob(self, name: str) -> Blob:
        if name not in self.blobs:
            raise DefinitionError(f"the net has no blob {name!r}{suggestion(name, self.blobs)}")
        return self.blobs[name]

    def _layer_object(self, listed: Listed) -> Layer:
        wired = [self.wiring.layers[index] for index in listed.layers]
        if wired and isinstance(wired[0].layer, Python):
            return wired[0].layer.instance
        layer = Layer()
        layer.type, layer.blobs = listed.type, BlobVec(blob for each in wired for _, blob in self.parameters.of(each))
        return layer

    def _hook(self, hooks: list[Hook], callback: Hook) -> None:
        indices = [index for index, listed in enumerate(self._listed) if listed.layers]
        hooks.append(lambda layer: callback(indices[layer]))

    def _batch_size(self) -> int:
        require(self.inputs and self.blobs[self.inputs[0]].count, "the net has no input to take batches")
        return self.blobs[self.inputs[0]].num

    def _span(self, first: str | None, last: str | None) -> tuple[int, int]:
        names = self._layer_names
        for name in first, last:
            if name is not None and name not in names:
                raise DefinitionError(f"the net has no layer {name!r}{suggestion(name, names)}")
        return 0 if first is None else names.index(first), len(names) - 1 if last is None else names.index(last)

    def _wired(self, first: int, last: int) -> range:
        require(first >= 0 and last < len(self._listed), f"the layers' indices run from 0 to {len(self._listed) - 1}")
        require(first <= last, "the pass would start at a layer that comes after its last")
        return range(self._listed[first].layers.start, self._listed[last].layers.stop)

    def _given(self, arrays: Mapping[str, ArrayLike], expected: list[str]) -> Iterator[tuple[Blob, ArrayLike]]:
        require(not arrays or set(arrays) == set(expected), f"expected arrays for {expected}, but got {list(arrays)}")
        for name, values in arrays.items():
            blob, shape = self.blobs[name], np.shape(values)
            sides = zip(reversed(shape), reversed(blob.shape), strict=False)
            fits = shape[:1] == blob.shape[:1] and len(shape) <= len(blob.shape) and all(a in (1, b) for a, b in sides)
            require(
                fits,
                f"blob {name!r} is {shape_text(blob.shape)}, but its array is {shape_text(shape)}; reshape it first",
            )
            yield blob, values


def _some(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:3])) + "..." * (len(names) > 3)
