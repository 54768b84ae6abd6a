"""The files in which a data set names its classes, and may give each the colour that it has in masks."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from netrun.errors import FileError
from netrun.formats.datasets.annotations import check_nesting, read_limited
from netrun.formats.datasets.class_names import read_class_names

FILE_NAME = re.compile(
    r".*\.ya?ml|.*\.names|_darknet\.labels|(?:classes|class_names|label_?map|label_colors)\.txt|label_?map.*\.prototxt"
    r"|(?:class_dict.*|label_?map)\.csv",
    re.IGNORECASE,
)
MOST_YAML_BYTES = 2**20

_COLOR = r"(?P<red>\d{1,3})[\s,;]+(?P<green>\d{1,3})[\s,;]+(?P<blue>\d{1,3})"
_COLORED = re.compile(rf'"?(?P<name>[^:]+?)"?[:,;]\s*{_COLOR}(?:[:,;].*)?'), re.compile(rf"{_COLOR}\s+(?P<name>.+)")


class Legend(NamedTuple):
    classes: list[str]
    colors: tuple[int, ...] = ()  # each as 0xRRGGBB
    keypoints: bool = False  # whether YOLO's boxes are followed by those


def read(path: Path) -> Legend | None:
    """Returns None for a YAML file that names no classes, and a table that has no colours."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return _read_yaml(path)
    read_limited(path)
    lines = [line for line in read_class_names(path) if not line.startswith("#")]
    rows = [_COLORED[0].fullmatch(line) or _COLORED[1].fullmatch(line) for line in lines]
    rows = rows if rows[:1] != [None] else rows[1:]  # which is a table's header
    if not rows or None in rows:
        return None if path.suffix.lower() == ".csv" else Legend([line.removesuffix(":::") for line in lines])
    colors = (int(row["red"]) << 16 | int(row["green"]) << 8 | int(row["blue"]) for row in rows if row)
    return Legend([row["name"].strip() for row in rows if row], tuple(colors))


def _read_yaml(path: Path) -> Legend | None:
    """Ultralytics' `names`, which are a list or are numbered. All stay text, even `no` and `007`."""
    content = read_limited(path, MOST_YAML_BYTES)
    if b"names" not in content.replace(b"\0", b""):
        return None
    try:
        steps = {yaml.CollectionStartEvent: 1, yaml.CollectionEndEvent: -1}
        check_nesting(path, (steps.get(type(event).__base__, 0) for event in yaml.parse(content, yaml.BaseLoader)))
        top: Any = yaml.load(content, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FileError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(top, dict) or not isinstance(names := top.get("names"), dict | list):
        return None
    if isinstance(names, dict) and all(key.isdecimal() and len(key) < 7 for key in names):
        names = [names.get(str(number), str(number)) for number in range(max(map(int, names), default=-1) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FileError(f"{path}: `names` must be a list of names, or give each after its number")
    return Legend([name.strip() for name in names], keypoints="kpt_shape" in top)
