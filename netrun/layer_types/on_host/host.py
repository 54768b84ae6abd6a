"""Layers that run as Python on the host. They split a net's plan, so their tops' shapes may depend on the data."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netrun.errors import require, shape_text
from netrun.formats.hdf5_files import append_rows
from netrun.formats.outputs import set_aside
from netrun.layer_types.base import ANY, LayerType

Blobs = Sequence[Any]  # with pycaffe's Blob interface; they are the very ones in `net.blobs`


class BlobVec(list[Any]):
    """A layer's learned blobs. A script may reshape them, or put others in their place."""

    def __init__(self, blobs: Iterable[Any] = (), new_blob: Callable[[], Any] | None = None) -> None:
        super().__init__(blobs)
        self._new_blob = new_blob

    def add_blob(self, *shape: int) -> None:
        require(self._new_blob, "blobs can be added only to the list of a net's layer")
        assert self._new_blob
        self.append(self._new_blob())
        self[-1].reshape(*shape)


class HostLayer(LayerType, abstract=True):
    def start(self, bottom: Blobs, top: Blobs, new_blob: Callable[[], Any]) -> None:
        """Once, when the net is built."""

    def learned(self) -> BlobVec:
        """The blobs from `new_blob` that are its parameters."""
        return BlobVec()

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Before every forward pass, and when only shapes are wanted."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        raise NotImplementedError

    def backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        """The bottoms' diffs hold whatever was last put there."""


class Filter(HostLayer):
    """Keeps the samples of each bottom for which the last bottom is not zero."""

    bottoms, tops = (2, ANY), (1, ANY)

    def setup(self) -> None:
        require(
            len(self.definition.top) == len(self.definition.bottom) - 1, "give one top for each bottom but the last"
        )
        require(not set(self.definition.top) & set(self.definition.bottom), "it cannot work in place")
        self._kept: Any = None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        selector = bottom[-1]
        require(
            selector.shape[:1] == (selector.count,), f"the selector is {shape_text(selector.shape)}, not one per sample"
        )
        require(all(x.shape[:1] == (selector.count,) for x in bottom), "the bottoms must have equally many samples")
        for x, y in zip(bottom, top, strict=False):
            y.reshape(x.shape[0] if self._kept is None else len(self._kept), *x.shape[1:])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self._kept = np.flatnonzero(bottom[-1].data)
        self.reshape(bottom, top)
        for x, y in zip(bottom, top, strict=False):
            x.data.take(self._kept, 0, y.data, "clip")

    def backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        for x, y in itertools.compress(zip(bottom, top, strict=False), propagate_down):
            x.diff[...] = 0
            if self._kept is not None:
                x.diff[self._kept] = y.diff

    def progress(self) -> Any:
        return self._kept

    def resume(self, progress: Any) -> None:
        self._kept = progress


class HDF5Output(HostLayer):
    """Appends each pass's two bottoms to the datasets "data" and "label" of a new file."""

    bottoms, tops = (2, 2), (0, 0)
    options = ("hdf5_output_param",)
    writes_files = True

    def setup(self) -> None:
        require(self.param.file_name, "hdf5_output_param has no file_name")
        self._started = False

    def progress(self) -> Any:
        return self._started

    def resume(self, progress: Any) -> None:
        self._started = progress

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        path = Path(self.param.file_name)
        require(bottom[0].num == bottom[1].num, "the bottoms must have equally many samples")
        if not self._started and path.is_file():
            set_aside(path)
        self._started = True
        shaped = (blob.data.reshape(blob.num, blob.channels, blob.height, blob.width) for blob in bottom)
        append_rows(path, dict(zip(("data", "label"), shaped, strict=True)))
