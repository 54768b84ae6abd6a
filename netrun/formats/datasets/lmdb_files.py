"""LMDB's data file, in the formats of LMDB 0.9 and 1.0, as 64-bit little-endian machines write them.

It is read here because the library opens a file only once in a process, which would shut out a script's own handle,
and because it kills the process at a page that is zeroed or missing.

Two meta pages each name the root of a B+ tree, and the newer counts. A page lists its nodes' offsets after its header.
A branch's node has a child's number and its least key. A leaf's node has a key and a value, or the number of the
overflow page where a large value starts. A writer never changes a page that either meta page can reach.
"""

import bisect
import functools
import operator
import os
import struct
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from netrun import system
from netrun.errors import FileError
from netrun.formats.files import accessing

Numbers = NDArray[np.int64]
Result = TypeVar("Result")

MAGIC = 0xBEEFC0DE
HEADERS = {1: 16, 3: 24}  # the bytes of a page's header, by the format's version
META = struct.Struct("<II16xI44x4xHH24xQQQQ")  # magic, version and page size, and then the fields of a _Tree
BRANCH, LEAF, KINDS = 0x01, 0x02, 0x6F  # a page's flags
NODE, OVERFLOWS = 8, 0x01  # the bytes of a node's header, and one of its flags
REVERSE_KEYS, DUPLICATES, INTEGER_KEYS = 0x02, 0x04, 0x08  # a tree's flags
LEAVES = 128  # that are parsed together
SMALL_FILE = 2**26  # bytes; all its leaves stay parsed, as nets for such data take hardly longer than the parsing
AT_ONCE = 2**20  # bytes of values that `items` reads together

_KEY = operator.itemgetter(0)


class _Tree(NamedTuple):
    flags: int
    depth: int
    records: int
    root: int
    last_page: int
    transaction: int


class _Records(NamedTuple):
    """The records of some neighbouring leaves."""

    records: list[tuple[bytes, Any]]  # a value on overflow pages is still only its slice of the file
    next_key: bytes | None  # no later record's key is less


class _Unread(functools.partial[bytes]):
    """A large value, which `bytes` reads. A map of the file would be quicker, but kills the process if it is cut."""

    def __bytes__(self) -> bytes:
        return self()


class LmdbReader:
    """Reads an LMDB's records on any thread, while any process writes. As in Caffe, appended records are not seen."""

    def __init__(self, file: Path, name: Path) -> None:
        self._name = name
        with accessing(file):
            self._file = file.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        head = self._read(0, max(HEADERS.values()) + META.size)
        for version, self._header in HEADERS.items():
            magic, found, self._page_size, *_ = META.unpack_from(head, self._header)
            if (magic, found) == (MAGIC, version) and 256 <= self._page_size <= 2**16:
                break
        else:
            raise FileError(f"cannot open the LMDB {name}: {file} is not an LMDB's data file, or is damaged")
        this = weakref.proxy(self)  # so that the file closes with its last user
        self._branch = functools.lru_cache(1024)(functools.partial(LmdbReader._parse_branch, this))
        kept = 2 * SMALL_FILE // (LEAVES * self._page_size) if self._file_size() <= SMALL_FILE else 4
        self._leaves = functools.lru_cache(kept)(functools.partial(LmdbReader._parse_leaves, this))
        self.size, self._last = self._steadily(self._survey)

    def read(self, key: bytes, count: int, lazy: bool = False) -> tuple[list[tuple[bytes, Any]], bytes | None]:
        """Returns up to `count` records from `key` on, and the next key, if any. `bytes` reads a `lazy` value."""

        def read(tree: _Tree) -> _Records:
            records, after = self._find(tree, key, count)
            return _Records(self._with_values(records, lazy), after)

        return self._steadily(read)

    def get(self, keys: Sequence[bytes], lazy: bool = False) -> list[tuple[bytes, Any]]:
        """Returns the records that have these keys. Only their own leaves are parsed."""

        def get(tree: _Tree) -> list[tuple[bytes, Any]]:
            pages = {self._descend(tree, key, 1)[0][0] for key in keys}
            values = dict(self._parse_leaves(tree.transaction, sorted(pages)))
            for key in set(keys) - values.keys():
                raise FileError(f"the LMDB {self._name} has lost its record {key.decode(errors='backslashreplace')!r}")
            return self._with_values([(key, values[key]) for key in keys], lazy)

        return self._steadily(get)

    def _with_values(self, records: list[tuple[bytes, Any]], lazy: bool) -> list[tuple[bytes, Any]]:
        if apart := [value for _, value in records if type(value) is slice]:
            values = iter((self._defer if lazy else self._gather)(apart))
            return [(key, next(values) if type(value) is slice else value) for key, value in records]
        return records

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        key: bytes | None = start
        count = 1
        while key is not None:
            records, key = self.read(key, count)
            yield from records
            count = min(2 * count, 1 + AT_ONCE // (1 + max((len(value) for _, value in records), default=0)))

    def keys(self, start: bytes) -> Iterator[bytes]:
        key: bytes | None = start
        count = 64
        while key is not None:
            records, key = self._steadily(functools.partial(self._find, key=key, count=count))
            yield from map(_KEY, records)
            count = min(2 * count, 4096)

    def _steadily(self, read: Callable[[_Tree], Result]) -> Result:
        """Reads again if a writer may have reused the pages meanwhile, which takes it two commits."""
        while True:
            tree = self._tree()
            try:
                result = read(tree)
                if self._tree().transaction <= tree.transaction + 1:
                    return result
            except (IndexError, ValueError, FileError) as error:
                if self._tree() == tree:
                    raise error if isinstance(error, FileError) else self._damaged() from None
            time.sleep(0.001)

    def _tree(self) -> _Tree:
        pages = self._read(self._header, self._page_size + META.size)
        first, second = META.unpack_from(pages), META.unpack_from(pages, self._page_size)
        if first[:3] != second[:3] or first[0] != MAGIC:
            raise self._damaged()
        return _Tree(*(first if first[-1] > second[-1] else second)[3:])

    def _survey(self, tree: _Tree) -> tuple[int, bytes]:
        """Returns the number of records and the last key."""
        if tree.flags & DUPLICATES:
            raise FileError(f"the LMDB {self._name} has several values for a key, so it is no data set")
        if not tree.records:
            raise FileError(f"the LMDB {self._name} is empty")
        # A whole file may lack its last pages too, if they are free.
        size, key = self._file_size(), b""
        while size < (tree.last_page + 1) * self._page_size:
            stretch = self._stretch(tree, key)
            if any(type(value) is slice and value.stop > size for _, value in stretch.records):
                raise self._cut_short()
            if stretch.next_key is None:
                break
            key = stretch.next_key
        return tree.records, self._stretch(tree, None).records[-1][0]

    def _find(self, tree: _Tree, key: bytes, count: int) -> _Records:
        order, found = _order(tree), list[tuple[bytes, Any]]()
        by_key = _KEY if order is bytes else lambda record: order(record[0])
        while True:
            records, next_key = self._stretch(tree, key)
            first = bisect.bisect_left(records, order(key), key=by_key)
            end = bisect.bisect_right(records, order(self._last), key=by_key)
            found += records[first : min(end, first + count + 1 - len(found))]
            if len(found) > count:
                return _Records(found[:count], found[count][0])
            if end < len(records) or next_key is None:
                return _Records(found, None)
            key = next_key

    def _stretch(self, tree: _Tree, key: bytes | None) -> _Records:
        """Returns the one where the key belongs, or the last for None."""
        pages, next_key = self._descend(tree, key, LEAVES)
        return _Records(self._leaves(tree.transaction, pages), next_key)

    def _descend(self, tree: _Tree, key: bytes | None, leaves: int) -> tuple[tuple[int, ...], bytes | None]:
        """Returns the pages of the run of so many leaves where the key belongs, and the least key after them."""
        order, next_key = _order(tree), None
        pages: tuple[int, ...] = (tree.root,)
        for level in reversed(range(tree.depth - 1)):
            keys, children = self._branch(tree.transaction, pages[0])
            index = len(keys) - 1 if key is None else bisect.bisect_right(keys, order(key), 1, key=order) - 1
            width = 1 if level else leaves
            first = index - index % width
            pages = children[first : first + width]
            next_key = keys[first + width] if first + width < len(keys) else next_key
        if key is not None and next_key is not None and order(next_key) <= order(key):
            raise ValueError
        return pages, next_key

    def _parse_branch(self, transaction: int, page: int) -> tuple[list[bytes], tuple[int, ...]]:
        _, _, (low, high, top, _), keys = self._nodes([page], BRANCH)
        return keys, tuple((low | high << 16 | top << 32).tolist())

    def _parse_leaves(self, transaction: int, pages: Sequence[int]) -> list[tuple[bytes, Any]]:
        content, nodes, (low, high, flags, key_sizes), keys = self._nodes(pages, LEAF)
        if self._header > HEADERS[1]:  # LMDB 1.0 starts a value at an even byte
            key_sizes += key_sizes % 2
        sizes, at, apart = low | high << 16, nodes + NODE + key_sizes, (flags & OVERFLOWS).astype(bool)
        if (nodes % self._page_size + NODE + key_sizes + np.where(apart, 8, sizes) > self._page_size).any():
            raise ValueError
        values, indices = _pieces(content, at, sizes * ~apart), np.flatnonzero(apart).tolist()
        overflow_pages = np.ndarray(len(content) - 7, "<u8", content, strides=1)[at[apart]].tolist()
        if min(overflow_pages, default=2) < 2:
            raise ValueError
        for index, page, size in zip(indices, overflow_pages, sizes[apart].tolist(), strict=True):
            values[index] = slice(start := page * self._page_size + self._header, start + size)
        return list(zip(keys, values, strict=True))

    def _nodes(self, pages: Sequence[int], kind: int) -> tuple[bytes, Numbers, Numbers, list[bytes]]:
        """Returns the pages' bytes, and of each node its place in them, the four words of its header, and its key."""
        size, header = self._page_size, self._header
        if pages[-1] - pages[0] == len(pages) - 1 and list(pages) == sorted(pages):
            content = self._gather([slice(pages[0] * size, (pages[-1] + 1) * size)])[0]
        else:
            content = b"".join(self._gather([slice(page * size, (page + 1) * size) for page in pages]))
        words = np.frombuffer(content, "<u2")
        flags, lower = words.reshape(len(pages), -1)[:, header // 2 - 3 : header // 2 - 1].T.astype(np.int64)
        base = header * (header > HEADERS[1])  # where a page's offsets count from
        counts = (lower + base - header) // 2
        numbers = np.frombuffer(content, "<u8")[:: size // 8]
        if numbers.tolist() != list(pages) or (flags & KINDS != kind).any() or counts.min() < 1:
            raise ValueError
        listed = np.arange((size - header) // 2)[: counts.max()] < counts[:, None]
        offsets = words.reshape(len(pages), -1)[:, header // 2 :][:, : listed.shape[1]].astype(np.int64) + base
        if (offsets[listed] < header + 2 * counts.repeat(counts)).any():
            raise ValueError
        nodes = (offsets + size * np.arange(len(pages))[:, None])[listed]
        fields = words[nodes // 2 + np.arange(4)[:, None]].astype(np.int64)
        if kind == LEAF and not fields[3].all():
            raise ValueError
        return content, nodes, fields, _pieces(content, nodes + NODE, fields[3])

    def _gather(self, parts: Sequence[slice]) -> list[bytes]:
        """Returns these parts of the file. Where they lie close together, one call reads them."""
        starts, stops = [part.start for part in parts], [part.stop for part in parts]
        first, end = min(starts), max(stops)
        if end > self._file_size():
            raise self._cut_short()
        if end - first <= min(2 * (sum(stops) - sum(starts)) + self._page_size * len(parts), 4 * AT_ONCE):
            content = self._read(first, end - first)
            return [content[start - first : stop - first] for start, stop in zip(starts, stops, strict=True)]
        return [self._read(start, stop - start) for start, stop in zip(starts, stops, strict=True)]

    def _defer(self, parts: Sequence[slice]) -> list[_Unread]:
        return [_Unread(self._read, part.start, part.stop - part.start) for part in parts]

    def _read(self, start: int, size: int) -> bytes:
        try:
            content = system.read_at(self._file, start, size)
        except OSError as error:
            raise FileError(f"cannot read {self._name}: {error.strerror}") from None
        if len(content) < size:
            raise self._cut_short()
        return content

    def _file_size(self) -> int:
        with accessing(self._name):
            return os.fstat(self._file.fileno()).st_size

    def _cut_short(self) -> FileError:
        return FileError(f"the LMDB {self._name} is cut short")

    def _damaged(self) -> FileError:
        return FileError(f"the LMDB {self._name} is damaged: a page of its tree is zeroed or garbled")


def _order(tree: _Tree) -> Callable[[bytes], bytes]:
    """Returns what makes the tree's keys sort as bytes do. Integer keys are little-endian, and of one length."""
    return (lambda key: key[::-1]) if tree.flags & (REVERSE_KEYS | INTEGER_KEYS) else bytes


def _pieces(content: bytes, starts: Numbers, sizes: Numbers) -> list[Any]:
    return [content[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
