"""The files in which labelling tools save boxes and the names of classes."""

import json
import math
import re
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from netrun.errors import FileError
from netrun.formats.files import accessing
from netrun.formats.limits import MOST_JSON_BYTES, MOST_NESTING, MOST_TEXT_BYTES

_NO_BRACKETS = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)++', re.DOTALL)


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


def first_bytes(path: Path) -> bytes:
    """Enough of a text file to tell its kind, without the zeros that UTF-16 has."""
    return read_limited(path)[:4096].replace(b"\0", b"")


def lines_of(path: Path) -> list[str]:
    if "\0" in (text := read_limited(path).decode("utf-8-sig", "replace")):
        raise FileError(f"{path} is not UTF-8 text")
    return text.splitlines()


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


def read_json(path: Path, keys: Iterable[str], unless: str = "") -> Any:
    """A file's value without COCO's outlines, which would take most of the memory.

    Returns None if it lacks one of the keys, or has the key `unless`.
    """
    content = read_limited(path, MOST_JSON_BYTES)
    text = content.decode(json.detect_encoding(content), "surrogateescape" if b"\0" not in content[:4] else "replace")
    if not all(re.search(f"""["']{key}["']""", text) for key in keys) or (unless and f'"{unless}"' in text):
        return None
    check_nesting(path, (1 if bracket in "[{" else -1 for bracket in _NO_BRACKETS.sub("", text)))
    try:
        return json.loads(text, object_hook=_without_outline)
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {error}") from None


def _without_outline(fields: dict[str, Any]) -> dict[str, Any]:
    fields.pop("segmentation", None)
    return fields


def json_objects(top: Any, key: str, path: Path) -> list[dict[str, Any]]:
    found = top.get(key) if isinstance(top, dict) else None
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise FileError(f"{path} has no list of objects called {key!r}")
    return found


def json_name(fields: dict[str, Any], key: str, what: str) -> str:
    if not isinstance(name := fields.get(key), str | int) or not str(name).strip():
        raise FileError(f"{what} has no {key}")
    return str(name).strip()
