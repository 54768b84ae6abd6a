"""Arrays that are written to a new .npy or HDF5 file a few rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.formats.hdf5_files import append_rows, grown
from netrun.formats.outputs import writing

Append = Callable[[str, NDArray[np.float32]], None]  # adds rows to the array of this name

HELD_BYTES = 2**22  # of rows, before an HDF5 file is opened to take them


@contextmanager
def npy_writer(path: Path) -> Iterator[Append]:
    """Gives a function that adds rows to the one array of a new .npy file."""
    shape: list[int] = []
    with writing(path) as place, place.open("wb") as file:

        def append(name: str, rows: NDArray[np.float32]) -> None:
            shape[:] = grown(name, tuple(shape), rows)
            # NumPy pads the header so that the first axis can grow without moving the values.
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)})
            file.seek(0, 2)
            file.write(rows.astype("<f4", copy=False).tobytes())

        yield append


@contextmanager
def hdf5_writer(path: Path) -> Iterator[Append]:
    shapes: dict[str, tuple[int, ...]] = {}
    held: dict[str, list[NDArray[np.float32]]] = {}
    with writing(path) as place:

        def append(name: str, rows: NDArray[np.float32]) -> None:
            shapes[name] = grown(name, shapes.get(name, ()), rows)
            held.setdefault(name, []).append(rows.copy())
            if len(held[name]) * rows.nbytes >= HELD_BYTES:
                append_rows(place, {name: np.concatenate(held.pop(name))})

        yield append
        append_rows(place, {name: np.concatenate(parts) for name, parts in held.items()})
