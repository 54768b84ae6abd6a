"""Builds an LMDB of labelled images from a folder, a list or an archive."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.data import threads
from netrun.data.batches import permutation
from netrun.data.database import CLASSES, Writer, new_database
from netrun.data.resizing import resize
from netrun.errors import DataError, FileError, require, shape_text
from netrun.formats.datasets import cifar, datum, images, lists, mnist
from netrun.formats.datasets.lists import Listed
from netrun.formats.files import PathLike, accessing
from netrun.logs import log
from netrun.workflows.presentation.progress import Progress, silent

IMAGE_TYPES = {"bmp", "jp2", "jpg", "pbm", "pgm", "png", "pnm", "ppm", "tif", "webp"}
_SPELLINGS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tiff": "tif"}


@dataclass(frozen=True)
class RecordFormat:
    """How image files become records."""

    gray: bool = False
    resize_height: int = 0
    resize_width: int = 0
    encoded: bool = False  # store each in its own file format, not as pixels
    encode_type: str = ""  # store them all in this one
    check_size: bool = False  # insist on one shape
    skip_bad: bool = False  # leave out, with a warning, those that cannot be read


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
) -> Built:
    """Make a new LMDB from a list file, a folder with a folder for each class, or a folder of MNIST or CIFAR files.

    `root` goes before a list's paths. `classes` is a file that names the class folders, in the order of their labels.
    `split` is "train" or "test". Unless `shuffle` says otherwise, only class folders are shuffled.
    """
    source, conversion = Path(source), conversion or RecordFormat()
    with accessing(source):
        listed = not stat.S_ISDIR(source.stat().st_mode)  # a missing source is named before an existing target is
        packed = not listed and (mnist.holds_mnist(source) or cifar.holds_cifar(source))
    folders = not (listed or packed)
    require(listed or not root, f"a root is for the paths in a list file, but {source} is a folder")
    require(folders or not classes, f"classes are for a folder of class folders, which {source} is not")
    require(packed or not split, f"a split is for a folder of MNIST or CIFAR files, which {source} is not")
    require(bool(conversion.resize_height) == bool(conversion.resize_width), "give both sides to resize to, or neither")

    def order(count: int) -> list[int]:
        return permutation(count, seed).tolist() if (folders if shuffle is None else shuffle) else list(range(count))

    with new_database(Path(target)) as writer:
        if packed:
            plain = replace(conversion, check_size=False, skip_bad=False) == RecordFormat()
            require(plain, "MNIST and CIFAR images are stored as they are: they cannot be resized, greyed or encoded")
            pixels, labels = _read_packed(source, split or "train")
            for index in order(len(labels)):
                writer.put(b"%08d" % writer.count, datum.encode(pixels[index], int(labels[index])))
                progress(writer.count, len(labels))
            return Built(writer.count, 0)
        if listed:
            files = lists.read_images(source)
            root = lists.find_root(root, files[0].name, source)
        else:
            names = _class_names(source, classes)
            files, root = _class_files(source, names), f"{source}/"
            (writer.folder / CLASSES).write_bytes(b"".join(os.fsencode(name) + b"\n" for name in names))

        def place(file: Listed) -> str:
            return f"{source}:{file.line}: " * listed + repr(root + file.name)

        _add_files(writer, [files[index] for index in order(len(files))], root, place, conversion, progress)
        if not writer.count:
            raise DataError(f"none of the images of {source} can be read")
        return Built(writer.count, len(files) - writer.count)


def _read_packed(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    require(split in ("train", "test"), f"unknown split {split!r}; known: test, train")
    if cifar.holds_cifar(folder):
        return cifar.read_split(folder, split)
    pixels, labels = mnist.read_split(folder, "t10k" if split == "test" else split)
    return pixels[:, None], labels


def _class_names(folder: Path, classes: PathLike | None) -> list[str]:
    with accessing(folder):
        # A link whose target is missing may be a class, and leaving it out would renumber the others.
        entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
        found = sorted(path.name for path in entries if path.is_dir())
        for path in entries:
            _require_target(path)
    if not found:
        raise FileError(f"{folder} has no class folders, MNIST files, or files of CIFAR's binary version")
    names = lists.read_names(Path(classes)) if classes else found
    for name in sorted(set(found) - set(names)):
        raise FileError(f"{classes} does not list the class {name!r}, which {folder} has")
    return names


def images_under(folder: Path) -> list[str]:
    """The paths of the image files at any depth, from the folder and in order. Hidden ones are left out."""
    return sorted(path for path in _files_under(folder, ()) if _type_of(path) in IMAGE_TYPES and "." in path)


def _files_under(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Yields the files at any depth. Links are followed, but for one that leads back to a folder `above`."""
    with accessing(folder):
        if (real := folder.resolve()) in above or not folder.is_dir():
            return
        with os.scandir(folder) as entries:
            found = [(entry.name, entry.is_dir(), entry.is_symlink()) for entry in entries if entry.name[0] != "."]
    for name, is_folder, is_link in found:
        if is_folder:
            yield from (f"{name}/{path}" for path in _files_under(folder / name, (*above, real)))
        else:
            if is_link:
                _require_target(folder / name)
            yield name


def _require_target(path: Path) -> None:
    """Raise an error for a broken link that may be a folder. A missing image is reported when it is read."""
    if _type_of(path.name) not in IMAGE_TYPES and path.is_symlink() and not path.exists():
        raise FileError(f"{path} links to {path.readlink()}, which does not exist")


def _class_files(folder: Path, names: Sequence[str]) -> list[Listed]:
    files: list[Listed] = []
    for label, name in enumerate(names):
        found = [Listed(f"{name}/{path}", label, 0) for path in images_under(folder / name)]
        if not found:
            log.warning("The class %r has no images in %s", name, folder)
        files += found
    if not files:
        raise FileError(f"the folders in {folder} hold no images")
    return files


def _add_files(
    writer: Writer,
    files: Sequence[Listed],
    root: str,
    place: Callable[[Listed], str],
    how: RecordFormat,
    done: Progress,
) -> None:
    def convert(file: Listed) -> tuple[bytes, Any] | DataError:
        try:
            return _record(root + file.name, file.label, how)
        except DataError as error:
            return DataError(f"{place(file)}: {error}")

    first = None
    for number, (file, result) in enumerate(zip(files, threads.in_parallel(convert, files), strict=True)):
        if isinstance(result, DataError):
            if not how.skip_bad:
                raise result
            log.warning("Skipping %s", result)
        else:
            record, shape = result
            first = first or shape
            if how.check_size and shape != first:
                raise DataError(f"{place(file)} is {shape_text(shape)}, but those before it are {shape_text(first)}")
            writer.put(b"%08d_%s" % (number, os.fsencode(file.name)), record)
        done(number + 1, len(files))


def _record(path: str, label: int, how: RecordFormat) -> tuple[bytes, tuple[int, ...]]:
    """The record, and the shape of its image."""
    content, stored_as = images.read(path), _type_of(how.encode_type or path) if how.encoded or how.encode_type else ""
    if stored_as and stored_as == _type_of(path) and not how.resize_height:
        image = images.decode_any_depth(content)
        if len(image) == (1 if how.gray else 3) and image.dtype == np.uint8:  # the file will do as it is
            return datum.encode_file(content, label), image.shape
    image = resize(images.decode(content, not how.gray), how.resize_height, how.resize_width)
    record = datum.encode_file(images.encode(image, stored_as), label) if stored_as else datum.encode(image, label)
    return record, image.shape


def _type_of(name: str) -> str:
    extension = name.rpartition(".")[2].lower()
    return _SPELLINGS.get(extension, extension)
