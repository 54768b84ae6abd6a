"""YOLO's annotations: a text file for each image, with a line for each box, in fractions of the image's sides."""

import re
from pathlib import Path

from netrun.errors import FileError
from netrun.formats.datasets.annotations import Annotation, Box, first_bytes, lines_of, number
from netrun.formats.datasets.class_names import MOST_CLASSES

_BOX = re.compile(rb"^\W*\d[\d.e+]*(?:[ \t,;]+[-+]?[\d.][-+\d.e]*){4}", re.MULTILINE | re.IGNORECASE)


def has_boxes(path: Path) -> bool:
    """Whether a text file holds boxes and not, say, a caption."""
    return bool(_BOX.search(first_bytes(path)))


def read(path: Path, keypoints: bool = False) -> Annotation:
    """A class's name is its number. An outline gives the box around it, unless its points are `keypoints`."""
    boxes = []
    for line, fields in enumerate(map(_fields, lines_of(path)), 1):
        if not fields:
            continue
        if len(fields) < 5 or (len(fields) > 6 and len(fields) % 2 == 0 and not keypoints):
            raise FileError(
                f"{path}:{line}: expected a class, and a box's centre, width and height, or the points of an outline, "
                f"but got {' '.join(fields)[:200]!r}"
            )
        label, *values = (number(field, f"{path}:{line}: a value") for field in fields)
        if not (label.is_integer() and 0 <= label < MOST_CLASSES):
            raise FileError(f"{path}:{line}: the class {fields[0]} is no whole number from 0 to {MOST_CLASSES - 1:,}")
        if len(values) < 6 or keypoints:  # a fifth is a confidence or the number of a track
            x, y, width, height = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        else:
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        boxes.append(Box(str(int(label)), corners))
    return Annotation("", (1, 1), boxes)


def _fields(line: str) -> list[str]:
    """Commas part the numbers only where nothing else does. Otherwise they are decimal points."""
    line = line.partition("#")[0].strip(" \t,;\x1a")
    fields = re.sub(r";|,\s", " ", line).split()
    return [field.replace(",", ".") for field in fields] if len(fields) != 1 else line.split(",")
