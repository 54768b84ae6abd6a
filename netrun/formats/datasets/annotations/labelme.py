"""LabelMe's annotations: a JSON file for each image, whose shapes give its boxes or its mask."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw

from netrun.errors import DataError, FileError
from netrun.formats.datasets.annotations import (
    Annotation,
    Box,
    json_name,
    json_objects,
    number,
    read_json,
    stated_size,
)
from netrun.formats.datasets.images import Image

IGNORE = "__ignore__"  # the name of a shape that is of no class

_PAINTS = {"polygon": "polygon", "oriented_rectangle": "polygon", "rectangle": "rectangle", "circle": "ellipse"}


class Figure(NamedTuple):
    name: str
    group: str  # that it shares with the other parts of its object
    kind: str
    points: list[tuple[float, ...]]  # each an x and a y


class LabelMeFile(NamedTuple):
    image: str
    size: tuple[float, float] | None
    figures: list[Figure]

    def annotation(self) -> Annotation:
        """The box around each object. Lines and points have no area."""
        objects = dict[tuple[str, str], list[tuple[float, ...]]]()
        for name, group, kind, points in self.figures:
            objects.setdefault((name, group), []).extend(points if kind in (*_PAINTS, "mask") else points[:1])
        boxes = [Box(name, _around(points)) for (name, _), points in objects.items() if name != IGNORE]
        return Annotation(self.image, self.size, boxes)

    def mask(self, labels: Mapping[str, int], size: tuple[int, int]) -> Image:
        """The class of each pixel, which is 0 outside the figures. Later ones cover earlier ones."""
        pen = PIL.ImageDraw.Draw(canvas := PIL.Image.new("I", size[::-1]))
        scales = np.divide(size, self.size or size)[::-1]
        for name, _, kind, points in self.figures:
            if kind not in _PAINTS:
                raise DataError(f"its {name!r} is a {kind}, but only polygons, rectangles and circles make masks")
            scaled = np.multiply(points, scales).clip(-(2**16), 2**16).tolist()
            place = np.ravel(scaled).tolist() if _PAINTS[kind] == "polygon" else _around(scaled)
            getattr(pen, _PAINTS[kind])(place, fill=labels[name], outline=labels[name])
        return np.asarray(canvas).astype(np.min_scalar_type(max(labels.values(), default=0)))[None]


def read(path: Path) -> LabelMeFile | None:
    """Returns None for any other kind of JSON."""
    if (top := read_json(path, ("shapes", "imagePath"))) is None:
        return None
    shapes = enumerate(json_objects(top, "shapes", path), 1)
    figures = [_figure(shape, f"{path}: shape {count}") for count, shape in shapes]
    size = stated_size(top.get("imageHeight"), top.get("imageWidth"), f"{path}: the")
    return LabelMeFile(str(top.get("imagePath") or ""), size, figures)


def _figure(shape: dict[str, Any], what: str) -> Figure:
    kind, listed, group = str(shape.get("shape_type") or "polygon"), shape.get("points"), shape.get("group_id")
    if not isinstance(listed, list) or not all(isinstance(point, list) and len(point) == 2 for point in listed):
        raise FileError(f"{what} has no list of points, each with an x and a y")
    if len(listed) < 1 + (kind in _PAINTS):
        raise FileError(f"{what} has too few points for a {kind}")
    points = [tuple(number(value, f"{what}'s point") for value in point) for point in listed]
    if kind == "circle":
        (x, y), radius = points[0], math.dist(*points[:2])
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    return Figure(json_name(shape, "label", what), what if group is None else str(group), kind, points)


def _around(points: list[Any]) -> tuple[float, ...]:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)
