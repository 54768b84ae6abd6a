"""KITTI's annotations, which DIGITS and TAO use: a text file for each image, with a line for each box, in pixels."""

import re
from pathlib import Path

from netrun.errors import FileError
from netrun.formats.datasets.annotations import Annotation, Box, first_bytes, lines_of, number

_BOX = re.compile(rb"^[^\s\d]\S*(?:[ \t]+[-+]?[\d.][-+\d.e]*){14}", re.MULTILINE | re.IGNORECASE)
_UNLABELLED = "dontcare"  # a region whose objects have no boxes


def has_boxes(path: Path) -> bool:
    return bool(_BOX.search(first_bytes(path)))


def read(path: Path) -> Annotation:
    """After a class and three numbers come the corners. The rest place the object in space, and may end in a score."""
    boxes = []
    for line, fields in enumerate(map(str.split, lines_of(path)), 1):
        if len(fields) not in (0, 15, 16):
            raise FileError(f"{path}:{line}: expected a class and 14 numbers, but got {' '.join(fields)[:200]!r}")
        values = [number(field, f"{path}:{line}: a value") for field in fields[1:]]
        if fields and fields[0].lower() != _UNLABELLED:
            boxes.append(Box(fields[0], tuple(values[3:7])))
    return Annotation("", None, boxes)
