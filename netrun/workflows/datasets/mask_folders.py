"""Reads a folder of images and their masks."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netrun.data import threads
from netrun.errors import DataError, FileError, require
from netrun.formats.datasets.annotations.legends import Legend
from netrun.formats.datasets.class_names import BACKGROUND, first_conflict
from netrun.formats.datasets.examples import Dataset, Example, MaskCoding
from netrun.formats.datasets.targets import IGNORED
from netrun.workflows.datasets.listing import (
    Faults,
    ImageFinder,
    Listing,
    label_of,
    parent,
    plain,
    role_of,
    split_of,
    stem,
)

_ENDING = re.compile(r"[-_. ](?:masks?|labels?|gt|seg|segmentation)$")  # of a mask's stem, wherever it lies


def read_masks(
    listing: Listing, classes: Sequence[str] | None, ignore_label: int | None, faults: Faults, sure: bool
) -> Dataset | None:
    """Returns None if no image has a mask. Unless it is `sure` of masks, their folders must mirror the images'."""
    folders = {folder for folder in set(map(parent, listing.images)) if role_of(folder) == "targets"}
    files = (file for file in listing.images if parent(file) in folders or _ENDING.search(stem(file)))
    if not (masks := {file: _ENDING.sub("", stem(file)) for file in files}):
        return None
    finder = ImageFinder(listing, [file for file in listing.images if file not in masks])
    masks = {file: name if finder.anywhere(name) else name.removesuffix("_l") for file, name in masks.items()}
    paired = [file for file, name in masks.items() if finder.beside(file, name) or (sure and finder.anywhere(name))]
    # Masks in a folder of their own, or else most images, must pair up: class folders may hold a stray "a_mask.jpg".
    if not (sure and paired) and folders.isdisjoint(map(parent, paired)) and 3 * len(paired) < len(listing.images):
        return None
    examples, kept = [], set(map(parent, paired))
    for file, name in masks.items():
        try:
            if parent(file) in kept:
                image = finder.claim(file, name)
                examples.append(Example(listing.path(image), mask=listing.path(file), name=image))
        except FileError as error:
            faults.error(error)
    finder.warn_of_unclaimed("with no mask")
    names, examples = decode_classes(examples, listing.legend(), classes, ignore_label, faults)
    told = ((split_of(parent(example.name)), example) for example in examples)
    return Dataset("masks", names, listing.divide(told, "imagesets/segmentation"))


def decode_classes(
    examples: list[Example],
    legend: Legend | None,
    classes: Sequence[str] | None,
    ignore_label: int | None,
    faults: Faults,
) -> tuple[list[str], list[Example]]:
    """The classes' names, and the examples with the coding that their masks turn out to have.

    Masks that are JPEGs, or have only 0 and 255 and any soft edges, are black and white. Classes that nothing names are
    called by number.
    """
    require(ignore_label is None or 0 <= ignore_label < 2**16, "the label to ignore must be from 0 to 65,535")
    own = list(map(plain, legend.classes)) if legend else []
    names, coding = own if classes is None else list(map(plain, classes)), MaskCoding(legend.colors if legend else ())
    values = set[int]()
    if examples and all(example.mask.lower().endswith((".jpg", ".jpeg")) for example in examples):
        require(len(names) <= 2, f"{examples[0].mask} is a JPEG, which blurs the numbers of classes; save masks as PNG")
        values = {0, IGNORED}
    elif len(names) <= 2:
        values, examples = _values(examples, coding, faults)
    soft = len(values.intersection(range(224, IGNORED))) > 2  # the greys along blurred edges
    if max(values, default=0) == IGNORED and (soft or values <= {0, IGNORED}) and ignore_label != IGNORED:
        coding = MaskCoding(black_and_white=True)
        names, own = (each if len(each) != 1 else [BACKGROUND, *each] for each in (names, own))
        names = names or [BACKGROUND, "foreground"]
    labels, renumbered = {name: label for label, name in enumerate(names)}, {}
    if first_conflict(own, names):
        renumbered = {number: label_of(name, labels, "the masks' file of names") for number, name in enumerate(own)}
    if ignore_label is not None:
        renumbered[ignore_label] = IGNORED
    names = names or list(map(str, range(max(values - {IGNORED, ignore_label}, default=0) + 1)))
    coding = replace(coding, renumbered=renumbered)
    return names, [example._replace(coding=coding) for example in examples]


def _values(examples: list[Example], coding: MaskCoding, faults: Faults) -> tuple[set[int], list[Example]]:
    """The numbers that occur in the masks, and the examples whose masks can be read."""

    def occurring(example: Example) -> list[int] | DataError:
        try:
            return np.bincount(coding.read(example.mask).ravel()).nonzero()[0].tolist()
        except DataError as error:
            advice = "; list the classes in a class_dict.csv, under the headings name,r,g,b" * ("palette" in str(error))
            return DataError(f"{example.line}: " * bool(example.line) + f"{error}{advice}")

    values, readable = set(), []
    for example, found in zip(examples, threads.in_parallel(occurring, examples), strict=True):
        if isinstance(found, DataError):
            faults.error(found)
        else:
            values.update(found)
            readable.append(example)
    return values, readable
