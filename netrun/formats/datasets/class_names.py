"""Reads the names of a model's classes, from a list or from an SSD label map."""

import re
from collections.abc import Sequence
from pathlib import Path

from netrun.errors import FileError
from netrun.formats.datasets.lists import read_names
from netrun.formats.definitions.prototxt import read_label_map

MOST_CLASSES = 2**20  # in a label map
BACKGROUND = "background"


def is_label_map(path: Path) -> bool:
    return any(re.match(r"item\s*:?\s*\{", line) for line in read_names(path))


def read_class_names(path: Path) -> list[str]:
    """The name of each class, from class 0 on. A class that a label map leaves out has an empty name."""
    if not is_label_map(path):
        return read_names(path)
    names = read_label_map(path)
    if max(names, default=0) >= MOST_CLASSES:
        raise FileError(f"{path} has the label {max(names)}, which is past the limit of {MOST_CLASSES:,} classes")
    return [names.get(number, "") for number in range(max(names, default=-1) + 1)]


def is_background(name: str) -> bool:
    return name.strip("_").lower() in (BACKGROUND, "bg", "none_of_the_above", "")


def first_conflict(first: Sequence[str], second: Sequence[str]) -> tuple[str, int, int] | None:
    """A name to which two lists of classes give different numbers, and those. Either may have names of its own."""
    ours, theirs = ({name: number for number, name in enumerate(names) if name} for names in (first, second))
    return next(
        ((name, ours[name], number) for name, number in theirs.items() if ours.get(name, number) != number), None
    )
