"""Runs a layer that is Python on the host, between two planned segments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from netrun.errors import located
from netrun.layer_types.host import HostLayer
from netrun.net.blob import Blob
from netrun.net.flow import Flow
from netrun.net.parameters import Parameters
from netrun.net.report import Check
from netrun.net.tensor import Tensor
from netrun.net.wiring import Wiring


class HostStage:
    """The layer gets copies of its blobs, so nothing that a later layer does in place can spoil its backward pass."""

    flow: Flow | None

    def __init__(self, wiring: Wiring, parameters: Parameters, index: int, blobs: Mapping[str, Blob]) -> None:
        self.layers, self._wired, self._parameters, self._blobs = (
            range(index, index + 1),
            wiring.layers[index],
            parameters,
            blobs,
        )
        wired, layer = self._wired, self._wired.layer
        assert isinstance(layer, HostLayer)
        self._layer = layer
        self._bottom = [self._new_blob(name) for name in wired.bottoms]
        in_place = dict(zip(wired.bottoms, self._bottom, strict=True))
        self._top = [in_place.get(name) or self._new_blob(name) for name in wired.tops]
        self._wiring = wiring
        self._take_bottoms(values=False)
        with located(wired.place):
            layer.start(self._bottom, self._top, lambda: self._new_blob(f"a blob of layer {layer.name!r}"))
            layer.reshape(self._bottom, self._top)
            parameters.adopt(wired, layer.learned())
        self._give_shapes()

    def reshape(self, layers: range) -> None:
        self._take_bottoms(values=False)
        with self._calling():
            self._layer.reshape(self._bottom, self._top)
        self._give_shapes()

    def forward(self, layers: range, moment: tuple[int, ...]) -> list[Check]:
        self._take_bottoms(values=True)
        with self._calling():
            self._layer.reshape(self._bottom, self._top)
            self._layer.forward(self._bottom, self._top)
        self._give_shapes()
        for name, top, weight in zip(self._wired.tops, self._top, self._wired.loss_weights, strict=True):
            self._blobs[name].values.replace(top.data)
            if weight:
                backend, loss = self._parameters.backend, self._parameters.loss_array
                backend.write(loss, backend.read(loss) + weight * top.data.sum())
        return []

    def backward(self, layers: range, accumulate: bool, current: set[str] | None) -> None:
        assert self.flow and current is not None
        wired, index = self._wired, layers.start
        given = current & self.flow.reached[index + 1] & set(wired.tops)
        current.difference_update(wired.tops)
        if not self.flow.runs[index]:
            return
        for bottom in self._bottom:
            bottom.diff[...] = 0
        for name, top, weight in zip(wired.tops, self._top, wired.loss_weights, strict=True):
            # As in a segment, an output's diff is its whole gradient, unless a backward pass would overwrite it.
            if self._wiring.is_output(name, index):
                from_diff = self._wiring.made_once(name) if weight else self._wiring.force_backward
                top.diff[...] = self._blobs[name].gradient.read() if from_diff else weight
            else:
                top.diff[...] = weight + (self._blobs[name].gradient.read() if name in given else 0)
            if weight:
                self._blobs[name].gradient.replace(top.diff)
        with self._calling():
            self._layer.backward(self._top, list(self.flow.down[index]), self._bottom)
        current.intersection_update(self.flow.reached[index + 1])
        for name, bottom, down in zip(wired.bottoms, self._bottom, self.flow.down[index], strict=True):
            if down:
                gradient = self._blobs[name].gradient
                gradient.replace(bottom.diff + gradient.read() if name in current else bottom.diff)
                current.add(name)

    def replan(self) -> None:
        """There is no plan."""

    def first_not_finite(self) -> str | None:
        return None if all(np.isfinite(top.data).all() for top in self._top) else self._wired.place

    def _new_blob(self, name: str) -> Blob:
        backend = self._parameters.backend
        return Blob(name, Tensor(backend, ()), Tensor(backend, ()))

    def _take_bottoms(self, values: bool) -> None:
        for name, bottom in zip(self._wired.bottoms, self._bottom, strict=True):
            bottom.reshape(*self._blobs[name].shape)
            if values:
                bottom.data[...] = self._blobs[name].values.read()

    def _give_shapes(self) -> None:
        for name, top in zip(self._wired.tops, self._top, strict=True):
            self._blobs[name].reshape(*top.shape)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """The layer's parameters are its to read and write meanwhile."""
        own = [parameter for parameter, _ in self._parameters.of(self._wired)]
        self._parameters.leave(own)
        try:
            with located(self._wired.place):
                yield
        finally:
            self._parameters.enter(own)
