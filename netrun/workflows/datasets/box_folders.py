"""Reads a folder of images whose boxes are in Pascal VOC's, COCO's, KITTI's or YOLO's files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, FileError, NetrunError, located, shape_text
from netrun.formats.datasets.annotations import Annotation, coco, kitti, voc, yolo
from netrun.formats.datasets.class_names import BACKGROUND, is_background
from netrun.formats.datasets.examples import Dataset, Example
from netrun.formats.datasets.image_headers import read_header
from netrun.logs import log
from netrun.workflows.datasets.listing import (
    Faults,
    ImageFinder,
    Listing,
    label_of,
    parent,
    plain,
    split_of,
    stem,
    warn_of_unused,
)

SLACK = 0.02  # of a side: a box that reaches no further beyond its image is clipped without a word
LEFTOVERS = 0.05  # the share of YOLO's files that may have no image, as 2 of 128 in its own sample have none


class AnnotatedImage(NamedTuple):
    file: str
    image: str
    annotation: Annotation
    split: str


class Annotations(NamedTuple):
    found: list[AnnotatedImage]
    classes: Sequence[str] = ()  # if the folder names them


def read_boxes(listing: Listing, classes: Sequence[str] | None, faults: Faults) -> Dataset | None:
    """Returns None if the folder has no such files."""
    if not listing.ending(".xml", ".json", ".txt"):
        return None
    finder = ImageFinder(listing, listing.images)
    read = (
        _voc(listing, finder, faults)
        or _coco(listing, finder, faults)
        or _kitti(listing, finder, faults)
        or _yolo(listing, finder, faults, classes)
    )
    if not read:
        return None
    finder.warn_of_unclaimed("with no annotation")
    return dataset_of_boxes(listing, read, classes, faults)


def dataset_of_boxes(listing: Listing, read: Annotations, classes: Sequence[str] | None, faults: Faults) -> Dataset:
    names = with_background(read, classes)
    return Dataset("boxes", names, listing.divide(_examples(listing, read.found, names, faults), "imagesets/main"))


def with_background(read: Annotations, classes: Sequence[str] | None) -> list[str]:
    """The given classes, or else the folder's, or else those that are used. The first is the background."""
    used = {plain(box.name) for each in read.found for box in each.annotation.boxes}
    own = list(dict.fromkeys(map(plain, read.classes))) or sorted(used)
    names = own if classes is None else list(map(plain, classes))
    if not names or not is_background(names[0]) or names[0] in used.difference(names[1:]):  # no box may have label 0
        names.insert(0, BACKGROUND)
    return names


def _voc(listing: Listing, finder: ImageFinder, faults: Faults) -> Annotations | None:
    found, errors, any_voc = [], [], False
    # The name of the image inside a file is often stale, so those that have their images' own stems come first.
    for file in sorted(listing.ending(".xml"), key=lambda file: not finder.anywhere(stem(file))):
        try:
            if annotation := voc.read(listing.folder / file):
                any_voc = True
                image = finder.claim(file, stem(file), annotation.image)
                found.append(AnnotatedImage(file, image, annotation, split_of(parent(image)) or split_of(parent(file))))
        except FileError as error:
            any_voc |= bool(finder.anywhere(stem(file)))
            errors.append(error)
    if not any_voc:
        return None
    for each in errors:
        faults.error(each)
    legend = listing.legend()
    return Annotations(found, legend.classes if legend else ())


def _coco(listing: Listing, finder: ImageFinder, faults: Faults) -> Annotations | None:
    files = [file for file in listing.ending(".json") if not finder.beside(file, stem(file))]
    files = [file for file in files if stem(file).startswith("instances_")] or files  # and not captions or keypoints
    read = {file: content for file in files if (content := coco.read(listing.folder / file))}
    found, classes = [], []
    chosen = list(filter(split_of, read)) or list(read)  # and not also the file that they were split from
    warn_of_unused([listing.path(file) for file in read if file not in chosen], "in none of train, val and test")
    for file in chosen:
        classes += read[file].classes
        for annotation in read[file].images:
            try:
                image = finder.claim(file, "", annotation.image)
                found.append(AnnotatedImage(file, image, annotation, split_of(file) or split_of(parent(image))))
            except FileError as error:
                faults.error(error)
    return Annotations(found, classes) if read else None


def _kitti(listing: Listing, finder: ImageFinder, faults: Faults) -> Annotations | None:
    texts, found, folders = listing.ending(".txt"), [], set[str]()  # of boxes, and not of the cameras' calibrations
    for file in texts:
        if parent(file) not in folders and finder.anywhere(stem(file)) and kitti.has_boxes(listing.folder / file):
            folders.add(parent(file))
    for file in texts:
        if parent(file) in folders and (finder.anywhere(stem(file)) or kitti.has_boxes(listing.folder / file)):
            try:
                image, annotation = finder.claim(file, stem(file)), kitti.read(listing.folder / file)
                found.append(AnnotatedImage(file, image, annotation, split_of(parent(image))))
            except FileError as error:
                faults.error(error)
    return Annotations(found, legend.classes if (legend := listing.legend()) else ()) if folders else None


def _yolo(listing: Listing, finder: ImageFinder, faults: Faults, classes: Sequence[str] | None) -> Annotations | None:
    texts = listing.ending(".txt")
    paired = {file for file in texts if finder.anywhere(stem(file))}
    if not any(yolo.has_boxes(listing.folder / file) for file in sorted(paired)):
        return None
    legend, folders, found = listing.legend(), set(map(parent, paired)), []
    given = [name for number, name in enumerate(classes or ()) if number or not is_background(name)]
    names = {str(number): name for number, name in enumerate(legend.classes if legend else given)}
    lone = [f for f in texts if f not in paired and parent(f) in folders and yolo.has_boxes(listing.folder / f)]
    if len(lone) <= LEFTOVERS * len(paired):
        for file in lone:
            faults.warn(f"Leaving out {listing.path(file)!r}, whose image is not in {listing.folder}")
        lone = []
    for file in sorted([*paired, *lone]):
        try:
            image = finder.claim(file, stem(file))
            annotation = yolo.read(listing.folder / file, bool(legend and legend.keypoints))
            for box in annotation.boxes:
                if names and box.name not in names:
                    raise FileError(f"{listing.path(file)} has the class {box.name}, but only {len(names)} have names")
            boxes = [box._replace(name=names.get(box.name, box.name)) for box in annotation.boxes]
            found.append(AnnotatedImage(file, image, annotation._replace(boxes=boxes), split_of(parent(image))))
        except FileError as error:
            faults.error(error)
    if bare := finder.unclaimed():
        log.info("Images without a text file are taken to show nothing: %d, such as %s", len(bare), bare[0])
    for image in bare:
        finder.take(image, image)
        found.append(AnnotatedImage(image, image, Annotation("", (1, 1), []), split_of(parent(image))))
    numbers = (int(box.name) for each in found for box in each.annotation.boxes)
    return Annotations(found, list(names.values()) or list(map(str, range(max(numbers, default=-1) + 1))))


def _examples(
    listing: Listing, found: list[AnnotatedImage], names: list[str], faults: Faults
) -> Iterator[tuple[str, Example]]:
    labels = {name: label for label, name in enumerate(names)}
    for file, image, annotation, split in sorted(found, key=lambda each: each.image):
        place = listing.path(file) + f": {annotation.image!r}" * file.lower().endswith(".json")
        try:
            with located(place):
                size = _size(annotation, listing.path(image))
            boxes = _rows(annotation, size, labels, place, faults)
            yield split, Example(listing.path(image), boxes=boxes, name=image)
        except NetrunError as error:
            faults.error(error)


def _size(annotation: Annotation, image: str) -> tuple[float, float]:
    """The height and width that an annotation's corners are measured in. The image may have been resized since."""
    if annotation.size == (1, 1) or not annotation.boxes:
        return 1, 1
    if not (header := read_header(image)):
        raise DataError(f"its image {image!r} cannot be decoded")
    actual = header.size
    if annotation.size != actual and annotation.size == actual[::-1]:
        raise DataError(
            f"it is for an image of {shape_text(actual[::-1])}, but {image!r} is {shape_text(actual)} when upright; "
            "it was turned afterwards, or labelled without regard to its EXIF orientation"
        )
    return annotation.size or actual


def _rows(
    annotation: Annotation, size: tuple[float, float], labels: dict[str, int], place: str, faults: Faults
) -> NDArray[np.float32]:
    rows, (height, width) = [], size
    for name, corners, difficult in annotation.boxes:
        label = label_of(plain(name), labels, place)
        left, right = sorted(x / width for x in corners[::2])
        top, bottom = sorted(y / height for y in corners[1::2])
        beyond, empty = max(-left, -top, right - 1, bottom - 1), left == right or top == bottom
        if empty or beyond > SLACK:
            box = f"{place}: the box of {name!r} at ({', '.join(f'{value:g}' for value in corners)})"
            image = f"its image, which reaches to ({width:g}, {height:g})"
            if not empty and (min(right, bottom) <= 0 or max(left, top) >= 1):
                raise DataError(f"{box} is outside {image}")
            faults.warn(f"{box} has no area, and is left out" if empty else f"{box} is clipped to {image}")
        if not empty:
            rows.append((label, max(left, 0), max(top, 0), min(right, 1), min(bottom, 1), difficult))
    return np.array(rows, np.float32).reshape(-1, 6)
