"""Reads a folder of images with LabelMe's files, as boxes or as masks."""

from collections.abc import Sequence

from netrun.errors import FileError, NetrunError
from netrun.formats.datasets.annotations import labelme
from netrun.formats.datasets.examples import Dataset, Example, Kind, MaskCoding
from netrun.formats.datasets.targets import IGNORED
from netrun.workflows.datasets.box_folders import AnnotatedImage, Annotations, dataset_of_boxes, with_background
from netrun.workflows.datasets.listing import Faults, ImageFinder, Listing, label_of, parent, plain, split_of, stem


def read_drawings(listing: Listing, classes: Sequence[str] | None, kind: Kind | None, faults: Faults) -> Dataset | None:
    """Boxes, unless the kind is masks. Returns None if the folder has no such files."""
    finder, drawings, found = ImageFinder(listing, listing.images), {}, []
    files = listing.ending(".json")
    folders = {parent(file) for file in files if finder.anywhere(stem(file))}
    for file in files:
        try:
            if parent(file) in folders and (drawing := labelme.read(listing.folder / file)):
                image, drawings[file] = finder.claim(file, stem(file), drawing.image), drawing
                found.append(AnnotatedImage(file, image, drawing.annotation(), split_of(parent(image))))
        except FileError as error:
            faults.error(error)
    if not any(drawing.figures for drawing in drawings.values()):
        return None
    finder.warn_of_unclaimed("with no annotation")
    read = Annotations(found, legend.classes if (legend := listing.legend()) else ())
    classes = classes and [name for name in classes if name != labelme.IGNORE]
    if kind != "masks":
        return dataset_of_boxes(listing, read, classes, faults)
    names, told = with_background(read, classes), []
    labels = {name: label for label, name in enumerate(names)} | {labelme.IGNORE: IGNORED}
    for file, image, _, split in found:
        try:
            drawn = {
                each.name: label_of(plain(each.name), labels, listing.path(file)) for each in drawings[file].figures
            }
            coding = MaskCoding(drawn=drawn)
            told.append((split, Example(listing.path(image), mask=listing.path(file), coding=coding, name=image)))
        except NetrunError as error:
            faults.error(error)
    return Dataset("masks", names, listing.divide(told, ""))
