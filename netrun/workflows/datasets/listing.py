"""The files in a data set's folder, and what their paths tell: which belong together, and to which split."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from netrun.errors import FileError, suggestion
from netrun.formats.datasets import lists
from netrun.formats.datasets.annotations import legends
from netrun.formats.datasets.annotations.legends import Legend
from netrun.formats.datasets.examples import Example
from netrun.formats.datasets.lists import is_image
from netrun.formats.files import accessing
from netrun.logs import log

MOST_WARNINGS = 10  # of faults in one folder's files

# The words by which people tell a folder of images from one of their annotations or masks.
_IMAGES = r"(?:jpeg|png|left)?(?:images?|imgs?)(?:8bit)?"
_TARGETS = r"segmentation_?class(?:aug|png)?|ground_?truths?|trimaps?|annot(?:ation)?s?|labels?|masks?|segs?|ann|gts?"
_ROLE = re.compile(rf"(?:^|[\W_]|train|val|test)(?:({_IMAGES})|{_TARGETS})(?![a-z])")
_ROLE_WORDS = re.compile(rf"{_TARGETS}|{_IMAGES}|xmls?|dir|[\W_]")
_LIST_EXTRAS = re.compile(r"^autosplit_|[-_]?(?:list|20\d\d)$")  # in the name of a list such as train.txt
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|dev|test)(?:ing|id|idation|annot|set)?(?![a-z])")


def images_under(folder: Path) -> list[str]:
    """The paths of the image files at any depth, from the folder and in order. Hidden ones are left out."""
    return sorted(filter(is_image, _files_under(folder, ())))


def _files_under(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Yields the files at any depth. Links are followed, but for one that leads back to a folder `above`."""
    with accessing(folder):
        if (real := folder.resolve()) in above or not folder.is_dir():
            return
        with os.scandir(folder) as entries:
            found = [(entry.name, entry.is_dir(), entry.is_symlink()) for entry in entries if is_shown(entry.name)]
    for name, is_folder, is_link in found:
        if is_folder:
            yield from (f"{name}/{path}" for path in _files_under(folder / name, (*above, real)))
        elif is_link and not is_image(name) and not (folder / name).exists():
            # It may be a class, and leaving it out would renumber the others. A missing image is reported when read.
            raise FileError(f"{folder / name} links to {(folder / name).readlink()}, which does not exist")
        else:
            yield name


def is_shown(name: str) -> bool:
    """Whether a file or folder is the user's own, and not one that a system or an archiver hides there."""
    return name[0] != "." and name not in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def plain(name: str) -> str:
    """A name in one spelling: macOS writes an accent apart from its letter."""
    return unicodedata.normalize("NFC", " ".join(name.replace("\0", "").splitlines()).strip())


def label_of(name: str, labels: Mapping[str, int], place: str) -> int:
    if name not in labels:
        raise FileError(f"{place}: the class {name!r} is unknown{suggestion(name, labels)}")
    return labels[name]


def _slashed(name: str) -> str:
    """Lists and annotations that were written on Windows have backslashes."""
    return name.replace("\\", "/")


def stem(path: str) -> str:
    """A file's name without its suffix, in lower case. That of `a.jpg.xml` is `a`."""
    name = _slashed(path).rpartition("/")[2]
    return plain(lists.IMAGE_SUFFIX.sub("", name.rpartition(".")[0] or name)).lower()


def parent(path: str) -> str:
    return _slashed(path).rpartition("/")[0]


@functools.lru_cache(4096)
def split_of(path: str) -> str:
    """The split that the last telling word of a path names, as `valid` and `train2017` do, or ""."""
    found = _SPLIT.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).lower())
    return {"trainval": "train", "dev": "val"}.get(found[-1], found[-1]) if found else ""


@functools.lru_cache(4096)
def role_of(folder: str) -> str:
    """What the last telling word of a folder's path says that it holds: "images", "targets", or ""."""
    found = _ROLE.findall(folder.lower())
    return ("images" if found[-1] else "targets") if found else ""


@functools.lru_cache(4096)
def branch(folder: str) -> str:
    """What is left of a folder's path without the words that tell images from annotations."""
    return "/".join(filter(None, (_ROLE_WORDS.sub("", part) for part in folder.lower().split("/"))))


class Faults:
    """Reports what is wrong with a folder's files. With `skip_bad`, an error is only a warning."""

    def __init__(self, skip_bad: bool) -> None:
        self._skip_bad, self._warnings, self.skipped = skip_bad, 0, 0

    def error(self, error: Exception) -> None:
        if not self._skip_bad:
            raise error
        self.skipped += 1
        self.warn(f"Skipping {error}")

    def warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= MOST_WARNINGS + 1:
            log.warning("%s", message if self._warnings <= MOST_WARNINGS else "More files have faults, not shown here")


def warn_of_unused(paths: Sequence[str], why: str) -> None:
    if paths:
        others = f" and {len(paths) - 1:,} more" * (len(paths) > 1)
        log.warning("Leaving out %r%s, %s", paths[0], others, why)


class Listing:
    """A folder's files. Their paths start from it, and have forward slashes."""

    def __init__(self, folder: Path) -> None:
        with accessing(folder):
            os.scandir(folder).close()
        self.folder, self.files = folder, sorted(_files_under(folder, ()))
        self.images = list(filter(is_image, self.files))

    def ending(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def path(self, file: str) -> str:
        return f"{self.folder}/{file}"

    def legend(self) -> Legend | None:
        """The classes that the folder names or, if it is one split of a data set, the folder above it."""
        files = sorted(filter(_is_legend, self.files), key=lambda file: file.count("/"))
        paths = [self.folder / file for file in files]
        if split_of((real := self.folder.resolve()).name):
            with accessing(real.parent):
                paths += sorted(path for path in real.parent.iterdir() if _is_legend(path.name))
        found = {path: legend for path in paths if (legend := legends.read(path))}
        if not found:
            return None
        alike = {path: legend for path, legend in found.items() if path.name == next(iter(found)).name}
        longest = max(alike, key=lambda path: len(alike[path].classes))
        for path, legend in alike.items():
            if legend.classes != alike[longest].classes[: len(legend.classes)]:
                raise FileError(f"{path} and {longest} number the classes differently")
        return alike[longest]

    def divide(self, examples: Iterable[tuple[str, Example]], lists_in: str) -> dict[str, list[Example]]:
        """Sorts examples, each with the split that its paths tell, into splits.

        If they tell none, or only train, lists such as val.txt do: those in a folder called `lists_in`, if any.
        """
        told, splits = list(examples), dict[str, list[Example]]()
        named = {split for split, _ in told} - {""}
        if not named or named.union(map(split_of, set(map(parent, self.images)))) <= {"", "train"}:
            listed = self._listed_splits(lists_in)
            told = [(_listed_split(each.name, listed.get(stem(each.name), [])) or split, each) for split, each in told]
        for split, example in told:
            splits.setdefault(split, []).append(example)
        if (rest := splits.pop("", [])) and "train" in splits and len(splits) > 1:
            warn_of_unused([example.image for example in rest], "in none of train, val and test")
        elif rest:
            splits.setdefault("train", []).extend(rest)
        return splits

    def _listed_splits(self, lists_in: str) -> dict[str, list[tuple[str, str]]]:
        """For each stem, the folders that it is listed with, and in which splits."""
        names = "trainval", "train", "test", "validation", "valid", "val"  # of an image's lists, the last counts
        titles = {file: _LIST_EXTRAS.sub("", stem(file)) for file in self.ending(".txt")}
        files = [file for file, title in titles.items() if title in names and (self.folder / file).stat().st_size]
        files = [file for file in files if parent(file).lower().endswith(lists_in)] or files
        listed: dict[str, list[tuple[str, str]]] = {}
        for file in sorted(files, key=lambda file: names.index(titles[file])):
            for name, rest, _ in lists.read_pairs(self.folder / file):
                name = name if is_image(name) else f"{name} {rest}".strip() + ".jpg"
                listed.setdefault(stem(name), []).append((parent(name), split_of(titles[file])))
        return listed


def _listed_split(image: str, entries: list[tuple[str, str]]) -> str:
    """A list's paths may start elsewhere, so they only have to end as the image's does."""
    alike = [split for folder, split in entries if f"/{folder}".endswith(f"/{parent(image)}")]
    return (alike or ["", *(split for _, split in entries)])[-1]


def _is_legend(path: str) -> bool:
    return bool(legends.FILE_NAME.fullmatch(path.rpartition("/")[2]))


class ImageFinder:
    """Finds the image that an annotation or a mask is for."""

    def __init__(self, listing: Listing, images: Iterable[str]) -> None:
        self._listing, self._claims = listing, dict[str, str]()
        self._by_stem, self._by_place = dict[str, list[str]](), dict[tuple[str, str], list[str]]()
        for image in images:
            self._by_stem.setdefault(name := stem(image), []).append(image)
            self._by_place.setdefault((branch(parent(image)), name), []).append(image)
        self._splits = {split_of(parent(images[0])) for images in self._by_place.values()} - {""}

    def beside(self, file: str, name: str) -> list[str]:
        """The images with this stem that are in the file's folder, or in one that differs only as `images` does."""
        return self._by_place.get((branch(parent(file)), name), [])

    def anywhere(self, name: str) -> list[str]:
        return self._by_stem.get(name, [])

    def claim(self, file: str, name: str, stated: str = "") -> str:
        """The one image for a file: that with this stem, if any, or else that which it states. None has two."""
        stated, path = _slashed(stated), self._listing.path
        split = split_of(parent(file) if name else file)
        found = self.beside(file, name) or self.anywhere(name) or self.anywhere(stem(stated))
        if split in self._splits:  # another split's image of the same name is another image
            found = [image for image in found if split_of(parent(image)) in (split, "")]
        for likelier in (
            lambda image: f"/{image}".endswith(f"/{stated}"),
            lambda image: split_of(parent(image)) == split,
            lambda image: parent(image) == parent(file),
            lambda image: branch(parent(image)) == branch(parent(file)),
            lambda image: stated.endswith(image.rpartition("/")[2]),
        ):
            found = list(filter(likelier, found)) or found if len(found) > 1 else found
        if not found:
            raise FileError(f"{path(file)}: its image{f' {stated!r}' * bool(stated)} is not in {self._listing.folder}")
        if len(found) > 1:
            raise FileError(f"{path(file)}: its image may be {path(found[0])} or {path(found[1])}")
        return self.take(file, found[0])

    def take(self, file: str, image: str) -> str:
        if image in self._claims:
            path = self._listing.path
            raise FileError(f"{path(file)}: its image {path(image)} is also that of {path(self._claims[image])}")
        self._claims[image] = file
        return image

    def unclaimed(self) -> list[str]:
        """The images that nothing has claimed, in the folders where some are claimed."""
        folders = set(map(parent, self._claims))
        every = (image for images in self._by_stem.values() for image in images)
        return sorted(image for image in every if image not in self._claims and parent(image) in folders)

    def warn_of_unclaimed(self, why: str) -> None:
        """Names those, and the images of any split in which none is claimed."""
        bare = self._splits - {split_of(parent(image)) for image in self._claims}
        others = [image for images in self._by_stem.values() for image in images if split_of(parent(image)) in bare]
        warn_of_unused(list(map(self._listing.path, self.unclaimed() + others)), why)
