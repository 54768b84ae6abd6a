"""The files in which labelling tools save boxes and the names of classes."""

import math
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from netrun.errors import FileError
from netrun.formats.files import accessing
from netrun.formats.limits import MOST_NESTING, MOST_TEXT_BYTES


class Box(NamedTuple):
    name: str  # of its class
    corners: tuple[float, ...]  # left, top, right and bottom
    difficult: bool = False


class Annotation(NamedTuple):
    """What a file says of one image."""

    image: str  # its name there, if any
    size: tuple[float, float] | None  # the height and width that the corners are measured in; None for the image's own
    boxes: list[Box]


def read_limited(path: Path, most: int = MOST_TEXT_BYTES) -> bytes:
    with accessing(path):
        if path.stat().st_size > most:
            raise FileError(f"{path} is past the limit of {most >> 20:,} MiB for such a file")
        return path.read_bytes()


def check_nesting(path: Path, steps: Iterable[int]) -> None:
    """Raises an error if steps of 1, into a level, and -1 go too deep."""
    if any(depth > MOST_NESTING for depth in accumulate(steps)):
        raise FileError(f"{path} is nested past the limit of {MOST_NESTING} levels")


def number(value: object, what: str) -> float:
    """The finite number that a value is or spells. `what` says where it stands."""
    try:
        if not isinstance(value, bool) and "_" not in str(value) and math.isfinite(result := float(str(value))):
            return result
    except ValueError:
        pass
    raise FileError(f"{what} is missing" if value is None else f"{what} is {repr(value)[:50]}, which is not a number")


def stated_size(height: object, width: object, what: str) -> tuple[float, float] | None:
    """An image's size. Tools that do not know it leave it out or give 0."""
    size = number(height or 0, f"{what} height"), number(width or 0, f"{what} width")
    return size if min(size) > 0 else None
