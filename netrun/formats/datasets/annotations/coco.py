"""COCO's annotations: one JSON file for many images, with each box's left, top, width and height in pixels."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from netrun.errors import FileError
from netrun.formats.datasets.annotations import Annotation, Box, check_nesting, number, read_limited, stated_size
from netrun.formats.limits import MOST_COCO_BYTES

_NO_BRACKETS = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)++', re.DOTALL)


class Coco(NamedTuple):
    classes: list[str]  # in the order of their ids
    images: list[Annotation]


def read(path: Path) -> Coco | None:
    """Returns None for JSON that is not about boxes, or is panoptic."""
    if (top := _parse(path)) is None:
        return None
    categories = dict(_by_id(top, "categories", path))
    names = {key: _name(each, "name", f"{path}: the category {key}") for key, each in categories.items()}
    images = {}
    for key, each in _by_id(top, "images", path):
        what = f"{path}: the image {key}"
        size = stated_size(each.get("height"), each.get("width"), f"{what}'s")
        images[key] = Annotation(_name(each, "file_name", what), size, [])
    for count, each in enumerate(_objects(top, "annotations", path), 1):
        what, sides = f"{path}: annotation {count}", each.get("bbox")
        image, category = _id(each.get("image_id")), _id(each.get("category_id"))
        for kind, key, known in ("image", image, images), ("category", category, names):
            if key not in known:
                raise FileError(f"{what} has the {kind}_id {key[:50]}, which no {kind} has")
        if not isinstance(sides, list) or len(sides) != 4:
            raise FileError(f"{what} has no bbox of four numbers")
        left, top_, width, height = (number(side, f"{what}'s bbox") for side in sides)
        crowd = _id(each.get("iscrowd")).lower() in ("1", "true")
        images[image].boxes.append(Box(names[category], (left, top_, left + width, top_ + height), crowd))
    # Roboflow lists the supercategory as a category too.
    used = {box.name for image in images.values() for box in image.boxes}
    unused = {str(each.get("supercategory")).strip() for key, each in categories.items() if names[key] in used} - used
    ordered = [names[key] for key in sorted(names, key=lambda key: (len(key), key))]
    return Coco([name for name in ordered if name not in unused], list(images.values()))


def _parse(path: Path) -> Any:
    content = read_limited(path, MOST_COCO_BYTES)
    text = content.decode(json.detect_encoding(content), "surrogateescape" if b"\0" not in content[:4] else "replace")
    if not all(re.search(f"""["']{key}["']""", text) for key in ("file_name", "bbox")) or '"segments_info"' in text:
        return None
    check_nesting(path, (1 if bracket in "[{" else -1 for bracket in _NO_BRACKETS.sub("", text)))
    try:
        return json.loads(text, object_hook=_without_outline)
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {error}") from None


def _without_outline(fields: dict[str, Any]) -> dict[str, Any]:
    fields.pop("segmentation", None)  # which would take most of the memory
    return fields


def _objects(top: Any, key: str, path: Path) -> list[dict[str, Any]]:
    found = top.get(key) if isinstance(top, dict) else None
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise FileError(f"{path} has no list of objects called {key!r}, as COCO's annotations have")
    return found


def _by_id(top: Any, key: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    seen = set()
    for each in _objects(top, key, path):
        if (own := _id(each.get("id"))) in seen:
            raise FileError(f"{path}: two {key} have the id {own[:50]}")
        seen.add(own)
        yield own, each


def _id(value: object) -> str:
    """Tools write 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def _name(fields: dict[str, Any], key: str, what: str) -> str:
    if not isinstance(name := fields.get(key), str | int) or not str(name).strip():
        raise FileError(f"{what} has no {key}")
    return str(name).strip()
