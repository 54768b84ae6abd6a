"""Reads a folder of class folders, of boxes or of masks into a list of examples, and holds some of those out."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from netrun import randomness
from netrun.errors import FileError, require
from netrun.formats.datasets.examples import SPLITS, Dataset, Example, Kind
from netrun.formats.files import PathLike, accessing
from netrun.logs import log
from netrun.workflows.datasets.box_folders import read_boxes
from netrun.workflows.datasets.labelme_folders import read_drawings
from netrun.workflows.datasets.listing import (
    Faults,
    Listing,
    branch,
    is_shown,
    label_of,
    parent,
    plain,
    role_of,
    split_of,
    warn_of_unused,
)
from netrun.workflows.datasets.mask_folders import read_masks

HELD_OUT = 0.2
_SOUGHT = {
    "classes": "class folders",
    "boxes": "boxes in Pascal VOC's, COCO's, KITTI's, YOLO's or LabelMe's files",
    "masks": "masks",
}
_COPY_MARK = re.compile(r"\.rf\.\w+")  # in the names of the augmented copies that Roboflow makes of a photograph
_UNDECODED = ".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".jxl", ".psd"


def read_folder(
    folder: PathLike,
    classes: Sequence[str] | None = None,
    *,
    kind: Kind | None = None,
    ignore_label: int | None = None,
    skip_bad: bool = False,
) -> Dataset:
    """The examples in a folder, with or without train, val and test. Unless `kind` says, its files tell what it holds.

    `classes` gives the labels' order. `ignore_label` is a number in the masks that is of no class. With `skip_bad`, an
    example whose annotation is faulty is left out, with a warning.
    """
    listing, faults, dataset = Listing(Path(folder)), Faults(skip_bad), None
    warn_of_unused([*map(listing.path, listing.ending(*_UNDECODED))], "which must first be made JPEG or PNG")
    if kind in (None, "boxes"):
        dataset = read_boxes(listing, classes, faults)
    if kind in (None, "masks") and not dataset:
        dataset = read_masks(listing, classes, ignore_label, faults, sure=bool(kind))
    if kind != "classes" and not dataset:
        dataset = read_drawings(listing, classes, kind, faults)
    if kind in (None, "classes") and not dataset:
        dataset = _read_classes(listing, classes, sure=bool(kind))
    if not dataset:
        raise FileError(f"{folder} has no {_SOUGHT[kind] if kind else ', no '.join(_SOUGHT.values())}")
    if not dataset.splits:
        raise FileError(f"{folder} has no example that can be used")
    require(ignore_label is None or dataset.kind == "masks", f"a label to ignore is for masks, which {folder} has not")
    return replace(dataset, skipped=faults.skipped)


def _read_classes(listing: Listing, classes: Sequence[str] | None, sure: bool) -> Dataset | None:
    """Returns None if it has no folders. Unless it is `sure` of classes, their names must not say something else."""
    homes = _homes(listing, classes or ())
    found = {plain(name): f"{home}{name}" for home in homes for name in _folders(listing, home)}
    if not found:
        return None
    annotated = {"", *(branch(name) for name in found if role_of(name) == "targets")}  # as label_2 is beside image_2
    odd = [name for name in found if role_of(name) == "images" and branch(name) in annotated]
    odd += found if len(found) > 1 and all(map(split_of, found)) else []
    if odd and not sure and odd[0] not in (classes or ()):
        raise FileError(
            f"{listing.folder} has no {_SOUGHT['boxes']}, and no masks, for the images in {found[odd[0]]!r}; "
            "if that folder is a class, give --kind classes"
        )
    names = sorted(found) if classes is None else list(map(plain, classes))
    labels = {name: label for label, name in enumerate(names)}
    for name in sorted(found):
        label_of(name, labels, listing.path(found[name]))
    splits, loose = dict[str, list[Example]](), []
    for image in listing.images:
        home = next(filter(image.startswith, homes), None)
        name, inside, _ = image.removeprefix(home or "").partition("/")
        if home is None or not inside:
            loose.append(listing.path(image))
        else:
            splits.setdefault(homes[home], []).append(Example(listing.path(image), labels[plain(name)], name=image))
    if not splits:
        raise FileError(f"the folders in {listing.folder} hold no images")
    warn_of_unused(loose, "in no class's folder")
    first = min(splits, key=SPLITS.index)
    for name in sorted(found.keys() - {names[example.label] for example in splits[first]}):
        log.warning("The class %r has no images in %s%s", name, listing.folder, f"'s {first} split" * (len(splits) > 1))
    return Dataset("classes", names, {split: sorted(splits[split], key=lambda each: each.label) for split in splits})


def _homes(listing: Listing, classes: Sequence[str]) -> dict[str, str]:
    """The folders that hold class folders, each ending with a slash unless it is "", and their splits."""
    holding = set(map(parent, listing.images))

    def nests(folder: str) -> bool:  # one with images of its own is a class, even if it is called "train"
        return folder not in holding and bool(_folders(listing, folder))

    def unwrapped(top: str) -> str:  # an archive unpacks into a folder of its own name
        inner = _folders(listing, top)
        lone = len(inner) == 1 and nests(top + inner[0]) and plain(inner[0]) not in classes
        return unwrapped(f"{top}{inner[0]}/") if lone else top

    entries = _folders(listing, top := unwrapped(""))
    nesting = [name for name in entries if nests(top + name)]
    homes = {unwrapped(f"{top}{name}/"): split_of(name) for name in nesting if split_of(name)}
    divided = len(homes) == len(entries) or ("train" in homes.values() and len(homes) >= min(len(nesting), 2))
    return homes if homes and divided else {top: "train"}


def _folders(listing: Listing, inside: str) -> list[str]:
    with accessing(folder := listing.folder / inside):
        return sorted(path.name for path in folder.iterdir() if is_shown(path.name) and path.is_dir())


def hold_out(
    examples: Sequence[Example], share: float = HELD_OUT, seed: int = 0
) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those held out: the same share of each class, but never its last one.

    The choice follows from the images' names, so it stays much the same when images are added. The copies of one
    photograph stay together.
    """
    require(0 < share < 1, "the share to hold out must be above 0 and below 1")
    by_class, held = dict[int, dict[str, list[int]]](), set[int]()
    for number, example in enumerate(examples):
        photos = by_class.setdefault(example.label if isinstance(example.label, int) else 0, {})
        photos.setdefault(_COPY_MARK.sub("", example.name), []).append(number)
    for photos in by_class.values():
        names = sorted(photos, key=lambda name: randomness.derive("held out", seed, name))
        held.update(*(photos[name] for name in names[: min(max(round(share * len(names)), 1), len(names) - 1)]))
    return [each for number, each in enumerate(examples) if number not in held], [examples[n] for n in sorted(held)]
