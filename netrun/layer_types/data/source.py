"""What the layers that read a data set in order have in common."""

import functools
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.data.batches import Batcher
from netrun.data.loader import Loader
from netrun.errors import NetrunError, require
from netrun.formats.files import resolve
from netrun.layer_types.base import Builder
from netrun.layer_types.data.base import DataLayer, Guess
from netrun.plan.graph import Shape, Value

PREFETCHED = 4  # batches


class Source(DataLayer, abstract=True):
    """A layer that reads the `source` of its options through a loader, whose place is stored in snapshots."""

    def open(self) -> None:
        self.loader  # noqa: B018

    @functools.cached_property
    def loader(self) -> Loader:
        batcher, depth = self.batcher()
        require(self.param.batch_size, "batch_size is missing or zero")
        loader = Loader(batcher, self.param.batch_size, depth, self.context.seed)
        if most := getattr(self.param, "rand_skip", 0):
            loader.seek(batcher.place_at(randomness.derive(self.context.seed, "skip") % most), self.context.seed)
        return loader

    @property
    def source(self) -> Path:
        require(self.param.source, f"{self.options[0]} has no source")
        return resolve(self.param.source, self.context.path)

    def batcher(self) -> tuple[Batcher, int]:
        """What makes the batches, and how many to make ahead."""
        raise NotImplementedError

    def top_shapes(self) -> Sequence[Shape | Guess | None]:
        with suppress(NetrunError):
            arrays = self.loader.batcher.make(self.loader.place, 1, 0).arrays
            return [(self.param.batch_size, *array.shape[1:]) for array in arrays]
        return []

    def with_batch(self, shape: Shape, batch: int) -> Shape:
        """The shape that a later top has in a batch of another size."""
        return *shape[: self.batch_axis], batch, *shape[self.batch_axis + 1 :]

    def emit(self, net: Builder) -> list[Value]:
        return [net.feed(array.shape) for array in self.loader.peek().arrays]

    def coverage(self, batches: int) -> tuple[int, int] | None:
        """How many records those batches take, and how many there are. None if the data cannot be read."""
        with suppress(NetrunError):
            return batches * self.loader.batch_size, self.records
        return None

    @property
    def records(self) -> int:
        """How many one pass has."""
        return self.loader.batcher.size

    @property
    def shuffles(self) -> bool:
        return getattr(self.param, "shuffle", False)

    def order(self, seed: int, epoch: int) -> NDArray[np.intp]:
        """The records' numbers, as this epoch gives them."""
        return np.arange(self.records)

    def progress(self) -> Any:
        return self.loader.place

    def resume(self, progress: Any) -> None:
        self.loader.seek(progress, self.loader.seed)

    def skip_to(self, position: int) -> None:
        self.loader.seek(self.loader.batcher.place_at(position), self.context.seed)

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self.loader.seek(self.loader.place, seed)

    def upcoming(self) -> Hashable:
        arrays = self.loader.peek().arrays
        return arrays[0].shape, arrays[0].dtype, arrays[-1].shape

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        batch = self.loader.take()
        self.name_sample = batch.name
        return batch.arrays


def stop_after_one_pass(sources: Sequence[Source]) -> int:
    """Have the last batch of one pass end with it, even if that makes it short. Returns the number of batches."""
    sizes = {(layer.loader.batch_size, layer.records) for layer in sources}
    require(sources, "no layer reads a data set, so a pass has no end; give --iterations")
    require(len(sizes) == 1, "the data layers differ in batch size or length; give --iterations")
    [(batch_size, records)] = sizes
    for layer in sources:
        layer.loader.seek(layer.loader.place, layer.loader.seed, stop=layer.loader.place.position + records)
    return -(-records // batch_size)
