"""Image files that a text file lists."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.data.batches import Place, epochs, permutation
from netrun.data.images import Images
from netrun.data.resizing import resize
from netrun.formats.datasets import images, lists
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.lists import Listed


class ListedImages(Images[Listed]):
    """A list's images, shuffled anew for each epoch. `root`, from the file `named_in`, goes before each path."""

    one_by_one = True

    def __init__(
        self, path: Path, root: str, named_in: Path, color: bool, resize: tuple[int, int], shuffle: bool
    ) -> None:
        self._path = path
        self._listed, self.label_fault = lists.read_images_loosely(path)
        self._root = lists.find_root(root, self._listed[0].name, named_in if root else path)
        self._color, self._resize, self._shuffle = color, resize, shuffle
        self.given_order: Callable[[int], NDArray[np.intp]] | None = None  # of each epoch, in place of its own

    def order(self, seed: int, epoch: int) -> NDArray[np.intp] | range:
        if self.given_order:
            return self.given_order(epoch)
        return permutation(self.size, seed, epoch) if self._shuffle else range(self.size)

    @property
    def size(self) -> int:
        return len(self._listed)

    def find(self, start: Place, count: int, seed: int) -> tuple[list[Listed], bytes]:
        records: list[Listed] = []
        for epoch, first, stop in epochs(start.position, count, self.size):
            records += (self._listed[index] for index in self.order(seed, epoch)[first:stop])
        return records, b""

    def load(self, record: Listed) -> tuple[Image, int]:
        image = images.decode(images.read(self._root + record.name), self._color)
        return resize(image, *self._resize), record.label

    def name(self, record: Listed) -> str:
        return f"{self._root + record.name!r} ({self._path}:{record.line})"
