"""Opening HDF5 files beside other users of them, and appending to one in a way that survives a full disk."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, shape_text
from netrun.formats.files import PathLike, accessing


@contextmanager
def opened(path: PathLike) -> Iterator[Any]:
    """Gives the file for reading, whatever handles this process or another holds on it."""
    import h5py  # slow to import

    # HDF5 wants all of a process's handles on a file to agree. With h5py's own lock, other threads never meet ours.
    with h5py._objects.phil:
        file = None
        for way in {"locking": False}, {"swmr": True}:
            with suppress(OSError):
                file = h5py.File(path, "r", **way) if file is None else file
        with h5py.File(path, "r") if file is None else file as file:
            yield file


def append_rows(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Adds rows to the float32 data sets of these names, making what is missing. A failure changes nothing."""
    import h5py

    with accessing(path, "write"):
        path.touch()
        with path.open("r+b", buffering=0) as stream:
            held = _HeldWrites(stream)
            with h5py.File(held, "r+" if held.size else "w") as file:
                for name, rows in arrays.items():
                    if name not in file:
                        file.create_dataset(name, (0, *rows.shape[1:]), "<f4", maxshape=(None, *rows.shape[1:]))
                    data = file[name]
                    data.resize(grown(name, data.shape, rows))
                    data[len(data) - len(rows) :] = rows
            held.commit()


def grown(name: str, shape: tuple[int, ...], rows: NDArray[np.float32]) -> tuple[int, ...]:
    """Returns the shape of the array `name` with these rows added. It starts as ()."""
    if not shape:
        return rows.shape
    if shape[1:] != rows.shape[1:]:
        raise DataError(
            f"the rows of {name!r} change from {shape_text(shape[1:])} to {shape_text(rows.shape[1:])}, "
            "so they are not one array"
        )
    return shape[0] + len(rows), *shape[1:]


class _HeldWrites(io.RawIOBase):
    """A file whose changes stay in memory until `commit`. HDF5 crashes when it closes a file after a failed write."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._at = stream, 0
        self.size = self._stored = stream.seek(0, io.SEEK_END)
        self._writes: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self.size = self._at if size is None else size
        return self.size

    def write(self, content: Any) -> int:
        self._writes.append((self._at, content := bytes(content)))
        self.size = max(self.size, self.seek(len(content), io.SEEK_CUR))
        return len(content)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._at
        self._stream.seek(start)
        view[:] = self._stream.read(len(view)).ljust(len(view), b"\0")
        for at, content in self._writes:
            first, stop = max(at, start), min(at + len(content), start + len(view))
            if first < stop:
                view[first - start : stop - start] = memoryview(content)[first - at : stop - at]
        self._at += len(view)
        return len(view)

    def commit(self) -> None:
        """Writes the new end first, as only that needs room, and then the changes to the earlier part."""
        end, stored = bytearray(max(self.size - self._stored, 0)), self._stored
        self.seek(stored)
        self.readinto(end)
        try:
            self._put(stored, end)
        except OSError:
            self._stream.truncate(stored)
            raise
        for at, content in self._writes:
            self._put(at, content[: max(stored - at, 0)])

    def _put(self, at: int, content: bytes | bytearray) -> None:
        self._stream.seek(at)
        rest = memoryview(content)
        while rest:
            rest = rest[self._stream.write(rest) :]
