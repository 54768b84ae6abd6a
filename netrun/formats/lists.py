"""The text files that list a data set: images with labels, windows in images, or one name a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from netrun.errors import FileError
from netrun.formats.files import accessing


class Listed(NamedTuple):
    name: str
    label: int
    line: int


class Window(NamedTuple):
    image: str
    label: int
    overlap: float
    box: tuple[int, ...]  # left, top, right and bottom, all inside it
    line: int


def read_lines(path: Path) -> list[tuple[int, str]]:
    """(number, text) of the lines that are not blank."""
    with accessing(path):
        text = path.read_text("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise FileError(f"{path} is not UTF-8 text")
    lines = [(number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line]
    if not lines:
        raise FileError(f"{path} is empty")
    return lines


def read_images(path: Path) -> list[Listed]:
    """Each line has an image's path, which may hold spaces, and then its label."""
    listed = []
    for number, line in read_lines(path):
        try:
            name, label = line.rsplit(None, 1)
            listed.append(Listed(name, _whole(label), number))
        except ValueError:
            raise _unexpected(path, number, line, "an image's path, a space and a whole number as its label") from None
    return listed


def read_windows(path: Path) -> list[Window]:
    """Each image has `# INDEX`, its path, its channels, height and width, a count, and that many windows."""
    lines, windows = iter(read_lines(path)), []
    for number, line in lines:
        if not line.startswith("#"):
            raise _unexpected(path, number, line, "`# INDEX`, which starts an image")
        image, sizes = _next_line(path, lines)[1], list[str]()
        while len(sizes) < 4:
            number, line = _next_line(path, lines)
            sizes += line.split()
            if len(sizes) > 4 or not all(map(str.isdecimal, sizes)):
                raise _unexpected(path, number, line, "the image's channels, height, width and number of windows")
        for _ in range(int(sizes[3])):
            number, line = _next_line(path, lines)
            try:
                label, overlap, *box = line.split()
                left, top, right, bottom = map(_whole, box)
                windows.append(Window(image, _whole(label), float(overlap), (left, top, right, bottom), number))
            except ValueError:
                raise _unexpected(path, number, line, "a window: label, overlap, x1, y1, x2 and y2") from None
    return windows


def find_root(root: str, first: str, named_in: Path) -> str:
    """What goes before a list's paths: `root` from the working directory or else, if the first is there, a file's."""
    beside = f"{named_in.parent}/{root}"
    with accessing(root + first):
        return beside if not Path(root + first).exists() and Path(beside + first).exists() else root


def _whole(text: str) -> int:
    value = float(text)
    if not value.is_integer() or abs(value) >= 2**31:
        raise ValueError
    return int(value)


def _next_line(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    for line in lines:
        return line
    raise FileError(f"{path} ends before its last image has all its windows")


def _unexpected(path: Path, number: int, line: str, expected: str) -> FileError:
    return FileError(f"{path}:{number}: expected {expected}, but got {line[:200]!r}")
