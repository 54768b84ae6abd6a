"""Builds an LMDB of images and their labels, boxes or masks, from a folder, a list or an archive."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format

from netrun.data import threads
from netrun.data.batches import permutation
from netrun.data.database import CLASSES, Writer, new_database
from netrun.errors import DataError, FileError, require, shape_text
from netrun.formats import schema
from netrun.formats.datasets import cifar, datum, lists, mnist
from netrun.formats.datasets.class_names import read_class_names
from netrun.formats.datasets.examples import SPLITS, Dataset, Example, Kind
from netrun.formats.files import PathLike, accessing
from netrun.logs import log
from netrun.workflows.datasets import folders
from netrun.workflows.datasets.listing import Faults
from netrun.workflows.datasets.mask_folders import decode_classes
from netrun.workflows.datasets.records import RecordFormat, record_of
from netrun.workflows.presentation.progress import Progress, silent

__all__ = ["Built", "RecordFormat", "build_dataset", "write_dataset"]

LABEL_MAP = "labelmap.prototxt"  # inside a database of boxes

Encode = Callable[[Example], tuple[bytes, tuple[int, ...]]]  # gives a record, and its image's shape


class Built(NamedTuple):
    records: int
    skipped: int


def build_dataset(
    source: PathLike,
    target: PathLike,
    conversion: RecordFormat | None = None,
    *,
    root: str = "",
    classes: PathLike | None = None,
    split: str | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    progress: Progress = silent,
    kind: Kind | None = None,
    ignore_label: int | None = None,
    val_target: PathLike | None = None,
    hold_out: float | None = None,
) -> Built:
    """Make a new LMDB from a list file, a folder that `read_folder` reads, or a folder of MNIST or CIFAR files.

    `root` goes before a list's paths. `classes` is a file that names the classes, in the order of their labels. `split`
    is "train", "val", "trainval" or "test". Unless `shuffle` says otherwise, only folders of images are shuffled.
    `val_target` is a second LMDB. It gets the share `hold_out` or, without one, the source's own val or test, if any.
    """
    source, how = Path(source), conversion or RecordFormat()
    with accessing(source):
        listed = not stat.S_ISDIR(source.stat().st_mode)  # a missing source is named before an existing target is
        packed = not listed and (mnist.holds_mnist(source) or cifar.holds_cifar(source))
    require(listed or not root, f"a root is for the paths in a list file, but {source} is a folder")
    require(
        not (packed and classes), f"classes are for a folder of class folders, boxes or masks, which {source} is not"
    )
    require(not (listed and split), f"a split is for a folder, which {source} is not")
    require(val_target or hold_out is None, "name a second LMDB, for the examples that are held out")
    require(not val_target or Path(val_target).resolve() != Path(target).resolve(), "the two LMDBs need two names")
    with ExitStack() as stack:
        writers = [stack.enter_context(new_database(Path(each))) for each in (target, val_target) if each]
        names, encode = read_class_names(Path(classes)) if classes else None, None
        if packed:
            plain = replace(how, check_size=False, skip_bad=False) == RecordFormat()
            require(plain, "MNIST and CIFAR images are stored as they are: they cannot be resized, greyed or encoded")
            wanted = [split or "train", *["test"] * bool(val_target and hold_out is None and split != "test")]
            dataset, encode = _read_packed(source, wanted)
        elif listed:
            dataset = _read_list(source, root, names, kind, ignore_label, Faults(how.skip_bad))
        else:
            dataset = folders.read_folder(source, names, kind=kind, ignore_label=ignore_label, skip_bad=how.skip_bad)
        parts = _parts(dataset, source, split, len(writers), hold_out, seed)
        shuffle = not (listed or packed) if shuffle is None else shuffle
        built = [
            _fill(writer, dataset, examples, how, shuffle, seed, progress, encode)
            for writer, examples in zip(writers, parts, strict=True)
        ]
    return Built(sum(each.records for each in built), dataset.skipped + sum(each.skipped for each in built))


def write_dataset(
    dataset: Dataset,
    examples: Sequence[Example],
    target: PathLike,
    conversion: RecordFormat | None = None,
    *,
    shuffle: bool = True,
    seed: int = 0,
    progress: Progress = silent,
) -> Built:
    """Make a new LMDB of some of a data set's examples. It lists the classes, and has a label map for boxes."""
    with new_database(Path(target)) as writer:
        return _fill(writer, dataset, examples, conversion or RecordFormat(), shuffle, seed, progress)


def _parts(
    dataset: Dataset, source: Path, split: str | None, count: int, share: float | None, seed: int
) -> Sequence[list[Example]]:
    """The examples for each of one or two databases."""
    chosen = ["train", "val"] if split == "trainval" else [split or min(dataset.splits, key=SPLITS.index)]
    examples = [example for name in chosen for example in dataset.split(name)]
    require(examples, f"{source} has no split {split!r}, but only {', '.join(sorted(dataset.splits))}")
    if count == 1:
        if not split and len(dataset.splits) > 1:
            log.info("Taking the split %r of %s; --split takes another", chosen[0], source)
        return [examples]
    if share is None and (own := dataset.split(*SPLITS[SPLITS.index(chosen[-1]) + 1 :])):
        return examples, own
    parts = folders.hold_out(examples, folders.HELD_OUT if share is None else share, seed)
    require(parts[1], f"{source} has too few examples to hold any out")
    return parts


def _read_packed(folder: Path, splits: Sequence[str]) -> tuple[Dataset, Encode]:
    examples, pixels = {}, {}
    for split in splits:
        require(split in ("train", "test"), f"unknown split {split!r}; known: test, train")
        if cifar.holds_cifar(folder):
            pixels[split], labels = cifar.read_split(folder, split)
        else:
            grey, labels = mnist.read_split(folder, "t10k" if split == "test" else split)
            pixels[split] = grey[:, None]
        examples[split] = [Example(split, label, name=str(number)) for number, label in enumerate(labels.tolist())]

    def encode(example: Example) -> tuple[bytes, tuple[int, ...]]:
        return datum.encode(pixels[example.image][int(example.name)], example.label), ()

    return Dataset("classes", [], examples), encode


def _read_list(
    path: Path, root: str, classes: list[str] | None, kind: Kind | None, ignore_label: int | None, faults: Faults
) -> Dataset:
    """A list whose images are each followed by a label, by several or fractional ones, or by a mask."""
    require(kind != "boxes", f"boxes are read from a folder, which {path} is not")
    pairs = lists.read_pairs(path)
    masked = kind == "masks" or (kind is None and lists.is_image(pairs[0].other))
    files: Sequence[Any] = (
        pairs if masked else (kind is None and lists.read_label_lists(path)) or lists.read_images(path)
    )
    root = lists.find_root(root, files[0][0], path)
    examples = [Example(root + name, label, name=name, line=f"{path}:{line}") for name, label, line in files]
    if not masked:
        require(ignore_label is None, f"a label to ignore is for masks, which {path} has not")
        return Dataset("classes", classes or [], {"train": examples})
    for example in examples:
        if not example.label:
            raise FileError(f"{example.line}: the path of a mask is missing")
    examples = [example._replace(label=0, mask=root + example.label) for example in examples]
    classes, examples = decode_classes(examples, None, classes, ignore_label, faults)
    return Dataset("masks", classes, {"train": examples}, faults.skipped)


def _fill(
    writer: Writer,
    dataset: Dataset,
    examples: Sequence[Example],
    how: RecordFormat,
    shuffle: bool,
    seed: int,
    progress: Progress,
    encode: Encode | None = None,
) -> Built:
    """`encode` is for images that are not files."""
    require(bool(how.resize_height) == bool(how.resize_width), "give both sides to resize to, or neither")
    require(not (how.resize_height and how.shorter_side), "give either both sides to resize to, or the shorter")
    how = replace(how, encoded=how.encoded or dataset.kind == "boxes")  # SSD's fork distorts only encoded images
    examples = [examples[index] for index in permutation(len(examples), seed).tolist()] if shuffle else examples

    def place(example: Example) -> str:
        return f"{example.line}: " * bool(example.line) + repr(example.image)

    def convert(example: Example) -> tuple[bytes, tuple[int, ...]] | DataError:
        try:
            return record_of(example, how, len(dataset.classes))
        except DataError as error:
            return DataError(f"{place(example)}: {error}")

    first, results = None, map(encode, examples) if encode else threads.in_parallel(convert, examples)
    for number, (example, result) in enumerate(zip(examples, results, strict=True)):
        if isinstance(result, DataError):
            if not how.skip_bad:
                raise result
            log.warning("Skipping %s", result)
        else:
            record, shape = result
            first = first or shape
            if how.check_size and shape != first:
                raise DataError(f"{place(example)} is {shape_text(shape)}, but those before it are {shape_text(first)}")
            writer.put(b"%08d" % number + (b"" if encode else b"_" + os.fsencode(example.name)), record)
        progress(number + 1, len(examples))
    if not writer.count:
        raise DataError("none of the images can be read")
    _write_classes(writer.folder, dataset)
    return Built(writer.count, len(examples) - writer.count)


def _write_classes(folder: Path, dataset: Dataset) -> None:
    names = [name or str(label) for label, name in enumerate(dataset.classes)]  # a blank line would not be counted
    if names:
        (folder / CLASSES).write_bytes("".join(f"{name}\n" for name in names).encode(errors="surrogateescape"))
    if dataset.kind == "boxes":
        texts = (name.encode(errors="replace").decode() for name in names)
        items = [{"name": text, "label": label, "display_name": text} for label, text in enumerate(texts)]
        (folder / LABEL_MAP).write_text(text_format.MessageToString(schema.LabelMap(item=items), as_utf8=True), "utf-8")
