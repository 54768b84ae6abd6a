"""Pascal VOC's annotations: an XML file for each image, with corners in pixels."""

import io
from pathlib import Path
from xml.etree import ElementTree

from netrun.errors import FileError
from netrun.formats.datasets.annotations import Annotation, Box, check_nesting, number, read_limited, stated_size

_CORNERS = "xmin", "ymin", "xmax", "ymax"


def read(path: Path) -> Annotation | None:
    """Returns None for any other kind of XML."""
    # Expat reads no external entities, and stops where its own grow out of bounds.
    events = ElementTree.iterparse(io.BytesIO(read_limited(path).lstrip()), ("start", "end"))
    try:
        check_nesting(path, (1 if event == "start" else -1 for event, _ in events))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise FileError(f"{path} is not well-formed XML in UTF-8: {error}") from None
    root = events.root  # type: ignore[attr-defined]
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        return None
    boxes = []
    for count, each in enumerate(root.iter("object"), 1):
        if not (name := _text(each, "name")):
            raise FileError(f"{path}: object {count} has no name")
        corners = tuple(
            number(_text(each, f"bndbox/{key}"), f"{path}: the {key} of object {count}") for key in _CORNERS
        )
        boxes.append(Box(name, corners, (_text(each, "difficult") or "").lower() in ("1", "1.0", "true", "yes")))
    size = stated_size(_text(root, "size/height"), _text(root, "size/width"), f"{path}: the")
    return Annotation(_text(root, "filename") or "", size, boxes)


def _text(element: ElementTree.Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None
