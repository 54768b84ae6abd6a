"""The net that Python programs use, with pycaffe's names."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun import randomness
from netrun.backends import Backend, default_backend
from netrun.errors import DefinitionError, FileError, located, require, shape_text, suggestion
from netrun.formats import blobs, caffemodel, schema
from netrun.formats.files import PathLike
from netrun.formats.prototxt import NetDefinition, read_net
from netrun.log import log
from netrun.net.blob import Blob
from netrun.net.executor import Executor
from netrun.net.wiring import Wiring

Arrays = dict[str, NDArray[Any]]


class Net:
    """A net in one phase, built from a prototxt and, if given, a caffemodel.

    Every blob can be read after a pass. With `keep`, only the inputs, the outputs and the blobs that it names can,
    which takes less memory and time. `share` is a net whose weights this one uses where layer names match.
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
    ) -> None:
        if not isinstance(phase, int):  # pycaffe's older order: (model, weights, phase)
            phase, weights = weights, phase
        require(phase in (schema.TRAIN, schema.TEST), f"the phase must be netrun.TRAIN or netrun.TEST, not {phase!r}")
        definition = network_file if isinstance(network_file, NetDefinition) else read_net(network_file)
        self.path, self.phase = definition.path, phase
        self.wiring = Wiring(definition, phase, level, stages or (), randomness.new_seed() if seed is None else seed)
        self.executor = Executor(self.wiring, backend or default_backend(), keep, training=phase == schema.TRAIN)
        self.parameters = self.executor.parameters
        self.blobs: dict[str, Blob] = OrderedDict(self.executor.blobs)
        self.params: dict[str, list[Blob]] = OrderedDict(
            (name, [blob for _, blob in pairs]) for name, pairs in self.parameters.by_layer.items()
        )
        self._layer_names = [wired.layer.name for wired in self.wiring.layers]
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
        return OrderedDict((name, blob.gradient.default) for name, blob in self.blobs.items())

    @property
    def top_names(self) -> dict[str, list[str]]:
        return OrderedDict((wired.layer.name, list(wired.tops)) for wired in self.wiring.layers)

    @property
    def bottom_names(self) -> dict[str, list[str]]:
        return OrderedDict((wired.layer.name, list(wired.bottoms)) for wired in self.wiring.layers)

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> Arrays:
        """Run the layers from `start` to `end`. Returns the data of the outputs, or of `end`'s tops, and of `blobs`."""
        layers = self._layers(start, end)
        for blob, values in self._given(inputs, self.inputs):
            blob.data[...] = values
        with self.synchronised():
            self.executor.forward(layers).wait()
        results = self.outputs if end is None else self.wiring.layers[layers[-1]].layer.definition.top
        return {name: self._blob(name).data for name in (*results, *(blobs or ()))}

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **outputs: ArrayLike
    ) -> Arrays:
        """Run the layers from `start` back to `end`, adding to the parameters' diffs.

        Returns the diffs of the inputs, or of `end`'s bottoms, and of `diffs`.
        """
        layers = self._layers(end, start)
        for blob, values in self._given(outputs, self.outputs):
            blob.diff[...] = values
        with self.synchronised():
            self.executor.backward(layers, accumulate=True)
        results = self.inputs if end is None else self.wiring.layers[layers[0]].bottoms
        return {name: self._blob(name).diff for name in (*results, *(diffs or ()))}

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. `forward` does this too."""
        self.executor.reshape(self.executor.all_layers)

    def clear_param_diffs(self) -> None:
        for parameter in self.parameters.owned:
            parameter.gradient.write(0)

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
        for name in self.parameters.unfilled() if paths else ():
            log.warning("The layer %r is not in %s%s", name, " or ".join(map(str, paths)), suggestion(name, unused))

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
            (wired.layer.definition, map(arrays, self.parameters.blobs_of(wired))) for wired in self.wiring.layers
        )
        caffemodel.write_weights(path, self.name, layers)

    def check_saveable(self, diffs: bool) -> None:
        size = 4 * (1 + diffs) * sum(blob.count for blobs in self.params.values() for blob in blobs)
        if size > caffemodel.SIZE_LIMIT:
            raise FileError(f"{self.path}: the weights take {size / 2**30:.1f} GiB, but a caffemodel holds at most 2")

    @contextmanager
    def synchronised(self) -> Iterator[None]:
        """For code that uses the parameters' storage: Python's writes reach it first, and its arrays follow after."""
        self.parameters.enter()
        try:
            yield
        finally:
            self.parameters.leave()

    def _blob(self, name: str) -> Blob:
        if name not in self.blobs:
            raise DefinitionError(f"the net has no blob {name!r}{suggestion(name, self.blobs)}")
        return self.blobs[name]

    def _layers(self, first: str | None, last: str | None) -> range:
        names = self._layer_names
        for name in first, last:
            if name is not None and name not in names:
                raise DefinitionError(f"the net has no layer {name!r}{suggestion(name, names)}")
        layers = range(
            0 if first is None else names.index(first), len(names) if last is None else names.index(last) + 1
        )
        require(layers, f"the layer {first!r} comes after {last!r}")
        return layers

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
