"""LevelDB's files. They are read here because LevelDB's own library locks and rewrites a database that it opens.

A database is a set of sorted tables, a manifest that lists them, and logs of the writes that are in no table yet.
An entry is (key, age, value): of the entries for one key, the one of least age counts, and a value of None deletes.
"""

import bisect
import functools
import heapq
import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import google_crc32c

from netrun.errors import FileError
from netrun.formats.files import accessing

Entry = tuple[bytes, int, bytes | None]
Handle = tuple[int, int]  # a block's offset and size

LOG_BLOCK, LOG_HEADER = 32768, struct.Struct("<IHB")  # a fragment's checksum, length and kind
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4  # the kinds of fragment
FOOTER, TABLE_MAGIC = 48, 0xDB4775248B80FB57.to_bytes(8, "little")
PLAIN, SNAPPY = b"\0", b"\1"  # how a block is stored
TRAILER, CHECKSUM_OFFSET = 5, 0xA282EAD8  # a block is followed by that byte, and by its checksum
AT_ONCE = 2**17  # bytes of blocks that are read together
COMPARATOR, LOG_NUMBER, DELETED_TABLE, NEW_TABLE, PREVIOUS_LOG = 1, 2, 6, 7, 9
# The fields that follow each tag in a manifest: n is a number, and s a string.
_EDITS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", 7: "nnnss", 9: "n"}


@dataclass(frozen=True, eq=False)
class _Table:
    path: Path
    size: int
    first: bytes
    last: bytes

    def entries(self, key: bytes) -> Iterator[Entry]:
        index = _index(self)
        for number in range(bisect.bisect_left(index, (key,)), len(index)):
            entries = _stretch(self, index[number][1])
            yield from entries[bisect.bisect_left(entries, (key,)) :]


class _Logged:
    """The logs' entries, held in memory as one more table."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = sorted(entries)
        self.first, self.last = self._entries[0][0], self._entries[-1][0]

    def entries(self, key: bytes) -> Iterator[Entry]:
        return map(self._entries.__getitem__, range(bisect.bisect_left(self._entries, (key,)), len(self._entries)))


class LevelDbReader:
    """Reads a LevelDB's records, on any thread."""

    def __init__(self, folder: Path) -> None:
        with _parsing(folder / "CURRENT"):
            manifest = folder / (folder / "CURRENT").read_text("ascii").strip()
        tables, logs = _read_manifest(manifest)
        self.tables = {table.path for table in tables}
        logged = [entry for log in logs for entry in _read_writes(log)]
        parts: list[_Table | _Logged] = [*tables, _Logged(logged)] if logged else [*tables]
        # Tables whose keys do not overlap are read one after another. Keys that were written in order give one run.
        self._runs: list[list[_Table | _Logged]] = []
        for part in sorted(parts, key=lambda part: part.first):
            if run := next((run for run in self._runs if run[-1].last < part.first), None):
                run.append(part)
            else:
                self._runs.append([part])

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        """(key, value) in order, from the key `start` on."""
        runs, previous = [_run_entries(run, start) for run in self._runs], None
        for key, _, value in runs[0] if len(runs) == 1 else heapq.merge(*runs):
            if key != previous and value is not None:
                yield key, value
            previous = key


def _run_entries(run: list[_Table | _Logged], key: bytes) -> Iterator[Entry]:
    for number in range(bisect.bisect_left(run, key, key=lambda part: part.last), len(run)):
        yield from run[number].entries(key)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    with accessing(path):
        try:
            yield
        except (LookupError, ValueError, struct.error):
            raise FileError(f"the LevelDB file {path} is damaged") from None


def _number(content: bytes, at: int) -> tuple[int, int]:
    """A variable-length integer, and where it ends."""
    value = shift = 0
    while (byte := content[at]) > 127:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1


def _string(content: bytes, at: int) -> tuple[bytes, int]:
    size, at = _number(content, at)
    if at + size > len(content):
        raise ValueError
    return content[at : at + size], at + size


def _verify(content: bytes, stored: int, before: int = 0) -> None:
    """A checksum is stored rotated, plus a constant. `before` is that of the bytes before these."""
    crc = google_crc32c.extend(before, content)
    if ((crc >> 15 | crc << 17) + CHECKSUM_OFFSET) % 2**32 != stored:
        raise ValueError


def _log_records(path: Path) -> Iterator[bytes]:
    """A last record that is cut short was never committed, and is left out."""
    fragments: list[bytes] = []
    with path.open("rb") as file:
        while block := file.read(LOG_BLOCK):
            at = 0
            while at + LOG_HEADER.size <= len(block):
                checksum, size, kind = LOG_HEADER.unpack_from(block, at)
                start, at = at + LOG_HEADER.size, at + LOG_HEADER.size + size
                if not (size or kind) or len(block) < at <= LOG_BLOCK:  # room that is still unwritten
                    break
                if at > LOG_BLOCK or kind not in ((MIDDLE, LAST) if fragments else (WHOLE, FIRST)):
                    raise ValueError
                _verify(block[start - 1 : at], checksum)  # it covers the kind too
                fragments.append(block[start:at])
                if kind in (WHOLE, LAST):
                    yield b"".join(fragments)
                    fragments.clear()


def _edits(record: bytes) -> Iterator[tuple[int, list[int], list[bytes]]]:
    at = 0
    while at < len(record):
        tag, at = _number(record, at)
        numbers, strings = [], []
        for kind in _EDITS[tag]:
            if kind == "n":
                number, at = _number(record, at)
                numbers.append(number)
            else:
                string, at = _string(record, at)
                strings.append(string)
        yield tag, numbers, strings


def _read_manifest(path: Path) -> tuple[list[_Table], list[Path]]:
    """The tables and the logs that are in use."""
    listed: dict[tuple[int, int], tuple[int, bytes, bytes]] = {}  # by level and file number
    logs = {PREVIOUS_LOG: 0}
    with _parsing(path):
        for record in _log_records(path):
            for tag, numbers, strings in _edits(record):
                if tag == COMPARATOR and strings != [b"leveldb.BytewiseComparator"]:
                    raise FileError(f"the LevelDB {path.parent} keeps its keys in an order of its own")
                if tag == NEW_TABLE:
                    listed[numbers[0], numbers[1]] = numbers[2], strings[0][:-8], strings[1][:-8]
                elif tag == DELETED_TABLE:
                    listed.pop((numbers[0], numbers[1]), None)
                elif tag in (LOG_NUMBER, PREVIOUS_LOG):
                    logs[tag] = numbers[0]
        oldest_log = logs[LOG_NUMBER]
        files = {(int(f.stem), f.suffix): f for f in path.parent.absolute().iterdir() if f.stem.isdecimal()}
    tables = []
    for (_, number), (size, first, last) in listed.items():
        file = files.get((number, ".ldb")) or files.get((number, ".sst"))
        with accessing(file or path):
            if not file or file.stat().st_size < size:
                raise FileError(f"table {number:06} of the LevelDB {path.parent} is missing or cut short")
        tables.append(_Table(file, size, first, last))
    return tables, [
        file
        for (number, suffix), file in files.items()
        if suffix == ".log" and (number >= oldest_log or number == logs[PREVIOUS_LOG])
    ]


def _read_writes(log: Path) -> Iterator[Entry]:
    with _parsing(log):
        for record in _log_records(log):
            sequence, count = struct.unpack_from("<QI", record)
            at = 12
            for number in range(sequence, sequence + count):
                puts = record[at]
                key, at = _string(record, at + 1)
                value, at = _string(record, at) if puts else (None, at)
                yield key, -number, value
            if at != len(record):
                raise ValueError


@functools.lru_cache(maxsize=64)
def _index(table: _Table) -> list[tuple[bytes, tuple[Handle, ...]]]:
    """For each stretch of blocks: a key that none in it is above, and the blocks."""

    def handle(content: bytes, at: int) -> tuple[int, int, int]:
        offset, at = _number(content, at)
        return offset, *_number(content, at)

    with _parsing(table.path):
        footer = _read(table, table.size - FOOTER, FOOTER)
        if not footer.endswith(TABLE_MAGIC):
            raise ValueError
        offset, size, _ = handle(footer, handle(footer, 0)[2])  # the first handle is that of the filters
        listed = _entries(_unpack(table, _read(table, offset, size + TRAILER), 0, size), index=True)
        blocks = [(key, handle(value or b"", 0)[:2]) for key, _, value in listed]
    stretches = (list(group) for _, group in itertools.groupby(blocks, lambda block: block[1][0] // AT_ONCE))
    return [(stretch[-1][0], tuple(place for _, place in stretch)) for stretch in stretches]


@functools.lru_cache(maxsize=16)  # a batch starts in the stretch where the last one ended
def _stretch(table: _Table, blocks: tuple[Handle, ...]) -> list[Entry]:
    start = blocks[0][0]
    with _parsing(table.path):
        stored = _read(table, start, sum(blocks[-1]) + TRAILER - start)
        return [entry for offset, size in blocks for entry in _entries(_unpack(table, stored, offset - start, size))]


def _unpack(table: _Table, stored: bytes, at: int, size: int) -> bytes:
    block, (kind, checksum) = stored[at : at + size], struct.unpack_from("<cI", stored, at + size)
    _verify(kind, checksum, google_crc32c.value(block))
    if kind == SNAPPY:
        return _uncompress(block, table.path)
    if kind != PLAIN:
        raise FileError(f"the LevelDB file {table.path} is compressed with other than Snappy")
    return block


def _entries(content: bytes, index: bool = False) -> list[Entry]:
    size = len(content)
    end = size - 4 - 4 * struct.unpack_from("<I", content, size - 4)[0]  # offsets for searching follow the entries
    entries: list[Entry] = []
    at, key = 0, b""
    while at < end:
        shared, at = _number(content, at)
        added, at = _number(content, at)
        length, at = _number(content, at)
        start = at + added
        key, at = key[:shared] + content[at:start], start + length
        # A stored key ends with a byte that is 0 for a deletion, and seven that count the writes.
        value = content[start:at] if key[-8] or index else None
        entries.append((key[:-8], -int.from_bytes(key[-7:], "little"), value))
    if at != end:
        raise ValueError
    return entries


def _read(table: _Table, offset: int, size: int) -> bytes:
    if offset + size > table.size:
        raise ValueError
    with table.path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)


def _uncompress(content: bytes, path: Path) -> bytes:
    try:
        import cramjam
    except ImportError:
        raise FileError(
            f"{path} is compressed with Snappy; to read it, run `pip install '.[leveldb]'` in netrun's source folder"
        ) from None
    try:
        return bytes(cramjam.snappy.decompress_raw(content))
    except cramjam.DecompressionError:
        raise ValueError from None
