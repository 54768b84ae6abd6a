"""LMDB databases."""

import itertools
import shutil
import weakref
from collections.abc import Iterable
from pathlib import Path

import lmdb

from netrun.errors import FileError
from netrun.formats.files import accessing

# lmdb refuses to open a database twice in one process, and nets often read one twice.
_open: weakref.WeakValueDictionary[tuple[int, int], "Database"] = weakref.WeakValueDictionary()


class Database:
    """Read-only, with no lock file, so that it opens on a read-only disk. Any thread may read."""

    def __init__(self, path: Path, file: Path) -> None:
        try:
            self._environment = lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False)
            statistics = self._environment.stat()
        except lmdb.Error as error:
            raise FileError(f"cannot open the LMDB {error}") from None
        # The file is mapped into memory, where reading past its end would kill the process.
        pages = sum(statistics[kind] for kind in ("branch_pages", "leaf_pages", "overflow_pages"))
        if file.stat().st_size < (pages + 2) * statistics["psize"]:
            raise FileError(f"the LMDB {path} is cut short")
        self.path, self.size = path, statistics["entries"]
        if not self.size:
            raise FileError(f"the LMDB {path} is empty")

    def read(self, key: bytes, count: int) -> tuple[list[tuple[bytes, bytes]], bytes]:
        """`count` (key, value) records from `key` on, wrapping round at the end, and the key that comes next."""
        records: list[tuple[bytes, bytes]] = []
        try:
            with self._environment.begin() as transaction:
                cursor = transaction.cursor()
                if not cursor.set_range(key):
                    cursor.first()
                while len(records) <= count:
                    records += itertools.islice(cursor.iternext(), count + 1 - len(records))
                    cursor.first()
        except lmdb.Error as error:
            raise FileError(f"the LMDB {self.path} is damaged: {error}") from None
        return records[:-1], records[-1][0]

    def key_at(self, position: int) -> bytes:
        with self._environment.begin() as transaction:
            keys = transaction.cursor().iternext(values=False)
            return next(itertools.islice(keys, position % self.size, None))


def open_database(path: Path) -> Database:
    file = path / "data.mdb" if path.is_dir() else path
    with accessing(file):
        if not file.exists():
            hint = "; it is a LevelDB, which netrun cannot read yet" if (path / "CURRENT").exists() else ""
            raise FileError(f"{path} is not an LMDB, as it has no data.mdb{hint}")
        status = file.stat()
    identity = status.st_dev, status.st_ino
    return _open.get(identity) or _open.setdefault(identity, Database(path, file))


def write_database(path: Path, values: Iterable[bytes], size: int) -> None:
    """Make a new database, whole or not at all, of values that take `size` bytes at most. Keys count from 0."""
    aside = path.with_name(f".{path.name}.partial")
    with accessing(path, "write"):
        try:
            with (
                lmdb.open(str(aside), map_size=4 * size + 2**20) as environment,
                environment.begin(write=True) as batch,
            ):
                batch.cursor().putmulti((b"%08d" % number, value) for number, value in enumerate(values))
            aside.rename(path)
        except lmdb.Error as error:
            raise FileError(f"cannot write {path}: {error}") from None
        finally:
            shutil.rmtree(aside, ignore_errors=True)
