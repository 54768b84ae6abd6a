"""What a `Net` is made of, kept apart from it so that no attribute or method of a user's can get in the way."""

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netrun.backends import Backend
from netrun.errors import DefinitionError, NetrunError, also, require, shape_text, suggestion
from netrun.formats import schema
from netrun.layer_types.on_host.python import BlobVec, Layer, Python
from netrun.logs import log
from netrun.net.caffe_splits import ListedLayer
from netrun.net.callbacks import Callbacks
from netrun.net.definition.wiring import Maker, NetChoice, Wiring
from netrun.net.forward_all import Arrays
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.debug import debugging
from netrun.net.runtime.executor import Executor
from netrun.net.runtime.host_stage import HostStage
from netrun.net.runtime.memory_check import require_capacity
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.synced_array import Tensor


class Recipe(NamedTuple):
    """What a net is built from."""

    choice: NetChoice
    keep: Collection[str] | None
    seed: int
    backend: Backend
    make: Maker


class Core:
    """The state and the passes behind a `Net`. Layers are counted as Caffe lists them, with its Split layers."""

    def __init__(self, recipe: Recipe, lender: StoredParameters | None = None) -> None:
        choice, keep, seed, backend, make = self.recipe = recipe
        self.wiring, training = Wiring(choice, seed, make), choice.phase == schema.TRAIN
        self.wiring.open()
        for warning in self.wiring.warnings:
            log.warning("%s", warning)
        require_capacity(self.wiring, backend, training, lean=keep is not None)
        self.executor = Executor(self.wiring, backend, keep, training, lender)
        self.parameters, self.listed = self.executor.parameters, self.executor.listed
        self.names = [layer.name for layer in self.listed]
        self._indices = {name: index for index, name in reversed(list(enumerate(self.names)))}
        self.blobs: dict[str, Blob] = OrderedDict()
        for listed in self.listed:
            for top in listed.tops:
                self.blobs[top] = self.executor.blobs[top if listed.layers else listed.bottoms[0]]
        for stage in self.executor.stages:
            if isinstance(stage, HostStage):
                self.blobs.update((blob.name, blob) for blob in stage.bottom if blob.name not in self.wiring.blobs)
        self.blob_indices = {name: index for index, name in enumerate(self.blobs)}
        self.layers = [self._layer_object(listed) for listed in self.listed]
        self.callbacks = Callbacks(self.executor)
        self._users: dict[int, threading.Thread] = {}  # by process: the thread that is in a pass
        self._results: set[Tensor] = set()  # what passes have returned to the thread `_caller`
        self._caller: threading.Thread | None = None

    def forward(self, first: int, last: int, inputs: Mapping[str, ArrayLike], wanted: Sequence[str] = ()) -> float:
        """Returns the loss of the layers run. The `wanted` blobs are to be read afterwards."""
        layers = self._wired(first, last)
        for blob in map(self.blob, wanted):
            if blob.keeper:
                blob.keeper.want(blob.name, surely=True)
        # Hidden blobs are computed from the last inputs, which must stay in storage if one may yet be asked for.
        direct = layers == self.executor.all_layers and self.executor.is_plain(self.executor.forward_hooks)
        if direct and inputs:
            self.executor.protect_diffs()
        for blob, values in self._given(inputs, self.wiring.inputs):
            (blob.values.give if direct else blob.values.replace)(values)
        with self.synchronised(layers, range(first, last + 1)):
            loss = self.executor.forward(layers).wait()
        if layers == self.executor.all_layers:
            return loss
        run = self.wiring.layers[layers.start : layers.stop]
        weighted = (pair for wired in run for pair in zip(wired.tops, wired.loss_weights, strict=True))
        return sum(w * float(self.blobs[top].read().sum()) for top, w in weighted if w and top in self.blobs)

    def backward(self, first: int, last: int, outputs: Mapping[str, ArrayLike]) -> None:
        layers = self._wired(first, last)
        for blob, values in self._given(outputs, self.wiring.outputs):
            blob.diff[...] = values
        with self.synchronised(layers, range(first, last + 1)):
            self.executor.backward(layers, accumulate=True)

    def results(self, names: Sequence[str], diff: bool) -> Arrays:
        """The arrays that a pass returns. A pass on another thread leaves them as they are."""
        tensors = {name: self.blob(name).tensor(diff) for name in names}
        self._results.update(tensors.values())
        return {name: tensor.export_result() for name, tensor in tensors.items()}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the net for this thread during a pass. It is an error if another thread holds it."""
        process, thread = os.getpid(), threading.current_thread()
        first = self._users.get(process) != thread
        try:
            if self._users.setdefault(process, thread) != thread:
                first = False
                raise NetrunError(
                    f"{self.wiring.definition.path}: another thread is running this net, and the two would mix their "
                    "data; give each thread a net of its own, built with `share=net` to use the same weights"
                )
            if thread != self._caller:
                for tensor in self._results:
                    tensor.spare_result()
                self._results, self._caller = set(), thread
            yield
        finally:
            if first:
                self._users.pop(process, None)

    @contextmanager
    def synchronised(self, layers: range, listed: range | None = None, debug: bool = False) -> Iterator[None]:
        """Bring Python's writes into the parameters' storage before the block, and refresh its arrays after.

        `listed` are the same layers as Caffe counts them, if they are not all.
        """
        wired, self.callbacks.running = self.executor.wired(layers), listed
        self.parameters.enter(wired)
        try:
            if debug or self.wiring.debug_info:
                with debugging(self.executor):
                    yield
            else:
                yield
            self.parameters.leave(wired)
        except GeneratorExit:  # an interrupt skipped the block's end; Python may have written since
            raise
        except BaseException:  # not `finally`, as an interrupt may come during `leave` itself
            self.parameters.leave(wired)
            raise

    def blob(self, name: str) -> Blob:
        if name not in self.blobs:
            with also(KeyError):
                raise DefinitionError(f"the net has no blob {name!r}{suggestion(name, self.blobs)}")
        return self.blobs[name]

    def span(self, first: str | None, last: str | None) -> tuple[int, int]:
        """The indices of these layers; by default, those of the net's first and last."""
        for name in first, last:
            if name is not None and name not in self._indices:
                with also(ValueError):
                    raise DefinitionError(f"the net has no layer {name!r}{suggestion(name, self.names)}")
        return 0 if first is None else self._indices[first], len(self.names) - 1 if last is None else self._indices[
            last
        ]

    def loss_weights(self) -> list[float]:
        """One for each of `blobs`."""
        return [blob.gradient.default * (name == blob.name) for name, blob in self.blobs.items()]

    def batch_size(self) -> int:
        inputs = self.wiring.inputs
        require(inputs and self.blobs[inputs[0]].count, "the net has no input to take batches")
        return next(iter(self.blobs[inputs[0]].shape), 1)

    def _layer_object(self, listed: ListedLayer) -> Layer:
        wired = [self.wiring.layers[index] for index in listed.layers]
        if wired and isinstance(wired[0].layer, Python):
            return wired[0].layer.instance
        layer = Layer()
        layer.type, layer.blobs = listed.type, self.parameters.blobs(wired[0]) if wired else BlobVec()
        return layer

    def _wired(self, first: int, last: int) -> range:
        if first > last:  # as in Caffe, nothing runs
            return range(0)
        if first < 0 or last >= len(self.listed):
            raise DefinitionError(f"the layers' indices run from 0 to {len(self.listed) - 1}")
        return range(self.listed[first].layers.start, self.listed[last].layers.stop)

    def _given(self, arrays: Mapping[str, ArrayLike], expected: list[str]) -> Iterator[tuple[Blob, ArrayLike]]:
        if arrays and set(arrays) != set(expected):
            raise DefinitionError(f"expected arrays for {expected}, but got {list(arrays)}")
        for name, values in arrays.items():
            blob, shape = self.blobs[name], np.shape(values)
            if shape != blob.values.shape:
                values = _fitted(blob, values, shape)
            yield blob, values


@also(ValueError)
def _fitted(blob: Blob, values: ArrayLike, shape: tuple[int, ...]) -> ArrayLike:
    """The array, if it has the blob's batch size and NumPy would assign it. Surplus leading axes of 1 are dropped."""
    surplus = max(len(shape) - len(blob.shape), 0)
    sides = zip(reversed(shape), (*reversed(blob.shape), *[1] * surplus), strict=False)
    require(
        (shape[:1] == blob.shape[:1] or not blob.shape) and all(a in (1, b) for a, b in sides),
        f"blob {blob.name!r} is {shape_text(blob.shape)}, but its array is {shape_text(shape)}; reshape it first",
    )
    return np.reshape(values, shape[surplus:])
