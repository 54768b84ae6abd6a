"""LMDB and LevelDB databases. Reading one changes nothing on the disk, not even a lock file."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
from numpy.typing import NDArray

from netrun.data.batches import Place
from netrun.data.images import OrderedImages
from netrun.errors import FileError, located
from netrun.formats.datasets import datum, leveldb, lmdb_files
from netrun.formats.datasets.targets import Boxes, Mask, Sample
from netrun.formats.files import accessing
from netrun.formats.outputs import writing

Record = tuple[bytes, bytes]  # key and value

CLASSES = "classes.txt"  # inside a database that is made from class folders: their names, in the order of their labels
COMMIT_BYTES = 2**24  # how much a writer holds in memory
SMALL_RECORD = 2**14  # bytes; copying more takes longer than handling a record on its own
LONGEST_KEY = 511  # LMDB's limit


class Database:
    """An LMDB or a LevelDB, which is never empty, and which any thread may read."""

    path: Path
    known_size: int | None = None  # a LevelDB has to be read through to count its records

    def items(self, start: bytes = b"") -> Iterator[Record]:
        """In the order of their keys, from the key `start` to the end."""
        raise NotImplementedError

    @functools.cached_property
    def size(self) -> int:
        return self.known_size or sum(1 for _ in self.items())

    def read(self, key: bytes, count: int, lazy: bool = False) -> tuple[list[Record], bytes]:
        """Returns `count` records from `key` on, wrapping round at the end, and the key that comes next.

        With `lazy`, a large value may stay in the file until `bytes` is called on it.
        """
        records = list(itertools.islice(self.items(key), count + 1))
        while len(records) <= count:
            records += itertools.islice(self.items(), count + 1 - len(records))
        return records[:-1], records[-1][0]

    def get(self, keys: Sequence[bytes], lazy: bool = False) -> list[Record]:
        """The records that have these keys."""
        return [next(self.items(key)) for key in keys]

    def keys(self, start: bytes) -> Iterator[bytes]:
        return (key for key, _ in self.items(start))

    def key_after(self, start: bytes, count: int) -> bytes:
        """The key that is `count` records on from `start`, wrapping round at the end."""
        count, passed = count % self.known_size if self.known_size else count, 0
        for passed, key in enumerate(self.keys(start), 1):
            if passed > count:
                return key
        return self.key_after(b"", (count - passed) % self.size)


class _Lmdb(Database):
    def __init__(self, path: Path, file: Path) -> None:
        self.path, self._reader = path, lmdb_files.LmdbReader(file, path)
        self.known_size = self._reader.size

    def items(self, start: bytes = b"") -> Iterator[Record]:
        return self._reader.items(start)

    def keys(self, start: bytes) -> Iterator[bytes]:
        return self._reader.keys(start)

    def get(self, keys: Sequence[bytes], lazy: bool = False) -> list[Record]:
        return self._reader.get(keys, lazy)

    def read(self, key: bytes, count: int, lazy: bool = False) -> tuple[list[Record], bytes]:
        records, after = self._reader.read(key, count, lazy)
        while after is None:
            more, after = self._reader.read(b"", count - len(records), lazy)
            if not more and after is None:
                raise FileError(f"the LMDB {self.path} has been emptied")
            records += more
        return records, after


class _LevelDb(Database):
    def __init__(self, path: Path) -> None:
        self.path, self._reader = path, leveldb.LevelDbReader(path)
        if not any(self.items()):
            raise FileError(f"the LevelDB {path} is empty")

    def items(self, start: bytes = b"") -> Iterator[Record]:
        while True:
            reader = self._reader
            try:
                for key, value in reader.items(start):
                    yield key, value
                    start = key + b"\0"
                return
            except FileError:  # LevelDB merges its tables into new ones whenever another program has it open
                self._reader = leveldb.LevelDbReader(self.path)
                if self._reader.tables == reader.tables:
                    raise


def open_database(path: Path) -> Database:
    """The LMDB or LevelDB at this path; its files say which kind it is."""
    with accessing(path):
        file = path / "data.mdb" if path.is_dir() else path
        if file != path and not file.exists():
            if (path / "CURRENT").exists():
                return _LevelDb(path)
            raise FileError(f"{path} is not a database: it has no data.mdb, as an LMDB has, nor a LevelDB's CURRENT")
        return _Lmdb(path, file)


class DatabaseImages(OrderedImages[Record]):
    """The images of a database, with their targets. `color` forces encoded ones to BGR (True) or grey (False)."""

    def __init__(self, database: Database, color: bool | None = None, shuffle: bool = False) -> None:
        super().__init__(shuffle)
        self._database, self._color = database, color
        first = next(database.items())
        with located(self.name(first)):
            self._layout = datum.RecordLayout(first[1]) if datum.is_plain(first[1]) else None
            self.first_target = datum.decode(first[1], color)[1]
        self.one_by_one = not self._layout or len(first[1]) > SMALL_RECORD
        self.spatial = isinstance(self.first_target, Boxes | Mask)
        self._lazy = self.one_by_one and bool(self._layout)

    @property
    def size(self) -> int:
        return self._database.size

    def place_at(self, position: int) -> Place:
        return Place(position, self.key_after(b"", position))

    def key_after(self, key: bytes, count: int) -> bytes:
        return b"" if self.shuffle else self._database.key_after(key, count)

    def find(self, start: Place, count: int, seed: int) -> tuple[list[Record], bytes]:
        return super().find(start, count, seed) if self.shuffle else self._database.read(start.key, count, self._lazy)

    def numbered(self, numbers: Sequence[int]) -> list[Record]:
        return self._database.get([self._keys[number] for number in numbers], self._lazy)

    @functools.cached_property
    def _keys(self) -> list[bytes]:
        return list(self._database.keys(b""))

    def load(self, record: Record) -> Sample:
        value = bytes(record[1])
        return (self._layout and self._layout.decode_one(value)) or datum.decode(value, self._color)

    def load_together(self, records: Sequence[Record]) -> tuple[NDArray[Any], Sequence[int]] | None:
        return self._layout.decode([value for _, value in records]) if self._layout and not self.one_by_one else None

    def name(self, record: Record) -> str:
        return f"record {record[0].decode(errors='backslashreplace')!r} of {self._database.path}"


class Writer:
    """Adds records to a new LMDB, in the order of their keys."""

    def __init__(self, environment: lmdb.Environment) -> None:
        self.folder, self.count = Path(environment.path()), 0
        self._environment, self._held, self._held_bytes = environment, list[Record](), 0

    def put(self, key: bytes, value: bytes) -> None:
        self._held.append((key[:LONGEST_KEY], value))
        self.count, self._held_bytes = self.count + 1, self._held_bytes + len(key) + len(value)
        if self._held_bytes >= COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        while self._held:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(self._held, append=True)
                self._held, self._held_bytes = [], 0
            except lmdb.MapFullError:
                self._environment.set_mapsize(self._environment.info()["map_size"] * 5 // 4)


@contextmanager
def new_database(path: Path, size: int = 0) -> Iterator[Writer]:
    """An LMDB that appears whole or not at all. It grows as it must; `size` is the bytes expected."""
    with writing(path) as folder:
        if path.exists() and not path.is_dir():
            raise FileError(f"{path} exists already; remove it, or choose another name")
        folder.mkdir()
        (folder / "lock.mdb").touch()  # the library would map this, which on a full disk kills the process
        try:
            # On Windows the file is as long as the map, and `create` would garble a folder's accents.
            with lmdb.open(
                str(folder), map_size=size + 2 * COMMIT_BYTES, create=False, sync=False, lock=False
            ) as environment:
                writer = Writer(environment)
                yield writer
                writer.commit()
                used = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
            os.truncate(folder / "data.mdb", used)
        except lmdb.Error as error:
            raise FileError(f"cannot write {path}: {error.reason}") from None


def write_database(path: Path, values: Iterable[bytes], size: int = 0) -> None:
    """A new LMDB whose keys count from 0."""
    with new_database(path, size) as writer:
        for value in values:
            writer.put(b"%08d" % writer.count, value)
