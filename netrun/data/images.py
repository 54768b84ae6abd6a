"""Turns labelled images, from wherever they come, into cropped batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from netrun.data import threads
from netrun.data.batches import Batch, Place, draws
from netrun.errors import DataError, shape_text
from netrun.formats.images import Image

Record = TypeVar("Record")
Stack = Sequence[Image] | NDArray[Any]

DECODERS = min(8, threads.CORES)  # threads for encoded images
FEW_VALUES = 2**13  # an image with no more is decoded in less time than a thread takes to get its turn


class Images(Protocol[Record]):
    """Records are found in order, and may then be loaded on several threads."""

    encoded: bool  # whether loading is worth those threads

    @property
    def size(self) -> int: ...

    def place_at(self, position: int) -> Place:
        return Place(position, b"")

    def key_after(self, key: bytes, count: int) -> bytes:
        return b""

    def find(self, start: Place, count: int, seed: int) -> tuple[Sequence[Record], bytes]:
        """The records, and the key that comes next."""

    def load(self, record: Record) -> tuple[Image, int]:
        """Its image and label."""

    def load_together(self, records: Sequence[Record]) -> tuple[NDArray[Any], Sequence[int]] | None:
        """Their images and labels, where that is quicker than loading each."""
        return None

    def name(self, record: Record) -> str: ...


@dataclass(frozen=True)
class ImageBatcher(Generic[Record]):
    """A batch's arrays are the images, each one's (top, left, mirrored), and the labels."""

    images: Images[Record]
    crop: int = 0  # 0 for none
    random_crop: bool = False
    mirror: bool = False
    shape: tuple[int, ...] | None = None  # that every record must have, to match a mean image

    @property
    def size(self) -> int:
        return self.images.size

    def place_at(self, position: int) -> Place:
        return self.images.place_at(position)

    def key_after(self, key: bytes, count: int) -> bytes:
        return self.images.key_after(key, count)

    def make(self, start: Place, count: int, seed: int) -> Batch:
        records, next_key = self.images.find(start, count, seed)
        images, labels = self.load(records)
        views = self._views(images, start.position, seed)
        return self.batch(records, images, views, labels, Place(start.position + count, next_key))

    def batch(
        self, records: Sequence[Record], images: Stack, views: NDArray[Any], labels: Sequence[int], end: Place
    ) -> Batch:
        if self.crop and isinstance(images, np.ndarray):
            images = _crop_all(images, views, self.crop)
        elif self.crop:
            corners = views[:, :2].tolist()
            images = tuple(
                x[:, i : i + self.crop, j : j + self.crop] for x, (i, j) in zip(images, corners, strict=True)
            )
        arrays = self._stack(records, images), views, np.array(labels, np.float32)
        return Batch(arrays, lambda sample: self.images.name(records[sample]), end)

    def load(self, records: Sequence[Record]) -> tuple[Stack, Sequence[int]]:
        """Their uncropped images, and their labels."""
        if together := self.images.load_together(records):
            self._load(records[0], (together[0][0], together[1][0]))  # checks the shape that they share
            return together
        first, rest = self._load(records[0]), records[1:]
        if self.images.encoded and rest and first[0].size > FEW_VALUES:
            loaded = threads.in_parallel(self._load, rest, DECODERS, chunk=-(-len(rest) // (2 * DECODERS)))
        else:
            loaded = map(self._load, rest)
        images, labels = zip(first, *loaded, strict=True)
        return images, labels

    def _load(self, record: Record, loaded: tuple[Image, int] | None = None) -> tuple[Image, int]:
        try:
            image, label = loaded or self.images.load(record)
            if self.shape and image.shape != self.shape:
                raise DataError(f"it is {shape_text(image.shape)}, but the mean file is {shape_text(self.shape)}")
            if self.crop and self.crop > min(image.shape[1:]):
                raise DataError(f"it is {shape_text(image.shape)}, too small for a crop_size of {self.crop}")
        except DataError as error:
            raise DataError(f"{self.images.name(record)}: {error}") from None
        return image, label

    def _views(self, images: Stack, position: int, seed: int) -> NDArray[np.int32]:
        views = np.zeros((len(images), 3), np.int32)
        if not (self.crop or self.mirror):
            return views
        drawn = draws(seed, position, len(images), 3)
        if self.crop:
            sizes = images.shape[2:] if isinstance(images, np.ndarray) else [image.shape[1:] for image in images]
            slack = np.array(sizes) - self.crop
            views[:, :2] = drawn[:, :2] % (slack + 1) if self.random_crop else slack // 2
        if self.mirror:
            views[:, 2] = drawn[:, 2] & 1
        return views

    def _stack(self, records: Sequence[Record], images: Stack) -> NDArray[Any]:
        try:
            return np.ascontiguousarray(images)
        except ValueError:
            odd = next(sample for sample, image in enumerate(images) if image.shape != images[0].shape)
            advice = "set force_color or force_gray"
            if len(images[odd]) == len(images[0]):
                advice = "set crop_size, or resize the images: by new_height and new_width, or with `netrun dataset`"
            raise DataError(
                f"{self.images.name(records[odd])} is {shape_text(images[odd].shape)}, but others in its batch are "
                f"{shape_text(images[0].shape)}; {advice}"
            ) from None


def _crop_all(images: NDArray[Any], views: NDArray[Any], side: int) -> NDArray[Any]:
    """One indexing of all the possible crops, in which a row of a crop is a single item."""
    images = np.ascontiguousarray(images)
    (count, channels, height, width), (image, channel, row, column) = images.shape, images.strides
    shape = count, height - side + 1, width - side + 1, channels, side
    crops = np.ndarray(shape, f"V{side * images.itemsize}", images.data, 0, (image, row, column, channel, row))
    return crops[np.arange(count), views[:, 0], views[:, 1], ..., None].view(images.dtype)
