"""LMDB and LevelDB databases. Reading one changes nothing on the disk, not even a lock file."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb
from numpy.typing import NDArray

from netrun.data.batches import Place
from netrun.data.environments import SharedEnvironment
from netrun.data.images import Images
from netrun.errors import FileError, located
from netrun.formats import datum, leveldb
from netrun.formats.files import accessing, aside
from netrun.formats.images import Image

Record = tuple[bytes, bytes]  # key and value

COMMIT_BYTES = 2**24  # how much a writer holds in memory
SMALL_RECORD = 2**14  # bytes; copying more takes longer than handling a record on its own
LONGEST_KEY = 511  # LMDB's limit


class Database:
    """It is never empty, and any thread may read it."""

    path: Path
    known_size: int | None = None  # a LevelDB has to be read through to count its records

    def items(self, start: bytes = b"") -> Iterator[Record]:
        """In the order of their keys, from the key `start` to the end."""
        raise NotImplementedError

    @functools.cached_property
    def size(self) -> int:
        return self.known_size or sum(1 for _ in self.items())

    def read(self, key: bytes, count: int) -> tuple[list[Record], bytes]:
        """`count` records from `key` on, wrapping round at the end, and the key that comes next."""
        records = list(itertools.islice(self.items(key), count + 1))
        while len(records) <= count:
            records += itertools.islice(self.items(), count + 1 - len(records))
        return records[:-1], records[-1][0]

    def borrow(self, key: bytes, count: int) -> tuple[list[Record], bytes]:
        """Like `read`, but the values may be views of the file, which last as long as the list and the database."""
        return self.read(key, count)

    def keys(self, start: bytes) -> Iterator[bytes]:
        return (key for key, _ in self.items(start))

    def key_after(self, start: bytes, count: int) -> bytes:
        """The key that is `count` records on from `start`, wrapping round at the end."""
        count, passed = count % self.known_size if self.known_size else count, 0
        for passed, key in enumerate(self.keys(start), 1):
            if passed > count:
                return key
        return self.key_after(b"", (count - passed) % self.size)


class _Borrowed(list[Any]):
    transaction: lmdb.Transaction  # its buffers are valid while it is open


class _Lmdb(Database):
    def __init__(self, path: Path, file: Path) -> None:
        try:
            self._shared = SharedEnvironment(file)
            statistics = self._shared.get().stat()
        except lmdb.Error as error:
            raise FileError(f"cannot open the LMDB {error}") from None
        # The file is mapped into memory, where reading past its end would kill the process.
        pages = sum(statistics[kind] for kind in ("branch_pages", "leaf_pages", "overflow_pages"))
        if file.stat().st_size < (pages + 2) * statistics["psize"]:
            raise FileError(f"the LMDB {path} is cut short")
        self.path, self.known_size = path, statistics["entries"]
        if not self.known_size:
            raise FileError(f"the LMDB {path} is empty")

    def items(self, start: bytes = b"") -> Iterator[Record]:
        return self._walk(start, values=True)

    def keys(self, start: bytes) -> Iterator[bytes]:
        return self._walk(start, values=False)

    def borrow(self, key: bytes, count: int) -> tuple[list[Record], bytes]:
        records = _Borrowed()
        with self._reading():
            records.transaction = self._shared.get().begin(buffers=True)
            cursor = records.transaction.cursor()
            cursor.set_range(key)
            while len(records) <= count:  # past the end, the cursor starts again
                records += ((bytes(k), value) for k, value in itertools.islice(cursor, count + 1 - len(records)))
        return records, records.pop()[0]

    def _walk(self, start: bytes, values: bool) -> Iterator[Any]:
        with self._reading(), self._shared.get().begin() as transaction:
            cursor = transaction.cursor()
            if cursor.set_range(start):
                yield from cursor.iternext() if values else cursor.iternext(values=False)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except lmdb.Error as error:
            raise FileError(f"the LMDB {self.path} is damaged: {error}") from None


class _LevelDb(Database):
    def __init__(self, path: Path) -> None:
        self.path, self._reader = path, leveldb.Reader(path)
        if not any(self.items()):
            raise FileError(f"the LevelDB {path} is empty")

    def items(self, start: bytes = b"") -> Iterator[Record]:
        return self._reader.items(start)


def open_database(path: Path) -> Database:
    """Its files say which kind it is."""
    with accessing(path):
        file = path / "data.mdb" if path.is_dir() else path
        if file != path and not file.exists():
            if (path / "CURRENT").exists():
                return _LevelDb(path)
            raise FileError(f"{path} is not a database: it has no data.mdb, as an LMDB has, nor a LevelDB's CURRENT")
        return _Lmdb(path, file)


class DatabaseImages(Images[Record]):
    """`color` forces encoded images to BGR (True) or grey (False)."""

    def __init__(self, database: Database, color: bool | None = None) -> None:
        self._database, self._color = database, color
        first = next(database.items())
        with located(self.name(first)):
            self.encoded = datum.is_encoded(first[1])
            self._layout = None if self.encoded else datum.Layout(first[1])
        self._small = len(first[1]) <= SMALL_RECORD

    @property
    def size(self) -> int:
        return self._database.size

    def place_at(self, position: int) -> Place:
        return Place(position, self.key_after(b"", position))

    def key_after(self, key: bytes, count: int) -> bytes:
        return self._database.key_after(key, count)

    def find(self, start: Place, count: int, seed: int) -> tuple[list[Record], bytes]:
        return (self._database.read if self._small or self.encoded else self._database.borrow)(start.key, count)

    def load(self, record: Record) -> tuple[Image, int]:
        return (self._layout and self._layout.decode_one(record[1])) or datum.decode(bytes(record[1]), self._color)

    def load_together(self, records: Sequence[Record]) -> tuple[NDArray[Any], Sequence[int]] | None:
        return self._layout.decode([value for _, value in records]) if self._layout and self._small else None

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
                self._environment.set_mapsize(2 * self._environment.info()["map_size"])


@contextmanager
def new_database(path: Path, size: int = 0) -> Iterator[Writer]:
    """An LMDB that appears whole or not at all. It grows as it must; `size` is the bytes expected."""
    with aside(path) as folder:
        if path.exists():
            raise FileError(f"{path} exists already; remove it, or choose another name")
        folder.mkdir()
        try:
            with lmdb.open(str(folder), map_size=2 * (size + COMMIT_BYTES), sync=False) as environment:
                writer = Writer(environment)
                yield writer
                writer.commit()
                environment.sync(True)
        except lmdb.Error as error:
            raise FileError(f"cannot write {path}: {error}") from None


def write_database(path: Path, values: Iterable[bytes], size: int = 0) -> None:
    """A new LMDB whose keys count from 0."""
    with new_database(path, size) as writer:
        for value in values:
            writer.put(b"%08d" % writer.count, value)
