"""Arrays that are written to a .npy or HDF5 file a few rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, shape_text
from netrun.formats.files import aside

Append = Callable[[str, NDArray[np.float32]], None]  # adds rows to the array of this name


@contextmanager
def npy_writer(path: Path) -> Iterator[Append]:
    """For one array."""
    shape: list[int] = []
    with aside(path) as partial, partial.open("wb") as file:

        def append(name: str, rows: NDArray[np.float32]) -> None:
            shape[:] = _grown(name, tuple(shape), rows)
            # NumPy pads the header so that the first axis can grow without moving the values.
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)})
            file.seek(0, 2)
            file.write(rows.astype("<f4", copy=False).tobytes())

        yield append


@contextmanager
def hdf5_writer(path: Path) -> Iterator[Append]:
    import h5py  # slow to import

    with aside(path) as partial, partial.open("w+b") as stream, h5py.File(stream, "w") as file:

        def append(name: str, rows: NDArray[np.float32]) -> None:
            if name not in file:
                file.create_dataset(name, (0, *rows.shape[1:]), "<f4", maxshape=(None, *rows.shape[1:]))
            data = file[name]
            data.resize(_grown(name, data.shape, rows))
            data[len(data) - len(rows) :] = rows

        yield append


def _grown(name: str, shape: tuple[int, ...], rows: NDArray[np.float32]) -> tuple[int, ...]:
    if not shape:
        return rows.shape
    if shape[1:] != rows.shape[1:]:
        raise DataError(
            f"the rows of {name!r} change from {shape_text(shape[1:])} to {shape_text(rows.shape[1:])}, "
            "so they are not one array; write them to an LMDB"
        )
    return shape[0] + len(rows), *shape[1:]
