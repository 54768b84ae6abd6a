"""Image files that a text file lists, with their labels or their masks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from netrun.data.images import OrderedImages
from netrun.data.resizing import resize
from netrun.formats.datasets import images, lists
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.lists import Listed, Paired
from netrun.formats.datasets.targets import Sample, mask_of
from netrun.formats.schema import Message

Line = TypeVar("Line", Listed, Paired)


class _ImageFiles(OrderedImages[Line]):
    """A list's images. `p` has is_color, new_height, new_width, shuffle and root_folder, as in the file `named_in`."""

    one_by_one = True

    def __init__(self, path: Path, lines: list[Line], p: Message, named_in: Path) -> None:
        super().__init__(p.shuffle)
        self._path, self._color, self._resize = path, p.is_color, (p.new_height, p.new_width)
        self._lines: list[Line] = lines
        self._root = lists.find_root(p.root_folder, lines[0].name, named_in if p.root_folder else path)

    @property
    def size(self) -> int:
        return len(self._lines)

    def numbered(self, numbers: Sequence[int]) -> list[Line]:
        return [self._lines[number] for number in numbers]

    def name(self, record: Line) -> str:
        return f"{self._root + record.name!r} ({self._path}:{record.line})"

    def _decode(self, record: Line) -> Image:
        return images.decode(images.read(self._root + record.name), self._color)


class ListedImages(_ImageFiles[Listed]):
    """A list's images and their labels."""

    def __init__(self, path: Path, p: Message, named_in: Path) -> None:
        listed, self.label_fault = lists.read_images_loosely(path)
        super().__init__(path, listed, p, named_in)

    def load(self, record: Listed) -> Sample:
        return resize(self._decode(record), *self._resize), record.label


class MaskedImages(_ImageFiles[Paired]):
    """A list's images and their masks, which `read_mask` makes of the root, the rest of the line and the image."""

    spatial = True

    def __init__(self, path: Path, p: Message, named_in: Path, read_mask: Callable[[str, str, Image], Image]) -> None:
        super().__init__(path, lists.read_pairs(path), p, named_in)
        self._read_mask = read_mask

    def load(self, record: Paired) -> Sample:
        whole = self._decode(record)
        image = resize(whole, *self._resize)
        values = resize(self._read_mask(self._root, record.other, image), *self._resize, "nearest")
        return image, mask_of(image, values)._replace(extent=whole.shape[1:])
