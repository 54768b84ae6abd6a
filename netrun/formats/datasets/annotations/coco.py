"""COCO's annotations: one JSON file for many images, with each box's left, top, width and height in pixels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from netrun.errors import FileError
from netrun.formats.datasets.annotations import Annotation, Box, json_name, json_objects, number, read_json, stated_size


class Coco(NamedTuple):
    classes: list[str]  # in the order of their ids
    images: list[Annotation]


def read(path: Path) -> Coco | None:
    """Returns None for JSON that is not about boxes, or is panoptic."""
    if (top := read_json(path, ("file_name", "bbox"), unless="segments_info")) is None:
        return None
    categories = dict(_by_id(top, "categories", path))
    names = {key: json_name(each, "name", f"{path}: the category {key}") for key, each in categories.items()}
    images = {}
    for key, each in _by_id(top, "images", path):
        what = f"{path}: the image {key}"
        size = stated_size(each.get("height"), each.get("width"), f"{what}'s")
        images[key] = Annotation(json_name(each, "file_name", what), size, [])
    for count, each in enumerate(json_objects(top, "annotations", path), 1):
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


def _by_id(top: Any, key: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    seen = set()
    for each in json_objects(top, key, path):
        if (own := _id(each.get("id"))) in seen:
            raise FileError(f"{path}: two {key} have the id {own[:50]}")
        seen.add(own)
        yield own, each


def _id(value: object) -> str:
    """Tools write 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")
