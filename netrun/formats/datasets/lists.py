"""The text files that list a data set: images with labels, windows in images, or one name a line."""

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError
from netrun.formats.files import accessing
from netrun.logs import log

Line = tuple[int, str]  # number and text
# A file may list ten million windows. A box is x1, y1, x2 and y2, all inside it.
WINDOW = np.dtype([("image", "i4"), ("line", "i4"), ("label", "i4"), ("overlap", "f4"), ("box", "i4", 4)])

_SUFFIX = r"\.(?:avif|bmp|gif|jfif|jp2|jpe|jpe?g|p[bgnp]m|png|tiff?|webp)"
IMAGE_SUFFIX = re.compile(rf"{_SUFFIX}$", re.IGNORECASE)
_IMAGE_FIRST = re.compile(rf"(.*?{_SUFFIX})(?:\s+(.*))?", re.IGNORECASE)


class Listed(NamedTuple):
    name: str
    label: int
    line: int


class Paired(NamedTuple):
    name: str
    other: str  # the path of its mask, or its label, or nothing
    line: int


def is_image(name: str) -> bool:
    """Whether a file's name has the suffix of an image that can be decoded."""
    return bool(IMAGE_SUFFIX.search(name))


def read_lines(path: Path) -> Iterator[Line]:
    """Yields a text file's lines that are not blank, of which there must be one."""
    empty = True
    # Only where file names are bytes can other bytes name a file.
    with accessing(path), path.open(encoding="utf-8-sig", errors=sys.getfilesystemencodeerrors()) as file:
        try:
            for number, line in enumerate(map(str.strip, file), 1):
                if "\0" in line:
                    raise UnicodeError
                if line:
                    empty = False
                    yield number, line
        except UnicodeError:
            raise FileError(f"{path} is not UTF-8 text") from None
    if empty:
        raise FileError(f"{path} is empty")


def read_names(path: Path) -> list[str]:
    """Returns the names in a file that has one a line, as of classes."""
    return [name for _, name in read_lines(path)]


def read_images(path: Path) -> list[Listed]:
    """Returns a list's images. A line has a path, which may hold spaces, and a label; if none has one, each is 0."""
    listed, fault = read_images_loosely(path)
    if fault:
        raise fault
    return listed


def read_images_loosely(path: Path) -> tuple[list[Listed], FileError | None]:
    """The images, and the error for the first label that is no whole number. It becomes its first digits, or 0."""
    listed, fault, lines = [], None, list(read_lines(path))
    if all(len(line.split()) == 1 for _, line in lines):
        log.warning("%s has no labels after its paths, so each image has the label 0", path)
        return [Listed(line, 0, number) for number, line in lines], None
    for number, line in lines:
        name, label = [*line.rsplit(None, 1), ""][:2]
        try:
            listed.append(Listed(name, _whole(label), number))
        except ValueError:
            fault = fault or _unexpected(path, number, line, "an image's path, a space and a whole number as its label")
            digits = re.match(r"[+-]?\d{1,9}", label)
            listed.append(Listed(name, int(digits[0]) if digits else 0, number))
    return listed, fault


def read_pairs(path: Path) -> list[Paired]:
    """Returns a list's images, each with the rest of its line. A path may hold spaces if it has an image's suffix."""
    pairs = []
    for number, line in read_lines(path):
        found = _IMAGE_FIRST.fullmatch(line)
        name, other = found.groups("") if found else [*line.split(None, 1), ""][:2]
        pairs.append(Paired(name, other, number))
    return pairs


def read_label_lists(path: Path) -> list[tuple[str, NDArray[np.float32], int]]:
    """Returns a list's images, labels and lines, or nothing unless its labels are several or fractional."""
    pairs = read_pairs(path)
    rows = [re.split(r"\s*,\s+|\s+", pair.other) for pair in pairs]
    numbers = (row for row, pair in zip(rows, pairs, strict=True) if is_image(pair.name) and all(map(_is_number, row)))
    if not any(len(row) > 1 or not float(row[0]).is_integer() for row in numbers):
        return []
    for row, (name, other, line) in zip(rows, pairs, strict=True):
        if len(row) != len(rows[0]) or not all(map(_is_number, row)):
            raise _unexpected(path, line, f"{name} {other}", f"an image's path and {len(rows[0])} numbers, as at first")
    return [(name, np.array(row, np.float32), line) for row, (name, _, line) in zip(rows, pairs, strict=True)]


def read_windows(path: Path) -> tuple[list[str], NDArray[np.void]]:
    """The images' paths, and an array of WINDOW.

    Each image has `# INDEX`, its path, its channels, height and width, a count, and that many windows.
    """
    lines, images, tables = _window_lines(path), list[str](), [np.empty(0, WINDOW)]

    def take(count: int) -> list[Line]:
        if len(taken := list(itertools.islice(lines, count))) < count:
            raise FileError(f"{path} ends before its last image has all its windows")
        return taken

    for number, line in lines:
        if not line.startswith("#"):
            raise _unexpected(path, number, line, "`# INDEX`, which starts an image")
        [(_, image)], sizes = take(1), list[str]()
        while len(sizes) < 4:
            [(number, line)] = take(1)
            sizes += line.split()
            if len(sizes) > 4 or not all(size.isdecimal() and len(size) < 10 for size in sizes):
                raise _unexpected(path, number, line, "the image's channels, height, width and number of windows")
        if count := int(sizes[3]):
            tables.append(_windows(path, len(images), take(count)))
        images.append(image)
    return images, np.concatenate(tables)


def _window_lines(path: Path) -> Iterator[Line]:
    """The lines, with those that run several parts together cut up: Caffe reads a word at a time."""
    for number, line in read_lines(path):
        words = line.split()
        if words[0] == "#" and len(words) > 2:
            yield number, "#"
            yield from ((number, word) for word in words[2:7])
            words = words[7:]
        elif len(words) <= 6 or len(words) % 6 or not words[0].isdecimal():
            yield number, line
            continue
        for start in range(0, len(words), 6):
            yield number, " ".join(words[start : start + 6])


def _windows(path: Path, image: int, lines: list[Line]) -> NDArray[np.void]:
    try:
        return np.loadtxt([f"{image} {number} {line}" for number, line in lines], WINDOW, comments=None, ndmin=1)
    except ValueError:
        if len(lines) == 1:
            raise _unexpected(path, *lines[0], "a window: label, overlap, x1, y1, x2 and y2") from None
    return np.concatenate([_windows(path, image, [line]) for line in lines])  # finds the line at fault


def find_root(root: str, first: str, named_in: Path) -> str:
    """What goes before a list's paths: `root` from the working directory or else, if the first is there, a file's."""
    beside = f"{named_in.parent}/{root}"
    with accessing(root + first):
        return beside if not Path(root + first).exists() and Path(beside + first).exists() else root


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text)) and abs(float(text)) < 2**127


def _whole(text: str) -> int:
    value = float(text)
    if "_" in text or not value.is_integer() or abs(value) >= 2**31:
        raise ValueError
    return int(value)


def _unexpected(path: Path, number: int, line: str, expected: str) -> FileError:
    return FileError(f"{path}:{number}: expected {expected}, but got {line[:200]!r}")
