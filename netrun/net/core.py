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

    def forward(
        self, first: int, last: int, inputs: Mapping[str, ArrayLike], results: Sequence[str] = ()
    ) -> tuple[float, Arrays]:
        """Returns the loss of the layers run, and the data of the blobs that `results` names."""
        executor, layers, wanted = self.executor, self._wired(first, last), {name: self.blob(name) for name in results}
        with self.claimed(layers, range(first, last + 1)):
            for blob in wanted.values():
                if blob.keeper:
                    blob.keeper.want(blob.name, surely=True)
            whole = layers == executor.all_layers
            # Hidden blobs are computed from the last inputs, which must stay in storage if one may yet be asked for.
            direct = inputs and whole and executor.may_overwrite_inputs()
            for blob, values in self._given(inputs, self.wiring.inputs):
                (blob.values.give if direct else blob.values.replace)(values)
            loss = executor.forward(layers).wait()
            return loss if whole else self._loss_of(layers), self._exported(wanted, diff=False)

    def backward(self, first: int, last: int, outputs: Mapping[str, ArrayLike], results: Sequence[str] = ()) -> Arrays:
        """Returns the diffs of the blobs that `results` names."""
        layers, wanted = self._wired(first, last), {name: self.blob(name) for name in results}
        with self.claimed(layers, range(first, last + 1)):
            for blob, values in self._given(outputs, self.wiring.outputs):
                blob.diff[...] = values
            self.executor.backward(layers, accumulate=True)
            return self._exported(wanted, diff=True)

    @contextmanager
    def claimed(self, layers: range = range(0), listed: range | None = None, debug: bool = False) -> Iterator[None]:
        """Hold the net for this thread, and keep the parameters of these layers in step with Python's arrays.

        It is an error if another thread holds it. `listed` are the layers as Caffe counts them, if they are not all.
        """
        process, thread, wired = os.getpid(), threading.current_thread(), self.executor.wired(layers)
        first, entered = self._users.get(process) != thread, False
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
            if layers:
                self.callbacks.running = listed
            self.parameters.enter(wired)
            entered = True
            if layers and (debug or self.wiring.debug_info):
                with debugging(self.executor):
                    yield
            else:
                yield
            self.parameters.leave(wired)
        except GeneratorExit:  # an interrupt skipped the block's end; Python may have written since
            raise
        except BaseException:  # not `finally`, as an interrupt may come during `leave` itself
            if entered:
                self.parameters.leave(wired)
            raise
        finally:
            if first:
                self._users.pop(process, None)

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

    def _loss_of(self, layers: range) -> float:
        run = self.wiring.layers[layers.start : layers.stop]
        weighted = (pair for wired in run for pair in zip(wired.tops, wired.loss_weights, strict=True))
        return sum(w * float(self.blobs[top].read().sum()) for top, w in weighted if w and top in self.blobs)

    def _exported(self, blobs: Mapping[str, Blob], diff: bool) -> Arrays:
        """The arrays that a pass returns. A pass on another thread leaves them as they are."""
        arrays = {}
        for name, blob in blobs.items():
            self._results.add(tensor := blob.tensor(diff))
            arrays[name] = tensor.export_result()
        return arrays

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
        if arrays and arrays.keys() != {*expected}:
            raise DefinitionError(f"expected arrays for {expected}, but got {list(arrays)}")
        for name, values in arrays.items():
            blob, shape = self.blobs[name], values.shape if isinstance(values, np.ndarray) else np.shape(values)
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
