"""The files in which a data set names its classes, and may give each the colour that it has in masks."""

import csv
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from netrun.errors import FileError
from netrun.formats.datasets.annotations import check_nesting, number, read_limited
from netrun.formats.datasets.class_names import MOST_CLASSES, read_class_names
from netrun.formats.datasets.lists import read_names

FILE_NAME = re.compile(
    r".*\.ya?ml|.*\.names|_darknet\.labels|(?:classes|class_names|label_?map|label_colors)\.txt|label_?map.*\.prototxt"
    r"|(?:class_dict.*|label_?map)\.csv",
    re.IGNORECASE,
)
MOST_YAML_BYTES = 2**20

_CVAT = re.compile(r"(?P<name>[^:]+):(?:(?P<r>\d+),(?P<g>\d+),(?P<b>\d+))?:.*")
_CAMVID = re.compile(r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)\s+(?P<name>.+)")
_HEADINGS = {"red": "r", "green": "g", "blue": "b", "class": "name", "class_name": "name", "class_names": "name"}


class Legend(NamedTuple):
    classes: list[str]
    colors: tuple[int, ...] = ()  # each as 0xRRGGBB
    keypoints: bool = False  # whether YOLO's boxes are followed by those


def read(path: Path) -> Legend | None:
    """Returns None for a YAML file that names no classes, and a table that has no colours."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_yaml(path)
    read_limited(path)
    if path.suffix.lower() == ".csv":
        return _read_table(path)
    lines = [line for line in read_class_names(path) if not line.startswith("#")]
    rows = [found.groupdict() for line in lines if (found := _CVAT.fullmatch(line) or _CAMVID.fullmatch(line))]
    if len(rows) < len(lines):
        return Legend(lines)
    return _colored(path, rows) if all(row["r"] for row in rows) else Legend([row["name"] for row in rows])


def _read_table(path: Path) -> Legend | None:
    """A table starts at its headings, and its columns may be in any order."""
    lines = read_names(path)
    for start, line in enumerate(lines):
        for delimiter in ",;\t":
            cells = (cell.strip(' "').lower() for cell in line.split(delimiter))
            if {"name", "r", "g", "b"} <= set(headings := [_HEADINGS.get(cell, cell) for cell in cells]):
                try:
                    rows = list(
                        csv.DictReader(lines[start + 1 :], headings, delimiter=delimiter, skipinitialspace=True)
                    )
                except csv.Error as error:
                    raise FileError(f"{path}: {error}") from None
                return _colored(path, [row for row in rows if (row["name"] or "").strip()])
    return None


def _colored(path: Path, rows: list[dict[str, Any]]) -> Legend:
    colors = []
    for row in rows:
        color = [number(row[key], f"{path}: the colour of {row['name']!r}") for key in "rgb"]
        if not all(value in range(256) for value in color):
            raise FileError(f"{path}: the colour of {row['name']!r} is not three whole numbers from 0 to 255")
        colors.append(int.from_bytes(map(int, color)))
    return Legend([row["name"].strip() for row in rows], tuple(colors))


def _read_yaml(path: Path) -> Legend | None:
    """Ultralytics' `names`, which are a list or are numbered. All stay text, even `no` and `007`."""
    content = read_limited(path, MOST_YAML_BYTES)
    if b"names" not in content.replace(b"\0", b""):
        return None
    try:
        events, start, end = yaml.parse(content, yaml.BaseLoader), yaml.CollectionStartEvent, yaml.CollectionEndEvent
        check_nesting(path, (isinstance(event, start) - isinstance(event, end) for event in events))
        top: Any = yaml.load(content, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FileError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(top, dict) or not isinstance(names := top.get("names"), dict | list):
        return None
    if isinstance(names, dict) and all(key.isdecimal() and int(key[:8]) < MOST_CLASSES for key in names):
        names = [names.get(str(key), str(key)) for key in range(max(map(int, names), default=-1) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FileError(f"{path}: `names` must be a list of names, or give each after its number")
    return Legend([name.strip() for name in names], keypoints="kpt_shape" in top)
