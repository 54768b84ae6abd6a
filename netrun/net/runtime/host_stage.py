"""Runs a layer that is Python on the host, between two planned segments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import located
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.wiring import Wiring
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.synced_array import Tensor


class HostStage:
    """A host layer as a stage of a pass. It works on the net's own blobs.

    As behind Caffe's Split layers, a bottom that has other readers has the blob's values but a diff of its own;
    `names` are the bottoms' in Caffe's listing. What a later layer overwrites is put back for the backward pass.
    """

    flow: Flow | None

    def __init__(
        self, wiring: Wiring, parameters: StoredParameters, index: int, blobs: Mapping[str, Blob], names: Sequence[str]
    ) -> None:
        self.layers, self._wiring, self._parameters, self._blobs = range(index, index + 1), wiring, parameters, blobs
        self._wired = wired = wiring.layers[index]
        assert isinstance(wired.layer, HostLayer)
        self._layer = wired.layer
        self.bottom, self._top = [blobs[name] for name in wired.bottoms], [blobs[name] for name in wired.tops]
        self._splits: set[Blob] = set()
        for slot, (name, blob) in enumerate(zip(names, self.bottom, strict=True)):
            if (name != blob.name or blob.gradient.default) and self._top[slot : slot + 1] != [blob]:
                self.bottom[slot] = Blob(name, blob.values, Tensor(parameters.backend, blob.values.shape))
                self._splits.add(self.bottom[slot])
        for blob in *self.bottom, *self._top:
            blob.values.resident = blob.gradient.resident = True
        self._overwritten = [name for name in {*wired.bottoms, *wired.tops} if wiring.blobs[name][-1] > index]
        self.saved: dict[str, NDArray[Any]] = {}  # what those held after the layer's last forward pass
        with self._calling():
            self._layer.start(self.bottom, self._top, parameters.blob_maker(wired))
            self._layer.reshape(self.bottom, self._top)
            parameters.adopt(wired, self._layer.learned())

    def reshape(self) -> None:
        with self._calling():
            self._layer.reshape(self.bottom, self._top)

    def forward(self) -> None:
        for top in self._top:
            top.values.before_host_layer()
        with self._calling():
            self._layer.reshape(self.bottom, self._top)
            self._layer.forward(self.bottom, self._top)
        for top, weight in zip(self._top, self._wired.loss_weights, strict=True):
            top.values.after_host_layer()
            if weight:
                backend, loss = self._parameters.backend, self._parameters.loss_array
                backend.write(loss, backend.read(loss) + weight * top.read().sum())
        if self.flow and self.flow.runs[self.layers.start]:
            self.saved = {name: np.array(self._blobs[name].read()) for name in self._overwritten}

    def backward(self, layers: range, accumulate: bool, current: set[str] | None) -> None:
        assert self.flow and current is not None
        wired, index, reached = self._wired, layers.start, self.flow.reached(layers.stop)
        given = reached.intersection(wired.tops) & current
        current.difference_update(wired.tops)
        if not self.flow.runs[index]:
            return
        for top, weight in zip(self._top, wired.loss_weights, strict=True):
            # A diff that no backward pass overwrites is the whole gradient; it starts as the loss weight.
            forced = self._wiring.force_backward and not weight and self._wiring.is_output(top.name, index)
            if top.name in given:
                if weight:
                    top.tensor(diff=True).replace(top.read(diff=True) + weight)
            elif top.name in reached or not (self._wiring.made_once(top.name) or forced):
                top.tensor(diff=True).replace(weight)
        with self._as_after_forward(), self._calling():
            self._layer.backward(self._top, list(self.flow.down[index]), self.bottom)
        self._pass_on(self.flow.down[index], current, reached)

    def first_not_finite(self) -> str | None:
        tops = (self.saved.get(top.name, top.read()) for top in self._top)
        return None if all(np.isfinite(top).all() for top in tops) else self._wired.place

    def _pass_on(self, down: Sequence[bool], current: set[str], reached: frozenset[str]) -> None:
        """Add the splits' diffs to their blobs'."""
        sent = [
            pair for pair, flag in zip(zip(self._wired.bottoms, self.bottom, strict=True), down, strict=True) if flag
        ]
        current.difference_update(name for name in self._wired.bottoms if name not in reached)
        current.update(name for name, bottom in sent if bottom not in self._splits)
        for name, bottom in sent:
            if bottom in self._splits:
                total, part = self._blobs[name].gradient, bottom.gradient
                if part.mirror is None:  # never touched
                    part.reshape(total.shape if name in current else bottom.values.shape)
                total.reshape(part.shape, as_caffe=name in current)
                total.replace(part.read() + total.read() if name in current else part.read())
                current.add(name)

    @contextmanager
    def _as_after_forward(self) -> Iterator[None]:
        later = {name: np.array(self._blobs[name].read()) for name in self.saved}
        try:
            self._show(self.saved)
            yield
        finally:
            self._show(later)

    def _show(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            blob = self._blobs[name]
            blob.values.before_host_layer()
            blob.values.reshape(array.shape)
            blob.values.export()[...] = array
            blob.values.after_host_layer()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A split that the layer reshapes keeps its shape for the other readers."""
        written = {top.values for top in self._top}
        shapes = {split.values: split.values.shape for split in self._splits if split.values not in written}
        with located(self._wired.place):
            yield
        for values, shape in shapes.items():
            values.reshape(shape, as_caffe=True)
