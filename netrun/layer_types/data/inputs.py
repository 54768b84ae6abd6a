"""Layers that bring arrays into the net."""

import functools
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun import randomness
from netrun.data.batches import Batcher, Share
from netrun.data.hdf5 import Hdf5Batcher
from netrun.data.threads import in_parallel
from netrun.errors import DataError, NetrunError, require, shape_text
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder, Role
from netrun.layer_types.data.base import DataLayer
from netrun.layer_types.data.source import PREFETCHED, Source
from netrun.layer_types.fillers import check_filler, fill
from netrun.plan.graph import Shape, Value

PIECE = 2**16  # values that stay in a core's cache


def _for_each_top(given: Sequence[Any], tops: int, what: str) -> list[Any]:
    require(len(given) in (1, tops), f"give one {what}, or one for each of the {tops} tops, not {len(given)}")
    return [given[top % len(given)] for top in range(tops)]


class Input(DataLayer):
    """Tops that the user fills. One shape serves all of them, or each has its own. Without any, they are scalars."""

    options = ("input_param",)
    role, filled_by_caller = Role.INPUT, True

    def top_shapes(self) -> list[Shape]:
        given = [tuple(shape.dim) for shape in self.param.shape]
        return given and _for_each_top(given, len(self.definition.top), "shape")

    def emit(self, net: Builder) -> list[Value]:
        return [net.input(top, shape) for top, shape in enumerate(self.top_shapes() or [()] * len(self.definition.top))]


class DummyData(DataLayer):
    """Tops that fillers make. A random one is drawn anew for each pass; a constant one keeps what it is given."""

    options: ClassVar[tuple[str, ...]] = ("dummy_data_param",)
    may_be_constant = True

    def setup(self) -> None:
        p, tops = self.param, len(self.definition.top)
        sides = {name: getattr(p, name) for name in ("num", "channels", "height", "width")}
        if any(sides.values()):
            require(not p.shape, "give either shape or the old num, channels, height and width, not both")
            shapes = list(zip(*(_for_each_top(given, tops, name) for name, given in sides.items()), strict=True))
        else:
            shapes = [tuple(shape.dim) for shape in _for_each_top(p.shape, tops, "shape")]
        fillers = _for_each_top(p.data_filler or [schema.FillerParameter()], tops, "data_filler")
        self._tops = list(zip(fillers, shapes, strict=True))
        for filler, shape in self._tops:
            require(min(shape, default=0) >= 0, f"a blob cannot have the shape {shape_text(shape)}")
            check_filler(filler, shape)

    def top_shapes(self) -> list[Shape]:
        return [shape for _, shape in self._tops]

    def emit(self, net: Builder) -> list[Value]:
        return [
            net.input(top, shape, filler.value) if filler.type == "constant" else net.feed(self._own(shape))
            for top, (filler, shape) in enumerate(self._tops)
        ]

    def _own(self, shape: Shape) -> Shape:
        return shape and (len(self.share.rows(shape[0])[0]), *shape[1:])

    def upcoming(self) -> Hashable:
        return self.share

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        return [
            _draw(filler, shape, self.share, randomness.derive(self.context.seed, top, *moment))
            for top, (filler, shape) in enumerate(self._tops)
            if filler.type != "constant"
        ]


def _draw(filler: Message, shape: Shape, share: Share, seed: int) -> NDArray[Any]:
    """A rank's rows. Where the values do not depend on the shape, many are drawn in pieces, on all cores."""
    if not shape:
        return np.broadcast_to(fill(filler, shape, seed), shape)
    (rows, total), row = share.rows(shape[0]), math.prod(shape[1:])
    if total * row <= PIECE or filler.type not in ("gaussian", "uniform") or filler.sparse >= 0:
        whole = total, *shape[1:]
        return np.broadcast_to(fill(filler, whole, seed), whole)[rows.start : rows.stop]
    first, stop = rows.start * row // PIECE * PIECE, rows.stop * row
    values = np.empty(min(stop + -stop % PIECE, total * row) - first, np.float32)

    def draw(start: int) -> None:
        piece = values[start - first :][:PIECE]
        piece[...] = fill(filler, piece.shape, randomness.derive(seed, start))

    list(in_parallel(draw, range(first, stop, PIECE), chunk=4))
    return values[rows.start * row - first : stop - first].reshape(-1, *shape[1:])


class MemoryData(DataLayer):
    """Batch after batch of the arrays that `Net.set_input_arrays` was given, wrapping round at their end."""

    tops = (2, 2)
    options = ("memory_data_param",)
    filled_by_caller = True

    def setup(self) -> None:
        p = self.param
        self._shape = p.batch_size, p.channels, p.height, p.width
        require(all(self._shape), "memory_data_param needs a batch_size, channels, height and width above 0")
        self._arrays: tuple[NDArray[Any], ...] = ()
        self._row = 0

    def progress(self) -> Any:
        return self._arrays, self._row

    def resume(self, progress: Any) -> None:
        self._arrays, self._row = progress

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Start on these. They are not copied, so what is written to them later reaches the net."""
        data, labels, (batch_size, *sample) = np.asarray(data), np.asarray(labels), self._shape
        problem = None
        if data.dtype.kind not in "fiub" or labels.dtype.kind not in "fiub":
            problem = f"the arrays must hold numbers, not {data.dtype} and {labels.dtype}"
        elif list(data.shape[1:]) != sample:
            problem = f"the data must be N x {shape_text(sample)}, not {shape_text(data.shape)}"
        elif labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            problem = f"expected one label for each of {len(data)} samples, but got {shape_text(labels.shape)}"
        elif not len(data) or len(data) % batch_size:
            problem = f"{len(data)} samples do not make whole batches of {batch_size}"
        if problem:
            raise DataError(f"layer {self.name!r}: {problem}")
        self._arrays, self._row = (data, labels.reshape(-1, 1, 1, 1)), 0

    def top_shapes(self) -> list[Shape]:
        return [self._shape, (self._shape[0], 1, 1, 1)]

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        if not self._arrays:
            raise DataError(f"layer {self.name!r} has no data yet; call set_input_arrays first")
        (data, labels), start = self._arrays, self._row
        stop = start + self._shape[0]
        self._row, self.name_sample = stop % len(data), lambda sample: f"sample {start + sample} of the input arrays"
        return data[start:stop], labels[start:stop]


class HDF5Data(Source):
    """Rows from the HDF5 files that a text file lists. Each top is the data set of its name."""

    options = ("hdf5_data_param",)

    def setup(self) -> None:
        require(not self.definition.HasField("transform_param"), "an HDF5Data layer takes no transform_param")

    @functools.cached_property
    def _rows(self) -> Hdf5Batcher:
        return Hdf5Batcher(self.source, list(self.definition.top), self.param.shuffle)

    def batcher(self) -> tuple[Batcher, int]:
        # Once a lone file is in memory, handing a batch over from another thread costs more than making it.
        return self._rows, PREFETCHED if len(self._rows.files) > 1 else 0

    def top_shapes(self) -> list[Shape]:
        with suppress(NetrunError):
            return [(self.param.batch_size, *self._rows.shapes[top]) for top in self.definition.top]
        return []

    def order(self, seed: int, epoch: int) -> NDArray[np.intp]:
        return self._rows.order(seed, epoch)
