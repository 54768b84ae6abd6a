"""Rows of the data sets in a list of HDF5 files."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.data.batches import Batch, Place, epochs, permutation
from netrun.errors import FileError, located, shape_text, suggestion
from netrun.formats import hdf5_files
from netrun.formats.datasets import lists
from netrun.formats.files import accessing, resolve


class _Stretch(NamedTuple):
    file: int
    rows: slice | NDArray[np.intp]


def files_on(line: str, listed_in: Path) -> list[Path]:
    """Returns the files on a line of a list: one whose name may have spaces or, as Caffe reads it, several."""
    try:
        return [resolve(line, listed_in)]
    except FileError:
        with suppress(FileError):
            return [resolve(name, listed_in) for name in line.split()]
        raise


class Hdf5Batcher:
    """Makes batches with an array for each of `names`, from HDF5 files that are in memory one at a time.

    With `shuffle`, each epoch has its own order of the files, and of the rows in each.
    """

    def __init__(self, path: Path, names: Sequence[str], shuffle: bool) -> None:
        self._names, self._shuffle = names, shuffle
        self.files: list[Path] = []
        self._rows: list[int] = []
        self.shapes: dict[str, tuple[int, ...]] = {}  # of a row
        for number, line in lists.read_lines(path):
            with located(f"{path}:{number}"):
                for file in files_on(line, path):
                    self.files.append(file)
                    self._rows.append(self._count_rows(file))
        self.size = sum(self._rows)
        if not self.size:
            raise FileError(f"the files in {path} have no rows")
        self._loaded: tuple[int, list[NDArray[np.float32]]] | None = None

    def place_at(self, position: int) -> Place:
        return Place(position, b"")

    def make(self, start: Place, count: int, seed: int) -> Batch:
        stretches = list(self._stretches(start.position, count, seed))
        parts = [tuple(array[rows] for array in self._load(file)) for file, rows in stretches]
        arrays = parts[0] if len(parts) == 1 else tuple(map(np.concatenate, zip(*parts, strict=True)))

        def name(sample: int) -> str:
            file, row = [(file, row) for file, rows in stretches for row in np.arange(self._rows[file])[rows]][sample]
            return f"row {row} of {self.files[file]}"

        return Batch(arrays, name, Place(start.position + count, b""))

    def order(self, seed: int, epoch: int) -> NDArray[np.intp]:
        """Returns the rows, numbered through all the files, as this epoch gives them."""
        starts = [0, *itertools.accumulate(self._rows)]
        stretches = self._stretches(epoch * self.size, self.size, seed)
        return np.concatenate([starts[file] + np.arange(self._rows[file])[rows] for file, rows in stretches])

    def _stretches(self, position: int, count: int, seed: int) -> Iterator[_Stretch]:
        for epoch, start, stop in epochs(position, count, self.size):
            files = permutation(len(self.files), seed, epoch).tolist() if self._shuffle else range(len(self.files))
            ends = list(itertools.accumulate(map(self._rows.__getitem__, files)))
            while start < stop:
                turn = bisect.bisect_right(ends, start)
                file, end = files[turn], min(stop, ends[turn])
                before = ends[turn] - self._rows[file]
                rows = slice(start - before, end - before)
                yield _Stretch(file, permutation(self._rows[file], seed, epoch, file)[rows] if self._shuffle else rows)
                start = end

    def _load(self, file: int) -> list[NDArray[np.float32]]:
        loaded = self._loaded
        if not loaded or loaded[0] != file:
            loaded = self._loaded = None  # makes room
            with self._opened(self.files[file]) as sets:
                for name, data in zip(self._names, sets, strict=True):
                    if len(data) < self._rows[file] or data.size != len(data) * math.prod(self.shapes[name]):
                        raise FileError(f"{name!r} in {self.files[file]} has changed shape since the net was built")
                shaped = zip(sets, map(self.shapes.__getitem__, self._names), strict=True)
                arrays = [data[...].reshape(len(data), *shape).astype("f", copy=False) for data, shape in shaped]
                loaded = self._loaded = file, arrays
        return loaded[1]

    def _count_rows(self, path: Path) -> int:
        with self._opened(path) as sets:
            for name, data in zip(self._names, sets, strict=True):
                if not data.shape or data.dtype.kind not in "fiub":
                    raise FileError(f"{name!r} in {path} is not an array of numbers")
                if len(data) != len(sets[0]):
                    raise FileError(f"{path} has {len(sets[0])} rows of {self._names[0]!r} but {len(data)} of {name!r}")
                if math.prod(data.shape[1:]) != math.prod(self.shapes.setdefault(name, data.shape[1:])):
                    raise FileError(
                        f"a row of {name!r} is {shape_text(data.shape[1:])} in {path}, "
                        f"but {shape_text(self.shapes[name])} in {self.files[0]}"
                    )
            return len(sets[0])

    @contextmanager
    def _opened(self, path: Path) -> Iterator[list[Any]]:
        import h5py  # slow to import

        with accessing(path), hdf5_files.opened(path) as file:
            for name in self._names:
                if not isinstance(file.get(name), h5py.Dataset):
                    raise FileError(f"{path} has no data set {name!r}{suggestion(name, file, listing=True)}")
            yield [file[name] for name in self._names]
